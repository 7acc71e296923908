"""The choice of scorer, which `mine` and `iti` share."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from isv_lens.cli.judge_options import JudgeOptions
from isv_lens.cli.options import RunOptions
from isv_lens.cli.output import say
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.cli.job import Job
    from isv_lens.scoring import Scorer

ScorerOption = Annotated[
    Literal["likelihood", "choice", "judge"],
    typer.Option(
        help="likelihood: of the positive answer against the negative. choice: of the concept's letter. "
        "judge: an LLM grades generated text."
    ),
]


ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Replace this command's table from other settings. Finished units are reused.")
]


def with_setting(options: RunOptions, scorer: str, judge: JudgeOptions) -> RunOptions:
    """The choice scorer implies the choice setting."""
    if judge.given and scorer != "judge":
        raise InputError("The judge's options need --scorer judge.")
    if scorer == "choice" and options.given_setting == "open-ended":
        raise InputError("--scorer choice needs the choice setting; leave --setting out.")
    return replace(options, given_setting="choice") if scorer == "choice" else options


def print_gaps(gaps: dict[str, int]) -> None:
    if failed := gaps.get("failed"):
        typer.echo(f"{failed} grades failed, and are left out of the means. grades.jsonl has the reasons.")
    if cut_off := gaps.get("cut_off"):
        typer.echo(f"{cut_off} answers were cut off while thinking, so are degraded. Raise --judge-tokens.")


def build_scorer(job: "Job", name: ScorerOption, judge: JudgeOptions, most_calls: int) -> "Scorer":
    """A judge is tried here, before the model loads."""
    from isv_lens.scoring import as_scorer

    if name != "judge":
        return as_scorer(name)
    built = judge.build(job.concept, job.folder.path / "grades.jsonl")
    say(
        f"Judge: at most {most_calls + 1:,} calls to {built.settings['model']}, fewer with early stops and cached "
        f"grades; it stops at {built.max_calls:,}"
    )
    built.check()
    return built
