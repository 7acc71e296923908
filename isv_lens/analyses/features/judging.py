"""From a trained basis to the table: how well it fits, which features lead, and which of those hold up."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.features import statistics
from isv_lens.analyses.features.basis import Basis
from isv_lens.analyses.features.patching import FIT_TOKENS, N_RANDOM, Patching
from isv_lens.analyses.features.result import SIDES, Example, fits, listed
from isv_lens.core.cache import Cache
from isv_lens.core.progress import progress_bar

_FIRST = ["feature", "kind", "frequency", "confirmed"]
_MEASURED = ["effect", "effect_low", "effect_high", "random", "gap"]
_N_EXAMPLES, _BEFORE, _AFTER = 5, 20, 6


@dataclass(frozen=True, eq=False)
class Judging:
    basis: Basis
    patching: Patching
    aligned: bool
    top: int
    cache: Cache  # whose scope holds the basis
    progress: bool

    @cached_property
    def found(self) -> statistics.Statistics:
        return statistics.measure(self.basis, self._activations, self.aligned)

    @cached_property
    def fit(self) -> pd.DataFrame:
        sides, found = self._sides[self.basis.relative :], self.found
        recovered = self.cache.within(step="fit").map(self, Judging._loss_recovered, sides)
        rows = [(SIDES[side], found.variance_explained[side], found.active[side]) for side in sides]
        frame = pd.DataFrame(rows, columns=["side", "variance_explained", "active"])
        return frame.assign(loss_recovered=recovered, dead=(found.table["frequency"] == 0).mean())

    def table(self) -> pd.DataFrame:
        """The leading features first. A dictionary that fits badly gives no kind, and nothing is tested."""
        table, leading = self._ranked.set_index("feature"), self._leading
        tested = [j for j in leading if fits(self.fit) and self._is_testable(j)]
        with progress_bar("Testing features", len(tested), self.progress) as bar:
            tests = self.cache.within(step="test", random=N_RANDOM).map(
                self, Judging._test, tested, lambda _: bar.update()
            )
        measured = pd.DataFrame(tests, index=tested, columns=["confirmed", *_MEASURED]).astype(float)
        table = table.join(measured).assign(promotes="", **{"change_promotes": ""} if self.aligned else {})
        # Exclusive by its norms, but not by the tests: the models may differ there, though not as this feature says.
        refuted = table.filter(like="nu_").notna().any(axis=1) & (table["kind"] == "unclear")
        table["confirmed"] = (table["confirmed"] == 1) & ~refuted
        directions = self.found.directions
        for side in self._sides:
            if own := [j for j in leading if self._side_of(j) == side]:
                table.loc[own, "promotes"] = list(map(listed, self.patching.promoted(side, directions[side][own])))
        if self.aligned and leading:
            changes = directions[1][leading] - directions[0][leading]
            table.loc[leading, "change_promotes"] = list(map(listed, self.patching.promoted(1, changes)))
        if not fits(self.fit):
            table["kind"] = "unclear"
        table = table.reset_index()
        return table[[*_FIRST, *table.columns.drop(_FIRST)]]

    def examples(self) -> dict[int, list[Example]]:
        """Each leading feature's strongest held-out texts, around its peak."""
        return {j: self._examples(j, self._side_of(j)) for j in self._leading}

    @property
    def _activations(self) -> Any:
        return self.patching.held_out.activations

    @property
    def _sides(self) -> list[int]:
        return list(range(len(self.basis.decoders)))

    @cached_property
    def _ranked(self) -> pd.DataFrame:
        table = self.found.table
        # Without common coordinates no difference can be taken, and `share` is of a model's own variance.
        keys = table.assign(common=self.found.common, exclusive=table["kind"].isin(SIDES) & (not self.aligned))
        by = ["common", "exclusive", "turn" if "turn" in table else "share"]
        return keys.sort_values(by, ascending=False, kind="stable")[table.columns]

    @cached_property
    def _leading(self) -> list[int]:
        """The first, and as many of the exclusive ones."""
        common = self._ranked[: self.found.common.sum()]
        chosen = [*common["feature"][: self.top], *common["feature"][common["kind"].isin(SIDES)][: self.top]]
        return list(dict.fromkeys(chosen))

    @cached_property
    def _codes(self) -> dict[int, Float[Tensor, "side sample"]]:
        slices = statistics.in_slices(self.basis, self._activations)
        codes = [torch.stack([f[:, self._leading].cpu() for f in parts.codes]) for _, parts in slices]
        return dict(zip(self._leading, torch.cat(codes, 1).unbind(2), strict=True))

    def _side_of(self, feature: int) -> int:
        """The model in which it is stronger."""
        delta = self.found.table.get("delta")
        return int(self.basis.relative or (delta is not None and delta[feature] < 0.5))

    def _is_testable(self, feature: int) -> bool:
        """A change that explains none of the models' difference is only a difference between two dictionaries."""
        table = self.found.table
        return bool(table["share"][feature] > 0) if self.aligned else table["kind"][feature] in SIDES

    def _loss_recovered(self, side: int) -> float:
        slices = statistics.in_slices(self.basis, [h[:FIT_TOKENS] for h in self._activations])
        rebuilt = torch.cat([parts.reconstructions[side].cpu() for _, parts in slices])
        without = statistics.without_features(self.basis, self._activations)[side]
        return self.patching.loss_recovered(side, rebuilt, without[:FIT_TOKENS])

    def _test(self, feature: int) -> dict[str, Any]:
        """Give the first model the other's version of the feature. If it cannot take that, remove the feature."""
        codes, side = self._codes[feature], self._side_of(feature)
        adds = [torch.outer(f, decoder[feature].cpu()) for f, decoder in zip(codes, self.basis.decoders, strict=True)]
        if self.aligned:
            return self.patching.test(0, 1, adds[1] - adds[0], feature + 1)
        return self.patching.test(side, self._sides[-1 - side], -adds[side], feature + 1)

    def _examples(self, feature: int, side: int) -> list[Example]:
        held_out, codes, examples = self.patching.held_out, self._codes[feature][side], []
        decode = self.patching.lms[side].tokenizer.decode
        for i, span in held_out.strongest(codes, _N_EXAMPLES):
            ids, positions = held_out.passages[i].tokens[side], held_out.passages[i].positions[side]
            strengths, peak = np.zeros(len(ids)), positions[int(codes[span].argmax())]
            strengths[positions] = (codes[span] / codes.max()).numpy()
            shown = range(max(positions[0] - 1, peak - _BEFORE), min(len(ids), peak + _AFTER + 1))
            examples.append([(decode([ids[place]]), round(float(strengths[place]), 3)) for place in shown])
        return examples
