"""Which alphas of a curve are measured: all of them, or its degraded edges and a few alphas inside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from isv_lens.analyses.mining.curve import Curve
from isv_lens.core.interventions import Intervention
from isv_lens.core.operators import Add
from isv_lens.core.progress import progress_bar
from isv_lens.scoring import Outcome
from isv_lens.scoring.evaluator import Evaluator

SHORT_SIDE = 4  # with no more alphas of one sign, a search would save nothing
_USUAL_POINTS = 6  # on a side, for the time left


def next_probe(side: Sequence[float], failed: Mapping[float, bool], guess: float) -> float | None:
    """The next alpha to try for the last sound one of `side`, which runs from 0 outwards. None once it is known.

    Steps double away from the guess until they cross the edge, and then bisect. A right guess takes two probes.
    """
    start = max((i for i, alpha in enumerate(side) if abs(alpha) <= abs(guess)), default=0)
    good = max((i for i, alpha in enumerate(side) if alpha in failed and not failed[alpha]), default=-1)
    bad = min((i for i, alpha in enumerate(side) if i > good and alpha in failed), default=len(side))
    if bad - good == 1:
        return None
    if good < start < bad:
        return side[start]
    if good < 0:
        return side[max(0, bad - max(1, start - bad))]
    return side[min(bad - 1, good + max(1, good - start)) if bad == len(side) else (good + bad) // 2]


def spaced(side: Sequence[float]) -> list[float]:
    """The end of a side, and from there inwards about every halving of alpha, down to its first few."""
    picked = [len(side) - 1] if side else []
    while picked and picked[-1] > (SHORT_SIDE if len(picked) > 1 else 0):
        inner = range(picked[-1])
        picked.append(next((i for i in inner if side[i] / side[picked[-1]] >= 0.5), inner[-1]))
    return [side[i] for i in picked]


@dataclass(eq=False)
class Sweep:
    """One direction in one site, and its scores so far on one set of questions."""

    along: Intervention
    alphas: Sequence[float]
    evaluator: Evaluator
    stop_at_first: bool
    searches: bool  # for each side's edge; otherwise every alpha is measured, degraded or not
    guess: float = math.inf  # of the last sound |alpha|
    whole: bool = False  # it measures every alpha inside those edges
    looks_further: bool = True  # an alpha that was degraded on fewer questions is tried again
    cuts: tuple[float, ...] = ()  # from each on, the generated text was degraded
    _outcomes: dict[float, Outcome] = field(default_factory=dict)
    _ends: dict[int, float] = field(default_factory=dict)  # by sign: the last sound alpha on fewer questions
    _curve: Curve | None = None  # kept until something that it is made from changes

    @property
    def curve(self) -> Curve:
        self._curve = self._curve or self._draw()
        return self._curve

    def at(self, alpha: float) -> Intervention:
        return replace(self.along, coefficient=alpha)

    def cut_from(self, alpha: float) -> None:
        self.cuts, self._curve = (*self.cuts, alpha), None

    def uncut(self, alphas: Sequence[float]) -> list[float]:
        return [alpha for alpha in alphas if all(alpha / cut < 1 for cut in self.cuts)]

    def keep_to(self, alphas: Sequence[float]) -> None:
        if alphas != self.alphas:
            if not {*alphas} <= {*self.alphas}:  # its edge lay within the narrower range
                self._ends = {}
            self.alphas, self._curve = alphas, None

    def record(self, alphas: Sequence[float], outcomes: Sequence[Outcome]) -> None:
        self._outcomes, self._curve = self._outcomes | dict(zip(alphas, outcomes, strict=True)), None

    def move_to(self, evaluator: Evaluator, look_further: bool) -> None:
        """Start again on more questions, from the edges that these gave."""
        sides = {sign: self.curve.side(sign) or self._side(sign)[:1] for sign in (-1, 1)}
        self._ends = {sign: side[-1] for sign, side in sides.items() if side}
        self.evaluator, self.looks_further, self._outcomes, self._curve = evaluator, look_further, {}, None

    def next_units(self) -> list[list[float]]:
        """The alphas that can be measured now, in units of work. None are left once the curve is done."""
        sides = [self._wanted(sign) for sign in (-1, 1)]
        return list(filter(None, sides if self.stop_at_first else [sorted(sides[0] + sides[1])]))

    def expected_points(self) -> int:
        """About how many are still to be measured."""
        sides = [[a for a in self._side(sign) if a not in self._outcomes] for sign in (-1, 1) if self._wanted(sign)]
        if self.searches and not self.whole:
            usual = _USUAL_POINTS - 2 * (bool(self._ends) or math.isinf(self.guess))  # a known edge spares the search
            return sum(min(len(side), max(1, usual - len(self._outcomes) // 2)) for side in sides)
        return sum(map(len, sides))

    @property
    def cost(self) -> int:
        """Of one alpha: only the layers from its site on are run."""
        return self.evaluator.task.lm.shape.n_layers - self.along.site.layer

    def _draw(self) -> Curve:
        measured = sorted({0.0, *(alpha for sign in (-1, 1) for alpha in self._side(sign) if alpha in self._outcomes)})
        outcomes = [self._outcomes[alpha] for alpha in measured]
        values, degraded = np.stack([o.sound for o in outcomes]), np.array([o.degraded for o in outcomes])
        curve = Curve(np.array(measured), values, degraded, tuple(sorted({*self.alphas} - {*measured})))
        return reduce(Curve.cut_from, self.cuts, curve)

    def _side(self, sign: int) -> list[float]:
        side = sorted((alpha for alpha in self.alphas if alpha * sign > 0), key=abs)
        stops = (i for i, alpha in enumerate(side) if alpha in self._outcomes and self._outcomes[alpha].degraded)
        return side[: next(stops, len(side)) + 1] if self.stop_at_first else side

    def _wanted(self, sign: int) -> list[float]:
        side = self._side(sign)
        if not self.searches or sum(alpha * sign > 0 for alpha in self.alphas) <= SHORT_SIDE:
            return [alpha for alpha in side if alpha not in self._outcomes][: 1 if self.stop_at_first else None]
        side = self.uncut(side)
        guess = self._ends.get(sign, self.guess)
        if sign in self._ends and not self.looks_further:
            side = [alpha for alpha in side if alpha / guess <= 1]
        failed = {alpha: outcome.degraded for alpha, outcome in self._outcomes.items()}
        if (probe := next_probe(side, failed, guess)) is not None:
            return [probe]
        end = max((abs(alpha) for alpha in side if not failed.get(alpha, True)), default=0)
        inside = [alpha for alpha in side if abs(alpha) <= end]
        return [a for a in (inside if self.whole or len(inside) < SHORT_SIDE else spaced(inside)) if a not in failed]


def measure(sweeps: Sequence[Sweep], description: str, progress: bool) -> None:
    """Finish these curves, which share an evaluator.

    A sweep's units wait for each other. Sweeps do not, so each round takes the next units of them all.
    """
    evaluator = sweeps[0].evaluator
    (unsteered,) = evaluator.outcomes([()])
    for sweep in sweeps:  # another operator may act at alpha 0 too
        start = unsteered if type(sweep.along.operator) is Add else evaluator.outcomes([[sweep.at(0.0)]])[0]
        sweep.record([0.0], [replace(start, degraded=False)])
    with progress_bar(description, 1, progress) as bar:
        while now := [(sweep, alphas) for sweep in sweeps for alphas in sweep.next_units()]:
            costs = [sweep.cost * len(alphas) for sweep, alphas in now]
            bar.total = bar.n + max(sum(costs), sum(sweep.cost * sweep.expected_points() for sweep in sweeps))
            units = [[[sweep.at(alpha)] for alpha in alphas] for sweep, alphas in now]
            outcomes = evaluator.outcomes_of(units, lambda i, costs=costs: bar.update(costs[i]))  # type: ignore[misc]
            for (sweep, alphas), of_unit in zip(now, outcomes, strict=True):
                sweep.record(alphas, of_unit)
        bar.total = bar.n
