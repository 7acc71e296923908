"""`--dry-run`: the most that a reproduction can take. It reads models' configs, and no weights, key or download."""

from collections.abc import Iterator
from operator import mul
from typing import Any, NamedTuple

from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS
from isv_lens.core.config import takes
from isv_lens.core.display import aligned
from isv_lens.core.errors import IsvLensError
from isv_lens.core.sites import Shape
from isv_lens.data import Concept
from isv_lens.data.catalog import CATALOG, local_path
from isv_lens.data.splits import Sizes
from isv_lens.models.devices import free_memory
from isv_lens.models.planning import plan_model
from isv_lens.paper import published
from isv_lens.paper.config import ReproduceOptions
from isv_lens.paper.departures import describe_departures, with_departures
from isv_lens.paper.experiments import Experiment, Kind
from isv_lens.paper.protocol import ANY_SHAPE, Protocol
from isv_lens.run.options import ConceptOptions
from isv_lens.scoring.judge.scorer import DEFAULT_MAX_CALLS

# What the hours of the paper's own models are worked out on. None of it was measured.
_PARAMETERS, _HEADS = 1e10, 300  # a model's, without embeddings; a pair's discriminative heads
_QUESTION_TOKENS, _SHARE_OF_LAYERS, _FLOPS = 80, 0.5, 1e14
_ANSWER_TOKENS, _GENERATED_A_SECOND = 128, 2000


class Work(NamedTuple):
    """A pass is one steering on all the questions of a split."""

    forward: int | None  # None where it depends on a number of heads that is not known
    generating: int
    calls: int
    questions: int = 0  # in all the forward passes


def work_of(
    experiment: Experiment, protocol: Protocol, sizes: Sizes, shape: Shape | None, n_heads: int | None = None
) -> Work:
    """`n_heads` is the number of discriminative heads; by default all the model's."""
    judged, per_score = experiment.kind in protocol.judged, len(DEFAULT_ALPHAS) - 1
    if experiment.kind == "iti":
        scorings = protocol.search().most_scorings(shape or ANY_SHAPE)
        for_spoof = protocol.search().grid(shape or ANY_SHAPE)[0][-1] * per_score, 0
    else:
        every = n_heads or (shape and shape.n_sites)
        if not (limits := [n for n in (protocol.most_heads(experiment.kind), every) if n]):
            return Work(None, 0, 0)
        scorings = protocol.mining(experiment.kind).most_scorings(min(limits), judged)
        # With a judge, every head is ranked by a spoof score first. Each curve on test gets one over its own alphas.
        for_spoof = min(limits) * per_score * judged, scorings[1]
    n_questions = protocol.n_questions(experiment.kind, experiment.concept, *sizes[1:])
    on_spoof, on_scores = (sum(map(mul, passes, n_questions, strict=True)) for passes in (for_spoof, scorings))
    if judged:
        return Work(sum(for_spoof), sum(scorings), on_scores + 1, on_spoof)
    return Work(sum(for_spoof) + sum(scorings), 0, 0, on_spoof + on_scores)


def gpu_hours(protocol: Protocol, sizes: dict[str, Sizes]) -> dict[Kind, tuple[float, float]]:
    """For each kind of experiment, the hours of its forward passes and of its generation."""
    hours = {}
    for kind in protocol.kinds:
        planned = [item for item in protocol.experiments() if item.kind == kind and item.concept in sizes]
        works = [work_of(item, protocol, sizes[item.concept], None, _HEADS) for item in planned]
        flops = sum(work.questions for work in works) * _QUESTION_TOKENS * 2 * _PARAMETERS * _SHARE_OF_LAYERS
        tokens = sum(work.calls for work in works) * _ANSWER_TOKENS
        hours[kind] = flops / _FLOPS / 3600, tokens / _GENERATED_A_SECOND / 3600
    return hours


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
    if works and {*protocol.models} <= {*published.MODELS}:
        yield _describe_hours(protocol, sizes)
    for kind in protocol.kinds:
        yield "\n" + describe_departures(kind, [experiment for experiment in works if experiment.kind == kind])


def _describe_hours(protocol: Protocol, sizes: dict[str, Sizes]) -> str:
    try:
        hours = gpu_hours(protocol, sizes)
    except IsvLensError as error:
        return f"GPU-hours: unknown. {error}"
    parts = (f"{kind} {forward:.0f} + {text:.0f}" for kind, (forward, text) in hours.items())
    return (
        f"GPU-hours, forward + generating: {'; '.join(parts)}; {sum(map(sum, hours.values())):.0f} in all.\n"
        f"That is arithmetic, for {_PARAMETERS / 1e9:.0f}B parameters, {_HEADS} discriminative heads, "
        f"{_FLOPS / 1e12:.0f} TFLOP/s and {_GENERATED_A_SECOND:,} generated tokens a second.\n"
        "It counts every point, and none of what --race or another --method saves."
    )


def _table(protocol: Protocol, works: dict[Experiment, Work], sizes: dict[str, Sizes]) -> Iterator[str]:
    rows = []
    for experiment, work in works.items():
        n_validation, n_test = protocol.n_questions(experiment.kind, experiment.concept, *sizes[experiment.concept][1:])
        counts = ["?" if n is None else f"{n:,}" for n in work[:3]]
        rows.append([*experiment.key, protocol.scorer(experiment.kind), f"{n_validation} + {n_test}", *counts])
    unknown = any(work.forward is None for work in works.values())
    totals = [f"{sum(work[i] or 0 for work in works.values()):,}" for i in range(3)]
    totals[0] += " + ?" * unknown
    header = ["model", "concept", "experiment", "scorer", "questions", "forward", "generating", "judge calls"]
    yield "\n" + aligned(header, [*rows, ["total", "", "", "", "", *totals]])
    yield (
        "\nforward, generating: passes, each of one steering over the validation or the test questions.\n"
        "They are upper bounds, as if every head were discriminative and no alpha degraded.\n"
        "The fit, the backward passes and the keyless checks of generated text come on top."
    )
    if unknown:
        yield f"?: up to {len(protocol.mining('mining').grids(False)['alphas'])} for each discriminative head."
    if protocol.judged:
        yield describe_calls(sum(work.calls for work in works.values()), protocol)
