"""Waiting before a call is made again."""

import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time

PATIENCE = 600.0  # seconds for which a rate limit may let nothing through


class RateLimit:
    """One pause for all threads, since they draw on one allowance."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until = -math.inf
        self._paused = 0.0  # in all, since a call last got through

    def wait(self, stop: threading.Event) -> None:
        while (left := self._until - monotonic()) > 0 and not stop.wait(left):
            pass  # another thread may have made the pause longer

    def hit(self, asked: float | None) -> bool:
        """Pause for at least the `asked` seconds. False if that would take more than `PATIENCE` in all."""
        with self._lock:
            now = monotonic()
            until = now + max(1.0 if asked is None else asked, min(self._paused / 2, 30), 1e-3)
            self._paused += max(0, until - max(now, self._until))
            if self._paused > PATIENCE:
                self._paused = 0  # so that a later attempt is as patient as this one
                return False
            self._until = max(self._until, until)
            return True

    def lifted(self) -> None:
        with self._lock:
            self._paused = 0


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, which it may give in milliseconds, in seconds or as a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) * unit) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time())
    return None
