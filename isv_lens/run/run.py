"""`Run`: a model and a concept, with the folder, the cache and the workers that all their analyses share."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from isv_lens import analyses, report
from isv_lens.analyses.analysis import ANALYSES, Analysis
from isv_lens.analyses.vectors.config import FitOptions
from isv_lens.core import storage
from isv_lens.core.config import takes
from isv_lens.core.errors import InputError, MismatchError, StorageError
from isv_lens.core.figure_files import Format
from isv_lens.core.progress import say
from isv_lens.core.result import RESULTS
from isv_lens.data import Concept
from isv_lens.models.adapter import Model
from isv_lens.run.folder import RECORD, Memory, RunFolder, safe_name
from isv_lens.run.job import Job
from isv_lens.run.loader import Loader
from isv_lens.run.options import RunOptions

analyses.import_built_in("config")
analyses.import_built_in("result")


class Run:
    """Each analysis is a method, with its command's options and defaults: `run.spoof(top_k=16)`.

    They are `fit`, `spoof`, `explain`, `mine`, `compare`, `iti`, `localize`, `layers`, `diff`, `features` and
    `behaviours`, and any `Analysis` that you define. A call that is interrupted carries on when it is made again, here
    or as a command with the same `--out`.

    Args:
        model: a name, a folder, or a model in memory.
        concept: a name, a file, rows in memory, or a `Concept`.
        out: the run's folder. Without one, everything is kept in memory.
        options: the model's, the concept's and the workers', named as the commands' are. Those of the fit (`site`,
            `setting`, `read`, `direction`, `vectors`) become the defaults of every call.
    """

    def __init__(
        self, model: Any = None, concept: Any = None, out: storage.PathLike | None = None, **options: Any
    ) -> None:
        self._defaults = FitOptions.take(options)
        options |= {"model": model, "concept": concept, "out": out}
        self.options = RunOptions(**options)
        self.loader = model if isinstance(model, Loader) else Loader(self.options)
        self.folder = Memory() if self.options.out is None else RunFolder(self.options.out)
        self._keeps_workers, self._read_only = isinstance(model, Loader), False

    @classmethod
    def open(cls, folder: storage.PathLike) -> Self:
        """A run's `results` and `report`, without loading its model."""
        run = cls(out=folder)
        if not (run.folder.path / RECORD).is_file():
            raise StorageError(
                f"{run.folder} is not a run's folder: it has no {RECORD}. Give the one that --out named."
            )
        run._read_only = True
        return run

    @cached_property
    def concept(self) -> Concept:
        return self.options.load_concept(self.options.seed, self.options.progress)

    @property
    def model(self) -> Model:
        return self.loader.model

    @property
    def path(self) -> Path | None:
        return self.folder.path

    @property
    def results(self) -> dict[str, Any]:
        """What the run holds, by name: `vectors`, `spoof`, `mine`, `iti` and so on."""
        self.folder.record()
        kinds = sorted(RESULTS.values(), key=lambda kind: (kind.background, analyses.place_of(kind.__module__)))
        results = {kind.name: result for kind in kinds if (result := self.folder.load(kind)) is not None}
        results |= self.folder.other_tables()
        for name, result in results.items():
            used = getattr(getattr(result, "settings", None), "vectors", None)
            if used and "vectors" in results and used != results["vectors"].digest:  # type: ignore[attr-defined]
                raise MismatchError(
                    f"The {name} result of {self.folder} was measured with other vectors than the run's."
                )
        return results

    def report(self, figures: Format | None = None) -> Path:
        """Write `report.html`, and with a format each figure as a file. A run in memory gets a temporary folder."""
        results, folder = list(self.results.values()), self.path or Path(tempfile.mkdtemp(prefix="isv-lens-"))
        file = report.write_page(folder, results, self.folder.record())
        if figures:
            self.say(f"Wrote {len(report.write_figures(folder, results, figures))} figures in figures/")
        return file

    def analyse(self, config: Analysis) -> Any:
        """Run one analysis, from its config."""
        if self._read_only:
            raise InputError("This run was opened without its model. To go on, make Run(model, concept, out=...).")
        if (preview := config.preview(Job(self, config))) is not None:
            return preview
        try:
            with self.folder.locked():
                return Job(self, config).execute()
        except KeyboardInterrupt:
            self.say("\nInterrupted. What was finished is kept, and the same command carries on.")
            raise
        finally:
            if not self._keeps_workers:
                self.loader.close()

    def say(self, *lines: str) -> None:
        if self.options.progress:
            say(*lines)

    def use_default_folder(self, config: Analysis) -> None:
        """Where a command writes without --out."""
        self.folder = RunFolder(Path("runs", *map(safe_name, config.default_folder(self))))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ANALYSES:
            raise AttributeError(f"A run has no {name!r}. Its analyses are {', '.join(ANALYSES)}.")
        kind = ANALYSES[name]

        def analysis(**options: Any) -> Any:
            if misplaced := options.keys() & RunOptions.model_fields.keys() - kind.model_fields.keys():
                raise InputError(f"{min(misplaced)} holds for a whole run: give it to Run(...).")
            if unused := self._defaults.changed(FitOptions).keys() - kind.model_fields.keys():
                raise InputError(f"{name} takes no {min(unused)}. Give that to the calls that do, and not to Run(...).")
            return self.analyse(kind.of(self._defaults, **options))

        analysis.__name__, analysis.__qualname__, analysis.__doc__ = name, f"Run.{name}", kind.__doc__
        return takes(kind)(analysis)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *ANALYSES]

    def __enter__(self) -> Self:
        """Keep the workers for the whole block. Otherwise each call starts and stops its own."""
        self._keeps_workers = True
        return self

    def __exit__(self, *_: object) -> None:
        self._keeps_workers = False
        self.loader.close()

    def __repr__(self) -> str:
        held = [name for name, kind in RESULTS.items() if name in self.folder.record() and not kind.background]
        return f"Run({self.folder if self.path else 'in memory'}: {', '.join(held) or 'no results yet'})"
