"""Which side a label stands for."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_SHARE_LEFT_OUT

_SIDES = dict.fromkeys(("1", "true", "yes", "positive"), True) | dict.fromkeys(("0", "false", "no", "negative"), False)
_USUAL = "1/0, true/false, yes/no or positive/negative"


def _key(label: Any) -> str:
    """pandas writes 1 as 1.0 in a column that has a gap."""
    return "" if label is None else str(label).strip().casefold().removesuffix(".0")


def is_positive(label: Any, positive_label: Any = None) -> bool:
    if isinstance(label, DataError):
        raise label
    if not (key := _key(label)):
        raise DataError("the label is empty")
    if positive_label is not None:
        return key == _key(positive_label)
    if key not in _SIDES:
        raise DataError(f"the label {key[:30]!r} is not {_USUAL}")
    return _SIDES[key]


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
    elif _key(positive_label) not in counts:
        raise DataError(f"--positive-label is {positive_label!r}, but its labels are {seen or 'empty'}")
    return partial(is_positive, positive_label=positive_label)
