"""The mean over all the questions of something that was measured on some of them, and how far off it may be."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from isv_lens.core.cache import digest
from isv_lens.models.chat import Text

_FIRST = 8
_GROWTH = 1.5


def rounds(texts: Sequence[Text]) -> list[Int[np.ndarray, " member"]]:
    """The questions that each round adds. They are shuffled by their tokens, so their given order does not matter."""
    order = np.argsort([digest(text.tokens) for text in texts], kind="stable")
    ends = [0, _FIRST]
    while ends[-1] < len(texts):
        ends.append(int(ends[-1] * _GROWTH))
    return [order[start:end] for start, end in pairwise(ends)]


@dataclass(frozen=True, eq=False)
class Subsample:
    """The regression estimator: fit on the measured questions, and predict the others."""

    predictors: Float[np.ndarray, "question predictor"]  # the first is a constant
    members: Int[np.ndarray, " member"]

    @property
    def is_whole(self) -> bool:
        return len(self.members) == len(self.predictors)

    def completed(self, values: Float[np.ndarray, "question column"]) -> Float[np.ndarray, "question column"]:
        """`values`, with predictions for the questions that were not measured."""
        completed = self.predictors @ (self._fit @ values[self.members])
        completed[self.members] = values[self.members]
        return completed

    def error(self, values: Float[np.ndarray, " question"], confidence: float) -> float:
        """How far the mean of the completed values may lie from that of measuring them all."""
        if self.is_whole:
            return 0.0
        (n, k), m = self.predictors.shape, len(self.members)
        residuals = values[self.members] - self.predictors[self.members] @ (self._fit @ values[self.members])
        weights = self.predictors.mean(0) @ self._fit
        variance = residuals @ residuals / (m - k) * (weights @ weights - 1 / n)
        return float(stdtrit(m - k, (1 + confidence) / 2) * np.sqrt(variance))

    @cached_property
    def _fit(self) -> Float[np.ndarray, "predictor member"]:
        return np.linalg.pinv(self.predictors[self.members])
