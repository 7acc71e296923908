"""The commands that fill a folder, and `report`. Results go to stdout, and all else to stderr."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from isv_lens.analyses.analysis import Analysis
from isv_lens.cli.flags import with_flags
from isv_lens.core.display import printable
from isv_lens.core.errors import IsvLensError, first_line
from isv_lens.core.progress import say
from isv_lens.core.provenance import without_paths_in_command
from isv_lens.paper.config import ReproduceOptions
from isv_lens.run.options import RunOptions

Figures = Annotated[
    Literal["png", "svg", "pdf", "html"] | None,
    typer.Option(help="Also write each figure as a file, in figures/.", rich_help_panel="Output"),
]


def command_of(analysis: type[Analysis]) -> Callable[..., None]:
    def command(config: Analysis, options: RunOptions, figures: Figures = None) -> None:
        from isv_lens.run.run import Run

        with Run(**options.changed(RunOptions)) as run:
            if options.out is None:
                run.use_default_folder(config)
            result = run.analyse(config)
        typer.echo(printable(result if isinstance(result, str) else result.summary()))
        if isinstance(result, str):  # a dry run
            return
        try:
            with run.folder.locked():
                run.folder.log("commands", _command_line())
                report(run.folder.path, figures or config.default_figures())
        except Exception as error:  # the results are saved, and no fault in showing them is to fail the run
            again = shlex.join(["isv-lens", "report", str(run.folder), *["--figures", str(figures)] * bool(figures)])
            say(f"Warning: the results are saved, but the report or its figures were not written: {first_line(error)}")
            say(f"To try again: {again}")

    return with_flags(command, config=analysis, options=RunOptions)


def reproduce(
    options: ReproduceOptions,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the passes, memory and judge calls, and stop.")
    ] = False,
    figures: Figures = None,
) -> None:
    """Run the paper's experiments, and write our tables and figures beside the published numbers."""
    from isv_lens.paper.estimate import estimate_reproduction
    from isv_lens.paper.running import reproduce

    if dry_run:
        typer.echo(estimate_reproduction(**options.changed(ReproduceOptions)))
        return
    reproduction = reproduce(command=_command_line(), **options.changed(ReproduceOptions))
    typer.echo(reproduction.summary())
    report(reproduction.path, figures)
    if failed := reproduction.failed:
        raise IsvLensError(f"{len(failed)} of the experiments failed. The same command again keeps all finished work.")


def report(
    folder: Annotated[Path, typer.Argument(help="A run's folder.", metavar="DIR")], figures: Figures = None
) -> None:
    """Write the report.html of a run or a reproduction again, from its stored results. No model is loaded."""
    from isv_lens.core.storage import shown
    from isv_lens.paper.opening import write_figures, write_report

    say(f"Wrote {shown(write_report(folder))}")
    if figures and (files := write_figures(folder, figures)):
        say(f"Wrote {len(files)} figures in {shown(files[0].parent)}")


def _command_line() -> str:
    return without_paths_in_command(["isv-lens", *sys.argv[1:]])
