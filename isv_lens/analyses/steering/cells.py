"""What a search tries. Each method has lines, such as ITI with 16 heads, and each line has a cell for each strength."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.steering.config import Goal
from isv_lens.hooks import Bundle
from isv_lens.scoring import Outcome
from isv_lens.scoring.evaluator import Evaluator
from isv_lens.scoring.prompting import Prompting, Treatment

SIGNS = {"promote": 1, "suppress": -1}


@dataclass(eq=False)
class Cell:
    """All that is measured here is on validation. NaN means not measured."""

    goal: Goal
    setting: str
    alpha: float
    made: Bundle | Prompting
    degraded: bool = False  # it does too much damage, of any kind
    degraded_share: float = math.nan
    score: float = math.nan
    effect: float = math.nan  # the lead over the unsteered model towards the goal, on the same questions
    capability: float = math.nan
    added_degraded: float = math.nan
    n_checked: int = 0  # the answers behind `added_degraded`
    effects: Float[np.ndarray, " row"] = field(default_factory=lambda: np.empty(0))
    neutral: float = 0  # the alpha that leans neither way

    @property
    def treatment(self) -> Treatment:
        return self.made.interventions if isinstance(self.made, Bundle) else self.made

    @property
    def k(self) -> int:
        return len(self.made.interventions) if isinstance(self.made, Bundle) else 0

    def record(self, evaluator: Evaluator, outcome: Outcome, unsteered: Outcome) -> None:
        self.effects = effects(evaluator, outcome, unsteered, self.goal)
        self.score, self.effect = known_mean(for_goal(evaluator, outcome, self.goal)), known_mean(self.effects)
        self.degraded = self.degraded or outcome.degraded
        if outcome.flagged is not None:
            self.degraded_share = outcome.details.get("share", float(outcome.flagged.mean()))
        if outcome.flagged is not None and unsteered.flagged is not None:
            self.note_added(float(outcome.flagged.mean() - unsteered.flagged.mean()), len(outcome.flagged))

    def note_added(self, share: float, n_answers: int) -> None:
        """The largest sample stands."""
        if n_answers >= self.n_checked:
            self.added_degraded, self.n_checked = share, n_answers


@dataclass(eq=False)
class Line:
    goal: Goal
    setting: str
    alphas: Sequence[float]  # of growing size, with their sign, and counted from `neutral`
    make: Callable[[float], Bundle | Prompting]
    neutral: float = 0
    tried: dict[int, Cell] = field(default_factory=dict)
    at: int = 0  # the strength that the race has come to
    passed_over: list[int] = field(default_factory=list)  # sound strengths that it left for a weaker one

    def __getitem__(self, i: int) -> Cell:
        if i not in self.tried:
            alpha = self.neutral + self.alphas[i]
            self.tried[i] = Cell(self.goal, self.setting, alpha, self.make(alpha), neutral=self.neutral)
        return self.tried[i]

    def __len__(self) -> int:
        return len(self.alphas)

    @property
    def cell(self) -> Cell:
        return self[self.at]


@dataclass(eq=False)
class Contest:
    """One method's search for one goal."""

    method: str
    goal: Goal
    lines: list[Line]
    chosen: Cell | None = None

    @property
    def cells(self) -> list[Cell]:
        """Those that were tried, by growing strength."""
        tried = [(i, cell) for line in self.lines for i, cell in line.tried.items()]
        return [cell for _, cell in sorted(tried, key=lambda pair: pair[0])]


def towards(goal: Goal, sizes: Iterable[float]) -> list[float]:
    return [SIGNS[goal] * size for size in sizes]


def treatments(cells: Iterable[Cell]) -> list[Treatment]:
    return [cell.treatment for cell in cells]


def for_goal(evaluator: Evaluator, outcome: Outcome, goal: Goal) -> Float[np.ndarray, " row"]:
    """The degradation-adjusted scores (Sec. 5): a degraded answer gets the score that is worst for the goal."""
    return outcome.adjusted(evaluator.scorer.scale[goal == "suppress"])


def effects(evaluator: Evaluator, outcome: Outcome, unsteered: Outcome, goal: Goal) -> Float[np.ndarray, " row"]:
    """The lead towards the goal. Breaking an answer counts against a steering, but mending a loop is no effect."""
    both = None if outcome.flagged is None or unsteered.flagged is None else outcome.flagged & unsteered.flagged
    return SIGNS[goal] * (
        for_goal(evaluator, outcome, goal) - for_goal(evaluator, replace(unsteered, flagged=both), goal)
    )


def known_mean(values: Float[np.ndarray, " row"]) -> float:
    return float(np.nanmean(values)) if np.isfinite(values).any() else math.nan
