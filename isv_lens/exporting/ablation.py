"""Whole-model ablation: W <- (I - u u^T) W in every matrix that writes to the residual stream.

That is more than `ablate(..., every_layer=True)` does. There layer 0 still reads u from the embedding, and each MLP
reads what its layer's attention has just written along u. No change of weights gives that.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from isv_lens.core.errors import InputError, ModelError
from isv_lens.core.interventions import Step, apply_edits, on_grid
from isv_lens.exporting.offsets import Edit, Place, find_module, head_module
from isv_lens.exporting.recipe import MLP_MODULES, Recipe, normalises_mlp, skeleton
from isv_lens.exporting.shards import Changes
from isv_lens.exporting.steering import blocks_of
from isv_lens.hooks.parts import Hook

Direction = Float[Tensor, " d_model"]  # of length one

# By `model_type`. Only the embeddings and two projections in each block write to their stream, with no norm after them,
# and vLLM and llama.cpp read an unembedding that is no longer tied.
_EXACT = ("llama", "mistral", "qwen2", "qwen3", "granite", "phi3", "gpt2", "gpt_neox")


def ablated_direction(edits: list[Edit], n_layers: int) -> Direction | None:
    """The direction, if the edits do nothing but take it out of the residual stream after every layer."""
    everywhere = {(Place(layer, "resid", "all"), "ablate") for layer in range(n_layers)}
    if {edit[:2] for edit in edits} == everywhere and all(torch.equal(edit.tensor, edits[0].tensor) for edit in edits):
        return edits[0].tensor[0]
    return None


def check_whole_model(direction: Direction | None, format: str, whole_model: bool) -> None:
    if whole_model and (direction is None or format != "weights"):
        raise InputError(
            "Whole-model ablation needs the weights format, and a bundle that only ablates one residual direction in "
            "every layer and at all positions (ablate --every-layer)."
        )
    if not whole_model and direction is not None and format == "weights":
        raise InputError(
            "Weights can lose a direction only everywhere, also in the embedding and ahead of each MLP, which is more "
            "than this bundle does. Ask for that with --whole-model (whole_model=True), or use the hooks format."
        )


def remaining_hooks(direction: Direction, n_layers: int) -> list[Hook]:
    """What whole-model ablation does beyond the bundle, on a TransformerLens model."""
    edit = partial(apply_edits, edits={Step(0, "all", "ablate"): direction[None, None]}, roles=None)
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_attn_out" for layer in range(n_layers))]
    return [(name, lambda activation, hook: on_grid(edit, activation)) for name in names]


def plan_ablation(config: Any, direction: Direction, dtype: torch.dtype) -> Recipe:
    text = config.get_text_config()
    if text.model_type not in _EXACT:
        reason = "is not among the architectures in which it is known to be exact"
        if normalises_mlp(skeleton(config, {})[0]):
            reason = "normalises what attention and the MLP write, which would bring the direction back"
        raise ModelError(f"No whole-model ablation: {text.model_type} {reason}. Use the hooks format.")

    def project(tensor: Tensor, axis: int) -> Tensor:
        """Never rounded more than the model in memory is."""
        rows = torch.atleast_2d(tensor.to(torch.float32, copy=True).movedim(axis, -1))
        rows.addr_(rows @ direction, direction, alpha=-1)
        return rows.movedim(-1, axis).view_as(tensor).to(torch.promote_types(tensor.dtype, dtype))

    def changes(plain: Any) -> Changes:
        parts = plain.base_model.named_children()
        writers: dict[str, nn.Module] = {name: part for name, part in parts if isinstance(part, nn.Embedding)}
        for layer, block in enumerate(blocks_of(plain)):
            for path in (head_module(block), find_module(block, MLP_MODULES) or ""):
                writers[f"{layer}.{path}"] = block.get_submodule(path)
        edits: dict[str, Any] = {
            f"{name}.{kind}": partial(project, axis=0 if isinstance(module, nn.Linear) and kind == "weight" else -1)
            for name, module in writers.items()
            for kind, _ in module.named_parameters()
        }
        # The final norm's weights turn the stream, so a tied unembedding has to keep the direction.
        head = "embed_out.weight" if text.model_type == "gpt_neox" else "lm_head.weight"
        tied = {head: plain.get_output_embeddings().weight.detach().cpu()} if text.tie_word_embeddings else {}
        return Changes(edits, tied)

    return Recipe(changes, {"tie_word_embeddings": False})
