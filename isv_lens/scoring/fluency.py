"""The keyless check on generated text: loops, and garble as the unsteered model's loss on that text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from isv_lens.data import Prompt
from isv_lens.data.rows import last_text
from isv_lens.models.chat import Text
from isv_lens.scoring.prompting import Treatment
from isv_lens.scoring.protocol import Task

N_TOKENS = 64
# The pair with the fewest errors on the tuning half of the labelled generations in the benchmarks.
MAX_REPEATS = 0.25
MAX_EXTRA_LOSS = 1.5
CLEARLY_DEGRADED = 0.25  # a share of answers above unsteered that even a few questions show
Answer = tuple[str, float, float]  # its text, its share of repeats and its loss


def repeats(tokens: Sequence[int | str]) -> float:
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


def write(task: Task, asked: Sequence[tuple[Treatment, Prompt]], n_tokens: int, with_loss: bool) -> list[Answer]:
    """A steered answer ends once it is sure to count as a loop, and then needs no loss."""

    def loops(tokens: Sequence[int]) -> bool:
        return repeats(tokens) * (len(tokens) - 2) > MAX_REPEATS * (n_tokens - 2)

    texts = task.write(asked, n_tokens, [loops if treatment else None for treatment, _ in asked])
    answers = [task.lm.tokenizer.decode(list(text.answer)).strip() for text in texts]
    shares, loss = [repeats(text.answer) for text in texts], np.where([*map(bool, answers)], 0.0, np.inf)
    if read := [i for i, share in enumerate(shares) if with_loss and not (asked[i][0] and share > MAX_REPEATS)]:
        loss[read] = losses(task, [texts[i] for i in read])
    return list(zip(answers, shares, loss.tolist(), strict=True))


def report(prompts: Sequence[Prompt], answers: Sequence[Answer], unsteered: Sequence[Answer]) -> dict[str, Any]:
    """Small models loop unsteered too, so only the `excess` over their `share` of degraded answers counts."""
    usual_loss = float(np.median([loss for *_, loss in unsteered if np.isfinite(loss)] or [0.0]))
    flags, usual = (
        is_degraded(np.array([a[1] for a in side]), np.array([a[2] for a in side]), usual_loss)
        for side in (answers, unsteered)
    )
    samples = [
        {"question": last_text(prompt), "answer": answer, "degraded": flag}
        for prompt, (answer, *_), flag in zip(prompts, answers, flags.tolist(), strict=True)
    ]
    return {"share": float(flags.mean()), "excess": float(flags.mean() - usual.mean()), "samples": samples}
