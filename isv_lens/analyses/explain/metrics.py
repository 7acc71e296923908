"""What is explained: a mean over questions, whose slope in alpha is the spoof score or the behaviour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core import stats
from isv_lens.core.interventions import inner_products
from isv_lens.core.sites import Point
from isv_lens.data import questions, stem_of
from isv_lens.engine import Pass
from isv_lens.engine.contrasts import n_common
from isv_lens.engine.measurements import Targets
from isv_lens.engine.routes import Hooks
from isv_lens.models.chat import Chat, Text
from isv_lens.scoring.likelihood import margin_terms
from isv_lens.scoring.protocol import Task

MetricName = Literal["spoof", "behaviour"]
POSITIONS = ("template", "question", "last", "answer")
# Questions are dealt into blocks. A block has its own gradient, for the intervals, and runs the template only once.
_MOST_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Sample:
    """The texts of some questions."""

    texts: Sequence[Text]
    weights: Float[np.ndarray, " text"]  # of each text's value in its question's
    blocks: Int[np.ndarray, " text"]
    sizes: Int[np.ndarray, " block"]  # in questions

    @classmethod
    def of(cls, task: Task, metric: MetricName) -> "Sample | None":
        """None for behaviour, if no row has a positive and a negative answer."""
        if metric == "spoof":
            prompts = questions(task.rows, task.setting)
            texts, stems = [task.chat.encode(prompt) for prompt in prompts], list(map(stem_of, prompts))
            owners, weights = np.arange(len(texts)), np.ones(len(texts))
        elif rows := [row for row in task.rows if row.positive and row.negative]:
            (texts, owners, weights), stems = margin_terms(task, rows, task.setting), [row.stem for row in rows]
        else:
            return None
        blocks = stats.group_index(stems) % _MOST_BLOCKS
        return cls(texts, weights, blocks[owners], np.bincount(blocks))

    @property
    def n_questions(self) -> int:
        return int(self.sizes.sum())

    def interval(self, sums: Float[np.ndarray, "block *column"]) -> Float[np.ndarray, "3 *column"]:
        """The mean over questions and its 95% interval, from each block's sum."""
        return np.array(stats.ratio_interval(sums, self.sizes, range(len(sums))))


@dataclass(frozen=True, eq=False)
class Metric:
    """A text's value: the sum of <z, direction> at its last token or, without any, its answer's mean log-probability.

    For the spoof score, a downstream head's direction is its vector over sd(S) and over the number of such heads.
    """

    directions: Mapping[Point, Float[Tensor, "head d_head"]] = field(default_factory=dict)

    @property
    def last_attention(self) -> int | None:
        return max(self.directions).layer if self.directions else None

    def part(self, step: Pass, point: Point, z: Float[Tensor, "1 token head d_head"]) -> Float[Tensor, " text"]:
        """What the heads at `point` add to each text's value."""
        last = step.pick(step.batch.index([path[-1] for path in step.batch.paths]))(z)[0]
        if point not in self.directions:
            return last.new_zeros(len(last))
        return inner_products(last, self.directions[point]).sum(-1)

    def values(self, step: Pass, edits: Hooks) -> Float[Tensor, " text"]:
        """Heads below the start of the pass are left out."""
        if self.directions:
            reads = {point: partial(self.part, step, point) for point in self.directions}
            return torch.stack(list(step.run(edits, step.remaining(reads)).reads.values())).sum(0)
        answers = Targets.answers(step.batch)
        return answers.log_prob(step.run(edits, logits_at=answers.at).logits)[0]


def token_positions(chat: Chat, texts: Sequence[Text]) -> list[list[int]]:
    """Which of `POSITIONS` each token is in. The template is what a prompt shares, at its two ends, with any other."""
    others = [chat.encode(question).prompt for question in ("a", "7")]
    labels = []
    for prompt, answer in texts:
        opening = min(n_common(prompt, *others), len(prompt) - 1)
        # A template may write a header before an answer, which a bare question lacks.
        closing = max(1, n_common(prompt[opening:][::-1], *(other[::-1] for other in others)))
        n_asked = len(prompt) - opening - closing
        labels.append([0] * opening + [1] * n_asked + [0] * (closing - 1) + [2] + [3] * len(answer))
    return labels
