"""How steering one head moves the heads downstream of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from isv_lens.analyses.options import Method
from isv_lens.analyses.spoof.bounds import Bounds
from isv_lens.core.errors import InputError
from isv_lens.core.notebook import card
from isv_lens.core.sites import Head, Site, SiteLike, as_head
from isv_lens.core.theme import SMALL_ALPHA

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Verdict = Literal["inverted", "regular", "reverses", "uncertain", "undefined"]
# What goes beside a score that is not the paper's number, wherever it is shown.
CAVEATS = {"gradient": SMALL_ALPHA, "sign": "sign only: the size is rough"}
STABLE = 0.9  # the least stability of a head that is not marked
NEAR_ZERO = ("near_zero", "near_zero_low", "near_zero_high")
BEHAVIOUR = ("behaviour", "behaviour_low", "behaviour_high")


def sure_sign(low: float, high: float) -> int:
    """The sign of an interval, or 0 if it includes 0 or is missing."""
    return int(low > 0) - int(high < 0)


@dataclass(frozen=True, eq=False)
class Curves:
    """The inner-product response of each downstream head, at the alphas that were measured."""

    alphas: Float[np.ndarray, " alpha"]
    kappa: Float[np.ndarray, "alpha downstream"]  # Eq. 8
    gamma: Float[np.ndarray, " downstream"]  # Eq. 10
    auc: Float[np.ndarray, " downstream"]
    largest_x: Float[np.ndarray, "alpha downstream"]  # the largest |X| of any question that was steered on
    largest_s: Float[np.ndarray, " downstream"]  # the largest |S - mean(S)|
    variance_s: Float[np.ndarray, " downstream"]  # dividing by n, so that it cannot exceed largest_s squared
    n_questions: Int[np.ndarray, " alpha"]  # that were steered on; the others' shifts are predicted


@dataclass(frozen=True, eq=False, repr=False)
class HeadResponse:
    """One head's spoof score (Eq. 11), and what it is made of. An undefined number is NaN."""

    head: Site
    auc: float
    method: Method
    downstream: tuple[Site, ...]
    n_left_out: int  # downstream heads that vary by no more than rounding
    spoof: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    stability: float = math.nan
    curves: Curves | None = None  # the gradient gives only their sum, and a sign too few questions for them
    near_zero: float = math.nan  # the score in the limit of small alpha
    near_zero_low: float = math.nan
    near_zero_high: float = math.nan
    behaviour: float = math.nan  # the slope of the answers' likelihood margin at alpha 0, in nats a token
    behaviour_low: float = math.nan
    behaviour_high: float = math.nan
    n_steered: int | None = None  # questions
    n_passes: int = 0  # alphas

    @classmethod
    def from_plain(cls, head: Site, values: Mapping[str, Any]) -> "HeadResponse":
        """From the fields as the cache or a file gives them back: pairs for heads, and a dict for the curves."""
        curves = values["curves"] and Curves(**{name: np.array(array) for name, array in values["curves"].items()})
        downstream = tuple(Head(*pair) for pair in values["downstream"])
        return cls(**{**values, "head": head, "downstream": downstream, "curves": curves})

    @property
    def verdict(self) -> Verdict:
        if not self.downstream:
            return "undefined"
        sign = sure_sign(self.ci_low, self.ci_high)
        if sign * sure_sign(self.near_zero_low, self.near_zero_high) < 0:
            return "reverses"
        return "inverted" if sign < 0 else "regular" if sign > 0 else "uncertain"

    @property
    def agreement(self) -> float:
        """The share of downstream heads whose Gamma has the score's sign."""
        return float(np.mean(np.sign(self.curves.gamma) == np.sign(self.spoof))) if self.curves else math.nan

    def kappa(self, downstream: SiteLike, alpha: float) -> float:
        """The inner-product response (Eq. 8)."""
        return float(self._curves.kappa[self._row(alpha), self._column(downstream)])

    def gamma(self, downstream: SiteLike) -> float:
        """The representation response (Eq. 10)."""
        return float(self._curves.gamma[self._column(downstream)])

    def plug_in_bounds(self, downstream: SiteLike, alpha: float) -> Bounds:
        """Theorem 4.3's three bounds as the questions steered on at `alpha` show them. Others may exceed them."""
        curves, column = self._curves, self._column(downstream)
        b_x = curves.largest_x[self._row(alpha), column]
        return Bounds(float(b_x), float(curves.largest_s[column]), float(curves.variance_s[column]), plug_in=True)

    def to_frame(self) -> pd.DataFrame:
        """A row for each downstream head and measured alpha. `n_questions` were steered on at that alpha."""
        curves = self._curves
        heads = pd.DataFrame(self.downstream).assign(auc=curves.auc, gamma=curves.gamma)
        frame = heads.merge(pd.DataFrame({"alpha": curves.alphas}), how="cross")
        return frame.assign(kappa=curves.kappa.T.ravel(), n_questions=np.tile(curves.n_questions, len(heads)))

    def plot(self) -> "Figure":
        """The response curves, and Gamma against downstream AUC (Fig. 3)."""
        from isv_lens.analyses.spoof.plots import response_figure

        return response_figure(self.to_frame(), self.summary)

    @property
    def summary(self) -> str:
        score = f", spoof score {self.spoof:+.3g} [{self.ci_low:+.3g}, {self.ci_high:+.3g}]"
        method = f" ({CAVEATS[self.method]})" if self.method in CAVEATS else ""
        score += f", but {self.near_zero:+.3g} near alpha 0" if self.verdict == "reverses" else ""
        return f"{self.head.title}: {self.verdict}{score + method if self.downstream else ''}"

    def _repr_html_(self) -> str:
        heads = self.to_frame()[["layer", "head", "auc", "gamma"]].drop_duplicates() if self.curves else None
        return card(f"{self.summary}; {len(self.downstream)} downstream heads", heads)

    def __repr__(self) -> str:
        return f"HeadResponse({self.summary}; AUC {self.auc:.3f})"

    @property
    def _curves(self) -> Curves:
        if self.curves is None:
            reason = f"the {self.method} method gives none" if self.downstream else "it has no downstream head"
            raise InputError(f"{self.head.title} has no response curves: {reason}.")
        return self.curves

    def _row(self, alpha: float) -> int:
        (rows,) = np.nonzero(np.isclose(self._curves.alphas, alpha, rtol=1e-3))
        if not len(rows):
            measured = ", ".join(f"{value:.4g}" for value in self._curves.alphas)
            raise InputError(f"alpha {alpha:g} was not measured, only {measured}. method='exact' measures all.")
        return int(rows[np.abs(self._curves.alphas[rows] - alpha).argmin()])

    def _column(self, downstream: SiteLike) -> int:
        head = as_head(downstream)
        if head not in self.downstream:
            raise InputError(f"Head {head} is not among the downstream heads of {self.head}.")
        return self.downstream.index(head)
