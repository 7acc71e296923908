"""Kernel, affine and conditional steering of the residual stream, in CAA's layers and with its ways of reading."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from isv_lens.analyses.compare.baselines import residual_sources
from isv_lens.analyses.compare.config import Compare
from isv_lens.analyses.operators.config import condition_in, kernel_in
from isv_lens.analyses.steering.search import Search
from isv_lens.analyses.vectors.fit import fit
from isv_lens.core.cache import call
from isv_lens.core.provenance import Provenance
from isv_lens.hooks import Bundle, affine
from isv_lens.hooks.parts import Steer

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
