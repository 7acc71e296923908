"""The paper's search on validation (App. D.1): every cell, up to each line's first degraded one."""

import math
from collections.abc import Callable, Sequence

from isv_lens.analyses.steering.cells import SIGNS, Contest, treatments
from isv_lens.analyses.steering.limits import Limits


def search_grids(limits: Limits, contests: Sequence[Contest], advance: Callable[[float], object]) -> None:
    """The lines go up through their alphas side by side, so that workers can share each step."""
    evaluator, lines = limits.damage.evaluator, [line for contest in contests for line in contest.lines]
    (unsteered,) = evaluator.outcomes([()])
    for step in range(max(map(len, lines), default=0)):
        waiting = [line for line in lines if step < len(line)]
        cells = [line[step] for line in waiting if not any(cell.degraded for cell in line.tried.values())]
        if not evaluator.scorer.reads_text:  # this finds the early stop, and spares scoring the cells beyond it
            limits.screen(cells)
        sound = [cell for cell in cells if not cell.degraded]
        outcomes = evaluator.outcomes_of([[treatment] for treatment in treatments(sound)], lambda _: advance(1))
        for cell, (outcome,) in zip(sound, outcomes, strict=True):
            cell.record(evaluator, outcome, unsteered)
        advance(len(waiting) - len(sound))
    for contest in contests:
        _choose(contest, limits)
        advance(1)


def _choose(contest: Contest, limits: Limits) -> None:
    """The best cell that is allowed. Ties go to less degradation, then to the lower k, then to the smaller alpha.

    One that is not takes the larger alphas of its line with it, as the early stop would have.
    """
    scored, sign = [cell for cell in contest.cells if math.isfinite(cell.score)], SIGNS[contest.goal]
    for cell in sorted(scored, key=lambda c: (-sign * c.score, max(0, c.degraded_share), c.k, abs(c.alpha))):
        if not (cell.degraded or limits.damage.evaluator.scorer.reads_text):
            limits.check_as_the_paper(cell)
        if not cell.degraded:
            contest.chosen = cell
            return
        for other in contest.cells:
            other.degraded |= other.setting == cell.setting and abs(other.alpha) >= abs(cell.alpha)
