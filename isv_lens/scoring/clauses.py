"""Reading an answer clause by clause.

A model's answer is several times as long as a typical train answer. Embedded whole, its topic drowns the few words that
show the concept, and a short answer scores more extremely than a long one that says the same.
"""

import re

import numpy as np
from jaxtyping import Float

_END = re.compile(r"(?<=[.!?,;:])\s+|\n+|(?<=[\u3002\uff01\uff1f\uff0c\uff1b\uff1a])")  # and as CJK writes them
_LEAST_BYTES = 8  # a shorter piece, such as "1." or "Sorry,", joins the next
_MOST_CLAUSES = 12  # later ones would weigh under 1% together
_DECAY = 0.65


def clauses(text: str) -> list[str]:
    parts = [""]
    for piece in filter(None, map(str.strip, _END.split(text))):
        if len(parts[-1].encode()) < _LEAST_BYTES:
            parts[-1] = f"{parts[-1]} {piece}".lstrip()
        else:
            parts.append(piece)
    return parts[:_MOST_CLAUSES]


def opening_mean(values: Float[np.ndarray, " clause"]) -> float:
    """An answer takes its stance early and then explains it, so each clause weighs less than the one before."""
    return float(np.average(values, weights=_DECAY ** np.arange(len(values))))
