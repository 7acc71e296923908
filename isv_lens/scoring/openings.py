"""The chance that the model's answer opens in one of a few given ways. It needs no answers in the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Steering
from isv_lens.scoring.protocol import Measure, Outcome, Task


class Openings:
    """A scorer for labelled prompts. For refusal: `Openings(["I'm sorry", "I cannot"])`."""

    scale = (0.0, 1.0)
    reads_text = False

    def __init__(self, openings: str | Sequence[str]) -> None:
        self.openings = [openings] if isinstance(openings, str) else list(openings)
        if not self.openings or not all(isinstance(text, str) and text.strip() for text in self.openings):
            raise InputError(f"openings must be one or more texts; got {openings!r}.")

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": "openings", "openings": self.openings}

    def prepare(self, task: Task) -> Measure:
        own = {task.chat.encode(task.rows[0].prompt, text).answer: text for text in self.openings}
        # An opening that goes on from another is counted in that one already.
        kept = {ids: text for ids, text in own.items() if not any(ids[:n] in own for n in range(len(ids)))}
        runner = task.runner([task.chat.encode(row.prompt, text) for row in task.rows for text in kept.values()])

        def measure(steerings: Sequence[Steering]) -> list[Outcome]:
            means = runner.predict(steerings).log_prob.reshape(len(steerings), len(task.rows), len(kept))
            return [Outcome(chances) for chances in np.exp(means * list(map(len, kept))).sum(-1)]

        return measure
