"""Many grades at once: from the cache where possible, and otherwise within the limits on calls."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from isv_lens.scoring.judge.client import Client, Grade
from isv_lens.scoring.judge.errors import JudgeError
from isv_lens.scoring.judge.journal import Journal, digest


class Grader:
    def __init__(self, client: Client, trial: str, cache: Path | None, max_calls: int, concurrency: int) -> None:
        self.client, self.trial, self.cache = client, trial, cache
        self.max_calls, self.concurrency = max_calls, concurrency
        self.calls = 0

    @cached_property
    def served(self) -> str | None:
        """The model that answered the trial call, as the server names it."""
        grade = self.client.grade(self.trial, threading.Event())
        self.calls += 1
        if grade.failed:
            raise JudgeError(f"The judge {self.client} failed a trial grade: {grade.reason}.")
        # A server with one model may answer to any name, and the results would then credit the wrong judge.
        asked = self.client.model
        if not (grade.graded_by or "").startswith(asked) and (only := self.client.only_model()) not in (None, asked):
            raise JudgeError(f"{self.client.endpoint.url} serves only {only!r}, not {asked!r}. Set --judge-model.")
        return grade.graded_by

    def grade(self, exhibits: Iterable[str], max_failures: float) -> dict[str, Grade]:
        """Each distinct exhibit's grade. Some are left out once the calls run out, or past `max_failures`."""
        keys, cached = {exhibit: digest(exhibit=exhibit) for exhibit in exhibits}, self._journal.read()
        grades = {exhibit: Grade(**cached[key]) for exhibit, key in keys.items() if key in cached}
        lock, stop = threading.Lock(), threading.Event()
        failures: list[Grade] = []

        def ask(exhibit: str) -> None:
            with lock:
                if stop.is_set() or len(failures) > max_failures or self.calls >= self.max_calls:
                    return
                self.calls += 1
            try:
                grades[exhibit] = grade = self.client.grade(exhibit, stop)
                if grade.failed:
                    failures.append(grade)
                else:  # at once, so that whatever stops the run loses nothing that was paid for
                    self._journal.add({keys[exhibit]: grade._asdict()})
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                list(pool.map(ask, [exhibit for exhibit in keys if exhibit not in grades]))
            finally:
                stop.set()
        return grades

    @cached_property
    def _journal(self) -> Journal:
        """An alias can move to another model, so the name that the server gives is part of the key."""
        client = self.client
        name = digest(url=client.endpoint.url, model=client.model, served=self.served, rubric=client.instructions)
        return Journal(self.cache and self.cache / f"{name}.jsonl")
