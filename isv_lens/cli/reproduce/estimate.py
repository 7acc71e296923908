"""`--dry-run`: the most that a reproduction can take. It reads models' configs, and no weights, key or download."""

from typing import NamedTuple

import typer

from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS
from isv_lens.cli.concept_options import concept_from_options
from isv_lens.cli.output import print_table
from isv_lens.cli.reproduce.departures import with_departures
from isv_lens.cli.reproduce.printing import print_departures
from isv_lens.cli.reproduce.protocol import ANY_SHAPE, Protocol
from isv_lens.core.errors import IsvLensError
from isv_lens.core.sites import Shape
from isv_lens.data import Concept
from isv_lens.data.catalog import CATALOG, local_path
from isv_lens.data.splits import Sizes
from isv_lens.models.planning import free_memory, plan_model
from isv_lens.paper.experiments import Experiment
from isv_lens.scoring.judge.scorer import DEFAULT_MAX_CALLS


class Work(NamedTuple):
    """A pass is one steering on all the questions of a split."""

    forward: int | None  # None where it depends on a number of heads that is not known
    generating: int
    calls: int


def work_of(one: Experiment, protocol: Protocol, sizes: Sizes, shape: Shape | None) -> Work:
    judged, per_score = one.kind in protocol.judged, len(DEFAULT_ALPHAS) - 1
    if one.kind == "iti":
        scorings = protocol.search().most_scorings(shape or ANY_SHAPE)
        for_spoof = protocol.search().grid(shape or ANY_SHAPE)[0][-1] * per_score
    else:
        limits = [n for n in (protocol.most_heads(one.kind), shape and shape.n_layers * shape.n_heads) if n]
        if not limits:
            return Work(None, 0, 0)
        mining, n_heads = protocol.mining(one.kind), min(limits)
        scorings = mining.most_scorings(n_heads, judged)
        # Each curve gets a spoof score over its own alphas. With a judge, every head is ranked by one first.
        for_spoof = scorings[0] // 2 + scorings[1] + n_heads * per_score * judged
    if not judged:
        return Work(for_spoof + sum(scorings), 0, 0)
    n_validation, n_test = protocol.n_questions(one.kind, one.concept, *sizes[1:])
    return Work(for_spoof, sum(scorings), scorings[0] * n_validation + scorings[1] * n_test + 1)


def sizes_of(concept: Concept) -> Sizes:
    return len(concept.train), len(concept.validation), len(concept.test)


def describe_calls(most: int, protocol: Protocol) -> str:
    limit = protocol.judge.max_calls or DEFAULT_MAX_CALLS
    advice = f" The run stops judging at {limit:,}, with its grades kept: raise --max-calls." if most > limit else ""
    return f"Judge: at most {most:,} calls, fewer with early stops and cached grades.{advice}"


def print_estimate(protocol: Protocol) -> None:
    shapes = {name: _describe_model(name, given, protocol) for name, given in protocol.models.items()}
    sizes = {name: _describe_concept(name, given, protocol) for name, given in protocol.concepts.items()}
    rows, works, experiments = [], [], []
    for one in (one for model in shapes for one in protocol.experiments(model)):
        if (own := sizes[one.concept]) is None:
            continue
        try:
            work = work_of(one, protocol, own, shapes[one.model])
        except IsvLensError as error:
            typer.echo(f"{one}: {error}")
            continue
        questions = "{} + {}".format(*protocol.n_questions(one.kind, one.concept, *own[1:]))
        rows.append([*one.key, protocol.scorer(one.kind), questions, *("?" if n is None else f"{n:,}" for n in work)])
        works.append(work)
        experiments.append(with_departures(one, protocol, own))
    totals = [f"{sum(work[i] or 0 for work in works):,}" for i in range(len(Work._fields))]
    totals[0] += " + ?" * any(work.forward is None for work in works)
    header = ["model", "concept", "experiment", "scorer", "questions", "forward", "generating", "judge calls"]
    typer.echo()
    print_table(header, [*rows, ["total", "", "", "", "", *totals]])
    typer.echo(
        "\nforward, generating: passes, each of one steering over the validation or the test questions.\n"
        "They are upper bounds, as if every head were discriminative and no alpha degraded.\n"
        "The fit, and the keyless checks of generated text, come on top."
    )
    if any(work.forward is None for work in works):
        typer.echo(f"?: up to {3 * len(protocol.mining('mining').grid(judged=False))} for each discriminative head.")
    if protocol.judged:
        typer.echo(describe_calls(sum(work.calls for work in works), protocol))
    for kind in protocol.kinds:
        print_departures(kind, [one for one in experiments if one.kind == kind])


def _describe_model(name: str, given: str, protocol: Protocol) -> Shape | None:
    options = protocol.model_options
    try:
        plan = plan_model(given, options.device, options.dtype, None, options.quantize, must_fit=False)
    except IsvLensError as error:
        typer.echo(f"{name}: memory and heads unknown. {error}")
        return None
    free = free_memory(plan.device)
    typer.echo(
        f"{name}: {plan}; {plan.shape}. It needs at least {plan.needed_bytes / 1e9:.1f} GB of memory, and "
        f"{'only ' * (plan.needed_bytes > free)}{free / 1e9:.1f} GB are free."
    )
    return plan.shape


def _describe_concept(name: str, given: str, protocol: Protocol) -> Sizes | None:
    if name in CATALOG and not local_path(CATALOG[name]).exists():
        typer.echo(f"{name}: not downloaded yet, so counted with the paper's split sizes.")
        return CATALOG[name].sizes
    try:
        return sizes_of(concept_from_options(given, None, None, None, None, protocol.options.seed))
    except IsvLensError as error:
        typer.echo(f"{name}: left out. {error}")
        return None
