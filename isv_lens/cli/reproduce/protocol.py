"""The paper's experiments (Sec. 5, App. D), as options of `mine` and `iti`."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

from isv_lens.analyses.steering.search import VALIDATION_QUESTIONS
from isv_lens.cli.iti import SearchOptions
from isv_lens.cli.judge_options import JudgeOptions
from isv_lens.cli.mine import MineOptions
from isv_lens.cli.options import ModelOptions, RunOptions
from isv_lens.cli.reproduce.presets import Design
from isv_lens.cli.scorer_options import ScorerOption
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.sites import Shape
from isv_lens.data import Concept, Setting
from isv_lens.data.concept import is_known
from isv_lens.models.planning import ALIASES
from isv_lens.paper import published
from isv_lens.paper.experiments import Experiment, Kind
from isv_lens.run.folder import default_folder

ANY_SHAPE = Shape(1, sys.maxsize, 1)  # for grids, where the model is not known yet
_EXAMPLE_HEADS = 128
_CAPPED_IN_ITI = ("myopia", "wealth")  # App. D.1 searches on all the validation rows of the others
_ALIGNED = 0.5  # the open-ended examples come from the top heads, however low their AUC
# Options that change where and how fast a run goes, or that the paper leaves open.
_NO_DEPARTURE = {"device", "dtype", "batch_tokens", "seed", "figures"}


@dataclass(frozen=True)
class Protocol:
    design: Design
    model_options: ModelOptions
    options: RunOptions
    judge: JudgeOptions

    def __post_init__(self) -> None:
        _ = self.models, self.concepts, self.model_options.template_args
        for kind in self.kinds:
            check_option("Each of --experiments", kind, Kind)
            self.settings(kind)
        if {"mining", "examples"} <= {*self.kinds} and self.setting("mining") == "open-ended":
            raise InputError("examples, and mining by likelihood, would both mine the open-ended folder. Choose one.")
        if self.judge.given and not self.judged:
            raise InputError("None of these experiments uses the judge. For its options, add --iti-scorer judge.")

    @property
    def models(self) -> dict[str, str]:
        """Each model's name in tables and folders, and what was typed for it."""
        return _named("--models", self.design.models, published.MODELS, _model_name)

    @property
    def concepts(self) -> dict[str, str]:
        return _named("--concepts", self.design.concepts, published.CONCEPTS, _concept_name)

    @property
    def kinds(self) -> list[Any]:
        as_in_paper = self.scorer("mining") == "choice" and self.scorer("iti") == "judge"
        usual = get_args(Kind) if as_in_paper else ("mining", "iti")
        return list(_named("--experiments", self.design.experiments, usual, str))

    @property
    def judged(self) -> list[Kind]:
        return [kind for kind in self.kinds if self.scorer(kind) == "judge"]

    @property
    def changed(self) -> dict[str, Any]:
        """The shared options that were given, and that bear on the numbers."""
        usual = asdict(ModelOptions()) | asdict(RunOptions())
        given = asdict(self.model_options) | asdict(self.options)
        return {name: value for name, value in given.items() if value != usual[name] and name not in _NO_DEPARTURE}

    def experiments(self, model: str) -> list[Experiment]:
        """Concept by concept, so that a run that is cut short leaves whole pairs."""
        return [
            Experiment(model=model, concept=concept, kind=kind, folder=_folder(model, concept, self.setting(kind)))
            for concept in self.concepts
            for kind in self.kinds
        ]

    def scorer(self, kind: Kind) -> ScorerOption:
        if kind == "mining":
            return self.design.mining_scorer or "choice"
        return (kind == "iti" and self.design.iti_scorer) or "judge"

    def setting(self, kind: Kind) -> Setting:
        return "choice" if self.scorer(kind) == "choice" else "open-ended"

    def mining(self, kind: Kind) -> MineOptions:
        """The paper selects by monotonicity and then by effect, with no least effect."""
        return MineOptions(alphas=self.design.mining_alphas if kind == "mining" else None, min_effect=0.0)

    def search(self, n_test: int | None = None) -> SearchOptions:
        design = self.design
        return SearchOptions(design.ks, design.iti_alphas, method=design.method or "exact", max_test_questions=n_test)

    def most_heads(self, kind: Kind) -> int | None:
        """None stands for every discriminative head."""
        return self.design.n_heads or (_EXAMPLE_HEADS if kind == "examples" else None)

    def n_questions(self, kind: Kind, concept: str, n_validation: int, n_test: int) -> tuple[int, int]:
        """How many rows of validation and of test are steered on, whatever the device."""
        usual = VALIDATION_QUESTIONS if kind == "iti" and concept in _CAPPED_IN_ITI else n_validation
        return min(n_validation, usual, self.design.n_questions or usual), min(
            n_test, self.design.n_questions or n_test
        )

    def run_options(self, one: Experiment, concept: Concept, source: str, shape: Shape, top: Path) -> RunOptions:
        """Each default that differs between a CPU and a GPU is spelt out."""
        sizes = self.n_questions(one.kind, one.concept, len(concept.validation), len(concept.test))
        options = replace(self.options, given_setting=self.setting(one.kind), out=top / one.folder)
        if one.kind != "mining" and options.min_auc is None:
            usual = concept.downstream_auc(options.setting, source)
            downstream = usual if options.downstream_auc is None else options.downstream_auc
            options = replace(options, min_auc=_ALIGNED, downstream_auc=downstream)
        if one.kind == "iti":
            return replace(options, max_questions=sizes[0])
        top_k = self.most_heads(one.kind) or shape.n_layers * shape.n_heads
        return replace(options, max_questions=max(sizes), top_k=top_k)

    def settings(self, kind: Kind) -> dict[str, Any]:
        """What all pairs of one folder must share, or its tables and figures would pool unlike things."""
        own: dict[str, Any] = {"scorer": self.scorer(kind), "max_questions": self.design.n_questions}
        own |= {"seed": self.options.seed, "options": {k: v for k, v in self.changed.items() if k != "quantize"}}
        if kind in self.judged:
            own |= {name: getattr(self.judge, name) for name in ("judge_model", "judge_url", "rubric", "judge_tokens")}
        if kind == "iti":
            ks, alphas = self.search().grid(ANY_SHAPE)
            return own | {"ks": ks, "alphas": alphas, "method": self.search().method}
        return own | {"top_k": self.most_heads(kind), "alphas": self.mining(kind).grid(kind == "examples")}


def _named(option: str, text: str | None, usual: tuple[str, ...], name: Callable[[str], str]) -> dict[str, str]:
    items = usual if text is None else [item.strip() for item in text.split(",")]
    if not all(items):
        raise InputError(f"{option} takes names between commas; got {text!r}.")
    ((commonest, count),) = Counter(map(name, items)).most_common(1)
    if count > 1:
        raise InputError(f"{option} has {count} entries that would be called {commonest}, and share a folder.")
    return {name(item): item for item in items}


def _model_name(given: str) -> str:
    """An alias and its hub id are one model. Any other never takes an alias's name, or its published numbers."""
    aliases = {spelling.lower(): alias for alias, source in ALIASES.items() for spelling in (alias, source)}
    return aliases.get(given.lower()) or _own_name(Path(given).resolve().name, lambda name: name in ALIASES)


def _concept_name(given: str) -> str:
    return given.lower() if is_known(given) else _own_name(Path(given).stem, is_known)


def _own_name(name: str, taken: Callable[[str], bool]) -> str:
    safe = default_folder("", "", name.lower()).name
    return f"{safe}-own" if taken(safe) else safe


def _folder(model: str, concept: str, setting: str) -> str:
    return f"{model}/{concept}/{setting}"
