"""What `behaviours` found."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isv_lens.core.display import Column, Samples, Table, count
from isv_lens.core.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_N_EXAMPLES = 4
_UNEVEN = 0.25  # a gap between the sides' shares of answers that were cut short


@dataclass(frozen=True, eq=False, repr=False)
class Behaviours(Result):
    """What `behaviours` returns."""

    name, kind, title = "behaviours", "behaviours", "Behaviours"
    about = "A helper model proposed differences on some prompts, and judged them on others, blind to the sides."

    table: pd.DataFrame  # a row for each hypothesis, the surest first
    pairs: pd.DataFrame  # question, held_out, model, other, model_cut, other_cut, complete
    agrees: np.ndarray  # [hypothesis, pair]: 1 for the predicted side, -1 for the other, 0 for neither, or NaN
    names: tuple[str, str]
    settings: dict[str, Any]

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def examples(self, hypothesis: int) -> pd.DataFrame:
        """For that row of the table, the first held-out pairs that bear it out."""
        return self.pairs.loc[self.agrees[hypothesis] > 0, ["question", "model", "other"]].head(_N_EXAMPLES)

    def plot(self) -> "Figure":
        """For each hypothesis, the held-out pairs in which it fits either side better."""
        from isv_lens.analyses.behaviours.plots import verdicts_figure

        return verdicts_figure(self.table, self._sides)

    def figures(self) -> dict[str, "Figure"]:
        return {self.name: self.plot()}

    def csv_files(self) -> dict[str, pd.DataFrame]:
        verdicts = {f"hypothesis_{i}": row for i, row in enumerate(self.agrees)}
        return {self.name: self.to_frame(), f"{self.name}-pairs": self.pairs.assign(**verdicts)}

    def tables(self) -> list[Table]:
        columns = [
            Column("hypothesis", "hypothesis"),
            Column("side", "side", meaning="whose answers it should fit"),
            Column(
                "frequency", "frequency", "{frequency:.0%}", "the share of pairs in which it fits one answer better"
            ),
            Column("accuracy", "accuracy", "{accuracy:.0%}", "the share of those in which that is the side's"),
            Column("judged_by", "judged by", meaning="the helper model, or a rule that reads the text"),
            Column("n_judged", "pairs"),
            Column("p_value", "p", "{p_value:.2g}"),
            Column("accepted", "accepted", lambda row: "yes" if row.accepted else "no"),
        ]
        return [Table(self.table, columns, note=f"model: {self.names[0]}. other: {self.names[1]}.")] * bool(
            len(self.table)
        )

    def generations(self) -> Iterator[Samples]:
        for i, row in self.table[self.table["accepted"]].iterrows():
            pairs = self.examples(i).assign(degraded=False)
            answers = {f"{side}: {name}": pairs.assign(answer=pairs[side]) for side, name in self._sides.items()}
            yield Samples(f"{self._sides[row['side']]}: {row['hypothesis']}", answers)

    def findings(self) -> list[list[str]]:
        accepted, tested = self.table[self.table["accepted"]], len(self.table)
        n_pairs = int((self.pairs["held_out"] & self.pairs["complete"]).sum())
        verdict = [
            f"Hypotheses accepted: {len(accepted)} of {tested}, on {count(n_pairs, 'held-out pair')}, at a false "
            f"discovery rate of {100 * self.settings['fdr']:g}%."
            if tested
            else "The helper proposed no difference that leans to one side.",
            f"Where the helper judged, the wording and the verdicts are those of {self.settings['helper']['name']}, "
            "so read the examples."
            if len(accepted)
            else "That does not show that the two answer alike.",
        ]
        return [verdict + list(self._cautions()), *(self._example(i, row) for i, row in accepted.iterrows())]

    def _example(self, i: int, row: pd.Series) -> list[str]:
        pair, opposite = self.examples(i).iloc[0], "other" if row["side"] == "model" else "model"
        return [
            f"More often, the answer of {self._sides[row['side']]} {row['hypothesis']}.",
            f"Asked {pair['question'][:120]!r}, it said {pair[row['side']][:120]!r}, against {pair[opposite][:120]!r}.",
        ]

    def _cautions(self) -> Iterator[str]:
        if missing := int(self.table["n_missing"].sum()):
            yield f"Verdicts lost to failed calls, which count for neither side: {missing}."
        first, second = (self.pairs[f"{side}_cut"].mean() for side in self._sides)
        if abs(first - second) > _UNEVEN:
            yield f"The token limit cut {first:.0%} of one side's answers and {second:.0%} of the other's."

    @property
    def _sides(self) -> dict[str, str]:
        return dict(zip(("model", "other"), self.names, strict=True))

    def __repr__(self) -> str:
        return (
            f"Behaviours({' against '.join(self.names)}: {self.table['accepted'].sum()} of {len(self.table)} accepted)"
        )
