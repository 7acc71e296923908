"""The two sides: where each one's answers come from."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from isv_lens.analyses.behaviours.config import FindBehaviours
from isv_lens.analyses.diff.candidate import Candidate, is_name
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.provenance import name_to_share
from isv_lens.data import Message, Prompt, Row, stem_of
from isv_lens.data.prompts import read_asked
from isv_lens.data.reading import source_name
from isv_lens.hooks.bundle import Bundle, as_bundle, load_bundle
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring.helper import LocalSpeaker, Speaker, Style, Written
from isv_lens.scoring.prompting import Prompting
from isv_lens.scoring.thinking import split_thinking

if TYPE_CHECKING:
    from isv_lens.run.job import Job
    from isv_lens.run.loader import Loader

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet")


@dataclass(frozen=True)
class Side:
    """A model that answers, or else a file's `rows`, by their questions' stems."""

    settings: dict[str, Any]
    speaker: Speaker | None = None
    rows: Mapping[str, Row] = field(default_factory=dict)

    @property
    def name(self) -> str:
        additions = {"revision": "at {}", "adapter": "with {}", "bundle": "steered", "system": "with a system prompt"}
        given = (text.format(self.settings[key]) for key, text in additions.items() if self.settings.get(key))
        return ", ".join([self.settings["name"], *given])

    def answers(self, prompts: Sequence[Prompt], style: Style, label: str) -> list[Written | None]:
        if self.speaker is None:
            return [Written(split_thinking(self.rows[stem_of(p)].positive[0]).text) for p in prompts]
        if system := self.settings["system"]:
            prompts = list(map(Prompting((Message("system", system),)).before, prompts))
        return self.speaker.write(prompts, style, label)


def short_name(source: Any) -> str:
    return Path(source).name.lower() if is_name(source) else "in-memory"


def sides_of(config: FindBehaviours, job: "Job") -> tuple[Side, Side]:
    """Loads no weights, and makes no call."""
    options, loader = job.options, job.loader
    bundles = [load_bundle(b) if is_name(b) else as_bundle(b) for b in (config.bundle, config.other_bundle)]
    steered = bundles[0] or (None if config.names_other else bundles[1])
    if steered and options.model is None and loader.is_named and not config.model_url:
        loader = loader.for_result(options, steered.model)
    other = loader.source if config.other is None else config.other
    first = _Source("model", loader.options.model, config.model_url, config.system, bundles[0], lambda: loader)
    second = first._replace(role="other", system=config.other_system, bundle=bundles[1])
    if config.names_other or config.other_url:
        beside = partial(config.model_copy(update={"other": other}).other_loader, loader)
        second = second._replace(given=other, url=config.other_url, loader=beside)
        shared = (bundles[0] or bundles[1]) if is_name(other) and str(other) == str(loader.source) else None
        return _side(first, config, job, bundles[0] or shared), _side(second, config, job, bundles[1] or shared)
    return _side(first, config, job, steered), _side(second, config, job, steered)


class _Source(NamedTuple):
    role: str
    given: Any
    url: str | None
    system: str | None
    bundle: Bundle
    loader: Callable[[], "Loader"]


def _side(source: _Source, config: FindBehaviours, job: "Job", fitted: Bundle | None) -> Side:
    """A local model gets the template arguments of `fitted`, so that they do not differ beside its steering."""
    (role, given, url, system, bundle, _), options = source, job.options
    prefix, is_table = "--other-" if role == "other" else "--", url is None and _holds_answers(given)
    if bundle.only_steering("be compared") and (url or is_table):
        raise InputError(f"{prefix}bundle steers a local model, and --{role} is not one.")
    if system and is_table:
        raise InputError(f"{prefix}system needs a model, and --{role} is a file of answers.")
    if is_table:
        return _from_file(given)
    if url is not None:
        key_of = "other" if role == "other" and config.other_url else "model"
        remote = config.at_endpoint(given, url, key_of, options.progress)
        return Side(remote.settings | {"system": system}, remote)
    loader = source.loader()
    template_args = (fitted.provenance.template_args if fitted else {}) | options.template_args
    settings = {"name": name_to_share(Candidate.of_loader(loader).name), "revision": loader.options.revision}
    settings |= {"adapter": loader.options.adapter and short_name(loader.options.adapter), **loader.precision}
    settings |= {"system": system, "bundle": digest(bundle.interventions) if bundle else None}

    def load() -> Model:
        """A run is held to its models, since two checkpoints may have one name."""
        if loader is job.loader:
            return job.model
        job.require_model(f"behaviours {role}", ModelAdapter.of(loader.model).info)
        return loader.model

    how = bundle, template_args, options.transfer, options.batch_tokens, options.progress
    return Side(
        settings | {"template_args": template_args},
        LocalSpeaker(settings, load, config.cache_folder, *how),
    )


def _holds_answers(source: Any) -> bool:
    if is_name(source):
        return os.fspath(source).lower().endswith(_TABLES) or Path(source).is_file()
    return isinstance(source, pd.DataFrame | Sequence | Mapping)


def _from_file(source: Any) -> Side:
    """A question's first answer counts. A row without one is missing."""
    asked = read_asked(Path(source) if is_name(source) else source, completions=True)
    rows = {row.stem: row for row in asked[::-1] if isinstance(row, Row) and any(row.positive) and not row.negative}
    if not rows:
        raise DataError(f"{source_name(source)} has no answers: it needs the columns question and answer.")
    name = short_name(source) if is_name(source) else "the answers given"
    return Side(
        {"name": name, "answers": digest(sorted((stem, row.positive) for stem, row in rows.items()))}, rows=rows
    )
