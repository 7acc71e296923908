"""A reproduction's folder: a run for each model, concept and setting, and a list of what became of each."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from isv_lens.core import storage
from isv_lens.core.provenance import Record

EXPERIMENTS = "experiments.json"
Kind = Literal["mining", "iti", "examples"]


class Departure(Record):
    """One way in which an experiment is not the paper's."""

    what: str
    ours: str
    paper: str


class Experiment(Record):
    model: str
    concept: str
    kind: Kind
    folder: str  # relative to the reproduction's folder
    state: Literal["unfinished", "done", "failed"] = "unfinished"
    error: str = ""
    departures: tuple[Departure, ...] = ()

    @property
    def key(self) -> tuple[str, str, Kind]:
        return self.model, self.concept, self.kind

    def failed(self, error: str) -> "Experiment":
        return self.model_copy(update={"state": "failed", "error": error})

    def __str__(self) -> str:
        return ", ".join(self.key)


def read_experiments(folder: Path) -> list[Experiment]:
    file = folder / EXPERIMENTS
    with storage.reading(file):
        record = json.loads(file.read_bytes())
        storage.check_version(file, record["format"])
        return [Experiment(**fields) for fields in record["experiments"]]


def record_experiments(folder: Path, experiments: Iterable[Experiment]) -> None:
    """Add to the list. An experiment that is done stays so, since its results outlast a later attempt that fails."""
    known = {old.key: old for old in read_experiments(folder)} if (folder / EXPERIMENTS).exists() else {}
    for experiment in experiments:
        if experiment.state == "done" or known.get(experiment.key, experiment).state != "done":
            known[experiment.key] = experiment
    record = {"format": storage.FORMAT_VERSION, "experiments": [entry.model_dump() for entry in known.values()]}
    storage.write_atomically(folder / EXPERIMENTS, json.dumps(record, indent=2).encode() + b"\n")


def merged_departures(experiments: Iterable[Experiment]) -> list[Departure]:
    """A departure for each `what`, with every version of it that these experiments have."""
    groups: dict[str, list[Departure]] = {}
    for experiment in experiments:
        for departure in experiment.departures:
            groups.setdefault(departure.what, []).append(departure)
    return [
        Departure(
            what=what,
            ours="; ".join(dict.fromkeys(version.ours for version in versions)),
            paper="; ".join(dict.fromkeys(version.paper for version in versions)),
        )
        for what, versions in groups.items()
    ]
