"""The ways to get next-token logits for a batch of growing texts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from isv_lens.core.interventions import Edits, Role, roles_of
from isv_lens.core.sites import Point
from isv_lens.engine import step_attention, tree_attention
from isv_lens.engine.cache import growing_cache, stacked, unpacked
from isv_lens.engine.checking import can_share_rows
from isv_lens.engine.model_copy import ModelCopy, ZHook
from isv_lens.engine.packing import pack
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.routes import edit_hooks, model_hooks
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.models.layers import only_attends, own_attention, pads_exactly

Offsets = Mapping[Point, Edits]  # with one steering for each row
Prompts = Sequence[tuple[int, ...]]


class CachedStepper:
    """Left-padded, with a KV cache: on the model's copy for a bridge, and on a HookedTransformer itself.

    With `packed_tokens`, prompts run as prefix trees of that size, so rows with one steering share their common start.
    Where `pads` is off, the prompts must be of one length.
    """

    _cache: Any

    def __init__(self, lm: ModelAdapter, packed_tokens: int = 0) -> None:
        self._lm, self._regime, self._packed_tokens = lm, Rotary.of(lm).regime, packed_tokens
        self._copy, model = None, lm.hugging_face
        if model:
            self._copy = ModelCopy(lm, step_attention.NAME if can_share_rows(lm) else own_attention(model))
        self.packs = packed_tokens > 0
        self.pads = not model or pads_exactly(model)
        self.own_cache = bool(model) and only_attends(model)  # ours holds keys and values, and no recurrent state
        self.refills = self.own_cache and self.pads

    def start(self, prompts: Prompts, offsets: Offsets, steerings: Sequence[int]) -> Float[Tensor, "row vocab"]:
        """`steerings` has one number for all rows that are steered alike."""
        self._cache = None  # or the last batch's would stay in memory while these prompts run
        self._tokens, mask = _padded(prompts, "left", self._lm.device)
        self._roles = roles_of(mask)
        return self._fill_packed(prompts, offsets, steerings) if self._packed_tokens else self._fill_cache(offsets)

    def refill(self, prompts: Prompts, offsets: Offsets, steerings: Sequence[int]) -> Float[Tensor, "new vocab"]:
        """As `start`, for rows that go after those that are there."""
        tokens, roles = self._tokens, self._roles
        cache = stacked([self._cache], tokens.shape[1])  # the copy frees the room of the finished rows
        logits = self.start(prompts, offsets, steerings)
        length = max(tokens.shape[1], self._tokens.shape[1])
        self._tokens, self._roles = (
            torch.cat([F.pad(rows, (length - rows.shape[1], 0)) for rows in pair])  # 0 is the role of padding
            for pair in ((tokens, self._tokens), (roles, self._roles))
        )
        self._cache = stacked([cache, self._cache], length)
        return logits

    def step(self, tokens: Int[Tensor, " row"], offsets: Offsets) -> Float[Tensor, "row vocab"]:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self._roles = F.pad(self._roles, (0, 1), value=int(Role.GENERATED))
        length = self._tokens.shape[1]
        # Other rotary frequencies make all that is cached stale.
        return (
            self._forward(1, offsets) if self._regime(length) == self._regime(length - 1) else self._fill_cache(offsets)
        )

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        """Go on with these rows, in this order. The others have finished."""
        self._tokens, self._roles = self._tokens[rows], self._roles[rows]
        if self._copy is not None:
            self._cache.reorder_cache(rows)
            if self.refills:
                self._drop_padding()
            return
        self._cache.previous_attention_mask = (self._roles != Role.PAD).long()
        for entry in self._cache.entries:
            kept = rows.to(entry.past_keys.device)
            entry.past_keys, entry.past_values = entry.past_keys[kept], entry.past_values[kept]

    def far_step(
        self, prompt: tuple[int, ...], length: int
    ) -> tuple[Float[Tensor, "1 vocab"], Float[Tensor, "1 vocab"]]:
        """The logits of a text's last token: ours, and those of Hugging Face's own cache and attention.

        A short prompt's keys and values are stretched to `length`. So windows and rotary scaling show as they would
        in a long text, and no pass over one is needed.
        """
        self.start([prompt], {}, [0])
        layers, stretch = self._cache.layers, torch.arange(length) * len(prompt) // length
        self._tokens, self._roles = self._tokens[:, stretch], self._roles[:, stretch]

        def filled(cache: Any) -> Any:
            for i, layer in enumerate(layers):
                cache.update(layer.keys[:, :, stretch[:-1]], layer.values[:, :, stretch[:-1]], i)
            return cache

        plain = ModelCopy(self._lm, own_attention(self._lm.hugging_face))
        expected = plain.logits(
            input_ids=self._tokens[:, -1:], past_key_values=filled(DynamicCache(config=plain.model.config))
        )
        self._cache = filled(growing_cache())
        return self._forward(1, {}).float(), expected[:, -1].float()

    def _drop_padding(self) -> None:
        """What all rows have of it. Otherwise a batch that is refilled would grow longer than any of its texts."""
        length = int((self._roles != Role.PAD).sum(1).max())
        self._tokens, self._roles = self._tokens[:, -length:], self._roles[:, -length:]
        for layer in self._cache.layers:
            layer.keep_last(length)

    def _fill_packed(self, prompts: Prompts, offsets: Offsets, steerings: Sequence[int]) -> Float[Tensor, "row vocab"]:
        assert self._copy is not None
        copy, device, rows = self._copy, self._lm.device, range(len(prompts))
        marks = [[steering] * len(prompt) for prompt, steering in zip(prompts, steerings, strict=True)]
        row_of, caches, logits, paths, n_done = dict(zip(steerings, rows, strict=True)), [], [], {}, 0
        for batch in pack(list(map(Text, prompts)), rows, True, self._packed_tokens, device, marks):
            owners = [0] * len(batch.tokens)
            for i, path in zip(batch.texts, batch.paths, strict=True):
                paths[i] = [n_done + token for token in path]
                for token in path:
                    owners[token] = row_of[steerings[i]]
            # To the edits, each token is a row with its own steering.
            edits = edit_hooks(of_rows(offsets, batch.index(owners)), batch.roles[:, None])
            hooks = {point: partial(_tokens_as_rows, edit) for point, edit in edits.items()}
            caches.append(growing_cache())
            layout = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None], "tree": batch}
            with copy.hooked(hooks), copy.logits_at(batch.index([path[-1] for path in batch.paths])):
                logits.append(copy.logits(tree_attention.NAME, past_key_values=caches[-1], use_cache=True, **layout)[0])
            n_done += len(batch.tokens)
        self._cache = unpacked(caches, _padded([paths[i] for i in rows], "left", device)[0])
        return torch.cat(logits)[torch.tensor(list(paths), device=logits[0].device).argsort()]

    def _fill_cache(self, offsets: Offsets) -> Float[Tensor, "row vocab"]:
        if self._copy is not None:
            self._cache = growing_cache() if self.own_cache else DynamicCache(config=self._copy.model.config)
        else:
            from transformer_lens import TransformerLensKeyValueCache

            config = self._lm.model.cfg
            self._cache = TransformerLensKeyValueCache.init_cache(config, config.device, len(self._tokens))
        return self._forward(self._tokens.shape[1], offsets)

    def _forward(self, n_new: int, offsets: Offsets) -> Float[Tensor, "row vocab"]:
        new, mask = slice(-n_new, None), (self._roles != Role.PAD).long()
        tokens, hooks = self._tokens[:, new], edit_hooks(offsets, self._roles[:, new])
        if self._copy is None:
            with model_hooks(self._lm, hooks):
                return self._lm.model(tokens, attention_mask=mask[:, new], past_kv_cache=self._cache)[:, -1]
        last = torch.full((1,), n_new - 1, device=tokens.device)
        with self._copy.hooked(hooks), self._copy.logits_at(last, len(tokens)):
            return self._copy.logits(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, new],
                past_key_values=self._cache,
                use_cache=True,
            )[:, -1]


class PlainStepper:
    """No cache and no mask: each step is a whole pass through the model's own forward."""

    pads, packs, refills = True, False, False

    def __init__(self, lm: ModelAdapter) -> None:
        self._lm = lm

    def start(self, prompts: Prompts, offsets: Offsets, steerings: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._rows = [(list(prompt), len(prompt)) for prompt in prompts]
        return self._forward(offsets)

    def step(self, tokens: Int[Tensor, " row"], offsets: Offsets) -> Float[Tensor, "row vocab"]:
        for (row, _), token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        return self._forward(offsets)

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._rows = [self._rows[i] for i in rows.tolist()]

    def _forward(self, offsets: Offsets) -> Float[Tensor, "row vocab"]:
        tokens, mask = _padded([row for row, _ in self._rows], "right", self._lm.device)
        prompt = torch.arange(tokens.shape[1]) < torch.tensor([length for _, length in self._rows])[:, None]
        roles = roles_of(prompt).masked_fill(~prompt, int(Role.GENERATED))
        with model_hooks(self._lm, edit_hooks(offsets, roles)):
            logits = self._lm.model(tokens, attention_mask=torch.ones_like(tokens))
        return logits[range(len(tokens)), (mask.sum(1) - 1).tolist()]


Stepper = CachedStepper | PlainStepper


def of_rows(offsets: Offsets, rows: Int[Tensor, " n"]) -> Offsets:
    return {
        point: {step: tensor.to(rows.device)[rows] for step, tensor in edits.items()}
        for point, edits in offsets.items()
    }


def _tokens_as_rows(edit: ZHook, z: Float[Tensor, "1 token head width"]) -> Float[Tensor, "1 token head width"]:
    return edit(z.transpose(0, 1)).transpose(0, 1)


def _padded(rows: Sequence[Sequence[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return tokens.clamp(min=0), (tokens >= 0).long()
