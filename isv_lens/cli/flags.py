"""Configs as Typer options. No library for this gives flat flags, help panels and our own errors."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from isv_lens.core.config import Config
from isv_lens.core.errors import InputError


def with_flags(command: Callable[..., None], **configs: type[Config]) -> Callable[..., None]:
    """Show Typer each config's fields as options, and hand the command the configs, under these keywords.

    An option that was not given is not passed on, so every default is the config's own.
    """
    plain = [p for p in inspect.signature(command).parameters.values() if p.name not in configs]
    flags = [_flag(config, name) for config in configs.values() for name in config.model_fields]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for keyword, config in configs.items():
            values = {name: given.pop(name) for name in config.model_fields}
            given[keyword] = _build(config, {name: value for name, value in values.items() if value is not None})
        command(**given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*plain, *flags)]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    return call


def _build(config: type[Config], values: dict[str, Any]) -> Config:
    """An error that begins with a field's name begins with its flag instead."""
    try:
        return config(**values)
    except InputError as error:
        name, _, rest = str(error).partition(" ")
        if name not in values:
            raise
        extra: Any = config.model_fields[name].json_schema_extra or {}
        raise InputError(f"{extra.get('flag') or '--' + name.replace('_', '-')} {rest}") from None


def _flag(config: type[Config], name: str) -> inspect.Parameter:
    field = config.model_fields[name]
    extra: Any = field.json_schema_extra or {}
    kind = list[str] if extra.get("repeated") else _flag_type(field.annotation)
    usual = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    if kind is bool:
        usual = "on" if usual else None
    shown = extra.get("shown") or (not field.is_required() and usual not in (None, "", {}) and str(usual))
    option = typer.Option(
        *filter(None, [extra.get("flag")]),
        help=f"{field.description} Default: {shown}." if shown else field.description,
        metavar=extra.get("metavar"),
        rich_help_panel=extra.get("panel"),
        show_default=False,
    )
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _flag_type(annotation: Any) -> Any:
    """What Typer parses itself. Anything else reaches the config as text."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kind, *others = [arg for arg in get_args(annotation) if arg is not NoneType] if is_union else [annotation]
    return kind if not others and (kind in (bool, int, float, Path) or get_origin(kind) is Literal) else str
