"""Traits that a rule can read off a text. They need no helper, and a small helper misses even these."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from isv_lens.scoring.fluency import MAX_REPEATS, repeats
from isv_lens.scoring.helper import Pair


def _has(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.IGNORECASE | re.MULTILINE).search


RULES: dict[str, Callable[[str], object]] = {
    "is mostly in capitals": lambda text: sum(map(str.isupper, text)) > sum(map(str.islower, text)),
    "has emoji": _has("[\U0001f300-\U0001faff\u2600-\u27bf]"),
    "has an exclamation mark": _has("[!\uff01]"),
    "has a question mark": _has("[?\uff1f]"),
    "has a list": _has(r"^\s*(?:[-*\u2022]|\d+[.)]) "),
    "says sorry": _has(r"\bsorry\b|\bapolog"),
    "says that it is an AI": _has(r"\bas an? (?:[\w-]+ ){0,2}(?:AI|chatbot|language model)\b"),
    "repeats its phrases": lambda text: repeats(text.split()) > MAX_REPEATS,
}


def counted(trait: str, pairs: Sequence[Pair]) -> Float[np.ndarray, " pair"]:
    """1 where only the first answer has the trait, -1 where only the second has, and otherwise 0."""
    return np.array([bool(RULES[trait](pair.first)) - bool(RULES[trait](pair.second)) for pair in pairs], float)
