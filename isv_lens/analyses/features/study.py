"""A plan with its models loaded: how they are read, and where the work is kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from isv_lens.analyses.features.basis import Activations
from isv_lens.analyses.features.passages import Passage
from isv_lens.analyses.features.passes import HeldOut, Passes, Values, read_around_mlp
from isv_lens.analyses.features.patching import Patching
from isv_lens.analyses.features.planning import Plan
from isv_lens.analyses.features.texts import OwnAnswers, Texts
from isv_lens.core.cache import Cache, Store
from isv_lens.models.adapter import ModelAdapter


@dataclass(frozen=True, eq=False)
class Study:
    plan: Plan
    lms: Sequence[ModelAdapter]
    memo: Store | None
    folder: Path | None  # for dictionaries in training

    @property
    def device(self) -> torch.device:
        return self.lms[0].device

    @cached_property
    def on_models(self) -> Cache:
        settings, keys = self.plan.settings, [lm.cache_key for lm in self.lms]
        return Cache.of(self.memo).within(features=keys, options=(settings.seed, settings.template_args))

    @cached_property
    def on_texts(self) -> Cache:
        """For work that depends on the activations."""
        names = {"layer", "tokens", "texts_hash", "context"}
        return self.on_models.within(texts=self.plan.settings.model_dump(include=names), hybrid=self._is_hybrid)

    @cached_property
    def texts(self) -> Texts:
        plan, settings = self.plan, self.plan.settings
        return plan.given or OwnAnswers(
            self.lms,
            plan.tokenization,
            self.on_models,
            settings.tokens,
            settings.seed,
            plan.batch_tokens,
            plan.progress,
        )

    @cached_property
    def held_out(self) -> HeldOut:
        passages = self.texts.held_out()
        return HeldOut.of(passages, self.read(passages))

    @property
    def first_activations(self) -> Values:
        """The first model's own on the held-out text, which a transcoder does not otherwise read."""
        if not self._is_hybrid:
            return self.held_out.activations[0]
        return self.passes(self.lms[0], self.held_out.passages, 0).read(["resid"])[0]

    @cached_property
    def patching(self) -> Patching:
        lms, settings = [self.lms[1]] * 2 if self._is_hybrid else self.lms, self.plan.settings
        return Patching(lms, self.held_out, settings.layer, settings.seed, self.plan.batch_tokens)

    def passes(self, lm: ModelAdapter, passages: Sequence[Passage], side: int) -> Passes:
        return Passes(lm, passages, side, self.plan.settings.layer, self.plan.batch_tokens)

    def read(self, passages: Sequence[Passage]) -> Activations:
        each = [self.passes(lm, passages, side) for side, lm in enumerate(self.lms)]
        return read_around_mlp(*each) if self._is_hybrid else [passes.read(["resid"])[0] for passes in each]

    @property
    def _is_hybrid(self) -> bool:
        """A transcoder compares the other model with itself, given the first model's MLP in this one layer."""
        return self.plan.settings.method == "transcoder"
