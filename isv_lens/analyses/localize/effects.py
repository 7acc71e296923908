"""The effect of a patch: metric(corrupted run, with one site's activation from the clean run) - metric(corrupted run).

Attribution patching is its first-order estimate: <clean - corrupted activation, gradient of the corrupted metric>.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from isv_lens.analyses.localize.encoding import Encoded
from isv_lens.analyses.localize.result import Gap
from isv_lens.core import stats, storage
from isv_lens.core.cache import Store
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Kind, grid_index
from isv_lens.engine import Patcher
from isv_lens.engine.contrasts import Contrast, Patch, Span
from isv_lens.models.adapter import ModelAdapter


@dataclass(frozen=True, eq=False)
class Effects:
    """Measures a layer at a time, and keeps each in the memo. A pair's value is the mean over its draws of noise."""

    lm: ModelAdapter
    pairs: Sequence[Encoded]
    spans: Sequence[Sequence[Span]]  # for each position, of each pair
    kind: Kind
    seed: int
    memo: Store
    batch_tokens: int | None
    progress: bool

    @cached_property
    def metrics(self) -> Float[np.ndarray, "2 pair"]:
        return self._remember("metrics", lambda: self._patcher.metrics())

    def patched(self, patches: Sequence[Patch]) -> Float[np.ndarray, "patch pair"]:
        found: dict[Patch, np.ndarray] = {}
        n_layers = self.lm.shape.n_layers
        with progress_bar("Patching", sum(n_layers - patch.site.layer for patch in patches), self.progress) as bar:
            for layer, group in groupby(sorted(patches, key=_order), lambda patch: patch.site.layer):
                own = list(group)
                values = self._remember(own, lambda own=own: self._patcher.patch(own))  # type: ignore[misc]
                found |= zip(own, values - self.metrics[1], strict=True)
                bar.update(len(own) * (n_layers - layer))
        # Before the runs part, all that could be measured is rounding.
        return np.stack([np.where(self._acts[patch.span], found[patch], 0.0) for patch in patches])

    def attributed(self, patches: Sequence[Patch]) -> Float[np.ndarray, "patch pair"]:
        def compute() -> np.ndarray:
            with progress_bar("Attribution", 1, self.progress) as bar:
                patcher = Patcher(self.lm, self._contrasts, self.kind, self.batch_tokens, gradients=True)
                return patcher.attribute(bar.update)

        sites, spans = zip(*patches, strict=True)
        return self._remember("attribution", compute)[*grid_index(sites), list(spans)]

    @cached_property
    def gap(self) -> Gap:
        clean, corrupted = self.metrics
        low, high = self._intervals(stats.resampled_mean((clean - corrupted)[:, None], self._counts))[:, 0]
        return Gap(float(clean.mean()), float(corrupted.mean()), float(low), float(high))

    def summarise(self, effects: Float[np.ndarray, "patch pair"]) -> pd.DataFrame:
        """The mean effects, and the share of the gap that they close. Both are resampled on the same pairs."""
        means, replicates = effects.mean(1), stats.resampled_mean(effects.T, self._counts)
        gaps = stats.resampled_mean((self.metrics[0] - self.metrics[1])[:, None], self._counts)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.vstack([means / self.gap.size, self._intervals(replicates / gaps)])
        columns = [means, *self._intervals(replicates), *(shares if self.gap.is_clear else shares * np.nan)]
        names = ["effect", "ci_low", "ci_high", "recovered", "recovered_low", "recovered_high"]
        return pd.DataFrame(dict(zip(names, columns, strict=True)))

    def _intervals(self, replicates: Float[np.ndarray, "replicate column"]) -> Float[np.ndarray, "2 column"]:
        """One prompt resamples only to itself, and its interval would claim certainty."""
        if len({pair.group for pair in self.pairs}) < 2:
            return np.full((2, replicates.shape[1]), np.nan)
        return np.array([stats.interval(column) for column in replicates.T]).T

    @cached_property
    def _counts(self) -> Float[np.ndarray, "replicate pair"]:
        return stats.resample_counts([pair.group for pair in self.pairs], stats.N_REPLICATES, self.seed)

    @cached_property
    def _contrasts(self) -> list[Contrast]:
        spans = zip(*self.spans, strict=True)
        return [replace(one, spans=own) for pair, own in zip(self.pairs, spans, strict=True) for one in pair.draws]

    @cached_property
    def _acts(self) -> list[list[bool]]:
        """Whether each position of each pair holds anything to restore."""
        firsts = self._contrasts[:: len(self.pairs[0].draws)]
        return [[bool(one.restored(i, len(one.corrupted))) for one in firsts] for i in range(len(self.spans))]

    @cached_property
    def _patcher(self) -> Patcher:
        return Patcher(self.lm, self._contrasts, self.kind, self.batch_tokens)

    @cached_property
    def _context(self) -> str:
        return storage.checksum({"of": ascii(self._contrasts), "model": self.lm.info.model_dump()}, {})

    def _remember(self, what: Any, compute: Callable[[], Float[np.ndarray, "*value contrast"]]) -> np.ndarray:
        key = storage.checksum({"localize": what, "kind": self.kind, "context": self._context}, {})[:32]
        if (found := self.memo.get(key)) is None:
            values = compute()
            found = self.memo[key] = values.reshape(*values.shape[:-1], len(self.pairs), -1).mean(-1).tolist()
        return np.array(found)


def _order(patch: Patch) -> tuple[int, int, int]:
    """The heads of one position lie together, so that their passes have one layout."""
    return patch.site.layer, patch.span, patch.site.head
