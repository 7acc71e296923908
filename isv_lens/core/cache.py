"""The one cache. Work is cut into units, and a unit's key is a digest of all that it depends on.

Whatever goes through it resumes after an interruption, and runs on workers if there are any.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from isv_lens.core.errors import InputError


class Store(Protocol):
    """Where finished units are kept: a dict, or a run's folder. The functions take it as `memo=`."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class Workers(Protocol):
    """This process, or what `ray_workers` gives."""

    def map[C, U, R](self, context: C, work: Callable[[C, U], R], units: Sequence[U]) -> Iterator[tuple[int, R]]:
        """Each unit's index and `work(context, unit)`, as each is done. Units start in the order given.

        A worker keeps its copy of `context` between units, with whatever that has cached.
        """


class _Here:
    def map[C, U, R](self, context: C, work: Callable[[C, U], R], units: Sequence[U]) -> Iterator[tuple[int, R]]:
        return ((i, work(context, unit)) for i, unit in enumerate(units))


HERE: Workers = _Here()


def call[R](workers: Workers, work: Callable[[], R]) -> R:
    """A step whose result is not kept in the cache, on a worker."""
    ((_, result),) = workers.map(work, lambda step, _: step(), [None])
    return result


@dataclass(frozen=True, eq=False)
class Cache:
    """A store, the workers that fill it, and a digest of what all the units that go through it depend on."""

    store: Store = field(default_factory=dict[str, Any])
    workers: Workers = HERE
    scope: str = ""

    @classmethod
    def of(cls, memo: Store | None, workers: Workers = HERE) -> "Cache":
        return cls({} if memo is None else memo, workers)

    def within(self, **facts: Any) -> "Cache":
        """The same cache, for units that also depend on `facts`."""
        return dataclasses.replace(self, scope=digest([self.scope, facts]))

    def each[C, U](self, context: C, work: Callable[[C, U], Any], units: Sequence[U]) -> Iterator[tuple[int, Any]]:
        """Each unit's index and value: first the stored ones, then the others as each is done. Equal units run once.

        A value is whatever `work` returns, as JSON gives it back, so that arrays and tuples become lists.
        """
        waiting: dict[str, list[int]] = {}
        for i, unit in enumerate(units):
            key = digest([self.scope, unit])
            if key in waiting or (value := self.store.get(key)) is None:
                waiting.setdefault(key, []).append(i)
            else:
                yield i, value
        keys, missing = list(waiting), [units[indices[0]] for indices in waiting.values()]
        for done, result in self.workers.map(context, work, missing) if missing else ():
            value = self._keep(keys[done], result)
            yield from ((i, value) for i in waiting[keys[done]])

    def map[C, U](
        self,
        context: C,
        work: Callable[[C, U], Any],
        units: Sequence[U],
        advance: Callable[[int], object] = lambda i: None,
    ) -> list[Any]:
        """The values in the order of `units`. Put the costliest first. `advance` is told each finished index."""
        values = [None] * len(units)
        for i, values[i] in self.each(context, work, units):
            advance(i)
        return values

    def map_together[C, U](
        self,
        context: C,
        work: Callable[[C, Sequence[U]], Sequence[Any]],
        units: Sequence[U],
        at_once: int,
        advance: Callable[[list[str], bool], object] = lambda keys, stored: None,
    ) -> list[Any]:
        """As `map`, for units that are too small to run alone: `work` takes several.

        `advance` is told the keys of those that were stored, and then of each group that is done.
        """
        keys = [digest([self.scope, unit]) for unit in units]
        values, unit_of = {key: self.store.get(key) for key in keys}, dict(zip(keys, units, strict=True))
        missing = [key for key, value in values.items() if value is None]
        advance([key for key, value in values.items() if value is not None], True)
        groups = [missing[i : i + at_once] for i in range(0, len(missing), at_once)]
        grouped = [[unit_of[key] for key in group] for group in groups]
        for done, results in self.workers.map(context, work, grouped) if groups else ():
            values |= {key: self._keep(key, result) for key, result in zip(groups[done], results, strict=True)}
            advance(groups[done], False)
        return [values[key] for key in keys]

    def lacks[U](self, units: Sequence[U]) -> list[U]:
        """The units that are still to be run."""
        return [unit for unit in units if self.store.get(digest([self.scope, unit])) is None]

    def _keep(self, key: str, result: Any) -> Any:
        value = self.store[key] = json.loads(json.dumps(result, default=_as_json))
        return value


def digest(value: Any) -> str:
    """Equal for equal data, in any process: text, numbers, arrays, and containers, dataclasses and records of them."""
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"mapping": sorted(([_canonical(key), _canonical(item)] for key, item in value.items()), key=repr)}
    if isinstance(value, list | tuple | range):  # a named tuple keeps its name: a head is not an MLP
        items = list(map(_canonical, value))
        return {type(value).__name__: items} if hasattr(value, "_fields") else items
    if isinstance(value, BaseModel):
        return _canonical(dict(value))
    if dataclasses.is_dataclass(value):
        name = type(value).__name__ + getattr(value, "definition_id", "")  # which tells a user's operators apart
        # An optional field counts only where it is set, so that stored keys outlive its addition.
        held = [f.name for f in dataclasses.fields(value) if not f.metadata.get("optional") or getattr(value, f.name)]
        return {name: [_canonical(getattr(value, field_name)) for field_name in held]}
    if hasattr(value, "shape") and (array := np.asarray(value)).dtype != object:
        return {"array": [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]}
    raise InputError(f"A unit of work must be plain data to have a key; got a {type(value).__name__}.")


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    raise InputError(f"A unit of work must return plain data to be kept; got a {type(value).__name__}.")
