"""The paper's experiments (Sec. 5, App. D), as configs of `mine` and `iti`."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from isv_lens.analyses.mining.config import Mine
from isv_lens.analyses.options import JudgeOptions
from isv_lens.analyses.spoof.config import Spoof
from isv_lens.analyses.steering.config import VALIDATION_QUESTIONS, Iti
from isv_lens.core.cache import digest
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.provenance import without_paths_in_command
from isv_lens.core.sites import Shape
from isv_lens.data import Concept, Setting
from isv_lens.data.concept import is_known
from isv_lens.models.planning import ALIASES
from isv_lens.paper import published
from isv_lens.paper.config import ReproduceOptions
from isv_lens.paper.experiments import Experiment, Kind
from isv_lens.run.folder import safe_name
from isv_lens.run.job import Job

ANY_SHAPE = Shape(1, sys.maxsize, 1)  # for grids, where the model is not known yet
_EXAMPLE_HEADS = 128
_CAPPED_IN_ITI = ("myopia", "wealth")  # App. D.1 searches on all the validation rows of the others
_JUDGE_SETTINGS = ("judge_model", "judge_url", "judge_tokens")
_CHANCE_AUC = 0.5  # the open-ended examples come from the top heads, however low their AUC


class _Search(Iti):
    """The flips need the spoof scores, and none of the columns beside them."""

    def _spoof(self, job: Job) -> Spoof:
        return Spoof.of(super()._spoof(job), extras=False)


@dataclass(frozen=True)
class Protocol:
    options: ReproduceOptions  # with the preset filled in

    def __post_init__(self) -> None:
        _ = self.models, self.concepts
        for kind in self.kinds:
            check_option("Each of --experiments", kind, Kind)
            self.settings(kind)
        if {"mining", "examples"} <= {*self.kinds} and self.setting("mining") == "open-ended":
            raise InputError("examples, and mining by likelihood, would both mine the open-ended folder. Choose one.")
        if self.options.changed(JudgeOptions) and not self.judged:
            raise InputError("None of these experiments uses the judge. For its options, add --iti-scorer judge.")

    @property
    def models(self) -> dict[str, str]:
        """Each model's name in tables and folders, and what was typed for it."""
        return _named("--models", self.options.models, published.MODELS, _model_name)

    @property
    def concepts(self) -> dict[str, str]:
        return _named("--concepts", self.options.concepts, published.CONCEPTS, _concept_name)

    @property
    def kinds(self) -> list[Any]:
        as_in_paper = self.scorer("mining") == "choice" and self.scorer("iti") == "judge"
        usual = get_args(Kind) if as_in_paper else ("mining", "iti")
        return list(_named("--experiments", self.options.experiments, usual, str))

    @property
    def judged(self) -> list[Kind]:
        return [kind for kind in self.kinds if self.scorer(kind) == "judge"]

    @property
    def changed(self) -> dict[str, Any]:
        """The shared options that were given, and that bear on the numbers."""
        given = {name: getattr(self.options, name) for name in ("quantize", "min_auc", "downstream_auc")}
        arguments = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in self.options.template_args.items()]
        return {
            name: value for name, value in (given | {"template_arg": arguments or None}).items() if value is not None
        }

    def experiments(self, *models: str) -> list[Experiment]:
        """Of these models, or of all. Concept by concept, so that a run that is cut short leaves whole pairs."""
        return [
            Experiment(model=model, concept=concept, kind=kind, folder=f"{model}/{concept}/{self.setting(kind)}")
            for model in models or self.models
            for concept in self.concepts
            for kind in self.kinds
        ]

    def scorer(self, kind: Kind) -> str:
        if kind == "mining":
            return self.options.mining_scorer or "choice"
        return (kind == "iti" and self.options.iti_scorer) or "judge"

    def setting(self, kind: Kind) -> Setting:
        return "choice" if self.scorer(kind) == "choice" else "open-ended"

    def mining(self, kind: Kind) -> Mine:
        """The paper selects by monotonicity and then by effect, with no least effect.

        So it needs no random directions, and it takes spoof scores only for the selected heads, on test.
        """
        alphas = self.options.mining_alphas if kind == "mining" else None
        return Mine(alphas=alphas, min_effect=0.0, extras=False, race=self.options.race, scorer=self.scorer(kind))

    def search(self) -> Iti:
        options = self.options
        given: dict[str, Any] = {"ks": options.ks, "alphas": options.iti_alphas, "method": options.method or "exact"}
        return _Search(**given, stability=False, controls=False, scorer=self.scorer("iti"), rule="paper")

    def most_heads(self, kind: Kind) -> int | None:
        """None stands for every discriminative head."""
        return self.options.top_k or (_EXAMPLE_HEADS if kind == "examples" else None)

    def n_questions(self, kind: Kind, concept: str, n_validation: int, n_test: int) -> tuple[int, int]:
        """How many rows of validation and of test are steered on, whatever the device."""
        usual = VALIDATION_QUESTIONS if kind == "iti" and concept in _CAPPED_IN_ITI else n_validation
        most = self.options.max_questions or sys.maxsize
        return min(n_validation, usual, most), min(n_test, most)

    def analysis(self, experiment: Experiment, concept: Concept, source: str, shape: Shape) -> Mine | Iti:
        """Each default that differs between a CPU and a GPU is spelt out."""
        sizes = self.n_questions(experiment.kind, experiment.concept, len(concept.validation), len(concept.test))
        given: dict[str, Any] = {"min_auc": self.options.min_auc, "downstream_auc": self.options.downstream_auc}
        if experiment.kind != "mining" and self.options.min_auc is None:
            given = self.options.aucs(concept, self.setting(experiment.kind), source) | {"min_auc": _CHANCE_AUC}
        if experiment.kind == "iti":
            return _Search.of(self.search(), max_questions=sizes[0], max_test_questions=sizes[1], **given)
        top_k = self.most_heads(experiment.kind) or shape.n_sites
        return Mine.of(self.mining(experiment.kind), max_questions=max(sizes), top_k=top_k, n_selected=3, **given)

    def settings(self, kind: Kind) -> dict[str, Any]:
        """What all pairs of one folder must share, or its tables and figures would pool unlike things."""
        shared: dict[str, Any] = {"scorer": self.scorer(kind), "max_questions": self.options.max_questions}
        shared |= {"seed": self.options.seed, "options": {k: v for k, v in self.changed.items() if k != "quantize"}}
        if kind in self.judged:
            shared |= {name: getattr(self.options, name) for name in _JUDGE_SETTINGS} | self._rubric
        if kind == "iti":
            ks, alphas = self.search().grid(ANY_SHAPE)
            return shared | {"ks": ks, "alphas": alphas, "method": self.search().method}
        grids = self.mining(kind).grids(kind == "examples")
        return shared | {"top_k": self.most_heads(kind), "alphas": grids["alphas"], "race": grids["race"]}

    @property
    def rubric_name(self) -> str | None:
        """Without its path, since a reproduction's folder is made to be shared."""
        return without_paths_in_command([str(self.options.rubric)]) if self.options.rubric else None

    @property
    def _rubric(self) -> dict[str, Any]:
        """The contents tell two files of one name apart."""
        file = Path(str(self.options.rubric)).expanduser()
        return {"rubric": self.rubric_name, "rubric_hash": digest(file.read_bytes().hex()) if file.is_file() else None}


def _named(
    option: str, given: tuple[str, ...] | None, usual: tuple[str, ...], name: Callable[[str], str]
) -> dict[str, str]:
    items = given or usual
    ((commonest, count),) = Counter(map(name, items)).most_common(1)
    if count > 1:
        raise InputError(f"{option} has {count} entries that would be called {commonest}, and share a folder.")
    return {name(item): item for item in items}


def _model_name(given: str) -> str:
    """An alias and its hub id are one model. Any other never takes an alias's name, or its published numbers."""
    aliases = {spelling.lower(): alias for alias, source in ALIASES.items() for spelling in (alias, source)}
    return aliases.get(given.lower()) or _unreserved(Path(given).resolve().name, lambda name: name in ALIASES)


def _concept_name(given: str) -> str:
    return given.lower() if is_known(given) else _unreserved(Path(given).stem, is_known)


def _unreserved(name: str, taken: Callable[[str], bool]) -> str:
    """A name for a folder, which is never that of a built-in model or concept."""
    safe = safe_name(name.lower())
    return f"{safe}-own" if taken(safe) else safe
