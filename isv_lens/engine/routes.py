"""The ways to run one batch: on the model's copy, or padded through TransformerLens itself.

A route's `logits` runs `copies` of a batch side by side, to the end unless a hook raises `Stop`. Its `advance` gives
the checkpoint at a layer, or None if it cannot resume, and `last_start` is the highest such layer. `packs` says
whether it takes texts that share a row.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import ModelError, first_line
from isv_lens.core.interventions import Edits, apply_edits, on_grid
from isv_lens.core.sites import Point
from isv_lens.engine import tree_attention
from isv_lens.engine.model_copy import ModelCopy, ZHook
from isv_lens.engine.packing import Batch
from isv_lens.engine.rotary import Rotary
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.models.layers import last_start, own_attention

Hooks = Mapping[Point, ZHook]
NO_HOOKS: Hooks = {}
# TransformerLens computes these hook points only on request.
_FLAGS = dict.fromkeys("qkv", "use_split_qkv_input") | {"mlp_in": "use_hook_mlp_in"}


@dataclass(frozen=True)
class Checkpoint:
    """The unsteered input of one layer, for one batch."""

    layer: int
    residual: Float[Tensor, "row token d_model"]


@dataclass(frozen=True)
class Residuals:
    """The unsteered input of one layer for some texts, from which a batch in any layout can start."""

    layer: int
    by_text: Mapping[Text, tuple[Float[Tensor, "token d_model"], list[int]]]  # a batch's, and the text's path in it

    def checkpoint(self, batch: Batch, texts: Sequence[Text]) -> Checkpoint:
        parts = [self.by_text[texts[i]] for i in batch.texts]
        residual = parts[0][0].new_zeros(len(batch.tokens), parts[0][0].shape[1])
        for path, (source, source_path) in zip(batch.paths, parts, strict=True):
            residual[path] = source[source_path]
        return Checkpoint(self.layer, residual.unflatten(0, (batch.n_rows, -1)))


class Stop(Exception):
    """Raised by a hook that has seen the last thing that is needed."""


class PackedRoute:
    """A prefix tree in one row, fused attention, and no layer below the checkpoint.

    With `packs` off each text has a row, and Hugging Face's own attention, masks and positions. Rows are padded on the
    right, which no causal layer can see, so this serves recurrent layers too.
    """

    def __init__(self, lm: ModelAdapter, packs: bool = True) -> None:
        self.lm, self.packs, self.last_start = lm, packs, last_start(lm.hugging_face.config.get_text_config())
        self._copy = ModelCopy(lm, tree_attention.NAME if packs else own_attention(lm.hugging_face))

    def advance(self, batch: Batch, start: Checkpoint | None, layer: int, hooks: Hooks = NO_HOOKS) -> Checkpoint | None:
        outputs = []

        def stop(module: Any, args: Any, output: Any) -> None:
            outputs.append(self._copy.residual_of(output))
            raise Stop

        with self._copy.blocks[layer - 1].register_forward_hook(stop), suppress(Stop):
            self.logits(batch, start, 1, hooks, batch.tokens[:0])
        return Checkpoint(layer, outputs[0])

    def logits(
        self, batch: Batch, start: Checkpoint | None, copies: int, hooks: Hooks, at: Int[Tensor, " n"]
    ) -> Float[Tensor, "copy n vocab"]:
        def copied(rows: Tensor) -> Tensor:
            return rows.expand(copies, *rows.shape).flatten(0, 1)

        tokens = copied(batch.tokens.view(batch.n_rows, -1))
        layer, residual = (start.layer, copied(start.residual)) if start else (0, tokens)
        layout = {"position_ids": batch.positions[None], "tree": batch} if self.packs else {}
        hooks = hooks if self.packs else _by_copy(hooks, copies)
        with self._copy.hooked(hooks), self._copy.resumed(layer, residual), self._copy.logits_at(at, copies):
            return self._copy.logits(input_ids=tokens, use_cache=False, **layout)


@dataclass(frozen=True)
class PaddedRoute:
    """The model's own forward pass. With `resumes` off, this is the plain route that works on any model."""

    lm: ModelAdapter
    resumes: bool = False
    packs = False
    last_start = sys.maxsize

    def advance(self, batch: Batch, start: Checkpoint | None, layer: int, hooks: Hooks = NO_HOOKS) -> Checkpoint | None:
        if not self.resumes:
            return None
        with model_hooks(self.lm, _by_copy(hooks, 1)):
            return Checkpoint(layer, self._forward(batch, start, 1, stop_at_layer=layer))

    def logits(
        self, batch: Batch, start: Checkpoint | None, copies: int, hooks: Hooks, at: Int[Tensor, " n"]
    ) -> Float[Tensor, "copy n vocab"]:
        def pick(x: Tensor) -> Tensor:
            return x.reshape(copies, -1, x.shape[-1])[:, at.to(x.device)]

        with model_hooks(self.lm, _by_copy(hooks, copies)):
            if not self.resumes:
                return pick(self._forward(batch, start, copies))
            with self.lm.model.unembed.register_forward_pre_hook(lambda _, args: pick(args[0])):
                return self._forward(batch, start, copies)

    def _forward(self, batch: Batch, start: Checkpoint | None, copies: int, **options: Any) -> Tensor:
        if start is not None:
            return self.lm.model(start.residual.repeat(copies, 1, 1), start_at_layer=start.layer, **options)
        tokens = batch.tokens.view(batch.n_rows, -1).repeat(copies, 1)
        # A mask of ones, or TransformerLens may guess one from the pad token.
        return self.lm.model(tokens, attention_mask=torch.ones_like(tokens), **options)


