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
    folder: str  # below the reproduction's own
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
        return [Experiment(**own) for own in record["experiments"]]


def record_experiments(folder: Path, experiments: Iterable[Experiment]) -> None:
    """Add to the list. One that is done stays so, since its results outlast a later attempt that fails."""
    known = {one.key: one for one in read_experiments(folder)} if (folder / EXPERIMENTS).exists() else {}
    for one in experiments:
        if one.state == "done" or known.get(one.key, one).state != "done":
            known[one.key] = one
    record = {"format": storage.FORMAT_VERSION, "experiments": [one.model_dump() for one in known.values()]}
    storage.write_atomically(folder / EXPERIMENTS, json.dumps(record, indent=2).encode() + b"\n")


def merged_departures(experiments: Iterable[Experiment]) -> list[Departure]:
    """One for each `what`, with every version of it that these experiments have."""
    groups: dict[str, list[Departure]] = {}
    for departure in (departure for one in experiments for departure in one.departures):
        groups.setdefault(departure.what, []).append(departure)
    return [
        Departure(
            what=what,
            ours="; ".join(dict.fromkeys(one.ours for one in own)),
            paper="; ".join(dict.fromkeys(one.paper for one in own)),
        )
        for what, own in groups.items()
    ]
