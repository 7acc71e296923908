"""One call to an endpoint, and each way that it can fail."""

import threading
from functools import cached_property
from typing import Any

import openai
from pydantic import ValidationError

from isv_lens.core.errors import first_line
from isv_lens.scoring.remote.endpoint import Endpoint
from isv_lens.scoring.remote.errors import EndpointError
from isv_lens.scoring.remote.waiting import PATIENCE, RateLimit, retry_after

# A rate limit counts the cap, used or not, so it starts small and doubles. A reasoning model's thinking counts too.
_FIRST_REPLY_TOKENS, _MAX_REPLY_TOKENS = 256, 2048


class Client[Request, Reply]:
    """A subclass says how a request is sent. A reply is a named tuple with `failed`, `reason` and `graded_by`."""

    reply: type[Reply]
    noun: str  # for a reply, in messages
    model_flag: str

    def __init__(self, endpoint: Endpoint, model: str, timeout: float, retries: int) -> None:
        self.endpoint, self.model, self.timeout, self.retries = endpoint, model, timeout, retries
        self.scope: dict[str, Any] = {}  # what all its replies depend on, beside the endpoint and the model
        self.takes_temperature, self._reply_tokens, self._limit = True, _FIRST_REPLY_TOKENS, RateLimit()

    def send(self, request: Request, reply_tokens: int) -> Reply:
        raise NotImplementedError

    def failure(self, reason: str) -> Reply:
        raise NotImplementedError

    def options(self, temperature: float, reply_tokens: int) -> dict[str, Any]:
        return {"max_completion_tokens": reply_tokens} | (
            {"temperature": temperature} if self.takes_temperature else {}
        )

    def without_content(self, refusal: str | None = None) -> Reply:
        return self.failure(f"it refused ({self._quote(refusal)})" if refusal else f"its reply holds no {self.noun}")

    def __str__(self) -> str:
        return f"{self.model} at {self.endpoint.url}"

    def call(self, request: Request, stop: threading.Event) -> Reply:
        """A fault that the next call would meet too is an error. Any other gives a failed reply.

        Setting `stop` ends any wait.
        """
        try:
            return self._ask_patiently(request, stop)
        except openai.APIStatusError as error:
            reason = self._describe(error)
            lasting = error.status_code in (401, 402, 403, 404, 429) or _is_spent(error)
        except _FAULTS as error:
            reason, lasting = _explain(error) or f"its reply holds no {self.noun}", False
        if lasting:  # raised out here, so that it has no link to the SDK's error, which holds the key
            raise EndpointError(f"The {self.endpoint.role} {self} cannot be used: {reason}.")
        return self.failure(reason)

    def only_model(self) -> str | None:
        """The server's model, if it lists just one."""
        try:
            names = [model.id for model in self.sdk.models.list().data]
        except _FAULTS:
            return None
        return names[0] if len(names) == 1 else None

    @cached_property
    def sdk(self) -> openai.OpenAI:
        return self.endpoint.connect(self.timeout)

    def _ask_patiently(self, request: Request, stop: threading.Event) -> Reply:
        """The SDK's retries would spend the same few attempts on a rate limit, and in each thread apart."""
        failures = 0
        while True:
            self._limit.wait(stop)
            if stop.is_set():
                return self.failure("the run was stopped")
            try:
                reply = self._ask(request, self._reply_tokens)
            except openai.RateLimitError as error:
                if _is_spent(error) or not self._limit.hit(retry_after(error.response.headers)):
                    raise
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                if failures == self.retries or (pause := _pause_after(error, failures)) is None:
                    raise
                failures += 1
                stop.wait(pause)
            else:
                self._limit.lifted()
                return reply

    def _ask(self, request: Request, reply_tokens: int) -> Reply:
        had_temperature = self.takes_temperature
        try:
            reply = self.send(request, reply_tokens)
        except (openai.BadRequestError, openai.LengthFinishReasonError) as error:
            if _is_cut_off(error) and reply_tokens < _MAX_REPLY_TOKENS:
                return self._ask(request, 2 * reply_tokens)
            # Reasoning models reject a temperature, and no list of them would stay current.
            if "temperature" not in str(error) or not had_temperature:
                raise
            self.takes_temperature = False
            return self._ask(request, reply_tokens)
        self._reply_tokens = max(self._reply_tokens, reply_tokens)
        return reply

    def _describe(self, error: openai.APIStatusError) -> str:
        if error.status_code == 401:  # the server's words may hold part of the key
            return f"the key is missing or wrong (HTTP 401); set {self.endpoint.key_variable}"
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        advice = "; check the model's name and the URL" if error.status_code == 404 else ""
        if error.status_code == 429 and not _is_spent(error):
            advice = f"; its rate limit does not lift within {PATIENCE / 60:g} minutes. Finished calls are kept"
        return f"HTTP {error.status_code} ({self._quote(said)}){advice}"

    def _quote(self, said: object) -> str:
        return first_line(Exception(self.endpoint.redact(str(said)).strip() or "no message"))


# The SDK does not validate a reply's envelope, so a web page or an empty list surfaces as one of Python's own errors.
_FAULTS = (openai.OpenAIError, ValueError, AttributeError, TypeError, IndexError)
_REASONS = {
    openai.APITimeoutError: "it timed out",
    openai.APIConnectionError: "it cannot be reached",
    openai.LengthFinishReasonError: "its reply was cut off at the token limit",
    openai.ContentFilterFinishReasonError: "a content filter stopped its reply",
}


def _explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fields = ", ".join(str(fault["loc"][0]) for fault in error.errors() if fault["loc"])
        return f"its reply has no valid {fields}" if fields else "its reply is not the JSON that was asked for"
    return next((reason for kind, reason in _REASONS.items() if isinstance(error, kind)), "")


def _is_spent(error: openai.APIStatusError) -> bool:
    return "insufficient_quota" in (error.code, error.type)


def _is_cut_off(error: Exception) -> bool:
    """A reasoning model that is cut off while it thinks may answer with an error that names the limit."""
    return isinstance(error, openai.LengthFinishReasonError) or "limit was reached" in str(error)


def _pause_after(error: openai.APIError, failures: int) -> float | None:
    """The seconds to wait before another attempt, or None if that would fail alike."""
    backoff = min(0.5 * 2**failures, 8)
    if not isinstance(error, openai.APIStatusError):
        return backoff
    if error.status_code < 500 and error.status_code not in (408, 409):
        return None
    asked = retry_after(error.response.headers)
    return backoff if asked is None else min(asked, 120)
