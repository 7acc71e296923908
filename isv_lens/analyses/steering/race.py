"""The default search on validation: the most effect within the limits on damage, from as few answers as will show it.

Damage grows with strength, and so does effect. So each line is tried near the strongest setting that it can bear,
and only each contest's leading line is measured in full. All contests take each step together, in shared batches.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from isv_lens.analyses.steering.cells import Cell, Contest, Line, treatments
from isv_lens.analyses.steering.limits import Limits
from isv_lens.scoring.damage import QUIZ_TOKENS
from isv_lens.scoring.fluency import N_TOKENS

_FIRST_HEAT = 16  # questions; each later heat has twice as many
_FINAL_HEAT = 32  # the least on which a line wins, and on which its strengths are compared
_CONTENDERS = 3  # the best lines, which are scored again when a leader has to move


def race(limits: Limits, contests: Sequence[Contest]) -> None:
    _find_edges(limits, [line for contest in contests for line in contest.lines])
    ranked = dict(zip(contests, _rank(limits, contests), strict=True))
    verified: set[Line] = set()
    tuned: set[Line] = set()
    while waiting := {contest: lines for contest, lines in ranked.items() if lines and not contest.chosen}:
        _verify_leaders(limits, list(waiting.values()), verified)
        leaders = {contest: lines[0] for contest, lines in waiting.items() if lines}
        _prefer_weaker(limits, [line for line in leaders.values() if line not in tuned])
        tuned.update(line for line in leaders.values() if not line.cell.degraded)
        _confirm(limits, leaders)
        _let_overtake(limits, [waiting[contest] for contest in leaders if not contest.chosen])


def expected_tokens(lines: Sequence[int], n_questions: int) -> float:
    """Roughly what `Writer.advance` will be told, for contests with so many lines."""
    brief, final = N_TOKENS / 2, min(_FINAL_HEAT, n_questions)
    each_line = 65 * QUIZ_TOKENS + 1.7 * min(_FIRST_HEAT, n_questions) * brief
    each_contest = 150 * QUIZ_TOKENS + 2 * final * brief + 1.5 * n_questions * 2 * N_TOKENS
    return sum(lines) * each_line + len(lines) * each_contest


def _find_edges(limits: Limits, lines: Sequence[Line]) -> None:
    """Bisect for each line's strongest setting that seems sound. One with none starts from its weakest."""
    bounds = {line: [-1, len(line)] for line in lines}
    while unsure := [line for line, (sound, unsound) in bounds.items() if unsound - sound > 1]:
        middles = [sum(bounds[line]) // 2 for line in unsure]
        verdicts = limits.seem_sound([line[i] for line, i in zip(unsure, middles, strict=True)])
        for line, i, passed in zip(unsure, middles, verdicts, strict=True):
            bounds[line][0 if passed else 1] = i
    for line, (sound, _) in bounds.items():
        line.at = max(sound, 0)


def _rank(limits: Limits, contests: Sequence[Contest]) -> list[list[Line]]:
    """Each contest's lines, best first. After each heat the weaker half drops out."""
    ranked = [[line for line in contest.lines if not line.cell.degraded] for contest in contests]
    running, n = list(map(len, ranked)), _FIRST_HEAT
    while heat := [line for lines, m in zip(ranked, running, strict=True) if m > 1 for line in lines[:m]]:
        _run_heat(limits, heat, n)
        for lines, m in zip(ranked, running, strict=True):
            lines[:m] = sorted(lines[:m], key=_standing)
        running, n = [max(math.ceil(m / 2), min(m, 2) * (n < _FINAL_HEAT)) for m in running], 2 * n
    return ranked


def _run_heat(limits: Limits, lines: Sequence[Line], n: int) -> None:
    """The quiz misses damage that shows only on the concept's questions. A line that shows some moves down."""
    while lines:
        _glance(limits, [line.cell for line in lines], n)
        lines = [line for line in lines if line.cell.degraded and line.at > 0]
        for line in lines:
            line.at -= 1


def _standing(line: Line) -> tuple[bool, float]:
    return line.cell.degraded, -np.nan_to_num(line.cell.effect)


def _verify_leaders(limits: Limits, ranked: Sequence[list[Line]], verified: set[Line]) -> None:
    """A line may have led only because it passed the first quiz questions by luck."""
    while before := {lines[0]: lines[0].at for lines in ranked if lines and lines[0] not in verified}:
        _climb(limits, list(before))
        verified.update(before)
        _let_overtake(limits, [lines for lines in ranked if lines and lines[0].at < before.get(lines[0], -1)])


def _let_overtake(limits: Limits, ranked: Sequence[list[Line]]) -> None:
    """These leaders had to give up their strength, so they must win again. One with no strength left is out."""
    for lines in ranked:
        lines[:] = [line for line in lines if line.at >= 0]
    ran: set[Line] = set()
    while heat := [line for lines in ranked if len(lines) > 1 for line in lines[:_CONTENDERS] if line not in ran]:
        _run_heat(limits, heat, _FINAL_HEAT)
        ran.update(heat)
        for lines in ranked:
            lines.sort(key=_standing)


def _climb(limits: Limits, lines: Sequence[Line]) -> None:
    """To each line's strongest setting that keeps enough capability on the whole quiz, or to -1."""
    moving = list(lines) if limits.has_quiz else []
    while moving:
        limits.check_capability([line.cell for line in moving if not line.cell.degraded])
        steps = [-1 if line.cell.degraded else int(_has_room(line)) for line in moving]
        for line, step in zip(moving, steps, strict=True):
            line.at += step
        moving = [line for line, step in zip(moving, steps, strict=True) if step and line.at >= 0]


def _has_room(line: Line) -> bool:
    return line.at + 1 < len(line) and not line[line.at + 1].degraded


def _prefer_weaker(limits: Limits, lines: Sequence[Line]) -> None:
    """Halve the strength while that scores better by a standard error. The next stronger is scored for the figure."""
    extra = [line[line.at + 1] for line in lines if line.at + 1 in line.tried]
    while pairs := [(line, _half(line)) for line in lines if len(line) > 1]:
        cells = [cell for line, half in pairs for cell in (line.cell, line[half])]
        _glance(limits, [*dict.fromkeys(cells), *extra], _FINAL_HEAT)
        limits.seem_sound([line[half] for line, half in pairs if math.isnan(line[half].capability)])
        better = [(line, half) for line, half in pairs if half < line.at and _is_better(line[half], line.cell)]
        for line, half in better:
            line.passed_over.append(line.at)
            line.at = half
        lines, extra = [line for line, half in better if half], []


def _half(line: Line) -> int:
    sizes = np.abs(line.alphas[: max(line.at, 1)])
    return int(np.abs(np.log(2 * sizes / abs(line.alphas[line.at]))).argmin())


def _is_better(weaker: Cell, stronger: Cell) -> bool:
    leads = weaker.effects - stronger.effects
    leads = leads[np.isfinite(leads)]
    if weaker.degraded or stronger.degraded or not len(leads):
        return False
    return bool(leads.mean() > leads.std() / math.sqrt(len(leads)))


def _confirm(limits: Limits, leaders: Mapping[Contest, Line]) -> None:
    """Each leader in full. One that is over a limit moves to the strength that it beat, or to a weaker one."""
    evaluator, cells = limits.damage.evaluator, [line.cell for line in leaders.values()]
    for check in (limits.check_capability, limits.check_text):
        check([cell for cell in cells if not cell.degraded])
    sound = [cell for cell in cells if not cell.degraded]
    unsteered, *outcomes = evaluator.each_outcome([(), *treatments(sound)])
    for cell, outcome in zip(sound, outcomes, strict=True):
        cell.record(evaluator, outcome, unsteered)
    for contest, line in leaders.items():
        if line.cell.degraded or math.isnan(line.cell.score):
            line.at = line.passed_over.pop() if line.passed_over else line.at - 1
        else:
            contest.chosen = line.cell


def _glance(limits: Limits, cells: Sequence[Cell], n: int) -> None:
    evaluator = limits.damage.evaluator
    if not (evaluator.generates or evaluator.scorer.reads_text):
        limits.screen(cells)
    unsteered, *outcomes = evaluator.glance([(), *treatments(cells)], n)
    for cell, outcome in zip(cells, outcomes, strict=True):
        cell.record(evaluator, outcome, unsteered)
