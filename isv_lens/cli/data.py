"""`isv-lens data`: make a concept, or see one before spending a model's time on it."""

from pathlib import Path
from typing import Annotated

import typer

from isv_lens.analyses.making.config import MakeOptions
from isv_lens.cli.flags import with_flags
from isv_lens.cli.help import App
from isv_lens.core.errors import InputError
from isv_lens.core.progress import say
from isv_lens.data.concept import read_source
from isv_lens.data.reading import json_line
from isv_lens.data.summary import describe_catalog, describe_rows
from isv_lens.run.options import SourceOptions

app = App("List the known concepts, look into one, or make one.")


@app.command("list")
def list_concepts() -> None:
    """List the concepts that are known by name. Downloads nothing."""
    typer.echo(describe_catalog())


def show(
    options: SourceOptions,
    source: Annotated[str | None, typer.Argument(metavar="NAME_OR_FILE", help="A known concept or a file.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the split.", min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as a line of JSON.")] = False,
) -> None:
    """Show a concept's counts, splits, confounds, rows left out and first rows."""
    if not (named := source or options.positives or options.negatives):
        raise InputError("Name a concept or a file, or give --positives and --negatives.")
    rows = read_source(source, **dict(options))
    say(*(f"Left out {row}" for row in rows.left_out))
    typer.echo("\n".join(map(json_line, rows)) if as_json else describe_rows(rows, named, seed))


def make(
    options: MakeOptions,
    out: Annotated[Path, typer.Option(help="A .jsonl file. A rubric for the judge goes beside it.")],
    description: Annotated[str | None, typer.Argument(help='Completes "The speaker ...": "apologises a lot".')] = None,
    contrast: Annotated[
        tuple[str, str] | None,
        typer.Option(help="Use no helper: put two system prompts before each question.", metavar="POSITIVE NEGATIVE"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the calls, and stop.")] = False,
) -> None:
    """Have a helper model write a concept from a description. The same command again carries on."""
    from isv_lens.analyses.making.compute import Recipe

    recipe = Recipe.of(description, out, contrast, options)
    typer.echo(str(recipe) if dry_run else repr(recipe.make()))


app.command()(with_flags(show, options=SourceOptions))
app.command()(with_flags(make, options=MakeOptions))
