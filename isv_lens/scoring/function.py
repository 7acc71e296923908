"""A user's own function as a scorer."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Steering
from isv_lens.data import Row
from isv_lens.hooks.bundle import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import Model
from isv_lens.scoring.protocol import Measure, Outcome, Task

ScoreFunction = Callable[[Model, Sequence[Row], Bundle], Any]


@dataclass(frozen=True)
class FunctionScorer:
    """`function(model, rows, bundle)` returns a number for each row, or an `Outcome` to mark degradation too."""

    function: ScoreFunction
    # Nothing shows whether a function still computes what it did, so no other call reuses its scores.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    scale = (np.nan, np.nan)  # unknown, so the answers that it flags are left out and not given the worst score
    reads_text = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": getattr(self.function, "__name__", type(self.function).__name__)}

    def prepare(self, task: Task) -> Measure:
        def outcome(steering: Steering) -> Outcome:
            found = self.function(task.lm.model, task.rows, _as_bundle(task, steering))
            if not isinstance(found, Outcome):
                found = Outcome(np.array(found.tolist() if hasattr(found, "tolist") else found, dtype=np.float64))
            if (
                np.shape(found.values) != (len(task.rows),)
                or not np.isfinite(found.values).any()
                or np.isinf(found.values).any()
            ):
                raise InputError(
                    f"The scorer {self.settings['name']} must give a finite number for each of {len(task.rows)} rows."
                )
            return found

        return lambda steerings: [outcome(steering) for steering in steerings]


def _as_bundle(task: Task, steering: Steering) -> Bundle:
    if not steering:
        return Bundle()
    assert task.provenance
    return Bundle([Steer(task.provenance, task.lm.grid(steering[0].site.kind), None, tuple(steering))])
