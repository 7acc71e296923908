"""The passes behind spoof scores. Each public method is a unit of work, and may run on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float

from isv_lens.analyses.spoof.baseline import Baseline, measure_baselines
from isv_lens.analyses.spoof.gradient import gradient_scores
from isv_lens.analyses.spoof.head_response import HeadResponse, Method
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.score import Sample
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text

_STABILITY_QUESTIONS = 64


@dataclass(frozen=True, eq=False)
class Sweep:
    lm: ModelAdapter
    vectors: Vectors
    texts: Sequence[Text]
    counts: Float[np.ndarray, "replicate question"]
    min_auc: float
    method: Method
    first_layer: int
    batch_tokens: int | None
    progress: bool

    def by_steering(self, unit: tuple[Site, Float[np.ndarray, " alpha"]]) -> HeadResponse:
        head, alphas = unit
        blank = self._blank(head, self._sample.baseline)
        return self._sample.score(blank, rules_for(alphas, self.method == "exact")) if blank.downstream else blank

    @torch.inference_mode(False)
    def by_gradient(self, heads: Sequence[Site]) -> list[HeadResponse]:
        baseline, vectors = self._baseline(BatchRunner(self.lm, self.texts, self.batch_tokens)), self.vectors
        # An interval needs each question's own slope, which a shared prefix would mix with the others'.
        runner = BatchRunner(self.lm, self.texts, self.batch_tokens, gradients=True, share_prefixes=False)
        with progress_bar("Differentiating", len(self.texts), self.progress) as bar:
            (scores,) = gradient_scores(
                runner, vectors.mu[None], vectors.readers.mu[None], [baseline], heads, bar.update
            )
        replicates = stats.resampled_mean(scores, self.counts)
        responses = []
        for head, spoof, own in zip(heads, scores.mean(0).tolist(), replicates.T, strict=True):
            low, high = stats.interval(own)
            responses.append(replace(self._blank(head, baseline), spoof=spoof, ci_low=low, ci_high=high))
        return responses

    @torch.inference_mode(False)
    def refit_scores(self, heads: Sequence[Site]) -> Float[np.ndarray, "fit head"]:
        """The gradient score under the fit and then each refit, each with its own vectors, AUCs and deviations."""
        readers = self.vectors.readers
        mu, read = (torch.cat([own.mu[None], own.refit_mu]) for own in (self.vectors, readers))
        auc = torch.cat([readers.auc[None], readers.refit_auc])
        texts = sorted(self.texts, key=hash)[:_STABILITY_QUESTIONS]  # a fair sample, whatever their order
        runner = BatchRunner(self.lm, texts, self.batch_tokens, gradients=True)
        baselines = measure_baselines(runner, read, auc >= self.min_auc, self.first_layer)
        with progress_bar("Refitting for stability", len(texts), self.progress) as bar:
            return gradient_scores(runner, mu, read, baselines, heads, bar.update).mean(1)

    @cached_property
    def _sample(self) -> Sample:
        runner = BatchRunner(self.lm, self.texts, self.batch_tokens)
        return Sample(runner, self.vectors, self._baseline(runner), self.counts)

    def _baseline(self, runner: BatchRunner) -> Baseline:
        readers = self.vectors.readers
        return measure_baselines(runner, readers.mu[None], readers.auc[None] >= self.min_auc, self.first_layer)[0]

    def _blank(self, head: Site, baseline: Baseline) -> HeadResponse:
        left_out = sum(other.layer > head.layer for other in baseline.left_out)
        downstream = baseline.heads[baseline.after(head.layer)]
        return HeadResponse(head, float(self.vectors.auc[head]), self.method, downstream, left_out)
