"""The scores in a run folder of format 1, so that its mining or search carries on without measuring them again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isv_lens.core.cache import Cache, digest
from isv_lens.core.interventions import Steering
from isv_lens.core.storage import checksum
from isv_lens.scoring.protocol import Task

Unit = Sequence[Steering]


def carry_over(
    cache: Cache, task: Task, scorer: dict[str, Any], units: Sequence[Unit], measure: Callable[[Any], Any]
) -> None:
    """Their keys left out part of the model's identity, so they count only if the unsteered scores are still theirs."""
    store: Any = cache.store
    if (model := getattr(store, "format_1_model", None)) is None:
        return
    texts = {"rows": ascii(task.rows), "template": task.chat.template_args}
    context = checksum({"model": model, "single": task.single_heads, **texts}, {})

    def stored(unit: Unit) -> Any:
        if any(item.conditions for steering in unit for item in steering):  # the old key would not tell
            return None
        layout = [[(str(i.site), i.coefficient, i.positions, i.operator.name) for i in steering] for steering in unit]
        tensors = {f"{i} {j}": item.tensor.numpy() for i, items in enumerate(unit) for j, item in enumerate(items)}
        return store.in_format_1(checksum({"what": scorer, "context": context, "steerings": layout}, tensors)[:32])

    if (before := stored([()])) and np.allclose(before[0]["values"], measure([[()]])[0][0]["values"], 0, 1e-5):
        for unit in cache.lacks(units):
            if (value := stored(unit)) is not None:
                store[digest([cache.scope, unit])] = value
