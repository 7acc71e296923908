"""The errors that isv-lens raises on purpose. The command line prints each as one line."""

import importlib
from typing import Any, get_args


class IsvLensError(Exception):
    """Base class. The message names the cause and, where there is one, the way out."""


class InputError(IsvLensError, ValueError):
    """An argument that cannot be used."""


class DataError(InputError):
    """A concept that cannot be read, or that is unfit for the job."""


class ModelError(IsvLensError):
    """A model that cannot be loaded, or that isv-lens cannot work with."""


class MismatchError(InputError):
    """Vectors, scores and a model that do not belong together."""


class NumericalError(IsvLensError, ArithmeticError):
    """The model produced a value that is not finite."""


class StorageError(IsvLensError):
    """A stored file or run folder that cannot be read or written."""


class SlowRouteWarning(UserWarning):
    """The engine takes the plain route on this model. The numbers are right, but come slowly."""


def check_option(name: str, value: object, options: Any) -> None:
    """Refuse a `value` that is not one of the `Literal` type `options`."""
    if value not in get_args(options):
        raise InputError(f"{name} must be one of {', '.join(get_args(options))}; got {value!r}.")


def require_extra(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(f"This needs {package}: `pip install {package}`, or install the `{extra}` extra.") from error


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
