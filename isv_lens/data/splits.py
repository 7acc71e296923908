"""Train, validation and test, kept apart by question."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from isv_lens.core.errors import DataError
from isv_lens.data.rows import Row, last_text

SPLITS = ("train", "validation", "test")
MIN_QUESTIONS = 4

Sizes = tuple[int, int, int]


def default_sizes(count: int) -> Sizes:
    """Train takes 15% as in the paper, but at least 32 rows or a third. The other two share the rest."""
    train = max(round(0.15 * count), min(32, count // 3))
    test = (count - train) // 2
    return train, count - train - test, test


def split_rows(rows: Sequence[Row], sizes: Sizes, seed: int) -> list[tuple[Row, ...]]:
    """Split in proportion to ``sizes``. The rows' order plays no part."""
    room = {name: round(len(rows) * size / sum(sizes)) for name, size in zip(SPLITS[:2], sizes, strict=False)}
    splits: dict[str, list[Row]] = {name: [] for name in SPLITS}
    for group in _shuffled_groups(rows, seed):
        name = next((name for name in room if len(splits[name]) + len(group) <= room[name]), "test")
        splits[name] += group
    return [tuple(split) for split in splits.values()]


def _shuffled_groups(rows: Iterable[Row], seed: int) -> list[list[Row]]:
    """Each stem's rows, shuffled so that any stretch holds both labels of unpaired data in proportion."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.stem, []).append(row)
    by_sides: dict[tuple[bool, bool], list[list[Row]]] = {}
    for stem in sorted(groups, key=lambda stem: hashlib.sha256(f"{seed}:{stem}".encode()).digest()):
        group = groups[stem]
        sides = any(row.positive for row in group), any(row.negative for row in group)
        by_sides.setdefault(sides, []).append(sorted(group, key=ascii) if len(group) > 1 else group)
    placed = [
        ((rank + 0.5) / len(alike), sides, group)
        for sides, alike in by_sides.items()
        for rank, group in enumerate(alike)
    ]
    return [group for *_, group in sorted(placed, key=lambda item: item[:2])]


def check_enough(rows: Sequence[Row], what: str, needed: int = MIN_QUESTIONS) -> None:
    counts = {side: len({row.stem for row in rows if getattr(row, side)}) for side in ("positive", "negative")}
    if not any(counts.values()) and rows:
        raise DataError(
            f"{what} has questions but no answers: a concept needs positive and negative ones, or a label "
            "(map other column names with --columns positive=NAME,negative=NAME)"
        )
    for side, count in counts.items():
        if not count and rows:
            raise DataError(f"{what} is one-sided: it has no {side} example")
    if (least := min(counts.values())) < needed:
        raise DataError(f"{what} has too few rows: each side needs {needed} distinct questions, not {least}")


def check_disjoint(splits: Mapping[str, Sequence[Row]]) -> None:
    for first, second in combinations(splits, 2):
        stems = {row.stem for row in splits[first]}
        if shared := [row for row in splits[second] if row.stem in stems]:
            raise DataError(
                f"{first} and {second} overlap: {len(shared)} {second} rows repeat a {first} question, "
                f"such as {last_text(shared[0].prompt)[:60]!r}"
            )
