"""What the page shows of a run's results and record, as plain text for the template to escape."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, Self

import pandas as pd

from isv_lens.core.display import Column, Samples, Table
from isv_lens.core.glossary import Glossary
from isv_lens.core.provenance import ModelInfo, without_paths, without_paths_in_command
from isv_lens.core.result import Result
from isv_lens.core.sites import Site, site_of

_N_QUESTIONS = 4  # the first, so that nobody picked them
_PLACE = ["layer", "head"]


class Cell(NamedTuple):
    text: str
    order: float | str | None


class SiteTable(NamedTuple):
    """Every result's table with a row for each site, side by side, in the order of the first."""

    sites: list[Site]
    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str]


class Section(NamedTuple):
    """What the page shows of a result, apart from its maps and its table of sites, which join those of the others."""

    result: Result
    findings: list[list[str]]
    opening: dict[str, Any]  # the figures that stand with the findings
    figures: dict[str, Any]
    tables: list[Table]
    samples: list[Samples]

    @classmethod
    def of(cls, result: Result, figures: dict[str, Any]) -> Self:
        findings = [sentences for paragraph in result.findings() if (sentences := list(paragraph))]
        tables = [table for table in result.tables() if not table.per_site]
        opening, figures = (figures, {}) if result.leads else ({}, figures)
        return cls(result, findings, opening, figures, tables, list(filter(side_by_side, result.generations())))

    @property
    def title(self) -> str:
        return self.result.title or self.result.name

    @property
    def is_empty(self) -> bool:
        return not (self.figures or self.tables or self.samples)

    def terms_of_findings(self, glossary: Glossary) -> dict[str, str]:
        labels = [str(note.text) for figure in self.opening.values() for note in figure.layout.annotations]
        return glossary.new_in(" ".join([self.title, *chain(*self.findings), *labels]), self.result.terms)

    def other_terms(self, glossary: Glossary) -> dict[str, str]:
        tables = (text for table in self.tables for text in (table.title, *table.header, table.note))
        return glossary.new_in(" ".join([self.result.about, *tables]), self.result.terms)


def site_table(results: Sequence[Result]) -> SiteTable:
    def per_site(background: bool) -> list[Table]:
        return [t for result in results if result.background == background for t in result.tables() if t.per_site]

    if not (tables := per_site(False) or per_site(True)):
        return SiteTable([], [], [], [])
    frames = [table.frame.set_index(_PLACE) for table in tables]
    order = list(dict.fromkeys(place for frame in frames for place in frame.index))
    joined = reduce(pd.DataFrame.combine_first, frames).loc[order].reset_index()
    named = {column.name: column for table in reversed(tables) for column in table.columns}
    columns = [named[name] for name in dict.fromkeys(c.name for table in tables for c in table.columns)]
    columns = [column for column in columns if joined[column.name].notna().any()]
    width = int(joined["head"].max()) + 1

    def cell(column: Column, row: Any) -> Cell:
        value = row.layer * width + row.head if column.name == "layer" else getattr(row, column.name)
        return Cell(column.text(row), None if pd.isna(value) else value)

    rows = [[cell(column, row) for column in columns] for row in joined.itertuples()]
    return SiteTable(list(map(site_of, joined.itertuples())), columns, rows, [table.note for table in tables])


def meanings(columns: Sequence[Column], known: Sequence[Column] = ()) -> dict[str, str]:
    return {column.title: column.meaning for column in columns if column.meaning and column not in known}


def anchor(site: Site) -> str:
    """What names a site in a link or a file's name."""
    return site.title.lower().replace(" ", "-")


def details(results: Sequence[Result], site: Site) -> dict[str, Any]:
    return {name: shown for result in results for name, shown in result.site_details(site).items()}


def side_by_side(samples: Samples) -> list[tuple[str, list[Any]]]:
    """The first questions, each with a row for each label, or None."""
    columns = [{row.question: row for row in texts[::-1].itertuples()} for texts in samples.answers.values()]
    questions = dict.fromkeys(question for texts in samples.answers.values() for question in texts["question"])
    return [(text, [column.get(text) for column in columns]) for text in list(questions)[:_N_QUESTIONS]]


def heading(record: Mapping[str, Any]) -> str:
    concept, model = (record.get(section, {}).get("name") for section in ("concept", "model"))
    return " in ".join(filter(None, [concept, model and without_paths(model)])) or "A run"


def cautions(results: Sequence[Result], record: Mapping[str, Any]) -> Iterator[str]:
    """Where the vectors come from elsewhere, and what else in the data they may encode."""
    concept = record.get("concept", {})
    for source in [result.provenance for result in results if result.background and hasattr(result, "provenance")]:
        if "fingerprint" in record.get("model", {}) and source.model.differences(ModelInfo(**record["model"])):
            yield f"The vectors and their AUCs come from another model, {source.model}."
        if concept.get("name", source.concept) != source.concept:
            yield f"The vectors were fitted on {source.concept}, and only the questions come from {concept['name']}."
    yield from concept.get("confounds", ())


def commands(record: Mapping[str, Any]) -> list[str]:
    """Format 1 recorded them with their paths."""
    lines = record.get("repeat", {}).get("commands", ())
    return [without_paths_in_command(shlex.split(line)) for line in lines]


def settings(record: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The record, which has each default as it was worked out."""
    return {
        section: {
            name: without_paths(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            for name, value in values.items()
            if value is not None and name not in ("commands", "identity")
        }
        for section, values in record.items()
        if isinstance(values, dict)
    }
