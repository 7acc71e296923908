"""A slope, split among the first readers of what a head writes.

The stream is a sum, so with w the head's write and g_r the gradient in the stream as reader r alone gets it,

    slope = the sum over readers r of <g_r, w>.

A reader's part splits again in the same way, with what that reader writes in turn in the place of w.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.analyses.explain.metrics import POSITIONS, Metric, Sample
from isv_lens.analyses.explain.readers import Reader, group_members, group_size
from isv_lens.analyses.explain.writes import passed_on, write_slope
from isv_lens.core.errors import ModelError
from isv_lens.core.interventions import Intervention, inner_products
from isv_lens.core.sites import Point
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.guards import check_finite
from isv_lens.engine.routes import Hooks

# How far the parts' sum may be from the whole, as a share of the sum of their sizes.
_FP32_GAP, _HALF_GAP = 1e-3, 0.05


class Parts(NamedTuple):
    """Sums over each block of questions."""

    first: Float[np.ndarray, "block reader"]
    second: Float[np.ndarray, "block followed reader"]  # has a meaning only for readers after the followed one
    direct: Float[np.ndarray, "block followed"]  # from the metric reading the followed head's own output
    positions: Float[np.ndarray, "block position"]  # the whole, by where the steering is added


@dataclass(frozen=True, eq=False)
class Splitter:
    """The runner's texts are the sample's, and share tokens only within a block."""

    runner: BatchRunner
    sample: Sample
    positions: Sequence[Sequence[int]]  # of each text's tokens
    metric: Metric
    steering: Intervention
    readers: Sequence[Reader]

    def parts(self, followed: Sequence[Reader] = (), n_batches: int | None = None) -> Parts:
        """One forward and one backward pass, over all batches or the first few. `followed` is in layer order."""
        batches = islice(self.runner.each(self.steering.site.layer, partial(self._on_batch, followed)), n_batches)
        sums = [torch.stack(part).sum(0) for part in zip(*(sums for _, sums in batches), strict=True)]
        check_finite(torch.cat([part.flatten() for part in sums]), self.runner.lm)
        by_reader, direct, positions = (part.cpu().double().numpy() for part in sums)
        parts = Parts(by_reader[:, 0], by_reader[:, 1:], direct, positions)
        self._check_sum(parts)
        return parts

    def _on_batch(self, followed: Sequence[Reader], step: Pass) -> tuple[Tensor, Tensor, Tensor]:
        batch, n_blocks = step.batch, len(self.sample.sizes)
        labels = np.zeros((2, len(batch.tokens)), dtype=np.int64)  # padding has no gradient, so any label will do
        for text, path in zip(batch.texts, batch.paths, strict=True):
            labels[0, path], labels[1, path] = self.sample.blocks[text], self.positions[text]
        blocks, positions = batch.index(labels)
        text_blocks = batch.index(self.sample.blocks[batch.texts])
        weights = torch.tensor(self.sample.weights[batch.texts], dtype=torch.float32, device=blocks.device)

        writes = [write_slope(step, self.steering).to(blocks.device)]
        direct, ahead = weights.new_zeros(len(weights), len(followed)), step
        for i, reader in enumerate(followed):
            ahead = ahead.advanced(reader.layer)
            write, moved = passed_on(ahead, reader, writes[0])
            writes.append(write.to(blocks.device))
            direct[:, i] = weights * self.metric.part(step, Point(reader.layer), moved)
        whole, by_reader = self._differentiate(step, weights, torch.stack(writes))
        by_position = whole[:, None] * torch.nn.functional.one_hot(positions, len(POSITIONS))
        total = partial(_block_sums, n_blocks)
        return total(blocks, by_reader), total(text_blocks, direct), total(blocks, by_position)

    @torch.enable_grad()
    def _differentiate(
        self, step: Pass, weights: Float[Tensor, " text"], writes: Float[Tensor, "write token d_model"]
    ) -> tuple[Float[Tensor, " token"], Float[Tensor, "token write reader"]]:
        """The slope from steering each token, and every reader's gradient along each write."""
        site, points = self.steering.site, list(dict.fromkeys(reader.point for reader in self.readers))
        sizes = {point: group_size(step.route.lm, point.kind) for point in points}
        shared = {Point(point.layer) for point in points if sizes[point] > 1}
        taps: dict[Point, Tensor] = {}

        def tap(point: Point, x: Tensor) -> Tensor:
            taps[point] = x.detach().requires_grad_() if point == site.point else x.view_as(x)
            return taps[point]

        def along(gradient: Float[Tensor, "1 token column d_model"]) -> Float[Tensor, "token write column"]:
            return torch.einsum("tcd,wtd->twc", gradient[0].to(writes), writes)

        hooks: Hooks = {point: partial(tap, point) for point in (site.point, *points, *shared)}
        objective = self.metric.values(step, hooks) @ weights
        gradients = dict(zip(taps, _gradients(objective, list(taps.values())), strict=True))
        parts = {point: along(gradients[point]) for point in points}
        # Heads that share a key and a value share their gradient too. A short pass back from one head of each group,
        # through its own layer's attention alone, gives that head's share. The last head gets the rest.
        for heads in shared:
            inputs, z = [Point(heads.layer, "k"), Point(heads.layer, "v")], taps[heads]
            size, shares = sizes[inputs[0]], list[list[Tensor]]()
            for member in range(size - 1):
                from_member = gradients[heads] * group_members(z, size, member)
                shares.append(list(map(along, _gradients(z, [taps[point] for point in inputs], from_member))))
            for point, members in zip(inputs, zip(*shares, strict=True), strict=True):
                parts[point] = torch.stack([*members, parts[point] - sum(members)], dim=-1).flatten(2)
        whole = inner_products(gradients[site.point][0, :, site.head], self.steering.tensor).to(writes.device)
        return whole, torch.cat(list(parts.values()), dim=2)

    def _check_sum(self, parts: Parts) -> None:
        """They differ where a block does anything to the stream but add to it."""
        whole, total = parts.positions.sum(), parts.first.sum()
        allowed = _FP32_GAP if self.runner.lm.dtype.itemsize >= 4 else _HALF_GAP
        if abs(total - whole) > allowed * (np.abs(parts.first).sum() + np.abs(parts.positions).sum()):
            n = self.sample.n_questions
            raise ModelError(
                f"{self.steering.site.title} cannot be explained: its readers' parts sum to {total / n:.3g}, but its "
                f"slope is {whole / n:.3g}. This model's blocks do more to the residual stream than add to it."
            )


def _gradients(output: Tensor, inputs: Sequence[Tensor], weights: Tensor | None = None) -> Sequence[Tensor]:
    return torch.autograd.grad(output, inputs, weights, retain_graph=True, materialize_grads=True)


def _block_sums(n_blocks: int, blocks: Int[Tensor, " n"], values: Float[Tensor, "n *rest"]) -> Tensor:
    return values.new_zeros(n_blocks, *values.shape[1:]).index_add_(0, blocks, values)
