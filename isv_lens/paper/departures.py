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

_Found = Iterator[tuple[str, str, str]]  # what, ours, the paper's
_SHOWN_IN = {"iti": "Tables 1 and 4", "mining": "Fig. 2, 4 and 5", "examples": "Fig. 2, open-ended"}
_JUDGE_TOKENS = 128  # App. C


def with_departures(one: Experiment, protocol: Protocol, sizes: Sizes) -> Experiment:
    """`sizes` are those of the concept's three splits."""
    found = [*_subjects(one, protocol, sizes), *_scoring(one, protocol)]
    found += _search(protocol) if one.kind == "iti" else _mining(one, protocol)
    found += [(f"--{name.replace('_', '-')}", str(value), "not used") for name, value in protocol.changed.items()]
    departures = tuple(Departure(what=what, ours=ours, paper=paper) for what, ours, paper in found)
    return one.model_copy(update={"departures": departures})


def _subjects(one: Experiment, protocol: Protocol, sizes: Sizes) -> _Found:
    if one.model not in published.MODELS:
        yield "model", one.model, ", ".join(published.MODELS)
    if one.concept in published.CONCEPTS:
        yield "splits", f"our own draw of rows, with seed {protocol.options.seed}", "its sizes are stated, not its rows"
        if sizes != (usual_sizes := CATALOG[one.concept].sizes):
            yield "split sizes", f"{one.concept} {_split(sizes)}", f"{one.concept} {_split(usual_sizes)}"
    else:
        credit = f" ({CATALOG[one.concept].credit})" if one.concept in CATALOG else ""
        yield "concept", f"{one.concept}{credit}, split {_split(sizes)}", ", ".join(published.CONCEPTS)
    if most := protocol.options.max_questions:
        usual = "all, but 200 of validation for myopia and wealth" if one.kind == "iti" else "all"
        yield "questions", f"at most {most} of validation, and of test", usual
    yield "prompt", "the model's chat template, with our layout of question and options", "not stated"


def _scoring(one: Experiment, protocol: Protocol) -> _Found:
    scorer, judge = protocol.scorer(one.kind), protocol.options
    if scorer == "likelihood":
        usual = "a judge's grade of generated text" if one.kind == "iti" else "the choice of a letter"
        yield "scorer", "likelihood of the given open-ended answers, from 0 to 1", usual
        rule = "over 5% of answers flagged by the judge" if one.kind == "iti" else "invalid or collapsed letters"
        yield "degradation", "loops or garble in generated text" if one.kind == "iti" else "a rise in loss", rule
    if scorer == "judge":
        name = judge.judge_model or DEFAULT_MODEL
        if name != published.JUDGE or judge.judge_url:
            yield "judge", name + (" at your own endpoint" if judge.judge_url else ""), published.JUDGE
        ours = f"{judge.rubric} for every concept" if judge.rubric else "our own, model-written"
        yield "rubrics", ours, "not stated"
        if judge.judge_tokens not in (None, _JUDGE_TOKENS):
            yield "answer length", f"{judge.judge_tokens} tokens", f"{_JUDGE_TOKENS} tokens"
        yield "decoding", "greedy", "not stated"


def _mining(one: Experiment, protocol: Protocol) -> _Found:
    if most := protocol.options.top_k:
        yield "heads", f"the top {most} by AUC", "every discriminative head" if one.kind == "mining" else "the top 128"
    yield "Fig. 2's examples", "the largest effects on validation", "picked for variety"
    if one.kind == "examples":
        yield "degraded answers", "left out of a curve's means", "given the worst score"
        yield "ranking", "spoof scores by the fast method", "measured at every alpha"
        return
    alphas = [alpha for alpha in protocol.mining("mining").grids(judged=False)["alphas"] if alpha]
    if alphas != list(mining.PAPER_ALPHAS):
        yield "alphas", _listed(alphas), f"{len(mining.PAPER_ALPHAS)} from -200 to 200"
    yield "a head's AUC", "measured on validation", "on test, in Fig. 4"
    yield "range check", "a selected vector's range is cut back to where its generated text is sound", "none"


def _search(protocol: Protocol) -> _Found:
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
