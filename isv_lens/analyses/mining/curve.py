"""One vector's score against alpha, and the statistics of Def. 4.1 over its non-degraded alphas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import rankdata

from isv_lens.analyses.mining.config import MIN_ALPHAS
from isv_lens.core import stats

_FLAT = 1e-6  # a curve whose whole range is below this is rounding noise


@dataclass(frozen=True, eq=False)
class Curve:
    alphas: Float[np.ndarray, " alpha"]  # sorted, with 0
    values: Float[np.ndarray, "alpha question"]  # NaN for a degraded answer: mining has no goal to adjust towards
    degraded: Bool[np.ndarray, " alpha"]
    skipped: tuple[float, ...] = ()  # alphas of the grid that were not measured

    @property
    def n_questions(self) -> int:
        return self.values.shape[1]

    @cached_property
    def scores(self) -> Float[np.ndarray, " alpha"]:
        return np.ma.masked_invalid(self.values).mean(1).filled(np.nan)

    def band(self, stems: Sequence[str]) -> tuple[Float[np.ndarray, " alpha"], Float[np.ndarray, " alpha"]]:
        """Around each score, the 95% interval of its change from alpha 0, paired by question."""
        change, low, high = stats.mean_interval((self.values - self.values[self.alphas == 0]).T, stems)
        return self.scores + low - change, self.scores + high - change

    @cached_property
    def kept(self) -> Bool[np.ndarray, " alpha"]:
        return ~self.degraded & np.isfinite(self.scores)

    @cached_property
    def measurable(self) -> bool:
        alphas = self.grid
        return len(alphas) >= MIN_ALPHAS and alphas[0] < 0 < alphas[-1] and np.ptp(self.scores[self.kept]) > _FLAT

    @cached_property
    def grid(self) -> Float[np.ndarray, " grid"]:
        """The alphas that are kept, and the skipped ones between them, which are taken to be sound too."""
        return self._filled(self.alphas[self.kept])

    @property
    def whole(self) -> bool:
        return len(self.grid) == self.kept.sum()

    @cached_property
    def statistics(self) -> dict[str, float]:
        """s_mono, s_isv and s_rsv (Eq. 5), and the shares of questions whose own slope is up and down."""
        if not self.measurable:
            return dict.fromkeys(("s_mono", "s_isv", "s_rsv", "share_up", "share_down"), math.nan)
        slopes = np.array([*map(self._slope, self.values[self.kept].T)])
        return {
            **{name: value.item() for name, value in self.statistics_of(self.scores[None, self.kept]).items()},
            "share_up": float(np.mean(slopes > 1e-12)),
            "share_down": float(np.mean(slopes < -1e-12)),
        }

    def statistics_of(self, scores: Float[np.ndarray, "draw kept"]) -> dict[str, Float[np.ndarray, " draw"]]:
        """Skipped alphas are interpolated, so that Spearman weighs each part of the range as the whole grid does."""
        alphas = self.alphas[self.kept]
        below, above = scores[:, alphas <= 0], scores[:, alphas >= 0]
        ranks = rankdata([np.interp(self.grid, alphas, draw) for draw in scores], axis=1) - (len(self.grid) + 1) / 2
        in_order = np.arange(len(self.grid)) - (len(self.grid) - 1) / 2
        norms = np.sqrt((ranks**2).sum(1) * (in_order**2).sum())
        return {
            "s_mono": ranks @ in_order / np.where(norms > 0, norms, 1),
            "s_isv": below.max(1) - above.min(1),
            "s_rsv": above.max(1) - below.min(1),
        }

    @property
    def effect(self) -> float:
        """The effect in the direction in which the curve runs."""
        return self.statistics["s_isv" if self.statistics["s_mono"] < 0 else "s_rsv"]

    def kind(self, min_mono: float, min_effect: float) -> str:
        """Def. 4.1, for a vector that is discriminative."""
        mono = self.statistics["s_mono"]
        if not (abs(mono) >= min_mono and self.effect >= min_effect):
            return "neither"
        return "isv" if mono < 0 else "rsv"

    def side(self, sign: int) -> list[float]:
        """The alphas of one sign that are left, from 0 outwards."""
        return sorted((alpha for alpha in self.grid.tolist() if alpha * sign > 0), key=abs)

    def cut_from(self, alpha: float) -> "Curve":
        """With `alpha`, and all beyond it on its side, marked degraded."""
        return replace(self, degraded=self.degraded | (self.alphas / alpha >= 1))

    def _filled(self, alphas: Float[np.ndarray, " alpha"]) -> Float[np.ndarray, " grid"]:
        return np.union1d(alphas, [a for a in self.skipped if alphas.min(initial=0) < a < alphas.max(initial=0)])

    def _slope(self, values: Float[np.ndarray, " kept"]) -> float:
        """Of one question's score, with the skipped alphas interpolated."""
        if (known := np.isfinite(values)).sum() < 2:
            return 0.0
        alphas = self.alphas[self.kept][known]
        return float(stats.slope_weights(grid := self._filled(alphas)) @ np.interp(grid, alphas, values[known]))
