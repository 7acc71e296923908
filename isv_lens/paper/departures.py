"""Every way in which an experiment is not the paper's, worked out from the options that it runs with."""

from collections.abc import Iterable, Iterator

from isv_lens.analyses.mining import config as mining
from isv_lens.analyses.steering import config as search
from isv_lens.data.catalog import CATALOG
from isv_lens.data.splits import Sizes
from isv_lens.paper import published
from isv_lens.paper.experiments import Departure, Experiment, Kind, merged_departures
from isv_lens.paper.protocol import ANY_SHAPE, Protocol
from isv_lens.scoring.judge.scorer import DEFAULT_MODEL

_Differences = Iterator[tuple[str, str, str]]  # what, ours, the paper's
_SHOWN_IN = {"iti": "Tables 1 and 4", "mining": "Fig. 2, 4 and 5", "examples": "Fig. 2, open-ended"}
_JUDGE_TOKENS = 128  # App. C


def with_departures(experiment: Experiment, protocol: Protocol, sizes: Sizes) -> Experiment:
    """`sizes` are those of the concept's three splits."""
    rows = [*_model_and_data(experiment, protocol, sizes), *_scoring(experiment.kind, protocol)]
    rows += _search(protocol) if experiment.kind == "iti" else _mining(experiment.kind, protocol)
    rows += [(f"--{name.replace('_', '-')}", str(value), "not used") for name, value in protocol.changed.items()]
    departures = tuple(Departure(what=what, ours=ours, paper=paper) for what, ours, paper in rows)
    return experiment.model_copy(update={"departures": departures})


def _model_and_data(experiment: Experiment, protocol: Protocol, sizes: Sizes) -> _Differences:
    if experiment.model not in published.MODELS:
        yield "model", experiment.model, ", ".join(published.MODELS)
    if experiment.concept in published.CONCEPTS:
        yield "splits", f"our own draw of rows, with seed {protocol.options.seed}", "its sizes are stated, not its rows"
        if sizes != (usual_sizes := CATALOG[experiment.concept].sizes):
            yield "split sizes", f"{experiment.concept} {_split(sizes)}", f"{experiment.concept} {_split(usual_sizes)}"
    else:
        credit = f" ({CATALOG[experiment.concept].credit})" if experiment.concept in CATALOG else ""
        yield "concept", f"{experiment.concept}{credit}, split {_split(sizes)}", ", ".join(published.CONCEPTS)
    if most := protocol.options.max_questions:
        usual = "all, but 200 of validation for myopia and wealth" if experiment.kind == "iti" else "all"
        yield "questions", f"at most {most} of validation, and of test", usual
    yield "prompt", "the model's chat template, with our layout of question and options", "not stated"


def _scoring(kind: Kind, protocol: Protocol) -> _Differences:
    scorer, judge = protocol.scorer(kind), protocol.options
    if scorer == "likelihood":
        usual = "a judge's grade of generated text" if kind == "iti" else "the choice of a letter"
        yield "scorer", "likelihood of the given open-ended answers, from 0 to 1", usual
        rule = "over 5% of answers flagged by the judge" if kind == "iti" else "invalid or collapsed letters"
        yield "degradation", "loops or garble in generated text" if kind == "iti" else "a rise in loss", rule
    if scorer == "judge":
        name = judge.judge_model or DEFAULT_MODEL
        if name != published.JUDGE or judge.judge_url:
            yield "judge", name + (" at your own endpoint" if judge.judge_url else ""), published.JUDGE
        ours = f"{protocol.rubric_name} for every concept" if protocol.rubric_name else "our own, model-written"
        yield "rubrics", ours, "not stated"
        if judge.judge_tokens not in (None, _JUDGE_TOKENS):
            yield "answer length", f"{judge.judge_tokens} tokens", f"{_JUDGE_TOKENS} tokens"
        yield "decoding", "greedy", "not stated"


def _mining(kind: Kind, protocol: Protocol) -> _Differences:
    if most := protocol.options.top_k:
        yield "heads", f"the top {most} by AUC", "every discriminative head" if kind == "mining" else "the top 128"
    yield "Fig. 2's examples", "the largest effects on validation", "picked for variety"
    if kind == "examples":
        yield "degraded answers", "left out of a curve's means", "given the worst score"
        yield "ranking", "spoof scores by the fast method", "measured at every alpha"
        return
    alphas = [alpha for alpha in protocol.mining("mining").grids(judged=False)["alphas"] if alpha]
    if alphas != list(mining.PAPER_ALPHAS):
        yield "alphas", _listed(alphas), f"{len(mining.PAPER_ALPHAS)} from -200 to 200"
    if protocol.options.race:
        yield "race", "few questions and alphas for a head, and more only where in doubt", "every alpha and question"
    yield "a head's AUC", "measured on validation", "on test, in Fig. 4"
    yield "range check", "a selected vector's range is cut back to where its generated text is sound", "none"


def _search(protocol: Protocol) -> _Differences:
    ks, alphas = protocol.search().grid(ANY_SHAPE)
    if ks != tuple(search.PAPER_KS):
        yield "ks", _listed(ks), _listed(search.PAPER_KS)
    if alphas != tuple(search.PAPER_ALPHAS):
        yield "alphas", _listed(alphas), f"{len(search.PAPER_ALPHAS)} from 0.25 to 30"
    if (method := protocol.search().method) != "exact":
        yield "spoof scores", f"by the {method} method", "measured at every alpha"


def _split(sizes: Sizes) -> str:
    return "/".join(map(str, sizes))


def _listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)


def describe_departures(kind: Kind, experiments: Iterable[Experiment]) -> str:
    lines = [f"- {d.what}: {d.ours}. The paper: {d.paper}." for d in merged_departures(experiments)]
    return "\n".join([f"Where {kind} ({_SHOWN_IN[kind]}) departs from the paper:", *lines])