Route = PackedRoute | PaddedRoute


def _by_copy(hooks: Hooks, copies: int) -> Hooks:
    """Each hook sees a copy's rows as one list of tokens."""

    def call(hook: ZHook, z: Tensor) -> Tensor:
        return hook(z.reshape(copies, -1, *z.shape[2:])).reshape(z.shape)

    return {point: partial(call, hook) for point, hook in hooks.items()}


def edit_hooks(edits: Mapping[Point, Edits], roles: Int[Tensor, "#row pos"]) -> Hooks:
    return {point: partial(apply_edits, edits=steps, roles=roles) for point, steps in edits.items()}


def resume(route: Route, batch: Batch, layer: int, hooks: Hooks = NO_HOOKS) -> Checkpoint | None:
    """The batch's checkpoint at `layer` or below. It keeps its last one, so going up the layers runs each once."""
    if (layer := min(layer, route.last_start)) == 0:
        return None
    start = batch.cache.get(Checkpoint)
    if start is None or start.layer != layer:
        below = start if start is not None and start.layer < layer else None
        batch.cache[Checkpoint] = route.advance(batch, below, layer, hooks)
    return batch.cache[Checkpoint]


@contextmanager
def model_hooks(lm: ModelAdapter, hooks: Hooks) -> Iterator[None]:
    """Put `hooks` on the user's own model, in evaluation mode, after any that the user has there."""

    def call(edit: ZHook, z: Tensor, hook: Any) -> Tensor | None:
        return on_grid(edit, z)

    pairs = [(point.name, partial(call, edit)) for point, edit in hooks.items()]
    Rotary.of(lm).reset(lm.hugging_face)
    with lm.evaluating(), ExitStack() as stack:
        for flag in {_FLAGS[point.kind] for point in hooks if point.kind in _FLAGS}:
            switch, before = getattr(lm.model, f"set_{flag}"), getattr(lm.model.cfg, flag)
            try:
                switch(True)
            except (NotImplementedError, ValueError) as error:
                raise ModelError(f"This model has no separate inputs for its readers: {first_line(error)}") from error
            stack.callback(switch, before)
        with lm.model.hooks(fwd_hooks=pairs):
            yield
