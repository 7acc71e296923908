"""`isv-lens data`: see a concept before spending a model's time on it."""

from collections.abc import Sequence
from typing import Annotated

import typer

from isv_lens.cli.concept_options import ColumnsOption, SeedOption, parse_columns, print_left_out
from isv_lens.core.errors import DataError
from isv_lens.data import Concept, Row
from isv_lens.data.catalog import CATALOG, FOLDER_VARIABLE, local_path
from isv_lens.data.concept import read_source, split_source
from isv_lens.data.confounds import WARNING_AUC, confounds
from isv_lens.data.reading import json_line, source_name
from isv_lens.data.rows import last_text
from isv_lens.data.texts import positive_letters

app = typer.Typer(help="List the known concepts, or look into one.", no_args_is_help=True)


@app.command("list")
def list_concepts() -> None:
    """List the concepts that are known by name. Downloads nothing."""
    typer.echo(f"{'name':<15}{'train/val/test':<16}{'file':<16}about")
    for name, entry in CATALOG.items():
        state = "built in" if entry.url is None else "here" if local_path(entry).exists() else "to download"
        typer.echo(f"{name:<15}{'/'.join(map(str, entry.sizes)):<16}{state:<16}{entry.about}")
        typer.echo(f"{'':<47}{entry.credit}")
    folder = source_name(local_path(CATALOG["refusal"]).parent)
    typer.echo(f"\nDownloads are kept in {folder}; set {FOLDER_VARIABLE} to use another folder.")


@app.command()
def show(
    source: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="A known concept or a file.")],
    columns: ColumnsOption = None,
    seed: SeedOption = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as a line of JSON.")] = False,
) -> None:
    """Show a concept's counts, splits, confounds, rows left out and first rows."""
    rows = read_source(source, parse_columns(columns))
    print_left_out(rows.left_out)
    if as_json:
        typer.echo("\n".join(map(json_line, rows)))
        return
    name, distinct = source_name(source), len({row.stem for row in rows})
    typer.echo(f"{name}: {len(rows)} rows, {distinct} distinct questions, {len(rows.left_out)} left out")
    try:
        concept = split_source(source, rows, seed)
    except DataError as error:
        typer.echo(f"Usable as questions, but not as a concept to split. {error}")
    else:
        _print_splits(concept)
    if any(row.positive for row in rows) and any(row.negative for row in rows):
        _print_confounds([row for row in rows if row.positive or row.negative])
    for row in rows[:3]:
        typer.echo(f"\nquestion  {_excerpt(last_text(row.prompt))}")
        for side, answers in (("positive", row.positive), ("negative", row.negative)):
            for answer in answers[:2]:
                typer.echo(f"{side}  {_excerpt(answer) or '(the text itself)'}")


def _print_splits(concept: Concept) -> None:
    if concept.credit:
        typer.echo(f"Credit: {concept.credit}")
    typer.echo(f"\n{'split':<12}{'rows':>7}{'positive':>10}{'negative':>10}  positive letter")
    for name, rows in concept.splits.items():
        positive, negative = sum(len(row.positive) for row in rows), sum(len(row.negative) for row in rows)
        typer.echo(f"{name:<12}{len(rows):>7}{positive:>10}{negative:>10}  {_letter_balance(rows)}")


def _letter_balance(rows: Sequence[Row]) -> str:
    try:
        letters = positive_letters(rows)
    except DataError:
        return "unfit for the choice setting"
    return f"{letters.count('A')} A, {letters.count('B')} B"


def _print_confounds(rows: Sequence[Row]) -> None:
    typer.echo()
    for feature, auc in confounds(rows).items():
        warning = "  Warning: a vector may encode this and not the concept." if auc >= WARNING_AUC else ""
        typer.echo(f"AUC of {feature} alone: {auc:.2f}{warning}")


def _excerpt(text: str, width: int = 100) -> str:
    """One line, with control characters spelled out so that the terminal does not act on them."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:width])
    return shown + "..." * (len(text) > width)
