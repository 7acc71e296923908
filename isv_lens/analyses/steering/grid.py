"""The search on validation, for one method and one goal (App. D.1)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.steering.config import Goal
from isv_lens.hooks import Bundle
from isv_lens.scoring import Outcome
from isv_lens.scoring.evaluator import Evaluator
from isv_lens.scoring.fluency import CLEARLY_DEGRADED

SIGNS = {"promote": 1, "suppress": -1}
# Every cell is screened on a little text. That finds the early stop, and spares scoring the cells beyond it.
_SCREEN_QUESTIONS = 8


@dataclass(eq=False)
class Cell:
    k: int
    alpha: float
    bundle: Bundle
    degraded: bool
    degraded_share: float
    score: float = math.nan  # on validation
    capability: float = math.nan  # these two only where the cell was a candidate for the choice
    added_degraded: float = math.nan


def for_goal(evaluator: Evaluator, outcome: Outcome, goal: Goal) -> Float[np.ndarray, " row"]:
    """The degradation-adjusted scores (Sec. 5): a degraded answer gets the score that is worst for the goal."""
    return outcome.adjusted(evaluator.scorer.scale[goal == "suppress"])


class Search(NamedTuple):
    make: Callable[[int, float], Bundle]
    goal: Goal
    ks: Sequence[int]
    alphas: Sequence[float]


def search_grids(
    evaluator: Evaluator, searches: Sequence[Search], advance: Callable[[int], object]
) -> list[list[Cell]]:
    """Each search's cells in order of growing alpha. Each k stops at its first degraded cell.

    The searches go up through their alphas side by side, so that workers can share each step.
    """
    found: list[list[Cell]] = [[] for _ in searches]
    for step in range(max((len(search.alphas) for search in searches), default=0)):
        rows = [_next_row(search, cells, step) for search, cells in zip(searches, found, strict=True)]
        if not evaluator.scorer.reads_text:
            _screen(evaluator, [row for row in rows if row])
        sound = [
            (cell, search.goal) for search, row in zip(searches, rows, strict=True) for cell in row if not cell.degraded
        ]
        outcomes = evaluator.outcomes_of([[cell.bundle.interventions] for cell, _ in sound], lambda _: advance(1))
        for (cell, goal), (outcome,) in zip(sound, outcomes, strict=True):
            cell.score, cell.degraded = _mean(for_goal(evaluator, outcome, goal)), outcome.degraded
            if outcome.flagged is not None:
                cell.degraded_share = outcome.details.get("share", float(outcome.flagged.mean()))
        for cells, row in zip(found, rows, strict=True):
            cells += row
        advance(sum(len(search.ks) for search in searches if step < len(search.alphas)) - len(sound))
    return found


def _next_row(search: Search, cells: Sequence[Cell], step: int) -> list[Cell]:
    stopped = {cell.k for cell in cells if cell.degraded}
    alphas = [SIGNS[search.goal] * size for size in search.alphas[step : step + 1]]
    return [
        Cell(k, alpha, search.make(k, alpha), False, 0.0) for alpha in alphas for k in search.ks if k not in stopped
    ]


def _screen(evaluator: Evaluator, rows: Sequence[Sequence[Cell]]) -> None:
    reports = evaluator.texts_of([[cell.bundle.interventions for cell in row] for row in rows], _SCREEN_QUESTIONS)
    for cell, report in zip(chain(*rows), chain(*reports), strict=True):
        cell.degraded, cell.degraded_share = report["excess"] > CLEARLY_DEGRADED, report["share"]


def choose(cells: Sequence[Cell], goal: Goal, allow: Callable[[Cell], bool]) -> Cell | None:
    """The best cell that is allowed. Ties go to less degradation, then to the lower k, then to the smaller alpha.

    One that is not takes the larger alphas of its k with it, as the early stop would have.
    """
    candidates = [cell for cell in cells if not cell.degraded and math.isfinite(cell.score)]
    for cell in sorted(candidates, key=lambda c: (-SIGNS[goal] * c.score, c.degraded_share, c.k, abs(c.alpha))):
        if not cell.degraded and allow(cell):
            return cell
        for other in cells:
            other.degraded |= other.k == cell.k and abs(other.alpha) >= abs(cell.alpha)
    return None


def _mean(values: Float[np.ndarray, " row"]) -> float:
    return float(np.nanmean(values)) if np.isfinite(values).any() else math.nan
