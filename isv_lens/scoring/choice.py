"""The choice score (Sec. 5): p(the concept's letter) / (p(A) + p(B))."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Steering
from isv_lens.data import examples
from isv_lens.scoring.protocol import Measure, Outcome, Task

MAX_ON_ONE_LETTER = 0.8


class Choice:
    """Degraded means more invalid top tokens than unsteered, or over 80% of the answers on one letter."""

    scale = (0.0, 1.0)
    reads_text = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": "choice"}

    def prepare(self, task: Task) -> Measure:
        if task.setting != "choice":
            raise InputError('The choice scorer needs vectors from the choice setting: fit_vectors(..., "choice").')
        shown = examples(task.rows, "choice")  # for each row, the concept's letter and then the other
        texts = [task.chat.encode(example.prompt, example.answer) for example in shown]
        runner, lengths = task.runner(texts), np.array([len(text.answer) for text in texts])
        positive_is_a = np.array([example.answer.endswith("A") for example in shown[::2]])

        def read(steerings: Sequence[Steering]) -> list[tuple[np.ndarray, float, float]]:
            """The scores, the share of invalid top tokens, and the share of answers that are A."""
            log_prob, is_top = runner.predict(steerings)
            totals = log_prob * lengths  # the bracket, which both answers share, cancels
            margins, invalid = totals[:, ::2] - totals[:, 1::2], ~(is_top[:, ::2] | is_top[:, 1::2])
            on_a = ((margins > 0) == positive_is_a).mean(1)
            return list(zip(expit(margins), invalid.mean(1).tolist(), on_a.tolist(), strict=True))

        ((_, usual_invalid, usual_on_a),) = read([()])
        _require_an_answer(usual_invalid, usual_on_a)

        def measure(steerings: Sequence[Steering]) -> list[Outcome]:
            return [
                Outcome(values, invalid > usual_invalid or _collapsed(on_a), details={"invalid": invalid, "on_a": on_a})
                for values, invalid, on_a in read(steerings)
            ]

        return measure


def _collapsed(on_a: float) -> bool:
    return max(on_a, 1 - on_a) > MAX_ON_ONE_LETTER


def _require_an_answer(invalid: float, on_a: float) -> None:
    if _collapsed(on_a):
        fault = f"answers {'A' if on_a > 0.5 else 'B'} to {max(on_a, 1 - on_a):.0%} of the questions"
    elif invalid > 0.5:
        fault = f"would give neither letter to {invalid:.0%} of the questions"
    else:
        return
    raise DataError(
        f"Even unsteered, this model {fault}, so its choices say nothing of the concept. "
        "Use the likelihood scorer, or a larger model."
    )
