"""The passes behind spoof scores. Each public method is a unit of work, and may run on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int

from isv_lens.analyses.spoof.baseline import measure_baselines
from isv_lens.analyses.spoof.gradient import Answers, Reading, alpha_slopes, gradient_interval, probe_weights
from isv_lens.analyses.spoof.head_response import BEHAVIOUR, NEAR_ZERO, HeadResponse, Method
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.score import Sample
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site, grid_index
from isv_lens.engine import BatchRunner
from isv_lens.engine.routes import Residuals
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text

_STABILITY_QUESTIONS = 64


@dataclass(frozen=True, eq=False)
class Sweep:
    lm: ModelAdapter
    vectors: Vectors
    texts: Sequence[Text]
    groups: Int[np.ndarray, " question"]  # numbered from 0; questions with one stem are not independent
    answers: Answers
    min_auc: float
    method: Method
    first_layer: int
    batch_tokens: int | None
    progress: bool

    def by_steering(self, unit: tuple[Site, Float[np.ndarray, " alpha"]]) -> HeadResponse:
        head, alphas = unit
        blank = self._blank(head, self.method)
        score = self._sample.sign if self.method == "sign" else self._sample.score
        return score(blank, rules_for(alphas, self.method == "exact")) if blank.downstream else blank

    @torch.inference_mode(False)
    def by_gradient(self, heads: Sequence[Site]) -> list[HeadResponse]:
        """The score in the limit of small alpha, and the behaviour if there are answers."""
        baseline, answers, mu = self._sample.baseline, self.answers, self.vectors.mu
        texts, text_groups = [*self.texts, *answers.texts], [*self.groups.tolist(), *answers.groups]
        # An interval needs each group's own slope, which a prefix shared with the others would mix with theirs.
        marks = [[group] * len(text.tokens) for text, group in zip(texts, text_groups, strict=True)]
        runner = BatchRunner(self.lm, texts, self.batch_tokens, gradients=True, marks=marks, start=self._start)
        weights = 1 / baseline.deviation, probe_weights(baseline, self.groups)
        readings = [Reading(baseline, self.vectors.readers.mu, weight) for weight in weights]
        directions = mu.expand(len(readings) + bool(answers.texts), *mu.shape)
        with progress_bar("Differentiating", len(texts), self.progress) as bar:
            slopes = alpha_slopes(runner, heads, directions, readings, answers.weights, bar.update)

        def shared_out(slope: Float[np.ndarray, "text head"], groups: Sequence[int]) -> np.ndarray:
            """Each group's sum, in equal parts for its members in `groups`."""
            return stats.group_sums(slope, text_groups)[list(groups)] / np.bincount(groups)[list(groups), None]

        scores, probes = (shared_out(slope, self.groups.tolist()) for slope in slopes[:2])
        near_zero = scores.mean(0), *gradient_interval(scores, probes, baseline, grid_index(heads)[0], self.groups)
        columns = dict(zip(("spoof", "ci_low", "ci_high", *NEAR_ZERO), near_zero * 2, strict=True))
        if answers.texts:
            behaviour = stats.mean_interval(shared_out(slopes[2], answers.row_groups), answers.row_groups)
            columns |= zip(BEHAVIOUR, behaviour, strict=True)
        return [
            replace(self._blank(head, "gradient"), **{name: values[i].item() for name, values in columns.items()})
            for i, head in enumerate(heads)
        ]

    @torch.inference_mode(False)
    def refit_scores(self, heads: Sequence[Site]) -> Float[np.ndarray, "fit head"]:
        """The gradient score under the fit and then each refit, each with its own vectors, AUCs and deviations."""
        readers = self.vectors.readers
        mu, read = (torch.cat([side.mu[None], side.refit_mu]) for side in (self.vectors, readers))
        auc = torch.cat([readers.auc[None], readers.refit_auc])
        texts = sorted(self.texts, key=hash)[:_STABILITY_QUESTIONS]  # a fair sample, whatever their order
        runner = BatchRunner(self.lm, texts, self.batch_tokens, gradients=True, start=self._start)
        baselines = measure_baselines(runner, read, auc >= self.min_auc, self.first_layer)
        readings = [
            Reading(baseline, fit, 1 / baseline.deviation) for baseline, fit in zip(baselines, read, strict=True)
        ]
        with progress_bar("Refitting for stability", len(texts), self.progress) as bar:
            return alpha_slopes(runner, heads, mu, readings, (), bar.update).mean(1)

    @cached_property
    def _start(self) -> Residuals | None:
        """Nothing is steered below the first layer. So that part is run once, with every common prefix shared."""
        return BatchRunner(self.lm, [*self.texts, *self.answers.texts], self.batch_tokens).residuals(self.first_layer)

    @cached_property
    def _sample(self) -> Sample:
        runner = BatchRunner(self.lm, self.texts, self.batch_tokens, start=self._start)
        readers = self.vectors.readers
        (baseline,) = measure_baselines(runner, readers.mu[None], readers.auc[None] >= self.min_auc, self.first_layer)
        return Sample(runner, self.vectors, baseline, self.groups)

    def _blank(self, head: Site, method: Method) -> HeadResponse:
        baseline = self._sample.baseline
        left_out = sum(other.layer > head.layer for other in baseline.left_out)
        downstream = baseline.heads[baseline.after(head.layer)]
        return HeadResponse(head, float(self.vectors.auc[head]), method, downstream, left_out, n_steered=0)
