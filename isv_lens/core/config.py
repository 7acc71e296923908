"""Frozen settings. One class gives their defaults, their checks, their stored record and their flags."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from isv_lens.core.errors import InputError, IsvLensError

_LONGEST_RANGE = 10_000
_PLAINER = {
    "Input should": "must",
    "Field required": "is required",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
}


class Config(BaseModel):
    """Declare each field with `option`. A value that does not fit raises an `InputError` that names it."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise _explained(type(self), error.errors()[0]) from None

    @classmethod
    def of(cls, other: BaseModel, /, **changes: Any) -> Self:
        """The options that `other` shares with this class, as far as they were given."""
        return cls(**{name: getattr(other, name) for name in other.model_fields_set & set(cls.model_fields)} | changes)

    @classmethod
    def take(cls, options: dict[str, Any]) -> Self:
        """Takes its own out of `options`."""
        return cls(**{name: options.pop(name) for name in cls.model_fields if name in options})

    def changed(self, group: type[BaseModel]) -> dict[str, Any]:
        """Those of a group's options that differ from their defaults."""
        pairs = ((name, getattr(self, name), field.default) for name, field in group.model_fields.items())
        return {name: value for name, value, usual in pairs if value is not usual and (usual is None or value != usual)}


def option(
    default: Any,
    help: str,
    panel: str | None = None,
    *,
    shown: str | None = None,
    flag: str | None = None,
    metavar: str | None = None,
    repeated: bool = False,
    **limits: Any,
) -> Any:
    """A field of a config, with `...` as the default of a required one.

    Args:
        panel: its group in `--help`.
        shown: how `--help` gives a default that is worked out later.
        flag: by default the field's name, with dashes.
        repeated: the flag is given once for each item.
        limits: such as `ge=1`.
    """
    extra: dict[str, Any] = {"panel": panel, "shown": shown, "flag": flag, "metavar": metavar, "repeated": repeated}
    return Field(default, description=help, json_schema_extra=extra, **limits)


def takes[F: Callable[..., Any]](*configs: type[Config]) -> Callable[[F], F]:
    """Spell out a function's `**options` as the fields of `configs`, for `help` and for completion in notebooks."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        fields = {name: field for config in configs for name, field in config.model_fields.items()}
        named = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
            for name, field in fields.items()
            if name not in named
        ]
        function.__signature__ = signature.replace(parameters=[*named.values(), *added])  # type: ignore[attr-defined]
        lines = [f"    {p.name}: {fields[p.name].description}" for p in added]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Keyword Args:", *lines])
        return function

    return decorate


def _explained(config: type[Config], fault: Mapping[str, Any]) -> IsvLensError:
    if isinstance(cause := fault.get("ctx", {}).get("error"), IsvLensError):
        return cause
    name = str(fault["loc"][0]) if fault["loc"] else "An option"
    if name not in config.model_fields:
        return InputError(f"{name} is not an option here. There are: {', '.join(config.model_fields)}.")
    reason = str(cause or fault["msg"])
    for theirs, ours in _PLAINER.items():
        reason = reason.replace(theirs, ours)
    given = "" if fault["type"] == "missing" else f"; got {fault['input']!r:.80}"
    return InputError(f"{name} {reason}{given}.")


def _numbers(value: Any) -> Any:
    """From text: numbers between commas, where `a..b` stands for the integers from a to b."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    numbers: list[float] = []
    try:
        for item in value.split(","):
            low, dots, high = item.partition("..")
            if dots and not 0 < int(high) - int(low) <= _LONGEST_RANGE:
                raise ValueError(item)
            numbers += map(float, range(int(low), int(high) + 1) if dots else [item])
    except ValueError:
        raise ValueError("takes numbers between commas, or a short range such as -10..10") from None
    return numbers


def _pairs(value: Any) -> Any:
    """From text: NAME=VALUE pairs, in a list or between commas."""
    if not isinstance(value, str | list):
        return value or {}
    pairs = [item.partition("=") for item in (value.split(",") if isinstance(value, str) else value)]
    named = {name.strip(): text.strip() for name, _, text in pairs}
    if len(named) < len(pairs) or not all(equals for _, equals, _ in pairs):
        raise ValueError("takes NAME=VALUE pairs, with each name once")
    return named


Numbers = Annotated[tuple[float, ...], BeforeValidator(_numbers)]
Integers = Annotated[tuple[int, ...], BeforeValidator(_numbers)]
Pairs = Annotated[dict[str, Any], BeforeValidator(_pairs)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]  # a shell leaves the ~ of --out=~/x as it is
