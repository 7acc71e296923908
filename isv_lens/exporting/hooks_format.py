"""The `hooks` format: the edits, their settings, a copy of `steering.py`, and if needed one of `curves.py`."""

import json
import runpy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from isv_lens.core import curves
from isv_lens.core.errors import ModelError
from isv_lens.core.storage import FORMAT_VERSION
from isv_lens.exporting import steering
from isv_lens.exporting.offsets import MLP_NORMS, Edit, find_module, head_module, mlp_scale


def write_hooks(folder: Path, edits: list[Edit], plain: Any, template_args: dict[str, Any]) -> None:
    blocks, entries, tensors = steering.blocks_of(plain), [], {}
    conditions = list(dict.fromkeys(condition for edit in edits for condition in edit.conditions))
    for i, edit in enumerate(edits):
        name, (layer, _, positions) = ".".join(map(str, (i, *edit.place))), edit.place
        entry = {"name": name, "action": edit.action, "layer": layer, "positions": positions}
        entries.append(entry | _target(blocks[layer], edit))
        is_scaled = edit.action == "add" and entries[-1]["module"] == "mlp"
        tensors[name] = edit.tensor / mlp_scale(blocks[layer]) if is_scaled else edit.tensor
        if edit.conditions:
            entries[-1]["when"] = [*map(conditions.index, edit.conditions)]
        if item := edit.curved:
            record, arrays = item.operator.to_stored()
            tensors |= {key: torch.tensor(array).contiguous() for key, array in arrays.items()}
            tensors[name] = edit.tensor.clone()  # safetensors refuses two names for one tensor
            entries[-1] |= {"head": item.site.head, "strength": item.coefficient, "settings": record["settings"]}
            entries[-1]["arrays"] = {field: key for field, (key, _) in record["arrays"].items()}
            entries[-1]["unit"] = mlp_scale(blocks[layer]) if entries[-1]["module"] == "mlp" else 1
            shutil.copyfile(curves.__file__, folder / "curves.py")
    tensors |= {f"condition.{i}": condition.direction.clone() for i, condition in enumerate(conditions)}
    settings = {"format": FORMAT_VERSION, "shape": steering.shape_of(plain), "template_args": template_args}
    settings["conditions"] = [{"layer": each.layer, "threshold": each.threshold} for each in conditions]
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
        name = repr(edit.action) if edit.curved else "'ablate' or 'clamp'"
        raise ModelError(f"Cannot export {name} on the MLP: {type(block).__name__} has no MLP module.")
    return {"module": inner or "", "at": "output"}
