"""A user's clean and corrupted prompts, and the pairs that a concept's two sides make."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isv_lens.core.errors import DataError, InputError
from isv_lens.data.concept import Concept
from isv_lens.data.reading import naming, source_name
from isv_lens.data.records import column_key, read_records, unbroken
from isv_lens.data.rows import Message, Prompt, Row, as_chat, as_prompt, as_text, stem_of
from isv_lens.data.texts import Setting, Shown, as_shown, is_choice


@dataclass(frozen=True, kw_only=True)
class Pair:
    """A clean prompt and its corruption: another prompt, or the `subject` in it whose embeddings get noise.

    The metric is the mean token log-probability of `answer`, less that of `foil` if there is one.
    """

    clean: Prompt
    corrupted: Prompt | None = None
    subject: str | None = None
    answer: str
    foil: str | None = None

    def __post_init__(self) -> None:
        if (self.corrupted is None) == (self.subject is None):
            raise DataError("a pair needs either a corrupted prompt, or a subject to add noise to")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ("clean", "corrupted") and isinstance(value, list | tuple):
                object.__setattr__(self, field.name, as_prompt(value))
            elif value is not None or field.default is not None:
                as_text(value, field.name)
        if self.corrupted is not None and type(self.clean) is not type(self.corrupted):
            raise DataError("one prompt is a chat, and the other is plain text")


_FIELDS = [field.name for field in fields(Pair)]


def load_pairs(source: Any) -> tuple[Pair, ...]:
    """Read pairs from a file, a DataFrame or rows in memory. Other columns are ignored, and a bad row is refused."""
    pairs = []
    with naming(source_name(source)):
        for place, value in read_records([source] if isinstance(source, Pair) else source, _FIELDS):
            with naming(place):
                pairs.append(value if isinstance(value, Pair) else _pair(unbroken(value)))
        if not pairs:
            raise DataError("it has no rows")
        for name in ("subject", "foil"):
            if len({getattr(pair, name) is None for pair in pairs}) > 1:
                raise DataError(f"only some pairs have a {name}, so their effects could not be averaged")
    return tuple(pairs)


def _pair(record: Any) -> Pair:
    given = {column_key(key): cell for key, cell in record.items()} if isinstance(record, Mapping) else {}
    if not {"clean", "answer"} <= set(given):
        raise DataError("a pair has the fields clean, corrupted or subject, answer, and optionally foil")
    cells: dict[str, Any] = {name: None if given.get(name) == "" else unbroken(given.get(name)) for name in _FIELDS}
    return Pair(**cells)


def pairs_name(source: Any) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "the pairs"


class Sides(NamedTuple):
    """One question, asked after other questions that were answered on the positive side, and on the negative."""

    clean: Prompt
    corrupted: Prompt
    positive: tuple[str, ...]
    negative: tuple[str, ...]

    @property
    def stem(self) -> str:
        return stem_of(self.clean[-1:])


def concept_sides(concept: Concept, setting: Setting, shots: int, most: int | None, seed: int) -> list[Sides]:
    """The first `most` validation questions, each after `shots` train rows of its own."""
    if most is not None and most < 1:
        raise InputError(f"max_questions must be at least 1; got {most}.")
    train, asked = _answered(concept.train, setting), _answered(concept.validation[:most], setting)
    if not 1 <= shots <= len(train):
        raise InputError(f"shots must be between 1 and the {len(train)} train rows; got {shots}.")
    random, close, found = np.random.default_rng(seed), ")" * is_choice(setting), []
    for question, positive, negative in asked:
        chat = as_chat(question)
        shown = [train[i] for i in random.choice(len(train), shots, replace=False)]
        opening = next(i for i, message in enumerate(chat) if not _instructs(message))
        prompts = [list(chat[:opening]), list(chat[:opening])]
        for shot, *answers in shown:
            turns = [turn for turn in as_chat(shot) if not _instructs(turn)]
            for prompt, side in zip(prompts, answers, strict=True):
                prompt += [*turns, Message("assistant", side[0] + close)]
        clean, corrupted = ((*prompt, *chat[opening:]) for prompt in prompts)
        found.append(Sides(clean, corrupted, positive, negative))
    return found


def _instructs(message: Message) -> bool:
    """Chat templates take such a message only at the start."""
    return message.role in ("system", "developer")


def _answered(rows: Sequence[Row], setting: Setting) -> list[Shown]:
    if not all(row.positive and row.negative for row in rows):
        raise DataError(
            "Patching between a concept's sides needs a positive and a negative answer to every question, "
            "and labelled texts have none to align. Give clean and corrupted prompts instead."
        )
    return as_shown(rows, setting)
