"""Cutting a path: steer at a real alpha, but take the head's write out of what one reader gets.

The reader still sees all that other parts have made of the write.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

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
from isv_lens.engine.routes import Hooks


def slopes_left(
    runner: BatchRunner, sample: Sample, metric: Metric, steering: Intervention, cuts: Sequence[Sequence[Reader]]
) -> Float[np.ndarray, "block cut"]:
    """The slope between the steering's alpha and its negative, with each set of paths cut, summed over each block."""
    alpha = steering.coefficient

    def values(step: Pass, signed: Intervention) -> Float[Tensor, "cut text"]:
        write = write_at(step, signed)
        return torch.stack([metric.values(step, _cut_edits(step, signed, write, paths)) for paths in cuts])

    def work(step: Pass) -> Tensor:
        return (values(step, steering) - values(step, replace(steering, coefficient=-alpha))) / (2 * alpha)

    slopes = runner.gather(steering.site.layer, work).double().numpy()
    return stats.group_sums((slopes * sample.weights).T, sample.blocks)


def _cut_edits(step: Pass, steering: Intervention, write: Write, paths: Sequence[Reader]) -> Hooks:
    """A key or value that heads share cannot be edited for one of them alone.

    So that layer's attention is run beforehand with the edit, and only that head's output is taken from it.
    """
    size = partial(group_size, step.route.lm)
    edits, ahead = dict(step.steer([[steering]])), step

    def hidden_from(readers: Sequence[Reader]) -> dict[Point, Callable[[Tensor], Tensor]]:
        hiding = dict(edits)
        for reader in readers:
            _then(hiding, reader.point, partial(add_to_column, column=reader.head // size(reader.kind), offset=-write))
        return hiding

    edits = hidden_from([reader for reader in paths if size(reader.kind) == 1])
    for layer, same in groupby(sorted(reader for reader in paths if size(reader.kind) > 1), lambda r: r.layer):
        readers, heads, ahead = list(same), Point(layer), ahead.advanced(layer, edits)
        for member in sorted({reader.head % size("k") for reader in readers}):
            hiding = hidden_from([reader for reader in readers if reader.head % size("k") == member])
            z = ahead.run(ahead.remaining(hiding), {heads: Tensor.clone}).reads[heads]
            _then(edits, heads, partial(z.where, group_members(z, size("k"), member)))
    return edits


def _then(edits: dict[Point, Callable[[Tensor], Tensor]], point: Point, edit: Callable[[Tensor], Tensor]) -> None:
    before = edits.get(point)
    edits[point] = edit if before is None else lambda x: edit(before(x))
