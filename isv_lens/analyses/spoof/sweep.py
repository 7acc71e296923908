"""The passes behind spoof scores. A method that takes heads or a unit is a unit of work, and may run on a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.spoof.baseline import Baseline, measure_baselines
from isv_lens.analyses.spoof.gradient import (
    Answers,
    Reading,
    gradient_interval,
    margin_slopes,
    probe_weights,
    reading_slopes,
)
from isv_lens.analyses.spoof.head_response import BEHAVIOUR, NEAR_ZERO, HeadResponse, Method
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.score import Sample
from isv_lens.analyses.spoof.stability import Grids, steered_refits
from isv_lens.analyses.spoof.subsample import shuffled
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site, grid_index
from isv_lens.engine import BatchRunner
from isv_lens.engine.contrasts import n_common
from isv_lens.engine.routes import Residuals
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text

# A refit is compared with the fit on the same questions, so a few serve.
_STABILITY_QUESTIONS, _STEERED_QUESTIONS = 16, 4
_MOST_BLOCKS = 32
Columns = dict[str, Float[np.ndarray, " head"]]
Unit = tuple[Site, Float[np.ndarray, " alpha"], *tuple[Through, ...]]  # with the head's operator, unless it adds


@dataclass(frozen=True, eq=False)
class Sweep:
    lm: ModelAdapter
    vectors: Vectors
    texts: Sequence[Text]
    groups: Int[np.ndarray, " question"]  # numbered from 0; questions with one stem are not independent
    answers: Answers
    min_auc: float
    first_layer: int
    with_refits: bool
    batch_tokens: int | None
    progress: bool

    def blanks(self, heads: Sequence[Site]) -> list[HeadResponse]:
        return [self.blank(head, "gradient") for head in heads]

    @torch.inference_mode(False)
    def near_zero(self, unit: tuple[Sequence[Site], bool]) -> dict[str, np.ndarray]:
        """Each question's gradient for each head, and if the unit asks for it, their mean with its interval."""
        (heads, with_interval), baseline, blocks = unit, self._baselines[0], _blocks(self.groups)
        weights = [1 / baseline.deviation, *[probe_weights(baseline, blocks)] * with_interval]
        readings = [Reading(baseline, self.vectors.readers.mu, weight) for weight in weights]
        runner, mu = self._by_block(self.texts, self.groups), self.vectors.mu.expand(len(weights), -1, -1, -1)
        with progress_bar("Gradients", len(self.texts), self.progress) as bar:
            opening, rest = reading_slopes(runner, heads, mu, readings, bar.update, self._n_shared)
        # The opening's slope is known only for a whole block, and a question's is well predicted without it.
        gradients = {"gradients": _shared_out(rest[0], self.groups, self.groups).T}
        if not with_interval:
            return gradients
        scores, probes = (_shared_out(slopes, blocks, blocks) for slopes in opening + rest)
        low, high = gradient_interval(scores, probes, baseline, grid_index(heads)[0], blocks)
        return gradients | dict(zip(NEAR_ZERO, (scores.mean(0), low, high), strict=True))

    @torch.inference_mode(False)
    def behaviour(self, heads: Sequence[Site]) -> Columns:
        texts, weights, groups, row_groups = self.answers
        with progress_bar("Gradients of the answers", len(texts), self.progress) as bar:
            slopes = margin_slopes(self._by_block(texts, groups), heads, self.vectors.mu, weights, bar.update)
        blocks = _blocks(row_groups)
        margins = _shared_out(slopes, _blocks(groups), blocks)
        return dict(zip(BEHAVIOUR, stats.mean_interval(margins, blocks), strict=True))

    @torch.inference_mode(False)
    def refit_scores(self, heads: Sequence[Site]) -> Float[np.ndarray, "fit head"]:
        """The gradient score under the fit and then each refit, each with its own vectors, AUCs and deviations."""
        (mu, read), texts = self._fits, self._first_texts(_STABILITY_QUESTIONS)
        runner = BatchRunner(self.lm, texts, self.batch_tokens, gradients=True, start=self._start)
        readings = [Reading(base, fit, 1 / base.deviation) for base, fit in zip(self._baselines, read, strict=True)]
        with progress_bar("Refitting for stability", len(texts), self.progress) as bar:
            return reading_slopes(runner, heads, mu, readings, bar.update).sum(0).mean(1)

    def refit_scores_by_steering(
        self, unit: tuple[Site, Float[np.ndarray, " alpha"]], n_questions: int = _STEERED_QUESTIONS
    ) -> list[float]:
        """As `refit_scores`, for one head, from the fewest alphas that stand for the set."""
        (head, alphas), texts = unit, self._first_texts(n_questions)
        runner, rule = BatchRunner(self.lm, texts, self.batch_tokens, start=self._start), rules_for(alphas, False)[0]
        return list(steered_refits(runner, head, rule.weights, *self._fits, self._baselines))

    def blank(self, head: Site, method: Method) -> HeadResponse:
        baseline = self._baselines[0]
        left_out = sum(other.layer > head.layer for other in baseline.left_out)
        downstream = baseline.heads[baseline.after(head.layer)]
        return HeadResponse(head, float(self.vectors.auc[head]), method, downstream, left_out, n_steered=0)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self._runner, self.vectors, self._baselines[0], self.groups)

    @cached_property
    def _start(self) -> Residuals | None:
        """Nothing is steered below the first layer. So that part is run once, with every common prefix shared."""
        return BatchRunner(self.lm, [*self.texts, *self.answers.texts], self.batch_tokens).residuals(self.first_layer)

    @cached_property
    def _runner(self) -> BatchRunner:
        return BatchRunner(self.lm, self.texts, self.batch_tokens, start=self._start)

    @cached_property
    def _baselines(self) -> list[Baseline]:
        """The fit's and then any refit's, from the one unsteered pass."""
        readers, n = self.vectors.readers, None if self.with_refits else 1
        mu, auc = self._fits[1], torch.cat([readers.auc[None], readers.refit_auc])
        return measure_baselines(self._runner, mu[:n], auc[:n] >= self.min_auc, self.first_layer)

    @cached_property
    def _n_shared(self) -> int:
        """The length of the opening that all the questions have: the template's, and any system prompt."""
        return n_common(*(text.tokens for text in self.texts))

    @cached_property
    def _fits(self) -> tuple[Grids, Grids]:
        """The steered vectors and the readers, of the fit and then each refit."""
        mu, read = (torch.cat([side.mu[None], side.refit_mu]) for side in (self.vectors, self.vectors.readers))
        return mu, read

    def _first_texts(self, n: int) -> list[Text]:
        return [self.texts[i] for i in shuffled(self.texts)[:n]]

    def _by_block(self, texts: Sequence[Text], groups: Any) -> BatchRunner:
        """Only a block shares the opening: a shared token mixes its texts' slopes, which an interval needs apart."""
        marks = [
            [block if position < self._n_shared else group for position in range(len(text.tokens))]
            for text, group, block in zip(texts, map(int, groups), _blocks(groups).tolist(), strict=True)
        ]
        return BatchRunner(self.lm, texts, self.batch_tokens, gradients=True, marks=marks, start=self._start)


@dataclass(frozen=True, eq=False)
class Steered:
    """A sweep's steered passes, which follow its gradients."""

    sweep: Sweep
    method: Method
    gradients: Mapping[Site, Sequence[float]]  # of each question; a head without them is predicted by its mean

    def score(self, unit: Unit) -> HeadResponse:
        head, alphas, *through = unit
        blank = self.sweep.blank(head, self.method)
        if not blank.downstream:
            return blank
        gradients = np.array(self.gradients.get(head, np.zeros(len(self.sweep.texts))))
        return self.sweep.sample.score(blank, rules_for(alphas, self.method == "exact"), gradients, *through)


def _blocks(groups: stats.Groups) -> Int[np.ndarray, " item"]:
    """Whole groups, dealt out in turn. An interval over this many blocks is about as narrow as over all the groups."""
    return np.asarray(groups) % _MOST_BLOCKS


def _shared_out(
    slopes: Float[np.ndarray, "text head"], groups: stats.Groups, members: Int[np.ndarray, " member"]
) -> Float[np.ndarray, "member head"]:
    """Each group's sum, in equal parts for those of `members` that name it."""
    index = stats.group_index(members)
    return stats.group_sums(slopes, groups)[index] / np.bincount(index)[index, None]
