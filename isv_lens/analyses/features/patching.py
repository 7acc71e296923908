"""What a dictionary and its features do to the models' predictions, on held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from isv_lens.analyses.features.passages import Passage
from isv_lens.analyses.features.passes import HeldOut, Passes, Values
from isv_lens.analyses.vectors.directions import random_direction
from isv_lens.core import stats
from isv_lens.core.sites import Resid
from isv_lens.engine.measurements import divergence
from isv_lens.models.adapter import ModelAdapter

N_TEXTS, N_RANDOM = 12, 19  # a meaningless direction leads all the random ones once in 20
_LEAST_RANDOM = 3  # that are tried even where the test has failed
FIT_TOKENS = 1024  # that are run for the loss recovered; every third is scored
MIN_EFFECT = 1e-3  # nats a token. Less could be rounding
MIN_TEXTS, _TOKENS_A_TEXT = 4, 6
_N_PROMOTED, _AT_ONCE = 8, 32


@dataclass(frozen=True, eq=False)
class Patching:
    lms: Sequence[ModelAdapter]  # which carries on from each side's activations
    held_out: HeldOut
    layer: int
    seed: int
    batch_tokens: int | None

    def loss_recovered(self, side: int, rebuilt: Values, without: Values) -> float:
        """1 - KL(own || with the reconstruction) / KL(own || with no features), on the first samples."""
        some = self.held_out.only(torch.arange(sum(self.held_out.sizes)) < len(rebuilt))
        passes, scored = self._passes(some, side), torch.arange(len(rebuilt)) % 3 == 0
        own = passes.predict(scored)
        left, whole = (float(divergence(own, passes.predict(scored, h)).mean()) for h in (rebuilt, without))
        return 1 - left / whole if whole > MIN_EFFECT else np.nan

    def test(self, side: int, towards: int, offsets: Values, stream: int, anywhere: bool = False) -> dict[str, Any]:
        """Add `offsets` to one model in the texts where they are largest, and then random ones of the same sizes.

        The effect is how much nearer its predictions come to those of `towards`. If that is the same model, it is how
        far they move. Offsets that are alike everywhere are scored `anywhere`: on tokens drawn at random.
        """
        sizes = offsets.norm(dim=1)
        merit = torch.from_numpy(np.random.default_rng(self.seed).random(len(sizes))) * sizes if anywhere else sizes
        if len(texts := self.held_out.strongest(merit, N_TEXTS)) < MIN_TEXTS:
            return {"confirmed": False}
        kept, scored, groups = _tokens_to_score(merit, sorted(texts))
        some = self.held_out.only(kept)
        passes, h = self._passes(some, side), some.activations[side]
        before = passes.predict(scored, h)
        reference = before if towards == side else self._passes(some, towards).predict(scored)[:, self._common[towards]]
        vocabulary = slice(None) if towards == side else self._common[side]
        gap, like = divergence(reference, before[:, vocabulary]), F.normalize(torch.ones(h.shape[1]), dim=0)

        def effect_of(patch: Values) -> Float[np.ndarray, " scored"]:
            after = divergence(reference, passes.predict(scored, h + patch)[:, vocabulary])
            return (after if towards == side else gap - after).double().numpy()

        own, random = effect_of(offsets[kept]), list[np.ndarray]()
        effect, low, high = stats.mean_interval(own, groups)
        leads = low > 0 and effect > MIN_EFFECT
        while len(random) < (N_RANDOM if leads else _LEAST_RANDOM):
            draw = random_direction(Resid(self.layer), like, self.seed, N_RANDOM * stream + len(random))
            random.append(effect_of(sizes[kept, None] * draw))
            leads = leads and effect > random[-1].mean()
        return {
            "confirmed": bool(leads and stats.mean_interval(own - np.mean(random, 0), groups)[1] > 0),
            "effect": effect,
            "effect_low": low,
            "effect_high": high,
            "random": np.mean(random, 1).max(),
            "gap": np.nan if towards == side else float(gap.mean()),
        }

    def promoted(self, side: int, directions: Float[Tensor, "n width"]) -> list[list[str]]:
        """The tokens whose logits each direction raises most, straight through the last norm and the unembedding."""
        lm, tokens, found = self.lms[side], self.held_out.passages[0].tokens[side], []
        size = self.held_out.activations[side].norm(dim=1).median()
        for some in (F.normalize(directions) * size).split(_AT_ONCE // 2):
            both = torch.cat([some, -some])  # their difference is free of any bias
            passages = [Passage("", [tokens[:1]], [[0]])] * len(both)
            passes = Passes(lm, passages, 0, lm.shape.n_layers - 1, self.batch_tokens)
            up, down = passes.predict(torch.ones(len(both), dtype=torch.bool), both)[:, : len(lm.tokenizer)].chunk(2)
            found += (up - down).topk(_N_PROMOTED).indices.tolist()
        return [[lm.tokenizer.decode([i]) for i in ids if d.any()] for ids, d in zip(found, directions, strict=True)]

    def _passes(self, some: HeldOut, side: int) -> Passes:
        return Passes(self.lms[side], some.passages, side, self.layer, self.batch_tokens)

    @cached_property
    def _common(self) -> list[Tensor]:
        """Each model's ids of the tokens that both have. SentencePiece and byte-level BPE spell a space differently."""
        spelt = [{token.replace("▁", "Ġ"): i for token, i in lm.tokenizer.get_vocab().items()} for lm in self.lms]
        both = sorted(spelt[0].keys() & spelt[1].keys())
        ids = torch.tensor([[own[token] for token in both] for own in spelt], dtype=torch.long)
        return list(ids[:, (ids < torch.tensor([[lm.model.cfg.d_vocab] for lm in self.lms])).all(0)])


def _tokens_to_score(
    sizes: Float[Tensor, " sample"], texts: list[tuple[int, slice]]
) -> tuple[Bool[Tensor, " sample"], Bool[Tensor, " kept"], list[int]]:
    """The samples to run, those of them where the patch is largest in each text, and the text of each of these."""
    kept, scored = torch.zeros(2, len(sizes), dtype=torch.bool)
    groups = []
    for text, span in texts:
        top = sizes[span].argsort(descending=True, stable=True)[: min(_TOKENS_A_TEXT, int((sizes[span] > 0).sum()))]
        scored[span][top] = True
        kept[span][: int(top.max()) + 1] = True
        groups += [text] * len(top)
    return kept, scored[kept], groups
