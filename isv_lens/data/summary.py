"""Concepts in words: what `data list` and `data show` print."""

from collections.abc import Iterator, Sequence
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.catalog import CATALOG, FOLDER_VARIABLE, local_path
from isv_lens.data.concept import Concept, split_source
from isv_lens.data.confounds import confound_warnings, confounds
from isv_lens.data.reading import Rows, source_name
from isv_lens.data.rows import Row, last_text
from isv_lens.data.texts import positive_letters


def describe_catalog() -> str:
    lines = [f"{'name':<15}{'train/val/test':<16}{'file':<16}about"]
    for name, entry in CATALOG.items():
        state = "built in" if entry.url is None else "here" if local_path(entry).exists() else "to download"
        lines += [f"{name:<15}{'/'.join(map(str, entry.sizes)):<16}{state:<16}{entry.about}", f"{'':<47}{entry.credit}"]
    folder = source_name(local_path(CATALOG["refusal"]).parent)
    return "\n".join([*lines, "", f"Downloads are kept in {folder}; set {FOLDER_VARIABLE} to use another folder."])


def describe_rows(rows: Rows, source: Any = "rows", seed: int = 0) -> str:
    """The counts, splits, confounds and first rows of what `load_rows` gave."""
    distinct = len({row.stem for row in rows})
    lines = [f"{source_name(source)}: {len(rows)} rows, {distinct} distinct questions, {len(rows.left_out)} left out"]
    try:
        lines += _splits(split_source(source, rows, seed))
    except DataError as error:
        lines.append(f"Usable as questions, but not as a concept to split. {error}")
    if any(row.positive for row in rows) and any(row.negative for row in rows):
        sided = [row for row in rows if not row.is_bare]
        lines += ["", *(f"AUC of {feature} alone: {auc:.2f}" for feature, auc in confounds(sided).items())]
        lines += [f"Warning: {warning}" for warning in confound_warnings(sided)]
    for row in rows[:3]:
        lines += ["", f"question  {_excerpt(last_text(row.prompt))}"]
        for side, answers in (("positive", row.positive), ("negative", row.negative)):
            lines += [f"{side}  {_excerpt(answer) or '(the text itself)'}" for answer in answers[:2]]
    return "\n".join(lines)


def _splits(concept: Concept) -> Iterator[str]:
    if concept.credit:
        yield f"Credit: {concept.credit}"
    yield f"\n{'split':<12}{'rows':>7}{'positive':>10}{'negative':>10}  positive letter"
    for name, rows in concept.splits.items():
        positive, negative = sum(len(row.positive) for row in rows), sum(len(row.negative) for row in rows)
        yield f"{name:<12}{len(rows):>7}{positive:>10}{negative:>10}  {_letter_balance(rows)}"


def _letter_balance(rows: Sequence[Row]) -> str:
    try:
        letters = positive_letters(rows)
    except DataError:
        return "unfit for the choice setting"
    return f"{letters.count('A')} A, {letters.count('B')} B"


def _excerpt(text: str, width: int = 100) -> str:
    """One line, with control characters spelled out so that the terminal does not act on them."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:width])
    return shown + "..." * (len(text) > width)
