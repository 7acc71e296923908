"""`isv-lens mine`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isv_lens.cli.judge_options import JudgeOptions
from isv_lens.cli.options import ModelOptions, RunOptions, WorkerOptions, grouped, parse_numbers
from isv_lens.cli.output import number, print_table, say, span
from isv_lens.cli.scorer_options import ReplaceOption, ScorerOption, build_scorer, print_gaps, with_setting
from isv_lens.core.sites import site_of

if TYPE_CHECKING:
    from isv_lens.analyses.mining.result import Mining
    from isv_lens.cli.job import Job
    from isv_lens.scoring import Scorer


@dataclass(frozen=True)
class MineOptions:
    alphas: Annotated[
        str | None, typer.Option(help="Steering strengths of both signs, as in -8,-4,4,8.", show_default="the paper's")
    ] = None
    stop_at_first: Annotated[bool, typer.Option(help="Stop each side at its first degraded alpha.")] = False
    extremes: Annotated[
        int | None,
        typer.Option(
            help="Sweep only this many heads from each end of the spoof ranking.",
            min=0,
            show_default="all; 6 with a judge",
        ),
    ] = None
    min_mono: Annotated[float, typer.Option(help="The least |Spearman| of an ISV or RSV.", min=0.01, max=1)] = 0.5
    min_effect: Annotated[
        float | None, typer.Option(help="Its least effect.", min=0, show_default="from random directions")
    ] = None

    @property
    def given_alphas(self) -> list[float] | None:
        return None if self.alphas is None else parse_numbers("--alphas", self.alphas)

    def grid(self, judged: bool) -> tuple[float, ...]:
        """The alphas on validation, with 0."""
        from isv_lens.analyses.mining.compute import mining_alphas

        return mining_alphas(self.given_alphas, judged)

    def n_swept(self, n_heads: int, judged: bool) -> int:
        from isv_lens.analyses.mining.compute import JUDGE_EXTREMES

        ends = JUDGE_EXTREMES if self.extremes is None and judged else self.extremes
        return min(n_heads, 2 * ends) if ends else n_heads

    def most_scorings(self, n_heads: int, judged: bool) -> tuple[int, int]:
        """The most steerings that are scored on validation, random directions included, and on test."""
        from isv_lens.analyses.mining.compute import JUDGE_TEST_ALPHAS

        grid = self.grid(judged)
        on_test = JUDGE_TEST_ALPHAS if judged and self.alphas is None else grid
        return 2 * self.n_swept(n_heads, judged) * len(grid), 6 * len(on_test) + 1


@grouped
def command(
    model: ModelOptions,
    options: RunOptions,
    spread: WorkerOptions,
    judge: JudgeOptions,
    mining: MineOptions,
    scorer: ScorerOption = "likelihood",
    replace: ReplaceOption = False,
) -> None:
    """Confirm inverted heads by the model's behaviour, and test the spoof score against it."""
    from isv_lens.cli.job import start_job

    mining.grid(scorer == "judge")
    with start_job(
        model, with_setting(options, scorer, judge), spread=spread, replacing="mine" if replace else None
    ) as job:
        found = run(job, mining, build_scorer(job, scorer, judge, most_calls(job, mining)))
    _print_mining(found)
    job.finish("mine.csv")


def most_calls(job: "Job", mining: MineOptions) -> int:
    on_validation, on_test = mining.most_scorings(job.most_heads, judged=True)
    return on_validation * len(job.validation) + on_test * len(job.test(job.max_questions))


def run(job: "Job", mining: MineOptions, scorer: "Scorer") -> "Mining":
    """Mine the job's heads, and save what is found in its folder."""
    from isv_lens.analyses.mining.compute import mine
    from isv_lens.run.stages import stored_scores

    settings: dict[str, Any] = {
        "alphas": mining.given_alphas,
        "stop_at_first": mining.stop_at_first,
        "extremes": mining.extremes,
        "max_questions": job.max_questions,
        "min_auc": job.min_auc,
        "downstream_auc": job.downstream_auc,
        "min_mono": mining.min_mono,
        "min_effect": mining.min_effect,
    }
    job.folder.check("mine", settings | {"scorer": scorer.settings})
    job.try_scorer(scorer)
    job.folder.claim("mine", settings | {"scorer": scorer.settings})
    # The control is pooled and the selection is joint, so the heads of earlier calls join these.
    heads = list(dict.fromkeys([*job.folder.record()["mine"].get("heads", ()), *map(str, job.heads)]))
    say(
        f"Mining {mining.n_swept(len(heads), scorer.reads_text)} {job.shape.noun}s and a random direction in each, at "
        f"{len(mining.grid(scorer.reads_text)) - 1} alphas on {len(job.validation)} questions, "
        f"with the {scorer.settings['name']} scorer"
    )
    scores = stored_scores(job.folder)
    found = mine(job.model, job.vectors, job.concept, heads, scorer, scores=scores, **settings, **job.engine_options)
    job.folder.extend("mine", "heads", heads)
    found.save(job.folder.path / "mine")
    job.folder.write_table("mine.csv", found.to_frame())
    return found


def _print_mining(found: "Mining") -> None:
    frame = found.heads.sort_values(["split", "kind", "s_mono"], ascending=[False, True, True])
    rows = [
        [
            str(site_of(row)),
            row.split,
            row.kind + "*" * row.selected,
            f"{row.auc:.3f}",
            number(row.s_mono, "+.2f"),
            number(row.s_isv if row.s_mono < 0 else row.s_rsv, ".3f"),
            number(row.control, ".3f"),
            f"{number(row.share_down, '.0%')} / {number(row.share_up, '.0%')}",
            f"{row.alpha_min:g} to {row.alpha_max:g}",
            number(row.spoof, "+.3f"),
        ]
        for row in frame.itertuples()
    ]
    print_table(["head", "split", "kind", "auc", "s_mono", "effect", "random", "down / up", "alphas", "spoof"], rows)
    source = "from random directions of the same norm" if found.settings.min_effect is None else "as given"
    typer.echo("\nisv, rsv: an inverted, a regular steering vector. *: selected on validation, and measured on test.")
    typer.echo(
        f"neither: AUC under {found.settings.min_auc:g}, |s_mono| under {found.settings.min_mono:g}, or an effect "
        f"under {number(found.min_effect, '.3f')}, {source}."
    )
    if found.unmeasured:
        typer.echo(found.unmeasured)
    print_gaps(found.gaps)
    if (found.validation["kind"] == "neither").all():
        return
    typer.echo("\nHow well the spoof score tells ISVs from RSVs:")
    rows = [
        [
            row.population,
            str(row.n_isv),
            str(row.n_rsv),
            number(row.auc, ".2f"),
            span(row.auc_low, row.auc_high, ".2f"),
            number(row.accuracy, ".2f"),
            span(row.accuracy_low, row.accuracy_high, ".2f"),
        ]
        for row in found.check().itertuples()
    ]
    print_table(["heads", "ISVs", "RSVs", "auc", "95% interval", "accuracy at 0", "95% interval"], rows)
    if found.settings.extremes:
        typer.echo("Only heads with extreme spoof scores were swept, which flatters these figures.")
