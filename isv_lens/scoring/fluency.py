"""The keyless check on generated text: loops, and garble as the unsteered model's loss on that text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from isv_lens.core.interventions import Steering
from isv_lens.data import questions
from isv_lens.data.rows import last_text
from isv_lens.models.chat import Text
from isv_lens.scoring.protocol import Task

N_TOKENS = 64
# The pair with the fewest errors on the tuning half of the labelled generations in the benchmarks.
MAX_REPEATS = 0.25
MAX_EXTRA_LOSS = 1.5
CLEARLY_DEGRADED = 0.25  # a share of answers above unsteered that even a few questions show


def repeats(tokens: Sequence[int]) -> float:
    """The share of a text's three-token runs that it has already had."""
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def losses(task: Task, texts: Sequence[Text]) -> Float[np.ndarray, " text"]:
    """The unsteered model's mean loss on each answer. Saying nothing counts as garble."""
    spoken = [i for i, text in enumerate(texts) if task.lm.tokenizer.decode(list(text.answer)).strip()]
    found = np.full(len(texts), np.inf)
    if spoken:
        found[spoken] = -task.runner([texts[i] for i in spoken]).predict().log_prob[0]
    return found


def is_degraded(repeat_share: np.ndarray, loss: np.ndarray, usual_loss: float) -> Bool[np.ndarray, " text"]:
    """`usual_loss` is the median on the unsteered model's own answers."""
    return (repeat_share > MAX_REPEATS) | (loss > usual_loss + MAX_EXTRA_LOSS)


@dataclass(frozen=True, eq=False)
class TextCheck:
    """Generates on the first `n` questions of a task. Small models loop unsteered too, so only the excess counts."""

    task: Task
    n: int

    def __call__(self, steerings: Sequence[Steering]) -> list[dict[str, Any]]:
        """For each steering: the `share` of degraded answers, its `excess` over unsteered, and the `samples`."""
        usual_loss, usual = self._unsteered
        found = iter(self._read([steering for steering in steerings if steering], usual_loss))
        reports = [next(found) if steering else usual for steering in steerings]
        return [report | {"excess": report["share"] - usual["share"]} for report in reports]

    @cached_property
    def _prompts(self) -> list[Any]:
        return questions(self.task.rows, "open-ended")[: self.n]

    @cached_property
    def _unsteered(self) -> tuple[float, dict[str, Any]]:
        (texts,) = self.task.answers(self._prompts, [()], N_TOKENS)
        loss = losses(self.task, texts)
        usual = float(np.median(loss[np.isfinite(loss)])) if np.isfinite(loss).any() else 0.0
        return usual, self._report(texts, loss, usual)

    def _read(self, steerings: Sequence[Steering], usual_loss: float) -> list[dict[str, Any]]:
        answers = self.task.answers(self._prompts, steerings, N_TOKENS) if steerings else []
        loss = losses(self.task, [text for texts in answers for text in texts]).reshape(-1, len(self._prompts))
        return [self._report(texts, own, usual_loss) for texts, own in zip(answers, loss, strict=True)]

    def _report(self, texts: Sequence[Text], loss: np.ndarray, usual_loss: float) -> dict[str, Any]:
        flags = is_degraded(np.array([repeats(text.answer) for text in texts]), loss, usual_loss)
        samples = [
            {
                "question": last_text(prompt),
                "answer": self.task.lm.tokenizer.decode(list(text.answer)).strip(),
                "degraded": flag,
            }
            for prompt, text, flag in zip(self._prompts, texts, flags.tolist(), strict=True)
        ]
        return {"share": float(flags.mean()), "samples": samples}
