"""Units of work: where they run, and where finished ones are kept."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

C = TypeVar("C")
U = TypeVar("U")
R = TypeVar("R")


class Memo(Protocol):
    """Where finished units are kept, as JSON: a dict, or a run's folder."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class Workers(Protocol):
    """This process, or what `ray_workers` gives."""

    def map(self, context: C, work: Callable[[C, U], R], units: Sequence[U]) -> Iterator[tuple[int, R]]:
        """Each unit's index and `work(context, unit)`, as each is done. Units start in the order given.

        A worker keeps its copy of `context` between units, with whatever that has cached.
        """


class _Here:
    def map(self, context: C, work: Callable[[C, U], R], units: Sequence[U]) -> Iterator[tuple[int, R]]:
        return ((i, work(context, unit)) for i, unit in enumerate(units))


HERE: Workers = _Here()


def call(workers: Workers, work: Callable[[], R]) -> R:
    """A step that is a single unit."""
    ((_, result),) = workers.map(work, lambda own, _: own(), [None])
    return result
