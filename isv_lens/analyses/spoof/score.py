"""One head's spoof score, from steered passes.

X(q)  = <z(q; alpha mu_up) - z(q), mu_down>,   S(q) = <z(q), mu_down>     Eq. 6
kappa = mean(X) / sd(S)                                                   Eq. 8
Gamma = Cov(alpha, kappa) / Var(alpha)                                    Eq. 10
spoof = the mean of Gamma over the downstream heads                       Eq. 11
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.analyses.spoof.cells import Cells, read_cells
from isv_lens.analyses.spoof.head_response import Curves, HeadResponse
from isv_lens.analyses.spoof.quadrature import Rule
from isv_lens.analyses.spoof.refining import settle
from isv_lens.analyses.spoof.subsample import Members, Shifts, shuffled
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.sites import grid_index
from isv_lens.engine import BatchRunner


def inner_product_response(
    mean_shift: Float[np.ndarray, "*alpha head"], deviation: Float[np.ndarray, " head"]
) -> Float[np.ndarray, "*alpha head"]:
    """kappa (Eq. 8), from the mean of X over the questions."""
    return mean_shift / deviation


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

    def score(
        self,
        blank: HeadResponse,
        rules: Sequence[Rule],
        gradients: Float[np.ndarray, " question"],
        through: Through | None = None,
    ) -> HeadResponse:
        """Steer until the score is settled. `gradients` predict the questions that are left out."""
        columns = self.baseline.after(blank.head.layer)
        s, deviation = self.baseline.s[:, columns], self.baseline.deviation[columns]
        readout = self.vectors.readers.readout(blank.downstream)
        # An operator may act at alpha 0 too. Measuring X from there changes no slope, and keeps kappa(0) at 0.
        start = self.runner.read(readout, [[through.intervention(blank.head, 0)]])[0].numpy() if through else s

        def measure(cells: Cells) -> Iterator[tuple[float, Members, Float[np.ndarray, "member head"]]]:
            for alpha, members, steered in read_cells(self.runner, through or self.vectors, blank.head, readout, cells):
                yield alpha, members, steered - start[members]

        def interval(slopes: Float[np.ndarray, "question head"]) -> tuple[float, float, float]:
            spoof = float(spoof_score(representation_response(slopes.mean(0), deviation)))
            return spoof, *spoof_interval(slopes, deviation, self._deviations_without[:, columns], self.groups)

        shifts = Shifts(rules, deviation, gradients)
        estimate, spoof, low, high = settle(shifts, rules, self._order, blank.method, measure, interval)
        steered = {alpha: shifts.measured(alpha) for alpha in estimate.shifts}
        n_steered = len(set().union(*steered.values()))
        response = replace(blank, spoof=spoof, ci_low=low, ci_high=high, n_steered=n_steered, n_passes=len(steered))
        if blank.method == "sign":
            return response
        alphas, none = sorted([0.0, *steered]), np.zeros_like(deviation)
        curves = Curves(
            alphas=np.array(alphas),
            kappa=inner_product_response(np.stack([estimate.shifts.get(alpha, none) for alpha in alphas]), deviation),
            gamma=representation_response(estimate.slopes.mean(0), deviation),
            auc=self.vectors.readers.auc[grid_index(blank.downstream)].numpy(),
            largest_x=np.stack([shifts.largest.get(alpha, none) for alpha in alphas]),
            largest_s=np.abs(s - s.mean(0)).max(0),
            variance_s=s.var(0),
            n_questions=np.array([len(steered.get(alpha, s)) for alpha in alphas]),
        )
        return replace(response, curves=curves)

    @cached_property
    def _order(self) -> Members:
        return shuffled(self.runner.texts)

    @cached_property
    def _deviations_without(self) -> Float[np.ndarray, "group head"]:
        return self.baseline.deviations_without(self.groups)
