"""What a user's function or class depends on, so that the cache never answers for one that has changed."""

import dis
import importlib
import inspect
import re
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType
from typing import Any

from isv_lens.core.cache import digest
from isv_lens.core.errors import InputError

_SPECIAL = ("__init__", "__post_init__", "__call__")
_ADDED = ("model_config", "_abc_impl")  # by pydantic


def code_key(value: Any, known: list[Any]) -> Any:
    """Its compiled code and all that it refers to, followed through the user's own files. Libraries count by name.

    What is `known` is in the key already. What is not plain data gets a new key each time, and so is never reused.
    """
    if any(seen := [value is other for other in known]):
        return seen.index(True)
    with suppress(InputError, ImportError, TypeError, ValueError, RuntimeError):
        if (parts := _parts(value)) is not None:
            known += [value] * (callable(value) or inspect.ismodule(value))  # these may refer to themselves
            return [code_key(part, known) for part in parts]
        named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
        return value.__name__ if named else digest(value.to_stored() if hasattr(value, "to_stored") else value)
    return uuid.uuid4().hex


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, partial):
        return [value.func, *value.args, *_members(value.keywords)]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    is_users = inspect.isfunction(value) and _is_users(value.__globals__.get("__name__"))
    if not is_users and hasattr(value, "__wrapped__"):  # by a library's decorator, such as torch.no_grad
        return [value.__wrapped__]
    if inspect.isfunction(value) and (is_users or value.__closure__):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*_code(value.__code__, value.__globals__), value.__defaults__, value.__kwdefaults__, *captured]
    if inspect.ismodule(value):
        return _members(vars(value)) if _is_users(value.__name__) else None
    if inspect.isclass(value):
        return [*value.__bases__, *_members(vars(value))] if _is_users(value.__module__) else None
    if _is_users(type(value).__module__) and not (inspect.isroutine(value) or hasattr(value, "to_stored")):
        return [type(value), *_members(vars(value))]
    return None


def _members(namespace: Mapping[str, Any]) -> list[Any]:
    """Each name and its value, without what Python, dataclasses and pydantic add."""
    special = () if "__dataclass_fields__" in namespace else _SPECIAL
    names = [name for name in namespace if name in special or not name.startswith("__")]
    return [part for name in names if name not in _ADDED for part in (name, namespace[name])]


def _code(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Any]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):  # a comprehension, or an inner function
            yield from _code(step.argval, namespace)
            continue
        yield f"{step.opname} {sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval!r}"
        if step.opname == "LOAD_GLOBAL":
            yield namespace.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            yield importlib.import_module(step.argval)


def _is_users(module: str | None) -> bool:
    top = (module or "__main__").partition(".")[0]
    if top == "__main__":  # whose file may be the notebook's kernel
        return True
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top not in {"isv_lens", *sys.stdlib_module_names} and not re.search("(site|dist)-packages", file)
