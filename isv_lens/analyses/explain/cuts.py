"""Cutting a path: steer at a real alpha, but take the head's write out of what one reader gets.

The reader still sees all that other parts have made of the write.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.explain.metrics import Metric, Sample
from isv_lens.analyses.explain.readers import Reader, group_members, group_size
from isv_lens.analyses.explain.writes import Write, add_to_column, write_at
from isv_lens.core import stats
from isv_lens.core.interventions import Intervention
from isv_lens.core.sites import Point
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.model_copy import ZHook
from isv_lens.engine.routes import Hooks


def slopes_left(
    runner: BatchRunner, sample: Sample, metric: Metric, steering: Intervention, cuts: Sequence[Sequence[Reader]]
) -> Float[np.ndarray, "block cut"]:
    """The slope between the steering's alpha and its negative, with each set of paths cut, summed over each block."""
    alpha = steering.coefficient

    def values(step: Pass, signed: Intervention) -> Float[Tensor, "cut text"]:
        """Up the layers, as one pass for all the sets that have cut the same paths so far."""
        write, sets = write_at(step, signed), list(map(frozenset, cuts))
        passes = {frozenset[Reader](): _Steered(step, metric, step.steer([[signed]]))}
        for layer in sorted({reader.layer for paths in sets for reader in paths}):
            ahead = {below: steered.advanced(layer) for below, steered in passes.items()}
            parted = {(_up_to(paths, layer - 1), _up_to(paths, layer)) for paths in sets}
            passes = {so_far: ahead[below].hiding(write, sorted(so_far - below)) for below, so_far in parted}
        return torch.stack([passes[paths].values() for paths in sets])

    def work(step: Pass) -> Tensor:
        return (values(step, steering) - values(step, replace(steering, coefficient=-alpha))) / (2 * alpha)

    slopes = runner.gather(steering.site.layer, work).double().numpy()
    return stats.group_sums((slopes * sample.weights).T, sample.blocks)


@dataclass(frozen=True)
class _Steered:
    """A steered pass that has been run up to some layer."""

    step: Pass
    metric: Metric
    edits: Hooks
    below: Float[Tensor, " text"] | float = 0.0  # the metric's part from the layers that have been run

    def values(self) -> Float[Tensor, " text"]:
        return self.below + self.metric.values(self.step, self.edits)

    def advanced(self, layer: int) -> "_Steered":
        parts = []

        def record(point: Point, z: Tensor) -> Tensor:
            parts.append(self.metric.part(self.step, point, z))
            return z

        recording = _then(self.edits, ((point, partial(record, point)) for point in self.metric.directions))
        step = self.step.advanced(layer, recording)
        return _Steered(step, self.metric, step.remaining(self.edits), sum(parts, self.below))

    def hiding(self, write: Write, readers: Sequence[Reader]) -> "_Steered":
        """`readers` are of one layer.

        A key or value that heads share cannot be edited for one of them alone. So the layer's attention is run
        beforehand with that edit, and only that head's output is taken from it.
        """
        size = partial(group_size, self.step.route.lm)

        def hide(reader: Reader) -> tuple[Point, ZHook]:
            return reader.point, partial(add_to_column, column=reader.head // size(reader.kind), offset=-write)

        edits = _then(self.edits, (hide(reader) for reader in readers if size(reader.kind) == 1))
        shared, outputs = [reader for reader in readers if size(reader.kind) > 1], []
        for member in sorted({reader.head % size("k") for reader in shared}):
            heads = Point(shared[0].layer)
            hidden = _then(edits, (hide(reader) for reader in shared if reader.head % size("k") == member))
            z = self.step.run(hidden, {heads: Tensor.clone}).reads[heads]
            outputs.append((heads, partial(z.where, group_members(z, size("k"), member))))
        return replace(self, edits=_then(edits, outputs))


def _up_to(paths: frozenset[Reader], layer: int) -> frozenset[Reader]:
    return frozenset(reader for reader in paths if reader.layer <= layer)


def _then(edits: Hooks, more: Iterable[tuple[Point, ZHook]]) -> Hooks:
    """Each of `more` follows any edit that its point already has."""

    def chain(first: ZHook, second: ZHook) -> ZHook:
        return lambda x: second(first(x))

    joined = dict(edits)
    for point, edit in more:
        joined[point] = chain(joined[point], edit) if point in joined else edit
    return joined
