"""The report and figures of any folder: a run's, or a reproduction's."""

from pathlib import Path

from isv_lens import report
from isv_lens.core.figure_files import Format, save_into
from isv_lens.core.storage import PathLike
from isv_lens.paper import page
from isv_lens.paper.experiments import EXPERIMENTS
from isv_lens.paper.pooled import Reproduction
from isv_lens.run.run import Run


def write_report(folder: PathLike) -> Path:
    """Write `report.html` into a folder, from the results that are stored there."""
    return page.write_report(Reproduction.load(folder)) if _is_reproduction(folder) else Run.open(folder).report()


def write_figures(folder: PathLike, format: Format = "png") -> list[Path]:
    """Write a folder's figures into its `figures/`, with those of the head that its report opens on."""
    if _is_reproduction(folder):
        reproduction = Reproduction.load(folder)
        return save_into(reproduction.path, page.figures(reproduction), format)
    run = Run.open(folder)
    return report.write_figures(run.folder.path, list(run.results.values()), format)


def _is_reproduction(folder: PathLike) -> bool:
    return Path(folder, EXPERIMENTS).expanduser().is_file()
