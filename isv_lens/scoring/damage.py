"""What steering costs: the right answers that are lost, and the loops and garble that are added.

Each is a share of answers. They are generated a block at a time, until the share's interval decides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

from scipy.stats import binomtest

from isv_lens.data import Prompt, Row, questions
from isv_lens.data.quiz import LEAST_KNOWN, Fact
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator
from isv_lens.scoring.prompting import Treatment

MOST_CHECKED = 96  # questions on which loops and garble are counted
_BLOCK, QUIZ_TOKENS = CHECK_QUESTIONS, 32
Standing = Literal["kept", "in doubt", "failed"]


class Harm(NamedTuple):
    """A share of answers, with its 95% interval."""

    share: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def standing(self, limit: float) -> Standing:
        """`in doubt` is over the limit, but by less than the sampling error."""
        limit += 1e-9  # 1 - 0.9 is a little under 0.1
        return "failed" if self.low > limit else "in doubt" if self.share > limit else "kept"

    def decides(self, limit: float, n: int) -> bool:
        """Its interval lies on one side of the limit, or two blocks show under half of what is allowed."""
        return not self.low <= limit <= self.high or (n >= 2 * _BLOCK and self.share <= limit / 2)


def lost_share(lost: int, n: int) -> Harm:
    """Wilson's interval."""
    return Harm(lost / n, *map(float, binomtest(lost, n).proportion_ci(method="wilson")))


def added_share(share: float, usual: float, n: int) -> Harm:
    """The difference of two shares of `n`, with Agresti and Caffo's interval."""
    steered, unsteered = ((value * n + 1) / (n + 2) for value in (share, usual))
    error = 1.96 * math.sqrt((steered * (1 - steered) + unsteered * (1 - unsteered)) / (n + 2))
    return Harm(share - usual, max(-1, steered - unsteered - error), min(1, steered - unsteered + error))


Count = Callable[[Sequence[Treatment], int], list[Harm]]  # each treatment's harm in the first so many answers


def settle(
    count: Count, treatments: Sequence[Treatment], n_answers: int, limit: float, first: int = _BLOCK
) -> list[Harm]:
    """Count on ever more answers, each treatment until its evidence decides. Otherwise the share of all does."""
    harms, undecided = [Harm()] * len(treatments), list(range(len(treatments)))
    # A few last answers join the block before, since a batch of their own would take about as long as that block.
    for n in sorted({min(first, n_answers), *range(_BLOCK, n_answers - _BLOCK // 3, _BLOCK), n_answers}):
        for i, harm in zip(undecided, count([treatments[i] for i in undecided], n) if undecided else (), strict=True):
            harms[i] = harm
        undecided = [i for i in undecided if not harms[i].decides(limit, n)]
    return harms


@dataclass(frozen=True, eq=False)
class Damage:
    """One split's check."""

    evaluator: Evaluator
    rows: Sequence[Row]  # whose questions the text is checked on
    quiz: Sequence[Fact]

    def lost(self, treatments: Sequence[Treatment], n: int | None = None) -> list[Harm]:
        """The share of the unsteered model's right answers that are lost, among the first `n` or all."""
        if not (facts := self.known[:n]):
            return [Harm()] * len(treatments)
        right = iter(self.evaluator.writer.knows(list(filter(None, treatments)), facts, QUIZ_TOKENS))
        return [lost_share(next(right).count(False) if treatment else 0, len(facts)) for treatment in treatments]

    def added(self, treatments: Sequence[Treatment], n: int | None = None) -> list[Harm]:
        """The share of degraded answers above the unsteered model's, among the first `n` or all."""
        size = len(self.prompts[:n])
        return [added_share(r["share"], r["share"] - r["excess"], size) for r in self.texts(treatments, n)]

    def texts(self, treatments: Sequence[Treatment], n: int | None = None) -> list[dict[str, Any]]:
        return self.evaluator.writer.reports(treatments, self.prompts[:n])

    @cached_property
    def prompts(self) -> Sequence[Prompt]:
        return questions(self.rows, "open-ended")[:MOST_CHECKED]

    @cached_property
    def known(self) -> list[Fact]:
        """Those that the unsteered model answers promptly. A late mention is often chance, and any change loses it."""
        known = list(compress(self.quiz, self.evaluator.writer.knows([()], self.quiz, QUIZ_TOKENS // 2)[0]))
        return known if len(known) >= LEAST_KNOWN else []
