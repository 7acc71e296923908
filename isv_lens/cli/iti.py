"""`isv-lens iti`."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from isv_lens.cli.judge_options import JudgeOptions
from isv_lens.cli.options import ModelOptions, RunOptions, WorkerOptions, grouped, parse_numbers
from isv_lens.cli.output import number, print_table, say, span
from isv_lens.cli.scorer_options import ReplaceOption, ScorerOption, build_scorer, print_gaps, with_setting
from isv_lens.cli.spoof import MethodOption, check_scoring, score_heads
from isv_lens.core.cache import call
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.analyses.steering.grid import Goal
    from isv_lens.analyses.steering.result import ItiSearch
    from isv_lens.cli.job import Job
    from isv_lens.core.sites import Shape
    from isv_lens.scoring import Scorer


@dataclass(frozen=True)
class SearchOptions:
    ks: Annotated[str | None, typer.Option(help="Numbers of heads, as in 16,32.", show_default="the paper's")] = None
    alphas: Annotated[
        str | None,
        typer.Option(help="Strengths, as in 0.5,1. Suppressing tries their negatives.", show_default="the paper's"),
    ] = None
    goal: Annotated[Literal["promote", "suppress", "both"], typer.Option(help="What to search for.")] = "both"
    method: MethodOption = "fast"
    ranking: Annotated[Literal["auc", "probe"], typer.Option(help="probe: by accuracy, as the original ITI does.")] = (
        "auc"
    )
    scaling: Annotated[
        Literal["raw", "sigma"], typer.Option(help="sigma: in deviations, as the original ITI does.")
    ] = "raw"
    optimise: Annotated[
        Literal["coefficients", "vectors"] | None,
        typer.Option(help="Add a method that learns these on train, from ITI-RRF's."),
    ] = None
    max_test_questions: Annotated[
        int | None,
        typer.Option(help="Report on this many test questions.", min=1, show_default="all on a GPU, 200 on a CPU"),
    ] = None

    @property
    def goals(self) -> tuple["Goal", ...]:
        return ("promote", "suppress") if self.goal == "both" else (self.goal,)

    def grid(self, shape: "Shape") -> tuple[tuple[int, ...], tuple[float, ...]]:
        from isv_lens.analyses.steering.search import check_grid

        given = ("--ks", self.ks), ("--alphas", self.alphas)
        ks, alphas = (None if text is None else parse_numbers(name, text) for name, text in given)
        return check_grid(ks, alphas, shape)

    def n_cells(self, shape: "Shape") -> int:
        ks, alphas = self.grid(shape)
        return 2 * len(self.goals) * len(ks) * len(alphas)

    def most_scorings(self, shape: "Shape") -> tuple[int, int]:
        """The most steerings that are scored on validation, and on test."""
        from isv_lens.analyses.steering.held_out import N_RANDOM_FLIPS
        from isv_lens.analyses.steering.optimise import SCALES

        learned = len(self.goals) * bool(self.optimise)
        return self.n_cells(shape) + learned * len(SCALES) + 1, len(self.goals) * (2 + N_RANDOM_FLIPS) + learned + 1


@grouped
def command(
    model: ModelOptions,
    options: RunOptions,
    spread: WorkerOptions,
    judge: JudgeOptions,
    search: SearchOptions,
    scorer: ScorerOption = "likelihood",
    replace: ReplaceOption = False,
) -> None:
    """Search k and alpha for ITI and for ITI-RRF, compare them on test, and save the chosen bundles."""
    from isv_lens.cli.job import start_job

    if options.heads is not None or options.top_k is not None:
        raise InputError("iti steers the top k heads for each k: give --ks, not --heads or --top-k.")
    with start_job(
        model, with_setting(options, scorer, judge), spread=spread, replacing="iti" if replace else None
    ) as job:
        found = run(job, search, build_scorer(job, scorer, judge, most_calls(job, search)))
    _print_search(found)
    job.finish("iti.csv")


def most_calls(job: "Job", search: SearchOptions) -> int:
    (on_validation, on_test), (n_validation, n_test) = search.most_scorings(job.shape), _sizes(job, search)
    return on_validation * n_validation + on_test * n_test


def run(job: "Job", search: SearchOptions, scorer: "Scorer", stability: bool = True) -> "ItiSearch":
    """Score the top heads, search, and save the result and its bundles in the job's folder."""
    from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS
    from isv_lens.analyses.steering.optimise import check_trainable
    from isv_lens.analyses.steering.probes import probe_accuracy
    from isv_lens.analyses.steering.search import search_iti

    (ks, alphas), (n_validation, n_test) = search.grid(job.shape), _sizes(job, search)
    settings: dict[str, Any] = {"ks": ks, "alphas": alphas, "goals": search.goals, "scaling": search.scaling}
    settings |= {"max_questions": n_validation, "max_test_questions": n_test}
    # It only adds a method, so it may join a finished search, and then stays.
    earlier = None if job.folder.replacing else job.folder.record().get("iti", {}).get("optimise")
    if optimise := search.optimise or earlier:
        check_trainable(job.concept.train, optimise)
        settings["optimise"] = optimise
    recorded = settings | {"scorer": scorer.settings, "ranking": search.ranking}
    job.folder.check("iti", recorded)
    # Scores that `spoof` left in the folder serve here too, with or without their stability.
    stability = job.folder.record().get("spoof", {}).get("stability", stability)
    check_scoring(job, search.method, DEFAULT_ALPHAS, stability)

    job.try_scorer(scorer)
    probes = partial(probe_accuracy, job.model, job.vectors, job.concept, batch_tokens=job.model_options.batch_tokens)
    by = call(job.loader.workers, probes) if search.ranking == "probe" else None
    scores = score_heads(job, job.vectors.top(ks[-1], by=by), search.method, DEFAULT_ALPHAS, stability)
    job.folder.claim("iti", {name: value for name, value in recorded.items() if name != "optimise"})
    say(
        f"Searching up to {search.n_cells(job.shape)} cells on {n_validation} questions with the "
        f"{scorer.settings['name']} scorer; testing on {n_test}"
    )
    found = search_iti(
        job.model, job.vectors, job.concept, scores, scorer, ranking=by, **settings, **job.engine_options
    )
    job.folder.claim("iti", recorded)
    for method, goal in product(("iti", "iti-rrf", "optimised"), ("promote", "suppress")):  # of a replaced search
        (job.folder.path / "bundles" / f"{method}-{goal}.safetensors").unlink(missing_ok=True)
    found.save(job.folder.path / "iti")
    job.folder.write_table("iti.csv", found.to_frame())
    for name, bundle in found.bundles.items():
        say(f"Wrote {bundle.save(job.folder.path / 'bundles' / name)}")
    return found


