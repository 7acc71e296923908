"""One folder for each analysis: its config, computation, result and plots."""

import importlib
from typing import Literal

# In the order of `--help` and of the report.
_FOLDERS = (
    "spoof",
    "explain",
    "mining",
    "compare",
    "steering",
    "localize",
    "layers",
    "diff",
    "features",
    "behaviours",
    "vectors",
)


def import_built_in(part: Literal["config", "result"]) -> None:
    """Defining a class registers it. Configs import no torch, so that `--help` answers at once."""
    for folder in _FOLDERS:
        importlib.import_module(f"{__name__}.{folder}.{part}")


def place_of(module: str) -> int:
    """Where a class of this module comes among the others. A user's come last."""
    return next((i for i, folder in enumerate(_FOLDERS) if module.startswith(f"{__name__}.{folder}.")), len(_FOLDERS))
