"""`isv-lens spoof`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from isv_lens.cli.options import ModelOptions, RunOptions, WorkerOptions, grouped, parse_numbers
from isv_lens.cli.output import number, print_table, say, span
from isv_lens.core.errors import InputError
from isv_lens.core.sites import Site, site_of

if TYPE_CHECKING:
    from isv_lens.analyses.spoof.result import SpoofScores
    from isv_lens.cli.job import Job

MethodOption = Annotated[
    Literal["exact", "fast", "gradient"],
    typer.Option(
        help="exact: every alpha. fast: the same slope from four alphas, refined where in doubt. "
        "gradient: all heads at once, in the limit of small alpha."
    ),
]


@grouped
def command(
    model: ModelOptions,
    options: RunOptions,
    spread: WorkerOptions,
    method: MethodOption = "fast",
    alphas: Annotated[
        str | None, typer.Option(help="Steering strengths, as in -4,-2,0,2,4.", show_default="-10..10")
    ] = None,
    stability: Annotated[
        bool, typer.Option(help="Check each head's sign under refits on resampled train rows.")
    ] = True,
) -> None:
    """Score heads by how steering them moves later heads, and list those that steer backwards."""
    from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS, check_alphas
    from isv_lens.cli.job import start_job

    if alphas is not None and method == "gradient":
        raise InputError("--method gradient is the limit of small alpha, and takes no --alphas.")
    strengths = check_alphas(DEFAULT_ALPHAS if alphas is None else parse_numbers("--alphas", alphas)).tolist()
    with start_job(model, options, spread=spread) as job:
        check_scoring(job, method, strengths, stability)
        scores = score_heads(job, job.heads, method, strengths, stability)
    _print_scores(scores)
    job.finish("spoof.csv")


def check_scoring(job: "Job", method: str, alphas: Sequence[float], stability: bool) -> None:
    settings = {"method": method, "n_questions": job.n_questions, "downstream_auc": job.downstream_auc}
    job.folder.check("spoof", settings | {"stability": stability, "alphas": [] if method == "gradient" else alphas})


def score_heads(
    job: "Job", heads: Sequence[Site], method: MethodOption, alphas: Sequence[float], stability: bool
) -> "SpoofScores":
    from isv_lens.run.stages import spoof_stage

    response = job.response(alphas=alphas)

    def announce(todo: Sequence[Site]) -> None:
        kept = f" ({len(heads) - len(todo)} more are already in the folder)" if len(todo) < len(heads) else ""
        say(
            f"Scoring {len(todo)} {job.shape.noun}s{kept} on {job.n_questions} questions, against "
            f"{len(job.vectors.readers.discriminative(job.downstream_auc))} heads with AUC >= {job.downstream_auc:g}"
        )
        if todo:
            say(f"Work: {response.describe_work(todo, method, stability)}")

    return spoof_stage(job.folder, response, heads, method, stability, announce)


def _print_scores(scores: "SpoofScores") -> None:
    from isv_lens.analyses.spoof.head_response import STABLE

    frame = scores.to_frame()
    rows = [
        [
            str(site_of(row)),
            f"{row.auc:.3f}",
            number(row.spoof, "+.3f"),
            span(row.ci_low, row.ci_high, "+.3f"),
            row.verdict,
            number(row.agreement, ".2f"),
            str(row.n_downstream),
            number(row.stability, ".2f"),
            "unstable" if row.stability < STABLE else "",
        ]
        for row in frame.itertuples()
    ]
    print_table(
        [scores.shape.noun, "auc", "spoof", "95% interval", "verdict", "agreement", "downstream", "stability", ""], rows
    )
    inverted = frame[frame["verdict"] == "inverted"]
    share = f"{len(inverted)} of {len(frame)} {scores.shape.noun}s"
    typer.echo(
        f"\n{share} are inverted" + ": their vector suppresses the concept downstream" * (len(inverted) > 0) + "."
    )
    if (frame["stability"] < STABLE).any():
        typer.echo(f"unstable: under {STABLE:.0%} of refits on resampled train rows gave this sign.")
    if (frame["verdict"] == "undefined").any():
        typer.echo("undefined: no later head is discriminative.")
    if left_out := frame["n_left_out"].max():
        typer.echo(f"Downstream heads that vary only by rounding were left out: at most {left_out} for a score.")
    if scores.settings.method == "gradient":
        typer.echo("gradient: these scores are the small-alpha limit, not the paper's slope over -10 to 10.")
