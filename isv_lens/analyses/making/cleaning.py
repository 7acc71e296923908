"""What keeps written rows fit for a concept: no repeats, and no side given away by its length or its last character."""

import math
import re
from collections.abc import Sequence

from isv_lens.data import Row
from isv_lens.data.confounds import length_auc, words_of
from isv_lens.scoring.helper import Written

ALIKE = 0.75  # the share of their words that two near-duplicates have in common
MAX_AUC = 0.6
_ABBREVIATIONS = "".join(rf"(?<!\b{word})" for word in ("Dr", "Mr", "Mrs", "Ms", "St", "vs", r"e\.g", r"i\.e"))
_LIST_NUMBER = r"(?<!^\d)(?<!: \d)"
_SENTENCE_END = re.compile(rf"""{_ABBREVIATIONS}{_LIST_NUMBER}[.!?]["')]?(?=\s|$)|[\u3002\uff01\uff1f]""")


def finished(written: Written | None) -> str:
    """The whole sentences of a reply, without quotes around it."""
    if written is None or "\0" in written.text:
        return ""
    text = written.text.strip()
    if written.cut:
        text = text[: max((end.end() for end in _SENTENCE_END.finditer(text)), default=0)]
    return (text.strip('"') if '"' not in text[1:-1] and text.startswith('"') else text).strip()


class Seen:
    """Texts so far, to tell a new one from a near-duplicate."""

    def __init__(self) -> None:
        self._words: list[set[str]] = []

    def is_new(self, text: str) -> bool:
        words = words_of(text)
        if any(len(words & old) >= ALIKE * len(words | old) for old in self._words):
            return False
        self._words.append(words)
        return True


def evened(positive: str, negative: str) -> tuple[str, str] | None:
    """Each answer's first sentences, so that the two are closest in length, with one last character."""
    starts = [[text, *(text[: end.end()] for end in _SENTENCE_END.finditer(text))] for text in (positive, negative)]
    pairs = [_with_one_ending(one, two) for one in starts[0] for two in starts[1]]
    return min(filter(None, pairs), key=lambda pair: abs(_excess(*pair)), default=None)


def _with_one_ending(one: str, two: str) -> tuple[str, str] | None:
    if one[-1] == two[-1]:
        return one, two
    if {one[-1], two[-1]} & {"?", "\uff1f"}:  # a full stop would spoil a question
        return None
    stop = "\u3002" if "\u3002" in one + two else "."
    return one.rstrip(".!\u3002\uff01") + stop, two.rstrip(".!\u3002\uff01") + stop


def balanced(rows: Sequence[Row], most: float = math.inf) -> list[Row]:
    """Without the most lopsided rows, until length alone hardly tells the sides apart and at most `most` are left."""
    kept = list(rows)
    while kept and (abs((auc := length_auc(kept)) - 0.5) > MAX_AUC - 0.5 or len(kept) > most):
        kept.remove(max(kept, key=lambda row: (auc - 0.5) * _excess(row.positive[0], row.negative[0])))
    return kept


def _excess(positive: str, negative: str) -> float:
    return (len(positive) - len(negative)) / (len(positive) + len(negative))
