"""One call of one analysis: what it can ask of its run, and how its settings and results get there."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isv_lens.analyses.analysis import Analysis
from isv_lens.core import storage
from isv_lens.core.cache import Cache
from isv_lens.core.code_key import code_key
from isv_lens.core.errors import InputError
from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import ModelInfo
from isv_lens.core.result import RESULTS, Result
from isv_lens.data import Concept, Row
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring.evaluator import first_rows

if TYPE_CHECKING:
    from isv_lens.run.run import Run


class Job:
    """Settings are checked as they become known, but recorded only with the result, so a refusal claims nothing."""

    def __init__(self, run: "Run", config: Analysis) -> None:
        self._run, self._replacing = run, config.replace
        self._config = config.model_copy(update={"replace": False})  # which no unit depends on
        self.options, self.loader, self.folder, self.say = run.options, run.loader, run.folder, run.say
        self._sections: dict[str, dict[str, Any]] = {}
        self._kept: dict[str, Result] = {}
        self._undo: Callable[[], None] = lambda: None

    def execute(self) -> Any:
        try:
            self._config.check(self)
            if self._config.needs_model:
                self.require("model", self.loader.precision)
            self._check_earlier_result()
            self.say(*[f"Output: {self.folder}"] * bool(self.folder.path))
            result = self._config.compute(self)
            if not isinstance(result, Result):
                raise InputError(f"compute must return an isv.Result; got a {type(result).__name__}.")
            if not (result.background or self._config.name in self._sections):
                self.require(self._config.name, self._config.settings)
        except InputError:
            self._undo()
            raise
        results = ({} if result.background else {result.name: result}) | self._kept  # vectors are saved at once
        self._commit(list(self._sections), list(results.values()))
        if self._config.needs_model:
            self.folder.log("devices", self.loader.device)
        return result

    @property
    def concept(self) -> Concept:
        return self._run.concept

    @property
    def model(self) -> Model:
        """Loaded on first use, and refused if the run's results came from another."""
        return self.lm.model

    @cached_property
    def lm(self) -> ModelAdapter:
        lm = ModelAdapter.of(self.loader.model)
        self.require_model("model", lm.info)
        return lm

    @property
    def engine_options(self) -> dict[str, Any]:
        """The keywords that make one of the long functions use the run's cache and workers."""
        shared = {name: getattr(self.options, name) for name in ("seed", "batch_tokens", "progress")}
        return shared | {"memo": self.folder.store, "workers": self.loader.workers}

    def map[U](self, work: Callable[[Model, U], Any], units: Sequence[U]) -> list[Any]:
        """`work(model, unit)` for each unit, through the cache and on the workers. Units and values are plain data.

        A unit's key also holds the model, the concept, and `work`'s code with all that it refers to.
        """
        cache = Cache(self.folder.store, self.loader.workers).within(
            model=self.lm.cache_key,
            concept=self.concept.splits,
            options=(self.options.template_args, self.options.seed),
            work=code_key(work, [self, self.model, self.concept, type(self._config).compute]),
        )
        with progress_bar(self._config.name, len(units), self.options.progress) as bar:
            return cache.map(self.lm, lambda lm, unit: work(lm.model, unit), units, lambda _: bar.update())

    def test_rows(self, most: int | None) -> tuple[Row, ...]:
        self.require("test", {"test_hash": storage.checksum({"rows": ascii(self.concept.test)}, {})})
        return first_rows(self.concept.test, most, "test")

    def require(self, section: str, settings: dict[str, Any]) -> None:
        """Refuse a run whose results have other settings, and record these with the result."""
        if section != self._config.name:
            self.folder.check(section, settings)
        elif self.folder.path is None:  # no file is at stake, so other settings simply take over
            self._replacing |= bool(self.folder.differences(section, settings))
        elif not self._replacing:
            self.folder.check(section, settings, ", or --replace its table and keep its finished units")
        self.note(section, settings)

    def require_model(self, section: str, model: ModelInfo) -> None:
        if model.identity and model.identity.hooks:
            raise InputError("The model has hooks attached, which a run cannot record. The functions take it as it is.")
        stored = self.folder.record().get(section, {})
        if "fingerprint" in stored and (differences := ModelInfo(**stored).differences(model)):
            self.folder.refuse(f"its model is {ModelInfo(**stored)}, and {model} differs in {', '.join(differences)}")
        self.require(section, model.model_dump(include={"dtype", "quantize"}))
        self.note(section, model.model_dump())

    def note(self, section: str, settings: dict[str, Any]) -> None:
        """Record something with the result, whatever the run has so far."""
        self._sections.setdefault(section, {}).update(settings)

    def recorded(self, section: str) -> dict[str, Any]:
        """The settings of the run's earlier result, unless that is being replaced."""
        return {} if self._replaces(section) else self.folder.record().get(section, {})

    def stored[R: Result](self, kind: type[R]) -> R | None:
        """That result itself."""
        return None if self._replaces(kind.name) else self.folder.load(kind)

    def keep(self, result: Result) -> None:
        """Save this with the analysis's result, or in its place if it has the same name."""
        self._kept[result.name] = result

    def keep_at_once(self, result: Result, sections: list[str]) -> None:
        """Save a costly step now, so that an interruption does not lose it. A refusal of the input takes it back."""
        before = self.folder.record()

        def undo() -> None:
            self.folder.remove(result)
            self.folder.write_sections({name: before.get(name) for name in sections})

        self._commit(sections, [result])
        self._undo = undo

    def _check_earlier_result(self) -> None:
        """One that is damaged, or that the run did not write, is refused now and not after the work."""
        name, folder = self._config.name, self.folder
        if name in RESULTS:
            folder.load(RESULTS[name])
        files = [folder.path / f"{name}{suffix}" for suffix in (".csv", storage.SUFFIX) if folder.path]
        if not (self._replacing or name in folder.record()) and (file := next(filter(Path.exists, files), None)):
            folder.refuse(f"it has no record of how {file.name} was made", ", move that file away, or --replace it")

    def _commit(self, sections: list[str], results: list[Result]) -> None:
        """Wherever this is interrupted, no result is left under another's settings."""
        record = {name: self.recorded(name) | self._sections[name] for name in sections}
        self.folder.write_sections(record | {name: None for name in record if self._replaces(name)})
        for result in results:
            self.say(*(f"Wrote {storage.shown(file)}" for file in self.folder.save(result)))
        self.folder.write_sections(record)

    def _replaces(self, name: str) -> bool:
        return self._replacing and name == self._config.name
