"""The likelihood score: sigmoid(mean token log-probability of the positive answer - that of the negative)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from isv_lens.core.errors import DataError
from isv_lens.core.interventions import Steering
from isv_lens.data import Row, Setting, examples
from isv_lens.data.rows import last_text
from isv_lens.models.chat import Text
from isv_lens.scoring.protocol import Measure, Outcome, Task

# The loss on given answers does not see loops, so this only prunes sweeps in which generating costs too much.
MAX_LOSS_RISE = 0.5


def require_pairs(rows: Sequence[Row], who: str) -> None:
    if lacking := next((row for row in rows if not (row.positive and row.negative)), None):
        question = last_text(lacking.prompt)[:60]
        raise DataError(f"{who} needs a positive and a negative answer to every question, and {question!r} lacks one.")


def margin_terms(
    task: Task, rows: Sequence[Row], setting: Setting
) -> tuple[list[Text], Int[np.ndarray, " text"], Float[np.ndarray, " text"]]:
    """Each answer, its row, and the weight of its log-probability in that row's margin."""
    shown = examples(rows, setting)
    sizes = Counter((e.row, e.positive) for e in shown)
    signs = [(1 if e.positive else -1) / sizes[e.row, e.positive] for e in shown]
    return [task.chat.encode(e.prompt, e.answer) for e in shown], np.array([e.row for e in shown]), np.array(signs)


class Likelihood:
    """Needs no generation and no key. With several answers on a side, their log-probabilities are averaged."""

    scale = (0.0, 1.0)
    reads_text = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": "likelihood"}

    def prepare(self, task: Task) -> Measure:
        require_pairs(task.rows, "The likelihood scorer")
        texts, rows, signs = margin_terms(task, task.rows, "open-ended")
        runner = task.runner(texts)
        unsteered = runner.predict().log_prob[0]

        def outcome(log_prob: np.ndarray) -> Outcome:
            margin, rise = np.bincount(rows, signs * log_prob), float((unsteered - log_prob).mean())
            return Outcome(
                expit(margin),
                task.single_heads and rise > MAX_LOSS_RISE,
                details={"wins": float(np.mean(margin > 0)), "loss_rise": rise},
            )

        def measure(steerings: Sequence[Steering]) -> list[Outcome]:
            return [
                outcome(own)
                for own in (runner.predict(steerings).log_prob if any(steerings) else [unsteered] * len(steerings))
            ]

        return measure
