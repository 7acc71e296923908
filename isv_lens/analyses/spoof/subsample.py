"""X's mean over all the questions, from steering on some of them, and how far off that may be.

Each alpha is measured on a sample of the questions, and a straight line in their gradients predicts the rest. Each
pair of alphas has a sample of its own, so that the pairs' errors partly cancel in the slope.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from isv_lens.analyses.spoof.quadrature import Rule, Weights
from isv_lens.core.cache import digest
from isv_lens.models.chat import Text

Members = Int[np.ndarray, " member"]  # indices of questions
PILOT = 8  # the fewest questions on which a line is fitted, or alphas are compared
_LEAST_F = 5  # the gradient is used where its F statistic says that it helps


def shuffled(texts: Sequence[Text]) -> Members:
    """An order that depends only on the tokens, so that how the questions were listed changes nothing."""
    return np.argsort([digest(text.tokens) for text in texts], kind="stable")


def pairs_of(weights: Weights) -> dict[float, Weights]:
    """The weights, split by the size of their alphas. In an asymmetric set, a pair may lack a side."""
    pairs: dict[float, Weights] = {}
    for alpha, weight in weights.items():
        pairs.setdefault(abs(alpha), {})[alpha] = weight
    return dict(sorted(pairs.items()))


class Noise(NamedTuple):
    """The standard error that comes of not steering on every question."""

    error: float = 0.0
    freedom: float = 1.0

    def bound(self, confidence: float) -> float:
        return float(self.error * stdtrit(self.freedom, (1 + confidence) / 2))


class Estimate(NamedTuple):
    slopes: Float[np.ndarray, "question head"]  # of X in alpha, with predictions where it was not measured
    shifts: dict[float, Float[np.ndarray, " head"]]  # the mean of X, by alpha
    bias: float  # a cautious estimate of the rule's error
    noise: Noise  # of the spoof score
    spreads: dict[float, float]  # of a question's part in the score, around its prediction, by the size of alpha


class Shifts:
    """What has been measured of one head's X. It is kept as running sums, so many alphas take little memory."""

    def __init__(
        self, rules: Sequence[Rule], deviation: Float[np.ndarray, " head"], gradients: Float[np.ndarray, " question"]
    ) -> None:
        self._rules, self._deviation, self.n = rules, deviation, len(gradients)
        self._design = np.c_[np.ones(self.n), (gradients - gradients.mean()) / (gradients.std() or 1)]
        self._slopes = np.zeros((len(rules), self.n, len(deviation)))
        self._moments: dict[float, Float[np.ndarray, "2 head"]] = {}
        self._scores: dict[float, Float[np.ndarray, " question"]] = {}  # the mean of X / sd; NaN until measured
        self.largest: dict[float, Float[np.ndarray, " head"]] = {}

    def add(self, alpha: float, members: Members, x: Float[np.ndarray, "member head"]) -> None:
        for slopes, rule in zip(self._slopes, self._rules, strict=True):
            slopes[members] += rule.weights.get(alpha, 0) * x
        self._moments[alpha] = self._moments.get(alpha, 0) + self._design[members].T @ x
        self._scores.setdefault(alpha, np.full(self.n, np.nan))[members] = (x / self._deviation).mean(1)
        self.largest[alpha] = np.maximum(self.largest.get(alpha, 0), np.abs(x).max(0))

    def measured(self, alpha: float) -> Members:
        return np.flatnonzero(np.isfinite(self._scores.get(alpha, [])))

    def estimate(self, level: int) -> Estimate:
        """By one of the rules. Alphas that only an earlier rule used get their mean too."""
        slopes, shifts, rule = self._slopes[level].copy(), {}, self._rules[level]
        errors, freedoms, spreads = [], [], {}
        for size, pair in pairs_of({alpha: rule.weights.get(alpha, 0) for alpha in self._scores}).items():
            members = self.measured(min(pair))
            scores = np.sum([weight * self._scores[alpha][members] for alpha, weight in pair.items()], axis=0)
            design = self._predictors(members, scores)
            inverse = np.linalg.pinv(design[members].T @ design[members])
            for alpha, weight in pair.items():
                predicted = design @ (inverse @ self._moments[alpha][: len(inverse)])
                shifts[alpha] = predicted.mean(0)  # the residuals sum to zero
                predicted[members] = 0
                slopes += weight * predicted
            freedom = len(members) - len(inverse)
            spreads[size] = float(np.sqrt(_squared_error(design[members], scores) / freedom))
            if len(members) < self.n:
                # How much more or less each question counts than it would if all were measured.
                excess = np.full(self.n, -1 / self.n)
                excess[members] += design[members] @ inverse @ design.mean(0)
                freedoms.append(freedom)
                # In a one-sided set, the small alphas count against the slope, and so do their errors.
                sign = np.copysign(1, sum(alpha * weight for alpha, weight in pair.items()))
                errors.append(sign * excess * spreads[size])
        bias = rule.error({alpha: shift / self._deviation for alpha, shift in shifts.items()})
        return Estimate(slopes, shifts, bias, _noise(np.array(errors), np.array(freedoms)), spreads)

    def _predictors(self, members: Members, scores: Float[np.ndarray, " member"]) -> Float[np.ndarray, "question k"]:
        """A constant, and the gradients where they help. Otherwise a slope fitted on noise would add to the error."""
        if not PILOT <= len(members) < self.n:
            return self._design[:, :1]
        flat, sloped = (_squared_error(self._design[members, :k], scores) for k in (1, 2))
        return self._design[:, : 1 + ((flat - sloped) * (len(members) - 2) > _LEAST_F * sloped)]


def _squared_error(design: Float[np.ndarray, "member k"], values: Float[np.ndarray, " member"]) -> float:
    return float(np.square(values - design @ np.linalg.lstsq(design, values)[0]).sum())


def _noise(errors: Float[np.ndarray, "pair question"], freedoms: Int[np.ndarray, " pair"]) -> Noise:
    """Pairs that share questions are taken to err alike on them, which is the worst case."""
    if not errors.any():
        return Noise()
    errors, freedoms = errors[errors.any(1)], freedoms[errors.any(1)]
    covariance = np.maximum(errors @ errors.T, 0)
    # Satterthwaite's degrees of freedom, for variances that are as much alike as the errors are.
    shares, alike = covariance.sum(1) / np.sqrt(freedoms), covariance / np.outer(*[np.sqrt(covariance.diagonal())] * 2)
    return Noise(float(np.sqrt(covariance.sum())), float(covariance.sum() ** 2 / (shares @ alike @ shares)))
