"""A model behind a compatible endpoint. Its keys, retries, cache and cap are the judge's."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai
from jaxtyping import Float

from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import name_to_share
from isv_lens.data import Message, Prompt
from isv_lens.data.rows import as_chat, as_text
from isv_lens.scoring.helper.asking import SURE, Style, Written, cut_to_line
from isv_lens.scoring.remote.caller import Caller
from isv_lens.scoring.remote.client import Client
from isv_lens.scoring.remote.endpoint import Endpoint
from isv_lens.scoring.remote.errors import EndpointError
from isv_lens.scoring.thinking import split_thinking

MAX_FAILED = 0.25  # of one step's calls
_TIMEOUT, _RETRIES = 120, 4
_ODDS = {"a": SURE, "b": -SURE, "neither": 0.0}  # so a choice counts only if both orders give it
_QUOTES = str.maketrans("\u201c\u201d", '""')
_CHOICE = re.compile(r"\W*(?:answer )?(a|b|neither)\W*", re.IGNORECASE)


class Request(NamedTuple):
    chat: tuple[Message, ...]
    style: Style
    is_choice: bool = False


class Reply(NamedTuple):
    text: str | None
    cut: bool = False
    reason: str = ""  # why there is no text
    graded_by: str | None = None  # the model, as the server names it

    @property
    def failed(self) -> bool:
        return self.text is None


class TextClient(Client[Request, Reply]):
    reply, noun = Reply, "answer"

    def failure(self, reason: str) -> Reply:
        return Reply(None, reason=reason)

    def send(self, request: Request, reply_tokens: int) -> Reply:
        style, messages = request.style, list[Any](message._asdict() for message in request.chat)
        if style.opening:
            messages[-1]["content"] += f'\nReply in the form {style.opening}..."'
        options = self.options(style.temperature, reply_tokens if style.one_line else style.tokens)
        completion = self.sdk.chat.completions.create(model=self.model, messages=messages, **options)
        choice = completion.choices[0]
        cut = choice.finish_reason == "length"
        if choice.finish_reason == "content_filter":
            raise openai.ContentFilterFinishReasonError
        text = split_thinking(choice.message.content or "").text
        if cut and not text:
            if style.one_line:
                raise openai.LengthFinishReasonError(completion=completion)
            return self.failure(f"it was still thinking after {style.tokens} tokens")
        if choice.message.refusal or not text:
            return self.without_content(choice.message.refusal)
        written = Written(as_text(text, "the reply"), cut)
        if request.is_choice:
            if not (match := _CHOICE.fullmatch(text)):
                return self.failure("its reply is not A, B or Neither")
            written = Written(match[1].lower())
        elif style.opening:  # which tells a reply from a preamble, or from a refusal in plain words
            if not (match := re.search(f'^{re.escape(style.opening)}(.+?)"?$', text.translate(_QUOTES), re.MULTILINE)):
                return self.failure(f"its reply does not start with {style.opening}")
            written = Written(match[1], cut)
        return Reply(*(cut_to_line(written) if style.one_line else written), graded_by=completion.model)


class RemoteSpeaker:
    """`role` is helper, model or other. It names the flags and the key's variable."""

    def __init__(
        self, name: str, url: str, role: str, cache: Path | None, max_calls: int, concurrency: int, progress: bool
    ) -> None:
        client = TextClient(Endpoint.find(url, None, role), name, _TIMEOUT, _RETRIES)
        client.model_flag = f"--{role}"
        self._caller = Caller(client, Request(as_chat("Say OK."), Style(4)), cache, max_calls, concurrency)
        self.settings, self._progress = {"name": name_to_share(name), "endpoint": client.endpoint.url}, progress

    def check(self) -> None:
        _ = self._caller.served

    def write(self, prompts: Sequence[Prompt], style: Style, label: str) -> list[Written | None]:
        replies = self._call([Request(as_chat(prompt), style) for prompt in prompts], label)
        if not (style.one_line or (client := self._caller.client).takes_temperature):
            warnings.warn(f"{client} takes no temperature, so it may differ by sampling at its own.", stacklevel=2)
        return [None if reply.text is None else Written(reply.text, reply.cut) for reply in replies]

    def choose(self, prompts: Sequence[Prompt], label: str) -> Float[np.ndarray, " prompt"]:
        replies = self._call([Request(as_chat(prompt), Style(4), True) for prompt in prompts], label)
        return np.array([np.nan if reply.text is None else _ODDS[reply.text] for reply in replies])

    def _call(self, requests: Sequence[Request], label: str) -> list[Reply]:
        total, client = len(set(requests)), self._caller.client
        allowed = max(2, MAX_FAILED * total)
        with progress_bar(label, total, self._progress) as bar:
            replies = self._caller.call(requests, allowed, bar.update)
        if len(failures := [reply for reply in replies.values() if reply.failed]) > allowed:
            raise EndpointError(
                f"The {client.endpoint.role} {client} failed {len(failures)} of {total} calls, which is over "
                f"{MAX_FAILED:.0%}: {failures[0].reason}. The others are kept."
            )
        if len(replies) < total:
            raise self._caller.limit_reached()
        return [replies[request] for request in requests]
