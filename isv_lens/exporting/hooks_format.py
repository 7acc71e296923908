"""The `hooks` format: the offsets, their settings, and a copy of `steering.py`."""

import json
import runpy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from isv_lens.core.storage import FORMAT_VERSION
from isv_lens.exporting import steering
from isv_lens.exporting.offsets import Offsets, find_module, head_module


def write_hooks(folder: Path, offsets: Offsets, plain: Any, template_args: dict[str, Any]) -> None:
    blocks = steering.blocks_of(plain)
    entries: list[dict[str, Any]] = [
        {"name": ".".join(map(str, place)), "layer": place.layer, "positions": place.positions}
        | _target(blocks[place.layer], place.kind)
        for place in offsets
    ]
    settings = {"format": FORMAT_VERSION, "shape": steering.shape_of(plain), "template_args": template_args}
    (folder / "steering.json").write_text(json.dumps(settings | {"offsets": entries}, indent=1), encoding="utf-8")
    tensors = {entry["name"]: offset for entry, offset in zip(entries, offsets.values(), strict=True)}
    (folder / "steering.safetensors").write_bytes(save(tensors))
    shutil.copyfile(steering.__file__, folder / "steering.py")


def read_hooks(folder: Path) -> dict[str, Callable[..., Any]]:
    """The functions of the folder's own script. An import would leave a `__pycache__` there."""
    return runpy.run_path(str(folder / "steering.py"))


def _target(block: nn.Module, kind: str) -> dict[str, Any]:
    if kind == "head":
        return {"module": head_module(block), "at": "input"}
    # A block without an MLP module adds the MLP's output to the residual last, so its own output serves.
    inner = find_module(block, ("post_feedforward_layernorm", "mlp")) if kind == "mlp" else None
    return {"module": inner or "", "at": "output"}
