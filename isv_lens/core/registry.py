"""Open sets of named classes. A stored file gives only a name, which is looked up here and never imported."""

from typing import Any

from isv_lens.core.errors import InputError


def register(registry: dict[str, Any], cls: Any) -> None:
    """A later class takes over its name, as when a notebook's cell runs again, unless the name is a built-in's."""
    taken = registry.get(cls.name)
    if taken is not None and _is_built_in(taken) and not _is_built_in(cls):
        raise InputError(f"The name {cls.name!r} belongs to isv-lens's own {taken.__name__}. Choose another.")
    registry[cls.name] = cls


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("isv_lens.")
