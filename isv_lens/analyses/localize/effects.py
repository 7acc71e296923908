"""The effect of a patch: metric(corrupted run, with one site's activation from the clean run) - metric(corrupted run).

Attribution patching is its first-order estimate: <clean - corrupted activation, gradient of the corrupted metric>.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from isv_lens.analyses.localize.encoding import Encoded
from isv_lens.analyses.localize.result import Gap
from isv_lens.core import stats
from isv_lens.core.cache import Cache
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Kind, grid_index
from isv_lens.engine import Patcher
from isv_lens.engine.contrasts import Contrast, Patch, Span
from isv_lens.models.adapter import ModelAdapter


@dataclass(frozen=True, eq=False)
class _Passes:
    """What runs the model, here or on a worker. A pair's value is the mean over its draws of noise."""

    lm: ModelAdapter
    contrasts: Sequence[Contrast]
    n_pairs: int
    kind: Kind
    batch_tokens: int | None
    progress: bool

    def measure(self, unit: str | Sequence[Patch]) -> Float[np.ndarray, "*value pair"]:
        """The `"metrics"`, the `"attribution"` of every site, or the patches of one layer."""
        if unit == "attribution":
            with progress_bar("Attribution", 1, self.progress) as bar:
                patcher = Patcher(self.lm, self.contrasts, self.kind, self.batch_tokens, gradients=True)
                values = patcher.attribute(bar.update)
        else:
            values = self._patcher.metrics() if isinstance(unit, str) else self._patcher.patch(unit)
        return values.reshape(*values.shape[:-1], self.n_pairs, -1).mean(-1)

    @cached_property
    def _patcher(self) -> Patcher:
        return Patcher(self.lm, self.contrasts, self.kind, self.batch_tokens)


@dataclass(frozen=True, eq=False)
class Effects:
    """Measures through the cache, a layer at a time."""

    lm: ModelAdapter
    pairs: Sequence[Encoded]
    spans: Sequence[Sequence[Span]]  # for each position, of each pair
    kind: Kind
    cache: Cache
    batch_tokens: int | None
    progress: bool

    @cached_property
    def metrics(self) -> Float[np.ndarray, "2 pair"]:
        return self._measure(["metrics"])[0]

    def patched(self, patches: Sequence[Patch]) -> Float[np.ndarray, "patch pair"]:
        layers = [list(group) for _, group in groupby(sorted(patches, key=_order), lambda patch: patch.site.layer)]
        costs = [len(group) * (self.lm.shape.n_layers - group[0].site.layer) for group in layers]
        corrupted = self.metrics[1]
        with progress_bar("Patching", sum(costs), self.progress) as bar:
            values = np.concatenate(self._measure(layers, lambda i: bar.update(costs[i])))
        effects = dict(zip(chain(*layers), values - corrupted, strict=True))
        # Before the runs part, all that could be measured is rounding.
        return np.stack([np.where(self._acts[patch.span], effects[patch], 0.0) for patch in patches])

    def attributed(self, patches: Sequence[Patch]) -> Float[np.ndarray, "patch pair"]:
        sites, spans = zip(*patches, strict=True)
        return self._measure(["attribution"])[0][*grid_index(sites), list(spans)]

    @cached_property
    def gap(self) -> Gap:
        clean, corrupted = self.metrics
        _, low, high = stats.mean_interval(clean - corrupted, self._groups)
        return Gap(float(clean.mean()), float(corrupted.mean()), low, high)

    def summarise(self, effects: Float[np.ndarray, "patch pair"]) -> pd.DataFrame:
        """The mean effects, and the share of the gap that they close."""
        shares = np.array(stats.ratio_interval(effects.T, self.metrics[0] - self.metrics[1], self._groups))
        columns = [*stats.mean_interval(effects.T, self._groups), *(shares if self.gap.is_clear else shares * np.nan)]
        names = ["effect", "ci_low", "ci_high", "recovered", "recovered_low", "recovered_high"]
        return pd.DataFrame(dict(zip(names, columns, strict=True)))

    @property
    def _groups(self) -> list[str]:
        return [pair.group for pair in self.pairs]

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
    def _passes(self) -> _Passes:
        return _Passes(self.lm, self._contrasts, len(self.pairs), self.kind, self.batch_tokens, self.progress)

    def _measure(self, units: Sequence[Any], advance: Callable[[int], object] = lambda i: None) -> list[np.ndarray]:
        cache = self.cache.within(model=self.lm.cache_key, localize=self.kind, pairs=ascii(self._contrasts))
        return list(map(np.array, cache.map(self._passes, _Passes.measure, units, advance)))


def _order(patch: Patch) -> tuple[int, int, int]:
    """The heads of one position lie together, so that their passes have one layout."""
    return patch.site.layer, patch.span, patch.site.head
