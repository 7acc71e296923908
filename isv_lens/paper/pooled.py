"""The results of all pairs, pooled as the paper pools them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.mining.result import Mining, auc_of_spoof, by_thresholds, separation
from isv_lens.analyses.steering.result import ItiSearch
from isv_lens.core import storage
from isv_lens.core.errors import StorageError
from isv_lens.paper import published
from isv_lens.paper.experiments import Experiment, Kind, read_experiments

_ROW = ["model", "concept", "goal", "method"]
_MEASURED = ["score", "std", "ci_low", "ci_high", "gain", "gain_low", "gain_high", "degraded", "missing", "k", "alpha"]
_VECTOR = ["site", "layer", "head", "kind", "auc", "s_mono", "s_isv", "s_rsv", "effect", "spoof", "validation_effect"]
_N_EXAMPLES = {"isv": 4, "rsv": 2}
_STEPS = 6


@dataclass(frozen=True, eq=False)
class Reproduction:
    """What `reproduce` returns: every experiment of a folder, and the tables that pool their results."""

    path: Path
    experiments: list[Experiment]
    results: dict[Experiment, Any]  # a Mining or an ItiSearch for each that is done
    failed: Sequence[Experiment] = ()  # in the call of `reproduce` that returned this

    @classmethod
    def load(cls, folder: storage.PathLike) -> "Reproduction":
        path = Path(folder).expanduser().absolute()
        experiments, results = read_experiments(path), {}
        for i, experiment in enumerate(experiments):
            if experiment.state == "done":
                try:
                    result_type = ItiSearch if experiment.kind == "iti" else Mining
                    results[experiment] = result_type.load(path / experiment.folder / result_type.name)
                except StorageError as error:
                    experiments[i] = experiment.failed(str(error))
        return cls(path, experiments, results)

    def summary(self) -> str:
        """Our tables above the paper's, each with its departures."""
        from isv_lens.paper.tables import summary

        return summary(self)

    def done(self, kind: Kind) -> dict[Experiment, Any]:
        return {experiment: result for experiment, result in self.results.items() if experiment.kind == kind}

    @cached_property
    def steering(self) -> pd.DataFrame:
        """Tables 1 and 4: our pairs, and then the paper's other pairs. Its columns start with `paper_`."""
        rows = self._rows("iti", lambda search: search.table.query("method != 'random-flip'"))
        ours = pd.DataFrame(rows, columns=[*_ROW, "scorer", *_MEASURED, "departures"]).set_index(_ROW)
        theirs = published.steering().set_index(_ROW).add_prefix("paper_")
        return pd.concat([ours.astype(dict.fromkeys(_MEASURED, float)), theirs], axis=1, sort=False).reset_index()

    def selected(self, kind: Kind) -> pd.DataFrame:
        """Fig. 4: the vectors that validation selected, with the kind that it gave them and their numbers on test."""
        rows = self._rows(kind, lambda mining: mining.retested)
        return pd.DataFrame(rows, columns=["model", "concept", "scorer", *_VECTOR, "departures"])

    def examples(self, kind: Kind) -> pd.DataFrame:
        """Fig. 2: each pair's strongest on validation, before any pair's second."""
        ranked = self.selected(kind).sort_values("validation_effect", ascending=False, kind="stable")
        ranked = ranked.iloc[np.argsort(ranked.groupby(["model", "concept", "kind"]).cumcount(), kind="stable")]
        return ranked[ranked.groupby("kind").cumcount() < ranked["kind"].map(_N_EXAMPLES)]

    def curves(self, kind: Kind) -> pd.DataFrame:
        """The points of the examples, without their random directions, which the paper does not have."""
        rows = self._rows(kind, lambda mining: mining.curves.query("direction == 'mu'"))
        vector = ["model", "concept", "layer", "head"]
        columns = [*vector, "site", "scorer", "split", "direction", "alpha", "score", "degraded", "departures"]
        return pd.DataFrame(rows, columns=columns).merge(self.examples(kind)[[*vector, "kind"]])

    @cached_property
    def scored(self) -> pd.DataFrame:
        """The vectors of Fig. 4 that have a spoof score."""
        return self.selected("mining").dropna(subset="spoof")

    @cached_property
    def separation(self) -> dict[str, float]:
        return separation(self.scored, next((mining.settings.seed for mining in self.done("mining").values()), 0))

    @cached_property
    def _strength(self) -> pd.Series:
        return self.scored["s_mono"].abs() * self.scored["effect"]

    def at_least(self, strength: float) -> dict[str, float]:
        """What is left where |s_mono| times the effect is at least `strength`."""
        return {"strength": strength, **auc_of_spoof(self.scored[self._strength >= strength])}

    def strictness(self) -> pd.DataFrame:
        """Fig. 5, left: at every threshold at which a vector drops out, and at the paper's."""
        theirs = pd.DataFrame(published.STRICTNESS, columns=["strength", "paper_n", "paper_auc"])
        steps = sorted({*self._strength, *theirs["strength"]})
        return pd.DataFrame(map(self.at_least, steps)).merge(theirs, how="left")

    def thresholds(self) -> pd.DataFrame:
        """Fig. 5, right."""
        return by_thresholds(self.scored, 0, 0, _STEPS)

    def _rows(self, kind: Kind, table_of: Callable[[Any], pd.DataFrame]) -> Iterator[dict[Any, Any]]:
        """The rows of one table of every result, each with where it comes from."""
        for experiment, result in self.done(kind).items():
            source = {
                "model": experiment.model,
                "concept": experiment.concept,
                "site": result.provenance.site,
                "scorer": result.settings.scorer["name"],
                "departures": "; ".join(departure.what for departure in experiment.departures),
            }
            yield from (row | source for row in table_of(result).to_dict("records"))
