"""The `hooks` format: the edits, their settings, and a copy of `steering.py`."""

import json
import runpy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from isv_lens.core.errors import ModelError
from isv_lens.core.storage import FORMAT_VERSION
from isv_lens.exporting import steering
from isv_lens.exporting.offsets import MLP_NORMS, Edit, find_module, head_module, mlp_scale


def write_hooks(folder: Path, edits: list[Edit], plain: Any, template_args: dict[str, Any]) -> None:
    blocks, entries, tensors = steering.blocks_of(plain), [], {}
    for i, edit in enumerate(edits):
        name, (layer, _, positions) = ".".join(map(str, (i, *edit.place))), edit.place
        entry = {"name": name, "action": edit.action, "layer": layer, "positions": positions}
        entries.append(entry | _target(blocks[layer], edit))
        is_scaled = edit.action == "add" and entries[-1]["module"] == "mlp"
        tensors[name] = edit.tensor / mlp_scale(blocks[layer]) if is_scaled else edit.tensor
    settings = {"format": FORMAT_VERSION, "shape": steering.shape_of(plain), "template_args": template_args}
    (folder / "steering.json").write_text(json.dumps(settings | {"edits": entries}, indent=1), encoding="utf-8")
    (folder / "steering.safetensors").write_bytes(save(tensors))
    shutil.copyfile(steering.__file__, folder / "steering.py")


def read_hooks(folder: Path) -> dict[str, Callable[..., Any]]:
    """The functions of the folder's own script. An import would leave a `__pycache__` there."""
    return runpy.run_path(str(folder / "steering.py"))


def _target(block: nn.Module, edit: Edit) -> dict[str, Any]:
    if edit.place.kind == "head":
        return {"module": head_module(block), "at": "input"}
    if edit.place.kind == "resid":
        return {"module": "", "at": "output"}
    # A block without an MLP module adds the MLP's output to the residual last, so an offset can go on its own output.
    inner = find_module(block, (*MLP_NORMS, "mlp"))
    if not inner and edit.action != "add":
        raise ModelError(f"Cannot export 'ablate' or 'clamp' on the MLP: {type(block).__name__} has no MLP module.")
    return {"module": inner or "", "at": "output"}
