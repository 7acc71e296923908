"""`--dry-run`: the most that a reproduction can take. It reads models' configs, and no weights, key or download."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS
from isv_lens.core.config import takes
from isv_lens.core.display import aligned
from isv_lens.core.errors import IsvLensError
from isv_lens.core.sites import Shape
from isv_lens.data import Concept
from isv_lens.data.catalog import CATALOG, local_path
from isv_lens.data.splits import Sizes
from isv_lens.models.planning import free_memory, plan_model
from isv_lens.paper.config import ReproduceOptions
from isv_lens.paper.departures import describe_departures, with_departures
from isv_lens.paper.experiments import Experiment
from isv_lens.paper.protocol import ANY_SHAPE, Protocol
from isv_lens.run.options import ConceptOptions
from isv_lens.scoring.judge.scorer import DEFAULT_MAX_CALLS


class Work(NamedTuple):
    """A pass is one steering on all the questions of a split."""

    forward: int | None  # None where it depends on a number of heads that is not known
    generating: int
    calls: int


def work_of(experiment: Experiment, protocol: Protocol, sizes: Sizes, shape: Shape | None) -> Work:
    judged, per_score = experiment.kind in protocol.judged, len(DEFAULT_ALPHAS) - 1
    if experiment.kind == "iti":
        scorings = protocol.search().most_scorings(shape or ANY_SHAPE)
        for_spoof = protocol.search().grid(shape or ANY_SHAPE)[0][-1] * per_score
    else:
        limits = [n for n in (protocol.most_heads(experiment.kind), shape and shape.n_layers * shape.n_heads) if n]
        if not limits:
            return Work(None, 0, 0)
        mining, n_heads = protocol.mining(experiment.kind), min(limits)
        scorings = mining.most_scorings(n_heads, judged)
        # Each curve gets a spoof score over its own alphas. With a judge, every head is ranked by one first.
        for_spoof = scorings[0] // 2 + scorings[1] + n_heads * per_score * judged
    if not judged:
        return Work(for_spoof + sum(scorings), 0, 0)
    n_validation, n_test = protocol.n_questions(experiment.kind, experiment.concept, *sizes[1:])
    return Work(for_spoof, sum(scorings), scorings[0] * n_validation + scorings[1] * n_test + 1)


def sizes_of(concept: Concept) -> Sizes:
    return len(concept.train), len(concept.validation), len(concept.test)


def describe_calls(most: int, protocol: Protocol) -> str:
    limit = protocol.options.max_calls or DEFAULT_MAX_CALLS
    advice = f" The run stops judging at {limit:,}, with its grades kept: raise --max-calls." if most > limit else ""
    return f"Judge: at most {most:,} calls, fewer with early stops and cached grades.{advice}"


@takes(ReproduceOptions)
def estimate_reproduction(**options: Any) -> str:
    """The memory, passes and judge calls that `reproduce` takes at most with these options."""
    return "\n".join(_lines(Protocol(ReproduceOptions(**options).with_preset())))


def _lines(protocol: Protocol) -> Iterator[str]:
    shapes: dict[str, Shape] = {}
    for name, given in protocol.models.items():
        options = protocol.options
        try:
            plan = plan_model(given, options.device, options.dtype, None, options.quantize, must_fit=False)
        except IsvLensError as error:
            yield f"{name}: memory and heads unknown. {error}"
            continue
        shapes[name], free = plan.shape, free_memory(plan.device)
        yield (
            f"{name}: {plan}; {plan.shape}. It needs at least {plan.needed_bytes / 1e9:.1f} GB of memory, and "
            f"{'only ' * (plan.needed_bytes > free)}{free / 1e9:.1f} GB are free."
        )
    sizes: dict[str, Sizes] = {}
    for name, given in protocol.concepts.items():
        try:
            if name in CATALOG and not local_path(CATALOG[name]).exists():
                sizes[name] = CATALOG[name].sizes
                yield f"{name}: not downloaded yet, so counted with the paper's split sizes."
            else:
                sizes[name] = sizes_of(ConceptOptions(concept=given).load_concept(protocol.options.seed))
        except IsvLensError as error:
            yield f"{name}: left out. {error}"
    works: dict[Experiment, Work] = {}
    for experiment in (planned for planned in protocol.experiments() if planned.concept in sizes):
        try:
            work = work_of(experiment, protocol, sizes[experiment.concept], shapes.get(experiment.model))
            works[with_departures(experiment, protocol, sizes[experiment.concept])] = work
        except IsvLensError as error:
            yield f"{experiment}: {error}"
    yield from _table(protocol, works, sizes)
    for kind in protocol.kinds:
        yield "\n" + describe_departures(kind, [experiment for experiment in works if experiment.kind == kind])


def _table(protocol: Protocol, works: dict[Experiment, Work], sizes: dict[str, Sizes]) -> Iterator[str]:
    rows = []
    for experiment, work in works.items():
        n_validation, n_test = protocol.n_questions(experiment.kind, experiment.concept, *sizes[experiment.concept][1:])
        counts = ["?" if n is None else f"{n:,}" for n in work]
        rows.append([*experiment.key, protocol.scorer(experiment.kind), f"{n_validation} + {n_test}", *counts])
    unknown = any(work.forward is None for work in works.values())
    totals = [f"{sum(work[i] or 0 for work in works.values()):,}" for i in range(len(Work._fields))]
    totals[0] += " + ?" * unknown
    header = ["model", "concept", "experiment", "scorer", "questions", "forward", "generating", "judge calls"]
    yield "\n" + aligned(header, [*rows, ["total", "", "", "", "", *totals]])
    yield (
        "\nforward, generating: passes, each of one steering over the validation or the test questions.\n"
        "They are upper bounds, as if every head were discriminative and no alpha degraded.\n"
        "The fit, the backward passes and the keyless checks of generated text come on top."
    )
    if unknown:
        yield f"?: up to {3 * len(protocol.mining('mining').grids(False)['alphas'])} for each discriminative head."
    if protocol.judged:
        yield describe_calls(sum(work.calls for work in works.values()), protocol)
