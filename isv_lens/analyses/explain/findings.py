"""An explanation in plain words. A sentence names a cause only where the cuts confirmed it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from isv_lens.analyses.spoof.head_response import sure_sign
from isv_lens.core.display import count, estimate, listed
from isv_lens.core.sites import Site, site_of

MOST = 0.8  # the share of a slope that cuts must remove to count as its explanation
_CHANCE = 0.4  # and the most that any set of random paths may remove, which the cuts must clearly exceed
_LINEAR_FACTOR = 2  # between a slope near alpha 0 and the real one, beyond which the split is only a guide
_N_TOKENS = 3
_ROUTES = {"q": "query", "k": "key", "v": "value"}
_POSITIONS = {
    "template": "the template",
    "question": "the question",
    "last": "the prompt's last token",
    "answer": "the answer",
}


class Trace(NamedTuple):
    """One head's rows for one metric."""

    head: Site
    paths: pd.DataFrame
    total: Any
    alpha: float

    @property
    def leading(self) -> pd.DataFrame:
        return self.paths.dropna(subset="rank").sort_values("rank")

    @property
    def sign(self) -> int:
        """Near alpha 0; 0 if the interval includes 0."""
        return sure_sign(self.total.ci_low, self.total.ci_high)

    @property
    def real_sign(self) -> int:
        return sure_sign(self.total.uncut_low, self.total.uncut_high)

    @property
    def n_needed(self) -> int | None:
        """The fewest leading paths whose cutting removes most of the slope, where random paths do not."""
        if self.sign * self.real_sign <= 0:
            return None
        by_chance = max(1 - left / self.total.uncut for left in (self.total.random_min, self.total.random_max))
        # The number is read off the held-out cuts, so one lucky share must not decide: all longer cuts must hold too.
        holds = (self.leading["removed"] >= MOST) & (self.leading["removed_low"] > _CHANCE)
        enough = self.leading[holds[::-1].cummin()[::-1]]
        return int(enough["rank"].iloc[0]) if by_chance <= _CHANCE and len(enough) else None

    def onward(self, path: Any) -> pd.DataFrame:
        """The second step from one path, the largest first."""
        rows = self.paths[(self.paths["via"] == path.reader) & (self.paths["via_route"] == path.route)]
        return rows.sort_values("slope", key=abs, ascending=False)


def reader_name(path: Any) -> str:
    if path.route:
        return f"head {path.reader}'s {_ROUTES[path.route]}"
    if path.reader == path.via and not path.reader.startswith("mlp"):
        return "the score itself"
    return "the logits" if path.reader == "logits" else path.reader


def paragraphs(write: Any, traces: Sequence[Trace], tokens: pd.DataFrame, with_behaviour: bool) -> Iterator[list[str]]:
    """The answer with its paths, and then a paragraph for each kind of evidence."""
    title, by_metric = site_of(write).title, {trace.total.metric: trace for trace in traces}
    if spoof := by_metric.get("spoof"):
        yield [_headline(spoof, write.verdict), *_split(spoof), *_positions(spoof)]
        yield [f"{title}, checked by cuts.", *_check(spoof)]
    else:
        yield [f"{title} has no spoof score to explain: no later head detects the concept."]
    if behaviour := by_metric.get("behaviour"):
        yield [f"{title} and the answers.", *_behaviour(behaviour)]
    elif with_behaviour:
        yield ["Behaviour was not measured.", "That takes questions with a positive and a negative answer."]
    if writing := list(_writing(write, tokens)):
        yield [f"{title} as a vector.", *writing]


def _headline(trace: Trace, verdict: str) -> str:
    title = trace.head.title
    if verdict == "reverses" or trace.sign * trace.real_sign < 0:
        return f"{title} reverses, so the split, which holds near alpha 0, does not explain strong steering."
    if not trace.sign:
        return f"{title} has no clear slope near alpha 0, so its paths explain little."
    moves = f"{title} moves later heads {'against' if trace.sign < 0 else 'along'} the concept"
    if n := trace.n_needed:
        return f"{moves}, and cutting {count(n, 'path')} removes most or all of that: {_names(trace.leading.head(n))}."
    removed = trace.leading["removed"].tail(1)
    short = "".join(f": they remove {x:.0%}, under {MOST:.0%}, and more --paths may" for x in removed[removed < MOST])
    return f"{moves} near alpha 0, but the cuts do not confirm a short explanation{short}."


