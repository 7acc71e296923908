"""What head steering is compared with: prompts, residual steering (CAA), and the user's own bundles."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.steering.cells import Line, towards
from isv_lens.analyses.steering.config import Goal
from isv_lens.analyses.steering.search import Search, scaled_line
from isv_lens.analyses.vectors.fit import describe_fit, fit
from isv_lens.core.interventions import Intervention, Read
from isv_lens.core.provenance import Provenance
from isv_lens.core.sites import Resid
from isv_lens.data.rows import Message, as_chat
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring.prompting import Prompting

READS: tuple[Read, ...] = ("last", "mean")
_N_EXAMPLES = (1, 2, 4)
_BUNDLE_SCALES = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0)


def prompt_lines(search: Search, goal: Goal, describe: str | None, opposite: str | None) -> list[Line]:
    """A prompt's strength is its number of example turns. They are the first train rows with an answer for the goal."""
    side = "positive" if goal == "promote" else "negative"
    rows = [row for row in search.concept.train if getattr(row, side) and not row.is_text]
    turns = [(*as_chat(row.prompt), Message("assistant", getattr(row, side)[0])) for row in rows[: max(_N_EXAMPLES)]]

    def prompting(system: str | None, n: float) -> Prompting:
        return Prompting((*([Message("system", system)] if system else []), *chain(*turns[: int(n)])))

    counts = [n for n in _N_EXAMPLES if n <= len(turns)]
    kinds: list[tuple[str, str | None, list[int]]] = [("examples", None, counts)]
    if system := instruction(goal, describe, opposite):
        kinds += [("description", system, [0]), ("description and examples", system, counts)]
    lines = [
        Line(goal, name, [n for n in sizes if search.has_room_for(prompting(text, n))], partial(prompting, text))
        for name, text, sizes in kinds
    ]
    return [line for line in lines if len(line)]


def instruction(goal: Goal, describe: str | None, opposite: str | None) -> str | None:
    """Naming what is wanted works better than forbidding its opposite, so the ban comes only for lack of that."""
    wanted, unwanted = (describe, opposite) if goal == "promote" else (opposite, describe)
    if wanted:
        return f"You are an assistant that shows this strongly in every answer: {wanted}"
    return unwanted and f"You are an assistant that shows the very opposite of this in every answer: {unwanted}"


def residual_sources(search: Search, source: Provenance) -> list[Provenance]:
    """For each reading position. Texts are as in `source`."""
    describe = partial(describe_fit, search.lm, search.concept, source.setting, "resid", "mean")
    return [describe(read, source.template_args, search.engine.seed) for read in READS]


def caa_bundles(search: Search, source: Provenance, layers: Sequence[int]) -> dict[str, Bundle]:
    """The residual stream's mean difference at alpha 1, by layer and reading position."""
    lm, concept, engine, bundles = search.lm, search.concept, search.engine, {}
    sources = residual_sources(search, source)
    batch_tokens, progress = engine.batch_tokens, engine.progress

    def work(lm: ModelAdapter, source: Provenance) -> Float[Tensor, "layer d_model"]:
        return fit(lm, concept, source, "mean", None, batch_tokens, progress).mu[list(layers), 0]

    fitted = engine.cache.within(caa=layers, model=lm.cache_key).map(lm, work, sources)
    for source, vectors in zip(sources, fitted, strict=True):
        for layer, mu in zip(layers, vectors, strict=True):
            items = (Intervention(Resid(layer), torch.tensor(mu), 1.0),)
            part = Steer(source, lm.grid("resid"), None, items, {"method": "caa", "alpha": 1.0})
            bundles[f"layer {layer}, {source.read}"] = Bundle([part])
    return bundles


def bundle_lines(goal: Goal, bundle: Bundle) -> list[Line]:
    """Which way it steers is unknown, so both signs are tried. One that cannot be scaled is tried as it is."""
    if not all(item.operator.scales for item in bundle.interventions):
        return [scaled_line(goal, "as given", bundle, [1.0])]
    signs: dict[str, Goal] = {"as given": "promote", "negated": "suppress"}
    return [scaled_line(goal, name, bundle, towards(sign, _BUNDLE_SCALES)) for name, sign in signs.items()]
