"""Slopes at alpha 0, for every head at once: the spoof score's, and that of the answers' likelihood margin.

A head cannot affect its own or an earlier layer. So the slope of sum(<z, mu> / sd) over all downstream
heads, along one head's vector, is the sum of that head's Gammas: one backward pass gives all heads'.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.core import stats
from isv_lens.core.interventions import inner_products
from isv_lens.core.sites import Point, Site, grid_index
from isv_lens.engine import BatchRunner, Output, Pass
from isv_lens.engine.measurements import Targets
from isv_lens.models.chat import Text


class Answers(NamedTuple):
    """The answers of the questions that have a positive and a negative one."""

    texts: Sequence[Text] = ()
    weights: Sequence[float] = ()  # of each text's mean log-probability in its row's margin
    groups: Sequence[int] = ()  # of each text
    row_groups: Sequence[int] = ()


class Reading(NamedTuple):
    """The sum of weights * <z, mu> over a baseline's heads, at the last token of each question."""

    baseline: Baseline
    mu: Float[Tensor, "layer head d_head"]
    weights: Float[np.ndarray, "*question head"]

    def of(self, z: Float[Tensor, "question layer head d_head"], read: list[int], questions: list[int]) -> Tensor:
        """`z` holds the layers in `read`."""
        layers, columns = grid_index(self.baseline.heads)
        s = inner_products(z[:, [read.index(layer) for layer in layers], columns], self.mu[layers, columns])
        return (s * s.new_tensor(self.weights[questions] if self.weights.ndim == 2 else self.weights)).sum()


def reading_slopes(
    runner: BatchRunner,
    heads: Sequence[Site],
    directions: Float[Tensor, "reading layer site width"],
    readings: Sequence[Reading],
    advance: Callable[[int], object],
    n_shared: int = 0,
) -> Float[np.ndarray, "2 reading text head"]:
    """Each reading's slope in each head's alpha, through the first `n_shared` tokens and through the others.

    One forward pass serves all readings. A slope is divided by the number of heads downstream, and is NaN for none.
    Where texts share tokens, only their sum has a meaning.
    """
    first = min(heads).layer
    last = max((head.layer for reading in readings for head in reading.baseline.heads), default=first)
    if last == first:
        return np.full((2, len(readings), len(runner.texts), len(heads)), np.nan)
    layers = [layer for layer in runner.lm.shape.occupied if first <= layer <= last]
    read, directions = list(map(Point, layers)), directions.to(runner.lm.device)

    def work(step: Pass) -> Float[Tensor, "part_reading text head"]:
        batch = step.batch

        def metric(output: Output) -> list[Float[Tensor, ""]]:
            z = torch.stack([output.reads[point][0] for point in read], dim=1)
            return [reading.of(z, layers, batch.texts) for reading in readings]

        reads = dict.fromkeys(read, step.pick(batch.index([path[-1] for path in batch.paths])))
        output = step.run(reads=reads, metric=metric, wrt=_points(heads))
        # Each text counts as two, so that the slope through its opening is summed apart.
        parts = [path[:n_shared] for path in batch.paths] + [path[n_shared:] for path in batch.paths]
        slopes = replace(step, batch=replace(batch, texts=batch.texts * 2, paths=parts)).slopes(output, directions)
        return torch.cat(slopes[:, :, *grid_index(heads)].chunk(2, dim=1))

    runner.use([heads[0].kind])
    slopes = runner.gather(first, work, advance).double().unflatten(0, (2, -1)).numpy()
    counts = [[len(r.baseline.heads[r.baseline.after(head.layer)]) or np.nan for head in heads] for r in readings]
    return slopes / np.array(counts)[:, None]


def margin_slopes(
    runner: BatchRunner,
    heads: Sequence[Site],
    mu: Float[Tensor, "layer site width"],
    weights: Sequence[float],
    advance: Callable[[int], object],
) -> Float[np.ndarray, "text head"]:
    """The slope in each head's alpha of each answer's weighted log-probability. Texts that share tokens share it."""
    mu, margins = mu[None].to(runner.lm.device), torch.tensor(weights, device=runner.lm.device)

    def work(step: Pass) -> Float[Tensor, "1 text head"]:
        answers = Targets.answers(step.batch)

        def metric(output: Output) -> Float[Tensor, " 1"]:
            return answers.log_prob(output.logits) @ margins[step.batch.texts]

        output = step.run(logits_at=answers.at, metric=metric, wrt=_points(heads))
        return step.slopes(output, mu)[:, :, *grid_index(heads)]

    runner.use([heads[0].kind])
    return runner.gather(min(heads).layer, work, advance)[0].double().numpy()


def _points(heads: Sequence[Site]) -> list[Point]:
    return sorted({head.point for head in heads})


def probe_weights(baseline: Baseline, groups: Int[np.ndarray, " question"]) -> Float[np.ndarray, "question head"]:
    """For each question, how 1 / sd(S) changes when another group, its partner, is left out.

    The jackknife needs each downstream head's Gamma, which would take a backward pass for each. With these weights
    one pass does: a question's slopes stand in for the mean slopes, in the score without its partner.
    """
    change = 1 / baseline.deviations_without(groups) - 1 / baseline.deviation
    return np.roll(change, -(len(change) // 2), axis=0)[groups]


def gradient_interval(
    scores: Float[np.ndarray, "question head"],
    probes: Float[np.ndarray, "question head"],
    baseline: Baseline,
    layers: Sequence[int],
    groups: Int[np.ndarray, " question"],
) -> tuple[Float[np.ndarray, " head"], Float[np.ndarray, " head"]]:
    """As `spoof_interval`, for heads in `layers`. `probes` are the slopes under `probe_weights`."""
    change = stats.group_sums(probes, groups) / np.bincount(groups)[:, None]
    left_out = stats.means_without(scores, groups) + np.roll(change, len(change) // 2, axis=0)
    ratios, scales = baseline.deviation / baseline.deviations_without(groups), np.ones_like(left_out)
    for layer in set(layers):
        if (later := ratios[:, baseline.after(layer)]).size:
            scales[:, np.equal(layers, layer)] = later.mean(1, keepdims=True)
    return stats.scaled_interval(scores.mean(0), left_out, scales)