def _split(trace: Trace) -> Iterator[str]:
    total, slopes = trace.total, trace.paths.loc[trace.paths["step"] == 1, "slope"]
    yield (
        f"Under weak steering, near alpha 0, the slope is {total.slope:+.3g} on {total.n_questions} questions: "
        f"{slopes.clip(upper=0).sum():+.3g} from the paths that lower it, and {slopes.clip(lower=0).sum():+.3g} from "
        "those that raise it."
    )
    for path in trace.leading.head(1).itertuples():
        yield f"The leading one is {reader_name(path)}, with {estimate(path.slope, path.ci_low, path.ci_high, '+.3g')}."
        for onward in trace.onward(path).head(1).itertuples():
            yield f"From there, the largest part of either sign, {onward.slope:+.3g}, goes to {reader_name(onward)}."


def _check(trace: Trace) -> Iterator[str]:
    total, n = trace.total, len(trace.leading)
    uncut = estimate(total.uncut, total.uncut_low, total.uncut_high, "+.3g")
    yield f"At alpha ±{trace.alpha:g}, on {total.n_held_out} held-out questions, the slope is {uncut}."
    for last in trace.leading.tail(1).itertuples():
        needed = trace.leading.iloc[(trace.n_needed or n) - 1]
        fewer = f"{needed['cut']:+.3g}, and cutting {n} leaves " * bool(needed["rank"] < n)
        yield (
            f"Cutting {_the_leading(int(needed['rank']))} leaves {fewer}{last.cut:+.3g}; "
            f"cutting {count(n, 'random path')} leaves {total.random:+.3g}."
        )
    yield from _linearity(trace)


def _linearity(trace: Trace) -> Iterator[str]:
    total = trace.total
    if trace.sign * trace.real_sign < 0:
        yield "The uncut slope and the one near alpha 0 differ in sign: the linear split fails at this strength."
    elif not trace.real_sign:
        yield "The uncut slope's interval includes 0, so the cuts cannot confirm the split."
    elif trace.sign and len(trace.leading):
        predicted, removed = trace.leading["slope"].sum(), total.uncut - trace.leading["cut"].iloc[-1]
        ratios = np.array([total.uncut / total.slope, removed / predicted])
        if ((ratios > _LINEAR_FACTOR) | (ratios < 1 / _LINEAR_FACTOR)).any():
            yield (
                f"The response is far from linear, so the split is only a guide: it gives those paths {predicted:+.3g} "
                f"of {total.slope:+.3g}, and cutting them takes {removed:+.3g} from {total.uncut:+.3g}."
            )


def _positions(trace: Trace) -> Iterator[str]:
    parts = [f"{part:+.3g} on {name}" for column, name in _POSITIONS.items() if (part := getattr(trace.total, column))]
    if parts:
        yield f"By where the steering is added, the slope near alpha 0 is {listed(parts)}."


def _behaviour(trace: Trace) -> Iterator[str]:
    total = trace.total
    slope = f"Behaviour's slope near alpha 0 is {estimate(total.slope, total.ci_low, total.ci_high, '+.3g')}"
    if not trace.sign:
        yield f"{slope}, which leaves its direction open."
        return
    first, last = (next(rows.itertuples()) for rows in (trace.leading, trace.leading.tail(1)))
    yield f"{slope}, led by {reader_name(first)} with {first.slope:+.3g}."
    yield (
        f"At alpha ±{trace.alpha:g}, uncut, it is {estimate(total.uncut, total.uncut_low, total.uncut_high, '+.3g')}. "
        f"Cutting {_the_leading(len(trace.leading))} leaves {last.cut:+.3g}, "
        f"and cutting as many random ones leaves {total.random:+.3g}."
    )
    yield from _linearity(trace)


def _writing(write: Any, tokens: pd.DataFrame) -> Iterator[str]:
    if not write.norm:
        yield "It writes nothing into the residual stream."
        return
    if not np.isnan(write.cosine):
        yield f"What it writes has a cosine of {write.cosine:+.2f} with the residual stream's concept direction."
    sides = [
        f"{side} {listed(list(map(repr, rows['token'].head(_N_TOKENS))))}" for side, rows in tokens.groupby("side")
    ]
    if sides:
        yield f"Read as logits, it {', and '.join(sides)}."


def _the_leading(n: int) -> str:
    return "the leading path" if n == 1 else f"the {n} leading paths"


def _names(paths: pd.DataFrame) -> str:
    return listed(list(map(reader_name, paths.itertuples())))