def _sizes(job: "Job", search: SearchOptions) -> tuple[int, int]:
    """The numbers of validation and of test questions."""
    from isv_lens.analyses.steering.search import VALIDATION_QUESTIONS

    n_validation = min(len(job.concept.validation), job.options.max_questions or VALIDATION_QUESTIONS)
    return n_validation, len(job.test(search.max_test_questions or (VALIDATION_QUESTIONS if job.on_cpu else None)))


def _print_search(found: "ItiSearch") -> None:
    rows = [
        [
            row.goal,
            row.method,
            *([str(row.k), f"{row.alpha:g}", str(row.flipped)] if row.k else ["-"] * 3),
            number(row.score, ".3f"),
            span(row.ci_low, row.ci_high, ".3f"),
            number(row.gain, "+.3f"),
            span(row.gain_low, row.gain_high, "+.3f"),
            number(row.degraded, ".0%"),
            number(row.drift, ".3f"),
        ]
        for row in found.table.itertuples()
    ]
    header = [
        "goal",
        "method",
        "k",
        "alpha",
        "flipped",
        "score",
        "95% interval",
        "gain",
        "95% interval",
        "degraded",
        "drift",
    ]
    print_table(header, rows)
    typer.echo(
        "\ngain: over ITI, towards the goal, paired by question. drift: KL on unrelated prompts, in nats a token."
    )
    for row in found.table.query("k == 0 and method != 'baseline'").itertuples():
        typer.echo(
            f"Every cell of {row.method} was degraded for {row.goal}, so its row is unsteered. "
            "Try smaller alphas, with --replace."
        )
    if missing := found.table["missing"].sum():
        typer.echo(f"{missing} test scores are missing, and left out of the means.")
    print_gaps(found.gaps)
    if found.settings.spoof.method == "gradient":
        typer.echo("The flips come from the gradient, the small-alpha limit of the spoof score.")
