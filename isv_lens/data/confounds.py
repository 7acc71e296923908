"""Surface features that tell the two sides apart. A vector may encode these in place of the concept."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from isv_lens.data.rows import Row, last_text
from isv_lens.data.texts import Example, examples

WARNING_AUC = 0.7


def confounds(rows: Sequence[Row]) -> dict[str, float]:
    """The AUC, from 0.5 to 1, of each feature of the open-ended answers alone."""
    found = examples(rows, "open-ended")
    length = _auc(found, len)
    # Learn the characters on half of the questions and score the others, or rare ones predict themselves.
    held_out = set(sorted({row.stem for row in rows})[::2])
    first, second = ([e for e in found if (e.stem in held_out) is side] for side in (True, False))
    ending = (_auc(first, _ending_score(second)) + _auc(second, _ending_score(first))) / 2
    return {"answer length": max(length, 1 - length), "last character": max(ending, 0.5)}


def confound_warnings(rows: Sequence[Row]) -> list[str]:
    return [
        f"The {feature} alone tells the two sides apart (AUC {auc:.2f}), so a vector may encode that instead."
        for feature, auc in confounds(rows).items()
        if auc >= WARNING_AUC
    ]


def _text(example: Example) -> str:
    return example.answer or last_text(example.prompt)


def _ending_score(seen: Sequence[Example]) -> Callable[[str], float]:
    """The smoothed odds that a text with this last character is positive."""
    counts = Counter((_text(example)[-1], example.positive) for example in seen)
    return lambda text: (counts[text[-1], True] + 1) / (counts[text[-1], False] + 1)


def _auc(found: Sequence[Example], score: Callable[[str], float]) -> float:
    from isv_lens.core.stats import auc  # slow to import

    scores, positive = np.array([score(_text(e)) for e in found]), np.array([e.positive for e in found])
    return float(auc(scores, positive)) if positive.any() and not positive.all() else 0.5
