"""What every command on a model and a concept does first: check the input, load, and fit the vectors."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from isv_lens.analyses.spoof.response import RepresentationResponse, check_questions
from isv_lens.analyses.vectors.fit import fit_vectors
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.cli import report
from isv_lens.cli.concept_options import concept_from_options
from isv_lens.cli.loader import Loader
from isv_lens.cli.options import ModelOptions, RunOptions, WorkerOptions
from isv_lens.cli.output import say
from isv_lens.core import storage
from isv_lens.core.cache import HERE, call
from isv_lens.core.errors import InputError, first_line
from isv_lens.core.sites import Shape, Site, as_heads
from isv_lens.data import Concept, Row, examples, questions
from isv_lens.data.confounds import confound_warnings
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import with_defaults
from isv_lens.models.planning import Plan
from isv_lens.run.folder import RunFolder, default_folder
from isv_lens.run.memo import FolderMemo
from isv_lens.run.stages import VECTORS, stored_vectors
from isv_lens.scoring import Scorer, Task
from isv_lens.scoring.evaluator import first_rows
from isv_lens.scoring.protocol import Grader


@dataclass(frozen=True)
class Job:
    """The slow steps run on first use, so a command can refuse bad input before any of them."""

    model_options: ModelOptions
    options: RunOptions
    concept: Concept
    plan: Plan
    folder: RunFolder
    loader: Loader
    scoring: bool  # whether spoof scores are to come, which need discriminative heads and enough questions

    @cached_property
    def model(self) -> Model:
        model = self.loader.model
        self.folder.check("model", {"fingerprint": ModelAdapter(model).info.fingerprint})
        return model

    @cached_property
    def vectors(self) -> Vectors:
        """The folder's own, the user's, or a new fit. Nothing is written before they are known to be of use."""
        model, options = self.model, self.options
        stored = stored_vectors(self.folder)
        vectors = self._given_vectors or stored
        if vectors is None:
            fit = partial(
                fit_vectors,
                model,
                self.concept,
                options.setting,
                site=options.site,
                direction=options.direction,
                read=options.read,
                template_args=self.model_options.template_args,
                seed=options.seed,
                batch_tokens=self.model_options.batch_tokens,
            )
            vectors = call(self.loader.workers, fit)
        ModelAdapter(model).check_owns(vectors.provenance, vectors.shape, self.model_options.transfer)
        if self.scoring:
            vectors.readers.require_discriminative(self.downstream_auc)
        if self.scoring and options.heads is None:
            vectors.require_discriminative(self.min_auc)
        if stored is None:
            self.folder.claim("model", ModelAdapter(model).info.model_dump())
            self.folder.claim("vectors", self._fit_settings)
            self.folder.claim(
                "concept", {"name": self.concept.name, "credit": self.concept.credit, "confounds": self.confounds}
            )
            vectors.save(self.folder.path / VECTORS)
        return vectors

    @cached_property
    def confounds(self) -> list[str]:
        """In the choice setting the answers are balanced letters."""
        return (
            confound_warnings(self.concept.train + self.concept.validation) if self.options.setting != "choice" else []
        )

    @property
    def min_auc(self) -> float:
        return self.concept.min_auc(self.options.setting) if self.options.min_auc is None else self.options.min_auc

    @property
    def downstream_auc(self) -> float:
        own = self.concept.downstream_auc(self.options.setting, self.plan.source)
        return next(auc for auc in (self.options.downstream_auc, self.options.min_auc, own) if auc is not None)

    @property
    def shape(self) -> Shape:
        return self.plan.grid(self.options.site)

    @property
    def on_cpu(self) -> bool:
        return self.loader.device.startswith("cpu")

    @property
    def max_questions(self) -> int | None:
        return self.options.max_questions or (64 if self.on_cpu else None)

    @cached_property
    def validation(self) -> tuple[Row, ...]:
        """The validation rows that are steered on. The AUC uses them all."""
        return self.concept.validation[: self.max_questions]

    def test(self, most: int | None) -> tuple[Row, ...]:
        rows = first_rows(self.concept.test, most, "test")
        self.folder.check("test", self._test_settings)
        if self._given_vectors:
            self._given_vectors.require_unseen(row.stem for row in rows)
        return rows

    @cached_property
    def _test_settings(self) -> dict[str, str]:
        return {"test_hash": storage.checksum({"rows": ascii(self.concept.test)}, {})}

    @cached_property
    def n_questions(self) -> int:
        return len(questions(self.validation, self.options.setting))

    @property
    def heads(self) -> tuple[Site, ...]:
        if self.options.heads is not None:
            return self.shape.heads(self.options.heads)
        return self.vectors.top(self.most_heads, self.min_auc)

    @property
    def most_heads(self) -> int:
        """Known before the fit."""
        return len(self.heads) if self.options.heads is not None else self.options.top_k or (16 if self.on_cpu else 128)

    @property
    def engine_options(self) -> dict[str, Any]:
        model = self.model_options
        return {
            "seed": self.options.seed,
            "transfer": model.transfer,
            "batch_tokens": model.batch_tokens,
            "memo": FolderMemo(self.folder.path / "units"),
            "workers": self.loader.workers,
        }

    def try_scorer(self, scorer: Scorer) -> None:
        """Let a scorer refuse this model and concept before its settings are recorded, and before the slow part."""
        task = Task(ModelAdapter(self.model), self.vectors, self.validation, self.model_options.batch_tokens)
        call(HERE if isinstance(scorer, Grader) else self.loader.workers, lambda: bool(scorer.prepare(task)))
        self.folder.claim("test", self._test_settings)

    def finish(self, table: str) -> None:
        """Record the command and write the report, once `start_job` has let go of the folder."""
        say(f"Wrote {self.folder.path / table}")
        try:
            with self.folder.locked():
                self.folder.extend("repeat", "commands", [shlex.join(["isv-lens", *sys.argv[1:]])])
                self.folder.extend("repeat", "devices", [self.loader.device])
                report.command(self.folder.path, self.options.figures)
        except Exception as error:  # the results are saved, and no fault in showing them is to fail the run
            again = shlex.join(["isv-lens", "report", str(self.folder.path)])
            say(f"Warning: the results are saved, but the report or its figures were not written: {first_line(error)}")
            say(f"To try again: {again}" + (f" --figures {self.options.figures}" if self.options.figures else ""))

    def response(self, **settings: Any) -> RepresentationResponse:
        return RepresentationResponse(
            self.model, self.vectors, self.validation, self.downstream_auc, **self.engine_options, **settings
        )

    def check(self) -> None:
        """All that can be refused without the weights."""
        if self.options.heads is not None:
            self.shape.heads(self.options.heads)
        for rows in (self.concept.train, self.concept.validation):
            examples(rows, self.options.setting)
        if self.scoring:
            check_questions(questions(self.validation, self.options.setting))
        if given := self._given_vectors:
            if given.provenance.data_hash != self.concept.digest:
                fitted = f"{self.options.vectors} was fitted on other data, named {given.provenance.concept}"
                if self.options.concept is None and self.options.train is None:
                    raise InputError(f"{fitted}. Name the concept whose questions are to be asked, with --concept.")
                say(f"Note: {fitted}. Its AUCs come from there, and only the questions from {self.concept.name}.")
            for name in ("setting", "site", "read", "template_args"):
                if (theirs := getattr(given.provenance, name)) != self._fit_settings[name]:
                    raise InputError(f"{self.options.vectors} was fitted with {name} {theirs}; give the same here.")
        dtype = str(self.plan.dtype).removeprefix("torch.")
        known = {"name": self.plan.source, "revision": self.plan.revision, "dtype": dtype}
        self.folder.check("model", known | {"adapter": self.model_options.adapter, "quantize": self.plan.quantize})
        self.folder.check("vectors", self._fit_settings)

    @cached_property
    def _given_vectors(self) -> Vectors | None:
        return Vectors.load(self.options.vectors) if self.options.vectors else None

    @property
    def _fit_settings(self) -> dict[str, Any]:
        return {
            "data_hash": self.concept.digest,
            "setting": self.options.setting,
            "site": self.options.site,
            "direction": self._given_vectors.provenance.direction if self._given_vectors else self.options.direction,
            "read": self.options.read,
            "template_args": with_defaults(self.model_options.template_args),
            "seed": self.options.seed,
            "given": self._given_vectors.digest if self._given_vectors else None,
        }


@contextmanager
def start_job(
    model: ModelOptions | Loader,
    options: RunOptions,
    concept: Concept | None = None,
    spread: WorkerOptions | None = None,
    replacing: str | None = None,
    scoring: bool = True,
) -> Iterator[Job]:
    """Check the input, say what is about to run, and hold the run's folder.

    A command with several jobs passes a `Loader` and the `concept` that `options` names, so that each loads once.
    """
    loader = model if isinstance(model, Loader) else Loader(model, spread or WorkerOptions())
    model_options = loader.options
    if options.heads is not None:
        as_heads(options.heads, options.site)
        if options.top_k is not None:
            raise InputError("Give either --heads or --top-k.")
    if options.vectors is not None and options.direction != "mean":
        raise InputError("Give either --vectors or --direction.")
    if model_options.transfer and options.vectors is None:
        raise InputError("--transfer applies saved vectors to this model: name them with --vectors.")
    concept = concept or concept_from_options(
        options.concept, options.train, options.validation, options.test, options.columns, options.seed
    )
    setting = "-".join(
        part for part in (options.setting, options.site, options.direction) if part not in ("head", "mean")
    )
    folder = RunFolder(options.out or default_folder(model_options.short_name, concept.name, setting), replacing)
    with ExitStack() as stack:
        if loader is not model:
            stack.callback(loader.close)
        job = Job(model_options, options, concept, loader.plan, folder, loader, scoring)
        stack.enter_context(folder.locked())
        job.check()
        say(
            f"Concept: {concept.name}, {options.setting}; "
            f"{len(concept.train)} train and {len(concept.validation)} validation rows"
        )
        for warning in job.confounds:
            say(f"Warning: {warning}")
        kept = sum(1 for name in ("spoof", "units") for _ in folder.path.glob(f"{name}/[!.]*"))
        say(f"Output: {folder.path}" + f", which holds {kept:,} finished units to reuse" * (kept > 0))
        try:
            yield job
        except KeyboardInterrupt:
            say("\nInterrupted. What was finished is kept, and the same command carries on.")
            raise
