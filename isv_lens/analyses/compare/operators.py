"""Kernel, affine and conditional steering of the residual stream, in CAA's layers and with its ways of reading."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from isv_lens.analyses.compare.baselines import residual_sources
from isv_lens.analyses.compare.config import Compare
from isv_lens.analyses.operators.config import condition_in, kernel_in
from isv_lens.analyses.steering.held_out import Entry
from isv_lens.analyses.steering.search import Search
from isv_lens.analyses.vectors.fit import fit
from isv_lens.core.cache import call
from isv_lens.core.interventions import Steering, conditions_of, decided
from isv_lens.core.provenance import Provenance
from isv_lens.data import Prompt
from isv_lens.engine.runner import conditions_met
from isv_lens.hooks import Bundle, affine
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs

if TYPE_CHECKING:
    from isv_lens.run.job import Job

Maker = Callable[[float], Bundle]  # from alpha


def operator_makers(
    config: Compare, job: "Job", search: Search, source: Provenance, caa: Mapping[str, Bundle]
) -> Iterator[tuple[str, str, Maker]]:
    """Each method that was asked for, with each of its settings."""
    if "conditional" in config.methods:
        condition = condition_in(job, config.setting)
        yield from (("conditional", name, bundle.when(condition).__mul__) for name, bundle in caa.items())
    layers, engine = config.caa_layers(job), search.engine
    for each in residual_sources(search, source) if {"kernel", "affine"} & {*config.methods} else ():
        fitting = partial(fit, search.lm, search.concept, each, "mean", None, engine.batch_tokens, engine.progress)
        vectors = call(engine.workers, fitting)
        for layer in layers if "affine" in config.methods else ():
            yield "affine", f"layer {layer}, {each.read}", partial(affine, vectors, layer)
        for item in kernel_in(job, vectors, layers).interventions if "kernel" in config.methods else ():
            degree = vars(item.operator)["degree"]
            part = Steer(each, vectors.shape, None, (item,), {"method": "kernel", "alpha": 1.0})
            yield "kernel", f"layer {item.site.layer}, {each.read}, degree {degree}", Bundle([part]).__mul__


def with_steered_shares(table: pd.DataFrame, entries: Sequence[Entry], search: Search) -> pd.DataFrame:
    """For each choice with a condition, how much of what measured its damage on test was steered at all."""
    damage, task, shares = search.test_damage, search.test.task, {}
    for i, cell in enumerate(entry.cell for entry in entries):
        if cell and isinstance(cell.made, Bundle) and conditions_of(steering := cell.made.interventions):
            asked = {"quiz_steered": [fact.question for fact in damage.known], "test_steered": damage.prompts}
            share = partial(_steered_share, search.lm, task.chat.template_args, steering, task.batch_tokens)
            shares[i] = {name: call(search.engine.workers, partial(share, some)) for name, some in asked.items()}
    return table.join(pd.DataFrame.from_dict(shares, orient="index")) if shares else table


def _steered_share(
    lm: ModelAdapter,
    arguments: TemplateArgs | None,
    steering: Steering,
    batch_tokens: int | None,
    prompts: Sequence[Prompt],
) -> float:
    if not prompts:
        return math.nan
    encoded = [text.prompt for text in map(Chat(lm, arguments).encode, prompts)]
    met = conditions_met(lm, encoded, conditions_of(steering), batch_tokens)
    return sum(bool(decided(steering, own)) for own in met) / len(prompts)
