"""The `isv-lens` command. Commands import torch only when they run, so that `--help` answers at once."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from isv_lens.cli import data, diff, export, generate, iti, localize, mine, report, reproduce, sample_size, spoof
from isv_lens.core.errors import IsvLensError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("spoof")(spoof.command)
app.command("mine")(mine.command)
app.command("iti")(iti.command)
app.command("diff")(diff.command)
app.command("localize")(localize.command)
app.command("generate")(generate.command)
app.command("export")(export.command)
app.command("reproduce")(reproduce.command)
app.command("report")(report.command)
app.command("sample-size")(sample_size.command)
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("isv-lens"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the attention heads that detect a concept but steer it backwards."""


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"Warning: {message}\n"


def main() -> None:
    warnings.formatwarning = _format_warning
    try:
        app()
    except IsvLensError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
