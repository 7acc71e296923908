"""`isv-lens report`."""

from pathlib import Path
from typing import Annotated

import typer

from isv_lens.cli.options import FiguresOption
from isv_lens.cli.output import say


def command(
    folder: Annotated[Path, typer.Argument(help="A run's folder.", metavar="DIR")], figures: FiguresOption = None
) -> None:
    """Write the report.html of a run or a reproduction again, from its stored results. No model is loaded."""
    from isv_lens.paper import page as reproduction
    from isv_lens.paper.experiments import EXPERIMENTS
    from isv_lens.report import page

    writer = reproduction if (folder.expanduser() / EXPERIMENTS).is_file() else page
    say(f"Wrote {writer.write_report(folder)}")
    if figures and (files := writer.write_figures(folder, figures)):
        say(f"Wrote {len(files)} figures in {files[0].parent}")
