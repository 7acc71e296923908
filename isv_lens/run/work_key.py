"""What a user's function depends on, so that the cache never answers for one that has changed."""

import dis
import inspect
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from isv_lens.analyses.analysis import Analysis
from isv_lens.core.cache import digest
from isv_lens.core.errors import InputError


def work_key(value: Any, module: str, known: list[Any]) -> Any:
    """Its source and all that it refers to, followed through the functions of `module`. Others count by name.

    What is `known` is in the key already. What is not plain data gets a new key each time, and so is never reused.
    """
    if any(value is other for other in known):
        return [value is other for other in known].index(True)
    parts: list[Any] = []
    with suppress(InputError, OSError, TypeError, ValueError, RuntimeError):
        if isinstance(value, partial):
            parts = [value.func, *value.args, list(value.keywords), *value.keywords.values()]
        elif inspect.ismethod(value):
            parts = [value.__func__, value.__self__]
        elif isinstance(value, Analysis):
            options = [option for name, option in value if name != "replace"]
            methods = [part for part in vars(type(value)).values() if getattr(part, "__module__", None) == module]
            parts = [value.name, *options, *methods]
        elif inspect.isfunction(value) and (value.__module__ == module or value.__closure__):
            named = [value.__globals__.get(name) for name in _globals(value.__code__)]
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [inspect.getsource(value), value.__defaults__, value.__kwdefaults__, *captured, *named]
        elif inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
            return value.__name__
        else:
            return digest(value.to_stored() if hasattr(value, "to_stored") else value)
    return [work_key(part, module, [*known, value]) for part in parts] or uuid.uuid4().hex


def _globals(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # a comprehension, or an inner function
            yield from _globals(instruction.argval)
