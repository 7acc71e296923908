"""Each method's own search on validation, and one measurement on test."""

from functools import partial
from typing import TYPE_CHECKING, Any

from isv_lens.analyses.compare import adaptive, baselines
from isv_lens.analyses.compare.config import CPU_STEPS, ON_REQUEST, Compare
from isv_lens.analyses.compare.operators import operator_makers, with_steered_shares
from isv_lens.analyses.compare.result import Comparison, table_of
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.steering.cells import Cell, Contest, Line, towards
from isv_lens.analyses.steering.config import CPU_ALPHAS, N_STEPS, Goal, GridOptions
from isv_lens.analyses.steering.result import SearchSettings
from isv_lens.analyses.steering.search import Search, head_contests, scaled_line
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.cache import digest
from isv_lens.core.display import count
from isv_lens.core.interventions import conditions_of
from isv_lens.hooks import Bundle, iti, iti_rrf
from isv_lens.scoring.prompting import Prompting

if TYPE_CHECKING:
    from isv_lens.run.job import Job

_HEAD_METHODS = ("iti", "iti-rrf", "iti-adaptive")
_RESPONSE_QUESTIONS = {True: 16, False: 64}  # for the adaptive flips; on a CPU, or not


def compare(config: Compare, job: "Job") -> Comparison:
    n_steps = config.steps or (CPU_STEPS if job.loader.on_cpu else N_STEPS)
    (ks, alphas), goals, given = config.grid(job.loader.grid(config.site)), config.goals, config.given_bundles
    settings: dict[str, Any] = config.model_dump(include={"methods", "describe", "opposite", "optimise"})
    settings |= {"layers": config.caa_layers(job), "steps": n_steps}
    settings |= {"bundles": {name: digest(bundle.interventions) for name, bundle in given.items()}}
    n_rows = len(goals) * (len(config.methods) + len(given))
    n_lines = 5 * len(ks) + 2 * len(settings["layers"]) + 2 * len(given) + 4  # the most, with every usual method
    n_lines += 2 * len(settings["layers"]) * len({*ON_REQUEST} & {*config.methods})
    n_cells = len(goals) * n_lines * max(len(alphas), len(CPU_ALPHAS))
    scorer, options = config.require(job, settings, (n_cells + 1, n_rows + 1))
    job.say(
        f"Comparing {count(len(config.methods) + len(given), 'method')} for {count(len(goals), 'goal')}: "
        f"{n_rows} search{'es' * (n_rows != 1)} on {options['max_questions']} questions with the "
        f"{scorer.settings['name']} scorer, and as many tests on {options['max_test_questions']}"
    )
    for bundle in given.values():
        bundle.check_model(job.lm, job.options.transfer)
    vectors, engine = config.fit(job), EngineOptions(**job.engine_options)
    search = Search(
        job.lm, job.concept, vectors.provenance, scorer, GridOptions(**options), engine, config.max_questions
    )
    vectors.require_unseen(row.stem for row in search.test.task.rows)
    for name, bundle in given.items():
        search.caution_if_seen(name, bundle)
    search.try_scorer()
    contests, learning = _contests(config, job, search, vectors), "optimised" in config.methods
    lines = [len(contest.lines) for contest in contests] + [1] * len(goals) * learning
    with search.progress(lines, len(lines) + 1, n_steps * len(goals) * learning):
        search.run(contests)
        if learning:
            starts = {goal: _start(search, vectors, goal, ks[-1], alphas) for goal in goals}
            search.run(search.optimised(starts, config.optimise, n_steps))
        entries = [entry for goal in goals for entry in search.entries(goal)]
        held_out = search.on_test(entries)

    best = {goal: contest.method for goal in goals if (contest := _best(search, goal))}
    bundles = search.bundles(held_out)
    bundles |= {f"best-{goal}": bundles[f"{method}-{goal}"] for goal, method in best.items()}
    measured = held_out.table.join(held_out.leads("vs_best", best))
    table = table_of(with_steered_shares(measured, entries, search), best)
    prompts: dict[str, Any] = {
        contest.goal: [message._asdict() for message in contest.chosen.made.messages]
        for contest in search.contests
        if contest.chosen and isinstance(contest.chosen.made, Prompting)
    }
    record = SearchSettings(**search.settings, vectors=vectors.digest, ks=ks, alphas=alphas)
    return Comparison(table, search.grid(), held_out.samples, bundles, prompts, record, vectors.provenance, search.gaps)


