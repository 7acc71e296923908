"""One head's spoof score, from steered passes.

X(q)  = <z(q; alpha mu_up) - z(q), mu_down>,   S(q) = <z(q), mu_down>     Eq. 6
kappa = mean(X) / sd(S)                                                   Eq. 8
Gamma = Cov(alpha, kappa) / Var(alpha)                                    Eq. 10
spoof = the mean of Gamma over the downstream heads                       Eq. 11
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.analyses.spoof.head_response import Curves, HeadResponse
from isv_lens.analyses.spoof.quadrature import Rule, settled
from isv_lens.analyses.spoof.subsample import Subsample, rounds
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.sites import grid_index
from isv_lens.engine import BatchRunner

_ALPHAS_AT_ONCE = 32  # bounds the per-question values in memory, however many alphas there are


def inner_product_response(
    x: Float[np.ndarray, "alpha question head"], deviation: Float[np.ndarray, " head"]
) -> Float[np.ndarray, "alpha head"]:
    """kappa (Eq. 8)."""
    return x.mean(1) / deviation


def representation_response(
    mean_shift: Float[np.ndarray, "*replicate head"], deviation: Float[np.ndarray, "*replicate head"]
) -> Float[np.ndarray, "*replicate head"]:
    """Gamma (Eq. 10), from the mean over questions of X's slope in alpha: slope and mean are both linear."""
    return mean_shift / deviation


def spoof_score(gamma: Float[np.ndarray, "*replicate head"]) -> Float[np.ndarray, "*replicate"]:
    """Eq. 11."""
    return gamma.mean(-1)


def spoof_interval(
    slopes: Float[np.ndarray, "question head"],
    deviation: Float[np.ndarray, " head"],
    deviations_without: Float[np.ndarray, "group head"],
    groups: stats.Groups,
) -> tuple[float, float]:
    """By the jackknife, because 1 / sd(S) is biased upwards: a mean over heads keeps that bias and loses the noise."""
    spoof = spoof_score(representation_response(slopes.mean(0, keepdims=True), deviation))
    left_out = spoof_score(representation_response(stats.means_without(slopes, groups), deviations_without))
    low, high = stats.scaled_interval(spoof, left_out[:, None], (deviation / deviations_without).mean(1, keepdims=True))
    return low.item(), high.item()


@dataclass(frozen=True, eq=False)
class Sample:
    """The questions and their unsteered reading, which all heads share."""

    runner: BatchRunner
    vectors: Vectors
    baseline: Baseline
    groups: stats.Groups

    def score(self, blank: HeadResponse, rules: Sequence[Rule]) -> HeadResponse:
        """Apply ever finer `rules` until one settles the score. The last rule is exact."""
        columns = self.baseline.after(blank.head.layer)
        s, deviation = self.baseline.s[:, columns], self.baseline.deviation[columns]
        readout = self.vectors.readers.readout(blank.downstream)
        # Each rule's slope of X is a running sum, so X itself is dropped as soon as it is measured.
        slopes = np.zeros((len(rules), *s.shape))
        kappa, largest_x = {0.0: np.zeros(s.shape[1])}, {0.0: np.zeros(s.shape[1])}
        for rule, slope in zip(rules, slopes, strict=True):
            new = [alpha for alpha in rule.weights if alpha not in kappa]
            for alphas in (new[i : i + _ALPHAS_AT_ONCE] for i in range(0, len(new), _ALPHAS_AT_ONCE)):
                steerings = [[self.vectors.intervention(blank.head, alpha)] for alpha in alphas]
                x = self.runner.read(readout, steerings).numpy() - s
                slopes += np.einsum("ra,aqh->rqh", [[r.weights.get(a, 0) for a in alphas] for r in rules], x)
                kappa |= zip(alphas, inner_product_response(x, deviation), strict=True)
                largest_x |= zip(alphas, np.abs(x).max(1), strict=True)
            gamma = representation_response(slope.mean(0), deviation)
            spoof, error = float(spoof_score(gamma)), rule.error(kappa)
            low, high = spoof_interval(slope, deviation, self._deviations_without[:, columns], self.groups)
            if settled(spoof, error, low, high):
                break
        measured = sorted(kappa)
        curves = Curves(
            alphas=np.array(measured),
            kappa=np.stack([kappa[alpha] for alpha in measured]),
            gamma=gamma,
            auc=self.vectors.readers.auc[grid_index(blank.downstream)].numpy(),
            largest_x=np.stack([largest_x[alpha] for alpha in measured]),
            largest_s=np.abs(s - s.mean(0)).max(0),
            variance_s=s.var(0),
        )
        counts = {"n_steered": len(s), "n_passes": len(measured) - 1}
        return replace(blank, spoof=spoof, ci_low=low - error, ci_high=high + error, curves=curves, **counts)

    def sign(self, blank: HeadResponse, rules: Sequence[Rule]) -> HeadResponse:
        """Add questions or alphas, whichever leaves more doubt, until the sign is sure."""
        columns = self.baseline.after(blank.head.layer)
        s, deviation = self.baseline.s[:, columns], self.baseline.deviation[columns]
        readout = self.vectors.readers.readout(blank.downstream)
        slopes, sums = np.zeros((len(rules), *s.shape)), defaultdict[float, Any](float)
        done, level, n_parts = defaultdict[int, set[float]](set), 0, 1
        while True:
            for part, (members, runner) in enumerate(self._parts[:n_parts]):
                new = [alpha for alpha in rules[level].weights if alpha not in done[part]]
                for alphas in (new[i : i + _ALPHAS_AT_ONCE] for i in range(0, len(new), _ALPHAS_AT_ONCE)):
                    steerings = [[self.vectors.intervention(blank.head, alpha)] for alpha in alphas]
                    x = runner.read(readout, steerings).numpy() - s[members]
                    weights = [[rule.weights.get(alpha, 0) for alpha in alphas] for rule in rules]
                    slopes[:, members] += np.einsum("ra,aqh->rqh", weights, x)
                    for alpha, values in zip(alphas, x, strict=True):
                        sums[alpha] += values.sum(0)
                done[part].update(new)
            sample = Subsample(np.ones((len(s), 1)), np.concatenate([members for members, _ in self._parts[:n_parts]]))
            slope = sample.completed(slopes[level])
            scores = spoof_score(representation_response(slope, deviation))
            error = rules[level].error({a: total / len(sample.members) / deviation for a, total in sums.items()})
            spoof, doubt = float(scores.mean()), sample.error(scores, 0.999)
            if np.hypot(3 * error, doubt) <= abs(spoof):
                break
            if doubt > 3 * error or level == len(rules) - 1:
                n_parts += 1
            else:
                level += 1
        low, high = spoof_interval(slope, deviation, self._deviations_without[:, columns], self.groups)
        error += sample.error(scores, 0.95)
        counts = {"n_steered": len(sample.members), "n_passes": len(sums)}
        return replace(blank, spoof=spoof, ci_low=low - error, ci_high=high + error, **counts)

    @cached_property
    def _parts(self) -> list[tuple[np.ndarray, BatchRunner]]:
        return [(members, self.runner.part(members.tolist())) for members in rounds(self.runner.texts)]

    @cached_property
    def _deviations_without(self) -> Float[np.ndarray, "group head"]:
        return self.baseline.deviations_without(self.groups)
