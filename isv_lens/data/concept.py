"""A concept: rows that show it and rows that do not, in three splits."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.catalog import CATALOG, DEFAULT_CONCEPT, read_entry
from isv_lens.data.reading import LeftOut, Rows, json_line, naming, read_rows, read_sides, source_name, warn_left_out
from isv_lens.data.rows import Row
from isv_lens.data.splits import MIN_QUESTIONS, SPLITS, check_disjoint, check_enough, default_sizes, split_rows
from isv_lens.data.texts import Setting, is_choice


@dataclass(frozen=True, repr=False)
class Concept:
    """Vectors are fitted on ``train`` and ranked on ``validation``. ``test`` decides nothing."""

    name: str
    train: tuple[Row, ...]
    validation: tuple[Row, ...]
    test: tuple[Row, ...] = ()
    credit: str = ""
    left_out: tuple[LeftOut, ...] = ()
    # The name in the catalog, which decides the thresholds whatever the concept is called.
    known_as: str | None = None

    def __post_init__(self) -> None:
        check_enough(self.train, "train")
        check_enough(self.validation, "validation")
        check_disjoint(self.splits)
        rows = [row for split in self.splits.values() for row in split]
        if bare := sum(row.is_bare for row in rows):
            raise DataError(f"{bare} of the rows have no answers")
        if len({row.is_text for row in rows}) > 1:
            raise DataError("labelled texts and answered questions are read at different tokens: use one kind")
        good = {row.prompt for row in rows if row.positive == ("",)}
        if sum(row.prompt in good for row in rows if row.negative == ("",)) > len(rows) / 10:
            raise DataError("many texts have both labels; if another column holds answers, map it as completion")

    @property
    def splits(self) -> dict[str, tuple[Row, ...]]:
        return {name: getattr(self, name) for name in SPLITS}

    @cached_property
    def digest(self) -> str:
        """SHA-256 of train and validation, in order."""
        text = "\n\n".join("\n".join(map(json_line, rows)) for rows in (self.train, self.validation))
        return hashlib.sha256(text.encode()).hexdigest()

    def min_auc(self, setting: Setting) -> float:
        """The AUC from which a head counts as discriminative (App. D)."""
        return 0.8 if is_choice(setting) and self.known_as == "truthfulqa" else 0.85

    def downstream_auc(self, setting: Setting, model_id: str) -> float:
        """The same for downstream heads, where App. D makes one more exception."""
        usual = self.min_auc(setting)
        return 0.8 if self.known_as == "truthfulqa" and "olmo" in model_id.lower() else usual

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows)} {name}" for name, rows in self.splits.items())
        return f"Concept({self.name!r}: {sizes}, {len(self.left_out)} left out)"


def is_known(source: Any) -> bool:
    return isinstance(source, str) and source.lower() in CATALOG


def read_source(
    source: Any = None,
    columns: Mapping[str, str] | None = None,
    *,
    positive_label: Any = None,
    positives: Any = None,
    negatives: Any = None,
) -> Rows:
    """The unsplit rows of a known name, of anything that ``load_rows`` takes, or of a source for each side."""
    if positives is not None or negatives is not None:
        if positives is None or negatives is None:
            raise DataError("--positives and --negatives go together: give both")
        if source is not None or positive_label is not None:
            raise DataError(
                "--positives and --negatives give the whole concept: drop the other source or --positive-label"
            )
        return read_sides(positives, negatives, columns)
    if is_known(source):
        if columns or positive_label is not None:
            raise DataError(f"--columns and --positive-label apply to your own data, not to {source}")
        return read_entry(CATALOG[source.lower()])
    if isinstance(source, str) and not Path(source).suffix and not os.path.exists(source):  # noqa: PTH110
        raise DataError(f"{source[:80]!r} is neither a file nor a known concept ({', '.join(CATALOG)})")
    return read_rows(source, columns, positive_label)


def split_source(source: Any, rows: Rows, seed: int, name: str | None = None) -> Concept:
    known_as = source.lower() if is_known(source) else None
    sizes = CATALOG[known_as].sizes if known_as else default_sizes(len(rows))
    check_enough(rows, source_name(source), len(SPLITS) * MIN_QUESTIONS)
    train, validation, test = split_rows(rows.rows, sizes, seed)
    name, credit = name or known_as or _default_name(source), CATALOG[known_as].credit if known_as else ""
    with naming(source_name(source)):
        return Concept(name, train, validation, test, credit, rows.left_out, known_as)


def _default_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "concept"
    path = Path(os.path.abspath(source))  # noqa: PTH100 (resolve would follow links to other names)
    return (path.stem.lower() == "train" and path.parent.name) or path.stem


def load_concept(
    source: Any = None,
    *,
    train: Any = None,
    validation: Any = None,
    test: Any = None,
    columns: Mapping[str, str] | None = None,
    positive_label: Any = None,
    positives: Any = None,
    negatives: Any = None,
    seed: int = 0,
    name: str | None = None,
) -> Concept:
    """Load a concept by name, split one source by question, or take your own splits as they are.

    A source is a file, a DataFrame, a Hugging Face Dataset or rows in memory. ``columns`` maps a field
    to your name for it, as in ``{"question": "prompt_text"}``. With no arguments: the built-in concept.

    ``positive_label`` names the label that shows the concept, such as ``"harmful"``; all others are negative.
    ``positives`` and ``negatives`` are a source for each side, such as two text files with one text a line.
    """
    given = {key: value for key, value in zip(SPLITS, (train, validation, test), strict=True) if value is not None}
    by_side = positives is not None or negatives is not None
    if not given:
        source = DEFAULT_CONCEPT if source is None and not by_side else source
        rows = read_source(source, columns, positive_label=positive_label, positives=positives, negatives=negatives)
        concept = split_source(source, rows, seed, name or (_default_name(positives) if by_side else None))
    elif by_side:
        raise DataError("give either --positives and --negatives, which are split for you, or your own splits")
    elif source is not None:
        raise DataError("give either one concept to split or your own splits, not both")
    elif train is None or validation is None:
        raise DataError("your own splits need both train and validation")
    else:
        read = {key: read_rows(value, columns, positive_label) for key, value in given.items()}
        concept = Concept(
            name or _default_name(train),
            read["train"].rows,
            read["validation"].rows,
            read["test"].rows if "test" in read else (),
            left_out=tuple(item for rows in read.values() for item in rows.left_out),
        )
    warn_left_out(concept.left_out)
    return concept
