"""`isv-lens diff`."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from isv_lens.cli.concept_options import concept_from_options
from isv_lens.cli.options import ModelOptions, RunOptions, grouped, panel_option
from isv_lens.cli.output import number, print_table, say
from isv_lens.cli.spoof import MethodOption
from isv_lens.core.errors import DataError, InputError, IsvLensError, first_line

if TYPE_CHECKING:
    from isv_lens.analyses.diff.candidate import Candidate
    from isv_lens.analyses.diff.result import Diff
    from isv_lens.run.folder import RunFolder

_PANEL = "The other model"
_MOST_LISTED = 20
_PASSED_ON = ("heads", "top_k", "max_questions", "min_auc", "downstream_auc", "setting", "read", "seed")
_USED = (
    *_PASSED_ON,
    "concept",
    "train",
    "validation",
    "test",
    "columns",
    "given_setting",
    "given_read",
    "out",
    "figures",
)


@dataclass(frozen=True)
class OtherOptions:
    other: Annotated[str, panel_option(_PANEL, "As --model. Its depth, width and tokenizer may differ.")]
    other_revision: Annotated[str | None, panel_option(_PANEL, "As --revision.")] = None
    other_adapter: Annotated[str | None, panel_option(_PANEL, "As --adapter.")] = None
    other_quantize: Annotated[Literal["8bit", "4bit"] | None, panel_option(_PANEL, "As --quantize.")] = None

    def beside(self, model: ModelOptions) -> ModelOptions:
        own = {"revision": self.other_revision, "adapter": self.other_adapter}
        return replace(model, given_model=self.other, quantize=self.other_quantize, **own)  # type: ignore[arg-type]


@grouped
def command(
    model: ModelOptions,
    second: OtherOptions,
    options: RunOptions,
    texts: Annotated[
        Path | None, typer.Option(help="Compare layers on this file's lines.", show_default="the concept's texts")
    ] = None,
    max_samples: Annotated[
        int | None, typer.Option(help="The most tokens to compare.", min=1, show_default="8,192, more for wide models")
    ] = None,
    compare_heads: Annotated[
        bool | None, typer.Option("--compare-heads/--layers-only", show_default="heads, within one architecture")
    ] = None,
    method: MethodOption = "gradient",
) -> None:
    """Compare two models by layer and, for two checkpoints of one architecture, list the heads that flipped."""
    from isv_lens.analyses.diff.compute import DiffOptions, plan_diff
    from isv_lens.run.folder import RunFolder, default_folder

    unused = [f.name for f in fields(options) if f.name not in _USED and getattr(options, f.name) != f.default]
    if unused := unused + ["transfer"] * model.transfer:
        raise InputError(f"diff fits each model's own head vectors, and takes no --{unused[0].replace('_', '-')}.")
    chosen = DiffOptions(
        _read_lines(texts) if texts else None,
        max_samples,
        compare_heads,
        method,
        template_args=model.template_args,
        batch_tokens=model.batch_tokens,
        **{name: getattr(options, name) for name in _PASSED_ON},
    )
    concept = concept_from_options(
        options.concept, options.train, options.validation, options.test, options.columns, options.seed
    )
    sides = {"diff model": model, "diff other": second.beside(model)}
    pair = "-vs-".join(side.short_name for side in sides.values())
    folder = RunFolder(options.out or default_folder(pair, concept.name, options.setting))
    with folder.locked():
        comparison = plan_diff([_candidate(side, folder, section) for section, side in sides.items()], concept, chosen)
        settings = comparison.settings
        record = settings.model_dump(exclude={"versions", "heads"}) | {"compare_heads": bool(settings.heads)}
        record |= settings.heads.model_dump() if settings.heads else {}
        folder.check("diff", record)
        say(
            f"Layers: {settings.n_samples:,} tokens of {texts or concept.name}, "
            f"which take {comparison.disk_bytes / 1e9:.1f} GB of temporary files"
        )
        say(f"Heads: on {concept.name}, {options.setting}, {method}" if settings.heads else "Heads: not compared")
        say(f"Output: {folder.path}")
        found = comparison.run()
        folder.claim("diff", record)
        for section, info in zip(sides, (found.model, found.other), strict=True):
            folder.claim(section, info.model_dump())
        found.save(folder.path / "diff")
        say(f"Wrote {folder.write_table('diff.csv', found.to_frame())}")
        if settings.heads:
            say(f"Wrote {folder.write_table('diff-heads.csv', found.to_frame('heads'))}")
        _print(found)
        _draw(found, folder.path / "figures", options.figures)


def _read_lines(file: Path) -> list[str]:
    from isv_lens.data.limits import MAX_BYTES, check_limit

    try:
        check_limit(file.stat().st_size, MAX_BYTES, str(file), "bytes")
        return [line for line in file.read_text("utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read {file} as UTF-8 text: {first_line(error)}") from error


def _candidate(options: ModelOptions, folder: "RunFolder", section: str) -> "Candidate":
    from isv_lens.analyses.diff.candidate import Candidate
    from isv_lens.cli.loader import load_from, plan_from
    from isv_lens.models.adapter import Model, ModelAdapter
    from isv_lens.models.loading import check_adapter

    plan = plan_from(options)
    if options.adapter is not None:
        check_adapter(plan, options.adapter)
    known = {"name": plan.source, "revision": plan.revision, "dtype": str(plan.dtype).removeprefix("torch.")}
    folder.check(section, known | {"adapter": options.adapter, "quantize": plan.quantize})

    def load() -> Model:
        model = load_from(options, plan)
        folder.check(section, {"fingerprint": ModelAdapter(model).info.fingerprint})
        return model

    return Candidate.planned(plan, load)


def _draw(found: "Diff", folder: Path, suffix: str | None) -> None:
    from isv_lens.core.figure_files import save_figures

    figures = {"diff": found.plot()} | ({"diff-heads": found.plot("heads")} if found.settings.heads else {})
    files = {folder / f"{name}.{own}": figure for name, figure in figures.items() for own in ("html", suffix) if own}
    try:
        say(f"Wrote {len(save_figures(files))} figure files in {folder}")
    except IsvLensError as error:
        say(f"Warning: the results are saved, but not all their figures: {error}")


def _print(found: "Diff") -> None:
    measures = ("cka", "svcca", "pwcca")
    rows = [
        [str(row["layer"]), str(row["other_layer"])]
        + [f"{number(row[name], '.4f')} ({number(row[f'{name}_chance'], '.2f')})" for name in measures]
        for row in found.to_frame().to_dict("records")
    ]
    print_table(["layer", "other", *(f"{name} (chance)" for name in measures)], rows)
    typer.echo(f"\n{found.n_samples:,} samples; {found.n_massive:,} more were left out for massive activations.")
    if found.settings.heads is None:
        return
    heads = found.to_frame("heads")
    least = found.settings.heads.min_auc
    n_scored = (heads["spoof_change"].notna() & (heads["auc"] >= least) & (heads["other_auc"] >= least)).sum()
    typer.echo(f"\nFlipped: {len(found.flipped)} of the {n_scored} scored heads with AUC >= {least:g} in both models.")
    layouts = {"auc": ".3f", "other_auc": ".3f", "cosine": "+.3f", "spoof": "+.3f", "other_spoof": "+.3f"}
    if rows := [
        [f"{row['layer']}.{row['head']}", *(number(row[name], layout) for name, layout in layouts.items())]
        for row in heads.query("flipped").head(_MOST_LISTED).to_dict("records")
    ]:
        print_table(["head", *layouts], rows)
    if len(found.flipped) > _MOST_LISTED:
        typer.echo("diff-heads.csv has the rest.")
    if found.settings.heads.method == "gradient":
        typer.echo("gradient: these scores are the small-alpha limit. --method fast --heads ... gives the paper's.")