def _contests(config: Compare, job: "Job", search: Search, vectors: Vectors) -> list[Contest]:
    (ks, alphas), methods = config.grid(vectors.shape), config.methods
    heads, makers = vectors.top(ks[-1]), {}
    if "iti" in methods:
        makers["iti"] = partial(iti, vectors)
    if "iti-rrf" in methods:
        makers["iti-rrf"] = partial(iti_rrf, vectors, config.flip_scores(job, vectors, heads))
    adds = {"caa", "conditional"} & {*methods}
    residual = baselines.caa_bundles(search, vectors.provenance, config.caa_layers(job)) if adds else {}
    requested = list(operator_makers(config, job, search, vectors.provenance, residual))
    flippers = {}
    if "iti-adaptive" in methods:
        rows = job.concept.validation[: _RESPONSE_QUESTIONS[job.loader.on_cpu]]
        least = config.aucs(job.concept, config.setting, job.loader.name)["downstream_auc"]
        options: dict[str, Any] = job.engine_options | {"alphas": adaptive.ALPHAS, "transfer": job.options.transfer}
        scores = RepresentationResponse(job.model, vectors, rows, least, **options).spoof_scores(heads, "exact")
        flippers = {  # it leaves heads out by itself, so only the larger ks are tried
            f"top {k}, by {rule}": partial(adaptive.iti_adaptive, vectors, scores, rule, k)
            for k in ks[len(ks) // 2 :]
            for rule in adaptive.rules_for(scores)
        }
    contests = []
    for goal in config.goals:
        signed = towards(goal, alphas)
        lines = {
            "caa": [scaled_line(goal, name, bundle, towards(goal, CPU_ALPHAS)) for name, bundle in residual.items()],
            **{contest.method: contest.lines for contest in head_contests(makers, goal, ks, alphas)},
            "iti-adaptive": [
                Line(goal, name, useful, make) for name, make in flippers.items() if (useful := [*filter(make, signed)])
            ],
            **{name: baselines.bundle_lines(goal, bundle) for name, bundle in config.given_bundles.items()},
        }
        for method, setting, maker in requested:
            neutral = 0.5 if method == "affine" else 0  # halfway between the two sides' means
            lines.setdefault(method, []).append(Line(goal, setting, towards(goal, CPU_ALPHAS), maker, neutral))
        if "prompt" in methods:
            lines["prompt"] = baselines.prompt_lines(search, goal, config.describe, config.opposite)
        contests += [Contest(name, goal, lines[name]) for name in (*methods, *config.given_bundles) if name in lines]
    return contests


def _start(search: Search, vectors: Vectors, goal: Goal, k: int, alphas: tuple[float, ...]) -> Cell:
    """The best head steering so far. Where there is none, mild ITI."""
    chosen = [cell for method in _HEAD_METHODS if (cell := search.chosen(method, goal))]
    (mild,) = towards(goal, [alphas[len(alphas) // 4]])
    return max(chosen, key=lambda cell: cell.effect, default=Cell(goal, "", mild, iti(vectors, k, mild)))


def _best(search: Search, goal: Goal) -> Contest | None:
    """The bundle with the most effect on validation, if any has some.

    One with a condition does not count: it can pass the quiz unsteered, at a strength that the others may not use.
    """
    effects = {
        contest: cell.effect
        for contest in search.contests
        if contest.goal == goal and (cell := contest.chosen) and isinstance(cell.made, Bundle) and cell.effect > 0
        if not conditions_of(cell.made.interventions)
    }
    return max(effects, key=effects.__getitem__, default=None)
