"""Which side a label stands for."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_SHARE_LEFT_OUT

_SIDES = dict.fromkeys(("1", "true", "yes", "positive"), True) | dict.fromkeys(("0", "false", "no", "negative"), False)
_USUAL = "1/0, true/false, yes/no or positive/negative"


def _key(label: Any) -> str:
    """pandas gives a gap as NaN, and writes 1 as 1.0 in a column that has one."""
    key = "" if label is None else str(label).strip().casefold().removesuffix(".0")
    return "" if key == "nan" else key


def is_positive(label: Any, sides: Mapping[str, bool] = _SIDES, usual: str = _USUAL) -> bool:
    if (key := _key(label)) not in sides:
        raise DataError(f"the label {key[:30]!r} is not {usual}" if key else "the label is empty")
    return sides[key]


def may_pick_a_choice(label: Any) -> bool:
    """Whether the label is a number or a letter, as the place of an answer among several is."""
    key = _key(label)
    return key.isdigit() or len(key) == 1


def label_reader(labels: Iterable[Any], positive_label: Any) -> Callable[[Any], bool]:
    """``is_positive`` for a source with these labels, once it is clear which of them is the positive one."""
    counts = Counter(key for label in labels if not isinstance(label, DataError) and (key := _key(label)))
    seen = ", ".join(repr(key[:30]) for key, _ in counts.most_common(8)) + ", ..." * (len(counts) > 8)
    if positive_label is None:
        if sum(count for key, count in counts.items() if key not in _SIDES) > MAX_SHARE_LEFT_OUT * counts.total():
            raise DataError(
                f"its labels are {seen}, not {_USUAL}: "
                "name the one that shows the concept with --positive-label (in Python, positive_label=)"
            )
        return is_positive
    if (positive := _key(positive_label)) not in counts:
        raise DataError(f"--positive-label is {positive_label!r}, but its labels are {seen or 'empty'}")
    del counts[positive]
    # Beside one clear opposite, a rare label is a slip or a gap. Without one, it is one class against the rest.
    negatives = [key for key, count in counts.items() if count >= (1 - MAX_SHARE_LEFT_OUT) * counts.total()]
    sides = dict.fromkeys(negatives or counts, False) | {positive: True}
    return partial(is_positive, sides=sides, usual=" or ".join(repr(key[:30]) for key in (positive, *negatives)))
