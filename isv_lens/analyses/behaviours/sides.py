"""The two sides: where each one's answers come from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from isv_lens.analyses.behaviours.config import FindBehaviours
from isv_lens.analyses.diff.candidate import Candidate, is_name
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.provenance import without_paths
from isv_lens.data import Message, Prompt, Row, stem_of
from isv_lens.data.prompts import read_asked
from isv_lens.data.reading import source_name
from isv_lens.hooks.bundle import as_bundle, load_bundle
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
        additions = {"bundle": "steered", "system": "with a system prompt"}
        return ", ".join([self.settings["name"], *(text for key, text in additions.items() if self.settings.get(key))])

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
    if options.model is None and not config.model_url and loader.is_named and (steered := bundles[0] or bundles[1]):
        loader = loader.for_result(options, steered.model)
    source = loader.options.model
    other = source if config.other is None else config.other
    other_url = config.other_url or (config.model_url if config.other is None else None)

    def other_loader() -> "Loader":
        if not config.names_other:
            return loader
        return config.model_copy(update={"other": other or loader.source}).other_loader(loader)

    def side(role: str, given: Any, url: str | None, bundle: Any, system: str | None) -> Side:
        prefix, is_table = "--other-" if role == "other" else "--", url is None and _holds_answers(given)
        if bundle and (url or is_table):
            raise InputError(f"{prefix}bundle steers a local model, and --{role} is not one.")
        if is_table:
            if system:
                raise InputError(f"{prefix}system needs a model, and --{role} is a file of answers.")
            return _from_file(given)
        if url is not None:
            remote = config.at_endpoint(
                given, url, role if role == "model" or config.other_url else "model", options.progress
            )
            return Side(remote.settings | {"system": system}, remote)
        own = loader if role == "model" else other_loader()
        template_args = options.template_args
        if bundle.only_steering("be compared"):
            template_args = bundle.provenance.template_args | template_args
        settings = {"name": without_paths(Candidate.of_loader(own).name), **own.precision, "system": system}
        settings |= {
            "revision": own.options.revision,
            "adapter": own.options.adapter and short_name(own.options.adapter),
        }
        settings |= {"bundle": digest(bundle.interventions) if bundle else None, "template_args": template_args}
        load = (lambda: job.model) if own is job.loader else (lambda: own.model)
        how = bundle, template_args, options.transfer, options.batch_tokens, options.progress
        return Side(settings, LocalSpeaker(settings, load, config.cache_folder, *how))

    first = side("model", source, config.model_url, bundles[0], config.system)
    return first, side("other", other, other_url, bundles[1], config.other_system)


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
