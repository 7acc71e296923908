"""The passes behind an explanation. Each public method is a unit of work, and may run on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from isv_lens.analyses.explain import profile
from isv_lens.analyses.explain.cuts import slopes_left
from isv_lens.analyses.explain.metrics import POSITIONS, Metric, MetricName, Sample, token_positions
from isv_lens.analyses.explain.readers import ATTENTION, Reader, group_size, readers_after
from isv_lens.analyses.explain.result import ExplainSettings
from isv_lens.analyses.explain.split import Parts, Splitter
from isv_lens.analyses.spoof.baseline import measure_baselines
from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.sites import Input, Kind, Point, Site
from isv_lens.engine import BatchRunner
from isv_lens.engine.checking import choose_route
from isv_lens.engine.routes import PaddedRoute
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat, Text

N_FOLLOWED = 3
N_RANDOM = 3  # sets of random paths
_CHECKED_TOKENS = 12
_VIA = ("via", "via_route", "via_layer", "via_head")
Rows = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Tracer:
    lm: ModelAdapter
    vectors: Vectors
    settings: ExplainSettings
    samples: dict[MetricName, tuple[Sample, Sample]]  # the questions that choose the paths, and those held out
    examples: Activations
    last_layer: int  # of the heads to come
    batch_tokens: int | None

    @torch.inference_mode(False)
    def measure(self, unit: tuple[Site, str]) -> dict[str, Rows]:
        """Rows for the result's frames: a metric's paths, or else the head's profile."""
        head, name = unit
        return self._profile(head) if name == "profile" else self._trace(head, name)  # type: ignore[arg-type]

    def metric(self, head: Site, name: MetricName) -> Metric | None:
        """None for the spoof score, if no head downstream is discriminative and varies."""
        if name == "behaviour":
            return Metric()
        readers = self.vectors.readers
        downstream = readers.auc[None] >= self.settings.downstream_auc
        runner = self.runner(self.samples[name][0].texts, head)
        (baseline,) = measure_baselines(runner, readers.mu[None], downstream, head.layer)
        directions: dict[Point, torch.Tensor] = {}
        for other, deviation in zip(baseline.heads, baseline.deviation.tolist(), strict=True):
            layer = directions.setdefault(other.point, torch.zeros(readers.mu.shape[1:]))
            layer[other.head] = readers.mu[other] / (deviation * len(baseline.heads))
        return Metric(directions) if directions else None

    def runner(self, texts: Sequence[Text], head: Site | None = None, **options: Any) -> BatchRunner:
        """With a head, it starts at that head's layer."""
        start = self._lower_layers.residuals(head.layer) if head else None
        runner = BatchRunner(self.lm, texts, self.batch_tokens, start=start, **options)
        runner.use(self._kinds_without_short_cut)
        return runner

    def splitter(self, head: Site, metric: Metric, sample: Sample) -> Splitter:
        marks = [[block] * len(text.tokens) for text, block in zip(sample.texts, sample.blocks.tolist(), strict=True)]
        # Each input's copy of the stream is in the graph about three times, beside the usual thirty vectors.
        n_inputs = sum(self.lm.shape.n_heads // group_size(self.lm, kind) for kind in ATTENTION)
        runner = self.runner(sample.texts, head, gradients=True, marks=marks, fill=30 / (30 + 3 * n_inputs))
        positions = token_positions(Chat(self.lm, self.vectors.provenance.template_args), sample.texts)
        readers = readers_after(self.lm, head, metric.last_attention)
        return Splitter(runner, sample, positions, metric, self.vectors.intervention(head, 1), readers)

    def _trace(self, head: Site, name: MetricName) -> dict[str, Rows]:
        if (metric := self.metric(head, name)) is None:
            return {}
        sample, held_out = self.samples[name]
        splitter = self.splitter(head, metric, sample)
        readers = splitter.readers
        # The first batch suggests which readers to follow, so that one pass over all questions gives both steps.
        guess = _followed(readers, splitter.parts(n_batches=1), N_FOLLOWED + 2)
        parts = splitter.parts(guess)
        if not set(followed := _followed(readers, parts, N_FOLLOWED)) <= set(guess):
            parts = splitter.parts(guess := followed)

        leading = _ranked(readers, parts)[: self.settings.paths]
        rng = np.random.default_rng([self.settings.seed, *head])
        orders = ([readers[i] for i in rng.permutation(len(readers)).tolist()] for _ in range(N_RANDOM))
        random = [[reader for reader in order if reader not in leading][: len(leading)] for order in orders]
        cuts = [leading[:n] for n in range(len(leading) + 1)] + random
        steering = self.vectors.intervention(head, self.settings.alpha)
        left = slopes_left(self.runner(held_out.texts, head), held_out, metric, steering, cuts)
        slopes = held_out.interval(left).T
        removed = np.transpose(stats.ratio_interval(left[:, :1] - left, left[:, 0], range(len(left))))

        paths = _path_rows(sample, 1, readers, parts.first)
        for rank, reader in enumerate(leading, 1):
            row = paths[readers.index(reader)]
            row |= {"rank": rank, **_named("cut", slopes[rank]), **_named("removed", removed[rank])}
        for reader in followed:
            paths += _second_step(splitter, parts, reader, guess.index(reader))
        at_random = slopes[len(leading) + 1 :, 0]
        total = {
            **_slope(sample.interval(parts.positions.sum(1))),
            **dict(zip(POSITIONS, sample.interval(parts.positions)[0], strict=True)),
            **_named("uncut", slopes[0]),
            **{"random": at_random.mean(), "random_min": at_random.min(), "random_max": at_random.max()},
            **{"n_questions": sample.n_questions, "n_held_out": held_out.n_questions},
        }
        return {"paths": [{"metric": name} | row for row in paths], "totals": [{"metric": name} | total]}

    def _profile(self, head: Site) -> dict[str, Rows]:
        texts = self.samples["spoof"][1].texts
        write = profile.mean_write(self.runner(texts, head), self.vectors.intervention(head, 1))
        direction = self._stream_directions[head.layer]
        return {
            "writes": [{"cosine": write @ direction / (write.norm() * direction.norm()), "norm": write.norm()}],
            "tokens": profile.favoured_tokens(self.runner([Text(texts[0].tokens[:2])]), write),
            "attention": profile.attention(self.examples, head) if head.kind == "head" else [],
        }

    @cached_property
    def _lower_layers(self) -> BatchRunner:
        """Nothing is steered below a head. So that part is run once, with every common prefix shared."""
        texts = [text for pair in self.samples.values() for sample in pair for text in sample.texts]
        return BatchRunner(self.lm, texts, self.batch_tokens)

    @cached_property
    def _kinds_without_short_cut(self) -> list[Kind | Input]:
        """One of them, if any. A few tokens show that, and each runner checks the route itself at full length."""
        kinds: set[Kind | Input] = {"resid", "mlp_in", *ATTENTION, self.vectors.shape.kind}
        texts, plain = [Text(self._lower_layers.texts[0].tokens[:_CHECKED_TOKENS])], PaddedRoute(self.lm)
        return list(islice((kind for kind in sorted(kinds) if choose_route(self.lm, texts, kind) == plain), 1))

    @cached_property
    def _stream_directions(self) -> Float[torch.Tensor, "layer d_model"]:
        return profile.stream_directions(self.examples, self.last_layer)


def _ranked(readers: Sequence[Reader], parts: Parts) -> list[Reader]:
    """The readers whose parts have the sign of the whole, the largest first."""
    sizes = parts.first.sum(0) * np.sign(parts.first.sum())
    return [readers[i] for i in np.argsort(-sizes, kind="stable") if sizes[i] > 0]


def _followed(readers: Sequence[Reader], parts: Parts, n: int) -> list[Reader]:
    """Nothing comes after the logits."""
    return sorted(reader for reader in _ranked(readers, parts)[:n] if reader.kind != "resid")


def _second_step(splitter: Splitter, parts: Parts, followed: Reader, place: int) -> Rows:
    """A head that the metric reads is listed among its own readers, with no route."""
    sample, later = splitter.sample, readers_after(splitter.runner.lm, followed.site, splitter.metric.last_attention)
    rows = _path_rows(sample, 2, later, parts.second[:, place, list(map(splitter.readers.index, later))])
    if parts.direct[:, place].any():
        rows.append(_path_rows(sample, 2, [followed], parts.direct[:, [place]])[0] | {"route": ""})
    via = dict(zip(_VIA, followed.columns.values(), strict=True))
    return [row | via for row in rows]


def _path_rows(sample: Sample, step: int, readers: Sequence[Reader], sums: Float[np.ndarray, "block reader"]) -> Rows:
    intervals = zip(readers, sample.interval(sums).T, strict=True)
    place = {"step": step, **dict(zip(_VIA, ("", "", -1, -1), strict=True))}
    return [{**place, **reader.columns, **_slope(interval)} for reader, interval in intervals]


def _slope(interval: Float[np.ndarray, " 3"]) -> dict[str, float]:
    return dict(zip(("slope", "ci_low", "ci_high"), interval, strict=True))


def _named(name: str, interval: Float[np.ndarray, " 3"]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
