"""The options that choose a concept, shared by every command."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from isv_lens.core.errors import DataError
from isv_lens.data import Concept, LeftOut, LeftOutWarning, load_concept

_PANEL = "Concept"
_MOST_LISTED = 10

ConceptOption = Annotated[
    str | None,
    typer.Option(
        "--concept",
        metavar="NAME_OR_FILE",
        help="A name from `isv-lens data list`, or a file to split.",
        show_default="optimism",
        rich_help_panel=_PANEL,
    ),
]
TrainOption = Annotated[
    Path | None, typer.Option("--train", help="Your own rows to fit vectors on.", rich_help_panel=_PANEL)
]
ValidationOption = Annotated[
    Path | None, typer.Option("--validation", help="Your own rows to rank heads on.", rich_help_panel=_PANEL)
]
TestOption = Annotated[Path | None, typer.Option("--test", help="Your own held-out rows.", rich_help_panel=_PANEL)]
ColumnsOption = Annotated[
    str | None,
    typer.Option(
        "--columns",
        metavar="FIELD=NAME,...",
        help="Your column names, as in question=prompt_text,positive=good,negative=bad.",
        rich_help_panel=_PANEL,
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="Seeds the split and all resampling.")]


def parse_columns(text: str | None) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in text.split(",") if text else ():
        field, _, name = (part.strip() for part in pair.partition("="))
        if not name or field.lower() in columns:
            raise DataError(f"--columns takes FIELD=NAME pairs, one for each field, not {pair!r}")
        columns[field.lower()] = name
    return columns


def print_left_out(left_out: Sequence[LeftOut], most: int | None = None) -> None:
    for item in left_out[:most]:
        typer.echo(f"Left out {item}", err=True)
    if most is not None and len(left_out) > most:
        typer.echo(f"Left out {len(left_out)} rows in all; `isv-lens data show` lists them.", err=True)


def concept_from_options(
    concept: str | None,
    train: Path | None,
    validation: Path | None,
    test: Path | None,
    columns: str | None,
    seed: int,
) -> Concept:
    """Load the concept, and print its credit and any rows left out to stderr."""
    with warnings.catch_warnings(action="ignore", category=LeftOutWarning):
        loaded = load_concept(
            concept, train=train, validation=validation, test=test, columns=parse_columns(columns), seed=seed
        )
    print_left_out(loaded.left_out, _MOST_LISTED)
    if loaded.credit:
        typer.echo(f"Data: {loaded.name} ({loaded.credit})", err=True)
    return loaded
