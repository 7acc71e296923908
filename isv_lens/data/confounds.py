"""Surface features that tell the two sides apart. A vector may encode these in place of the concept."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from isv_lens.data.rows import Row, last_text
from isv_lens.data.texts import Example, examples

WARNING_AUC = 0.7
EASY_AUC, N_WORDS, _LEAST_GAP = 0.98, 8, 0.1
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces


def confounds(rows: Sequence[Row]) -> dict[str, float]:
    """The AUC, from 0.5 to 1, of each feature of the open-ended answers alone."""
    length, ending = length_auc(rows), _held_out_auc(rows, _ending_score)
    return {"answer length": max(length, 1 - length), "last character": max(ending, 0.5)}


def length_auc(rows: Sequence[Row]) -> float:
    """Above 0.5, the positive answers are the longer."""
    return _auc(examples(rows, "open-ended"), len)


def confound_warnings(rows: Sequence[Row]) -> list[str]:
    lines = [
        f"The {feature} alone tells the two sides apart (AUC {auc:.2f}), so a vector may encode that instead."
        for feature, auc in confounds(rows).items()
        if auc >= WARNING_AUC
    ]
    if (auc := _held_out_auc(rows, _word_score)) >= EASY_AUC:
        words = ", ".join(word[:20] for word in _telling_words(examples(rows, "open-ended")))
        lines.append(
            f"The data may be too easy: a few words tell the two sides apart (AUC {auc:.2f}: {words}). Most heads "
            "can then detect it, whatever they encode. Vary the wording."
        )
    return lines


def words_of(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _held_out_auc(rows: Sequence[Row], learn: Callable[[Sequence[Example]], Callable[[str], float]]) -> float:
    """Learn on half of the questions and score the others, or rare features predict themselves."""
    found, held_out = examples(rows, "open-ended"), set(sorted({row.stem for row in rows})[::2])
    first, second = ([e for e in found if (e.stem in held_out) is side] for side in (True, False))
    return (_auc(first, learn(second)) + _auc(second, learn(first))) / 2


def _telling_words(seen: Sequence[Example]) -> dict[str, float]:
    """The words whose share of the texts differs most between the sides, and by how much."""
    sizes, gaps = Counter(example.positive for example in seen), defaultdict[str, float](float)
    for example in seen:
        for word in words_of(_text(example)):
            gaps[word] += (1 if example.positive else -1) / sizes[example.positive]
    leading = sorted(gaps, key=lambda word: (-round(abs(gaps[word]), 9), word))[:N_WORDS]
    return {word: gaps[word] for word in leading if abs(gaps[word]) >= _LEAST_GAP}


def _word_score(seen: Sequence[Example]) -> Callable[[str], float]:
    gaps = _telling_words(seen)
    return lambda text: sum(gaps[word] for word in sorted(words_of(text) & gaps.keys()))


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
