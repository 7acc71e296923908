"""What steering costs: the right answers that are lost, and the loops and garble that are added.

Each is a share of answers. They are generated a block at a time, until the share's interval decides.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Literal, NamedTuple

from scipy.stats import binomtest

from isv_lens.core.interventions import Steering
from isv_lens.data import Row, questions
from isv_lens.data.quiz import Fact
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator, Unit
from isv_lens.scoring.protocol import Task

MOST_CHECKED = 96  # questions on which loops and garble are counted
LEAST_KNOWN = 10  # with fewer right answers unsteered, capability is not measured
_BLOCK, _QUIZ_TOKENS = CHECK_QUESTIONS, 32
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


def lost_share(lost: int, n: int) -> Harm:
    """Wilson's interval."""
    return Harm(lost / n, *map(float, binomtest(lost, n).proportion_ci(method="wilson")))


def added_share(share: float, usual: float, n: int) -> Harm:
    """The difference of two shares of `n`, with Agresti and Caffo's interval."""
    steered, unsteered = ((value * n + 1) / (n + 2) for value in (share, usual))
    error = 1.96 * math.sqrt((steered * (1 - steered) + unsteered * (1 - unsteered)) / (n + 2))
    return Harm(share - usual, max(-1, steered - unsteered - error), min(1, steered - unsteered + error))


def settle(growing: Iterable[Harm], limit: float) -> Harm:
    """Stop once the interval lies on one side. If it never does, the share of all the answers decides."""
    harm = Harm()
    for harm in growing:
        if not harm.low <= limit <= harm.high:
            break
    return harm


@dataclass(frozen=True, eq=False)
class Damage:
    """One split's check."""

    evaluator: Evaluator
    rows: Sequence[Row]  # whose questions the text is checked on
    quiz: Sequence[Fact]

    def lost(self, steering: Steering) -> Iterator[Harm]:
        """The share of the unsteered model's right answers that are lost, after each block."""
        lost = 0
        for start in range(0, len(self.known), _BLOCK):
            block = self.known[start : start + _BLOCK]
            lost += self._right(block, steering, _QUIZ_TOKENS).count(False) if steering else 0
            yield lost_share(lost, start + len(block))

    def added(self, steering: Steering) -> Iterator[Harm]:
        """The share of degraded answers above the unsteered model's, after each block."""
        n, degraded, usual = 0, 0.0, 0.0
        for evaluator in self._blocks:
            size, (report,) = len(evaluator.task.rows), evaluator.texts([steering])
            n, degraded = n + size, degraded + size * report["share"]
            usual += size * (report["share"] - report["excess"])
            yield added_share(degraded / n, usual / n, n)

    def text(self, steering: Steering) -> dict[str, Any]:
        """The `share` of degraded answers on all `n` questions, and the first block's `samples`."""
        sizes = [len(evaluator.task.rows) for evaluator in self._blocks]
        reports = [evaluator.texts([steering])[0] for evaluator in self._blocks]
        share = sum(size * report["share"] for size, report in zip(sizes, reports, strict=True)) / sum(sizes)
        return {"share": share, "n": sum(sizes), "samples": reports[0]["samples"]}

    @cached_property
    def known(self) -> list[Fact]:
        """Those that the unsteered model answers promptly. A late mention is often chance, and any change loses it."""
        known = list(compress(self.quiz, self._right(self.quiz, (), _QUIZ_TOKENS // 2)))
        return known if len(known) >= LEAST_KNOWN else []

    def _right(self, facts: Sequence[Fact], steering: Steering, n_tokens: int) -> list[bool]:
        return self.evaluator.measure(
            {"quiz": facts, "tokens": n_tokens}, [[steering]], partial(_ask, facts, n_tokens)
        )[0]

    @cached_property
    def _blocks(self) -> list[Evaluator]:
        rows = [Row(prompt) for prompt in questions(self.rows, "open-ended")[:MOST_CHECKED]]
        tasks = (replace(self.evaluator.task, rows=tuple(rows[i : i + _BLOCK])) for i in range(0, len(rows), _BLOCK))
        return [replace(self.evaluator, task=task) for task in tasks]


def _ask(facts: Sequence[Fact], n_tokens: int, task: Task, unit: Unit) -> list[bool]:
    (texts,) = task.answers([fact.question for fact in facts], unit, n_tokens)
    return [fact.is_in(task.lm.tokenizer.decode(list(text.answer))) for fact, text in zip(facts, texts, strict=True)]
