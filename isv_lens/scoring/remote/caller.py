"""Many calls at once: from the cache where possible, and otherwise within the limits on calls."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from isv_lens.scoring.remote.client import Client
from isv_lens.scoring.remote.errors import CallLimitError, EndpointError
from isv_lens.scoring.remote.journal import Journal, digest


class Caller[Request]:
    def __init__(
        self, client: Client[Request, Any], trial: Request, cache: Path | None, max_calls: int, concurrency: int
    ) -> None:
        self.client, self.trial, self.cache = client, trial, cache
        self.max_calls, self.concurrency = max_calls, concurrency
        self.calls = 0

    @cached_property
    def served(self) -> str | None:
        """The model that answered the trial call, as the server names it."""
        client = self.client
        reply = client.call(self.trial, threading.Event())
        self.calls += 1
        if reply.failed:
            raise EndpointError(f"The {client.endpoint.role} {client} failed a trial {client.noun}: {reply.reason}.")
        # A server with one model may answer to any name, and the results would then credit the wrong one.
        asked = client.model
        if not (reply.graded_by or "").startswith(asked) and (only := client.only_model()) not in (None, asked):
            raise EndpointError(f"{client.endpoint.url} serves only {only!r}, not {asked!r}. Set {client.model_flag}.")
        return reply.graded_by

    def call(
        self, requests: Iterable[Request], max_failures: float, advance: Callable[[], object] = int
    ) -> dict[Request, Any]:
        """Each distinct request's reply. Some are left out once the calls run out, or past `max_failures`."""
        keys, cached = {request: digest(exhibit=request) for request in requests}, self._journal.read()
        replies = {request: self.client.reply(**cached[key]) for request, key in keys.items() if key in cached}
        lock, stop = threading.Lock(), threading.Event()
        failures: list[Any] = []

        def ask(request: Request) -> None:
            with lock:
                if stop.is_set() or len(failures) > max_failures or self.calls >= self.max_calls:
                    return
                self.calls += 1
            try:
                replies[request] = reply = self.client.call(request, stop)
                if reply.failed:
                    failures.append(reply)
                else:  # at once, so that whatever stops the run loses nothing that was paid for
                    self._journal.add({keys[request]: reply._asdict()})
                advance()
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                list(pool.map(ask, [request for request in keys if request not in replies]))
            finally:
                stop.set()
        return replies

    def limit_reached(self) -> CallLimitError:
        return CallLimitError(
            f"The {self.client.endpoint.role} has made its {self.max_calls:,} calls. The {self.client.noun}s so far "
            "are kept: run again to go on from them, or raise --max-calls."
        )

    @cached_property
    def _journal(self) -> Journal:
        """An alias can move to another model, so the name that the server gives is part of the key."""
        client = self.client
        name = digest(url=client.endpoint.url, model=client.model, served=self.served, **client.scope)
        return Journal(self.cache and self.cache / f"{name}.jsonl")
