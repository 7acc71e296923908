"""Theorem 4.3: how many questions put one estimated kappa within epsilon of the true one.

    n >= max(4, 200 B_S^4 L / v0^2, C^2 L / epsilon^2),   L = ln(8 / delta),
    C = 2 B_X / sqrt(v0) + 10 sqrt(2) B_X B_S^2 / v0^(3/2)

The theorem bounds one inner-product response, not the spoof score.
"""

import math
from dataclasses import dataclass

from isv_lens.core.errors import InputError


@dataclass(frozen=True)
class Guarantee:
    """What `n` questions promise about one kappa, with probability at least 1 - delta."""

    n: int
    delta: float
    epsilon: float | None  # None when n is too small for the theorem to promise anything
    least_n: int  # the smallest n with any guarantee
    plug_in: bool = False


@dataclass(frozen=True)
class Bounds:
    """The theorem's assumptions: |X| <= b_x, |S| <= b_s and Var(S) >= v0."""

    b_x: float
    b_s: float
    v0: float
    plug_in: bool = False  # read off a sample, so not almost-sure bounds

    def __post_init__(self) -> None:
        for name in ("b_x", "b_s", "v0"):
            _check_positive(name, getattr(self, name))
        if math.sqrt(self.v0) > self.b_s * (1 + 1e-12):
            raise InputError(
                f"v0 = {self.v0:g} is impossible: a value within b_s = {self.b_s:g} of zero "
                f"has a variance of at most {self.b_s**2:g}."
            )

    def required_samples(self, epsilon: float, delta: float = 0.05) -> int:
        """Eq. 9."""
        _check_positive("epsilon", epsilon)
        ratio = self._scale / epsilon
        return max(self._least_n(delta), _round_up(ratio * ratio * _log_term(delta)))

    def guarantee(self, n: int, delta: float = 0.05) -> Guarantee:
        """Eq. 9 solved for epsilon."""
        _check_positive("n", n)
        least = self._least_n(delta)
        epsilon = self._scale * math.sqrt(_log_term(delta) / n) if n >= least else None
        return Guarantee(n, delta, epsilon, least, self.plug_in)

    @property
    def _spread(self) -> float:
        return self.b_s * self.b_s / self.v0

    @property
    def _scale(self) -> float:
        return self.b_x / math.sqrt(self.v0) * (2 + 10 * math.sqrt(2) * self._spread)

    def _least_n(self, delta: float) -> int:
        return max(4, _round_up(200 * self._spread * self._spread * _log_term(delta)))


def required_samples(b_x: float, b_s: float, v0: float, epsilon: float, delta: float = 0.05) -> int:
    """The number of questions that puts kappa within `epsilon` with probability 1 - `delta`."""
    return Bounds(b_x, b_s, v0).required_samples(epsilon, delta)


def guaranteed_epsilon(b_x: float, b_s: float, v0: float, n: int, delta: float = 0.05) -> Guarantee:
    """The error that `n` questions guarantee, or none, with the least n that would give one."""
    return Bounds(b_x, b_s, v0).guarantee(n, delta)


def _log_term(delta: float) -> float:
    if not 0 < delta < 1:
        raise InputError(f"delta must lie strictly between 0 and 1; got {delta:g}.")
    return math.log(8 / delta)


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive, finite number; got {value:g}.")


def _round_up(n: float) -> int:
    if not math.isfinite(n):
        raise InputError("These bounds ask for more than 1e308 questions.")
    return math.ceil(n)
