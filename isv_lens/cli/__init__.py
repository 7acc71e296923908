"""The `isv-lens` command. Commands import torch only when they run, so that `--help` answers at once."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from isv_lens import analyses
from isv_lens.analyses.analysis import ANALYSES
from isv_lens.cli import bundles, check, data, runs, sample_size
from isv_lens.cli.flags import with_flags
from isv_lens.cli.help import App
from isv_lens.core.errors import IsvLensError
from isv_lens.diagnostics.config import CheckOptions
from isv_lens.paper.config import ReproduceOptions
from isv_lens.run.options import ConceptOptions, ModelOptions

app = App(
    "Find the attention heads that detect a concept but steer it backwards, and steer with them the right way.",
    "Start with `isv-lens spoof`, and then `isv-lens compare`. Without options they use a small model and a built-in "
    "concept. `isv-lens COMMAND --help` lists a command's options.",
)
analyses.import_built_in("config")
for _analysis in sorted(ANALYSES.values(), key=lambda analysis: analyses.place_of(analysis.__module__)):
    app.command(_analysis.name, help=_analysis.__doc__)(runs.command_of(_analysis))
app.command("generate")(with_flags(bundles.generate, model=ModelOptions))
app.command("export")(with_flags(bundles.export, model=ModelOptions, concept_options=ConceptOptions))
app.add_typer(bundles.app, name="bundle")
app.command("reproduce")(with_flags(runs.reproduce, options=ReproduceOptions))
app.command("report")(runs.report)
app.command("check")(with_flags(check.command, options=CheckOptions))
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
    pass


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"Warning: {message}\n"


def main() -> None:
    warnings.formatwarning = _format_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not have a user's or a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except IsvLensError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
