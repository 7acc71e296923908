"""`isv-lens localize`."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from isv_lens.cli.options import ModelOptions, RunOptions, grouped, panel_option, without
from isv_lens.cli.output import number, print_table, printable, say, span
from isv_lens.core.errors import InputError, StorageError
from isv_lens.core.sites import Shape, site_of

if TYPE_CHECKING:
    from isv_lens.analyses.localize.result import Corruption, Localization
    from isv_lens.cli.job import Job

_N_PRINTED = 20
_WITH_PAIRS = ("site", "heads", "top_k", "seed", "out", "figures")  # the shared options that need no concept
_option = partial(panel_option, "Patching")


@dataclass(frozen=True)
class PatchOptions:
    pairs: Annotated[
        Path | None, _option("Instead of a concept: a file with clean, corrupted or subject, answer and foil.")
    ] = None
    positions: Annotated[
        str | None,
        _option("Any of all, ending, changed, last, each, and indices such as -3.", show_default="by input"),
    ] = None
    method: Annotated[
        Literal["patching", "attribution", "screen"] | None,
        _option(
            "patching: exact. attribution: its first-order approximation. screen: estimate all, and patch the --top-k.",
            show_default="patching; screen for a concept",
        ),
    ] = None
    shots: Annotated[
        int | None, _option("Answered train questions before each of a concept's.", min=1, show_default="1")
    ] = None
    chat: Annotated[bool, _option("Put the pairs' strings through the chat template.", "--chat")] = False
    noise: Annotated[
        float | None, _option("On a subject's embeddings, in their standard deviations.", show_default="3")
    ] = None
    draws: Annotated[int | None, _option("Of that noise, for each pair.", min=1, show_default="10")] = None


@without("transfer", "min_auc", "downstream_auc")
@grouped
def command(model: ModelOptions, options: RunOptions, patch: PatchOptions) -> None:
    """Find where a concept or a behaviour can be controlled, by activation patching or causal tracing."""
    from isv_lens.cli.job import start_job

    if patch.pairs is not None:
        _on_pairs(model, options, patch, patch.pairs)
        return
    arguments = _arguments("sides", model, options, patch)
    with start_job(model, options, scoring=False) as job:
        found = _on_concept(job, arguments)
    _print_effects(found)
    job.finish("localize.csv")


def _arguments(
    corruption: "Corruption", model: ModelOptions, options: RunOptions, patch: PatchOptions
) -> dict[str, Any]:
    """For `localize`, checked as far as they can be without the model."""
    from isv_lens.analyses.localize.compute import choose_method, corruption_options
    from isv_lens.analyses.localize.positions import parse_positions

    if patch.positions is not None:
        parse_positions(patch.positions)
    given = {"shots": patch.shots, "chat": patch.chat or None, "noise": patch.noise, "draws": patch.draws}
    return corruption_options(corruption, **given) | {
        "site": options.site,
        "positions": patch.positions,
        "method": choose_method(patch.method, options.top_k, corruption == "sides" and options.heads is None),
        "top_k": options.top_k,
        "heads": options.heads,
        "template_args": model.template_args,
        "seed": options.seed,
        "batch_tokens": model.batch_tokens,
    }


def _on_concept(job: "Job", arguments: dict[str, Any]) -> "Localization":
    from isv_lens.analyses.localize.compute import localize
    from isv_lens.data.pairs import concept_sides
    from isv_lens.run.localize import localize_stage

    setting, shots, most = job.options.setting, arguments["shots"], job.max_questions
    settings = {"shots": shots, "n_questions": len(concept_sides(job.concept, setting, shots, most, job.options.seed))}
    job.folder.check("localize", settings)
    if arguments["method"] == "screen":
        arguments = arguments | {"top_k": job.most_heads}
    _announce(job.shape, arguments, f"{settings['n_questions']} questions, each after {shots} answered")
    own: dict[str, Any] = {"setting": setting, "max_questions": most, "vectors": job.vectors}
    return localize_stage(
        job.folder, {"localize": settings}, lambda memo: localize(job.model, job.concept, memo=memo, **arguments | own)
    )


def _on_pairs(model: ModelOptions, options: RunOptions, patch: PatchOptions, file: Path) -> None:
    from isv_lens.analyses.localize.compute import localize
    from isv_lens.analyses.localize.result import Localization
    from isv_lens.cli.loader import Loader
    from isv_lens.core import storage
    from isv_lens.core.figure_files import save_figure
    from isv_lens.data.pairs import load_pairs
    from isv_lens.models.adapter import ModelAdapter
    from isv_lens.run.folder import RunFolder, default_folder
    from isv_lens.run.localize import localize_stage

    for field in fields(options):
        if field.name not in _WITH_PAIRS and getattr(options, field.name) != field.default:
            raise InputError(
                f"--{field.name.removeprefix('given_').replace('_', '-')} is for a concept, not for --pairs."
            )
    pairs, loader = load_pairs(file), Loader(model)
    arguments = _arguments("noise" if pairs[0].subject else "prompts", model, options, patch)
    recorded = {name: arguments.get(name) for name in ("chat", "noise", "draws", "seed", "template_args")}
    digest = storage.checksum({"pairs": ascii(pairs)}, {})
    # Under the name that a concept's hash has, so that neither is ever run in the other's folder.
    sections: dict[str, dict[str, Any]] = {"vectors": {"data_hash": digest}, "localize": recorded}
    folder = RunFolder(options.out or default_folder(model.short_name, file.stem, "pairs"))
    with folder.locked():
        for name, settings in sections.items():
            folder.check(name, settings)
        _announce(loader.plan.grid(options.site), arguments, f"{len(pairs)} pairs")
        say(f"Output: {folder.path}")
        sections["model"] = ModelAdapter(loader.model).info.model_dump()
        found = localize_stage(folder, sections, lambda memo: localize(loader.model, file, memo=memo, **arguments))
        figure = Localization.load(folder.path / "localize").plot(options.site)
    _print_effects(found)
    say(f"Wrote {folder.path / 'localize.csv'}")
    try:
        name = f"localize-{options.site}.{options.figures or 'html'}"
        say(f"Wrote {save_figure(figure, folder.path / 'figures' / name)}")
    except StorageError as error:
        say(f"Warning: the results are saved, but the figure was not written: {error}")


def _announce(grid: Shape, arguments: dict[str, Any], data: str) -> None:
    sites = grid.all_heads() if arguments["heads"] is None else grid.heads(arguments["heads"])
    how = {
        "patching": "Patching",
        "attribution": "Estimating by attribution, an approximation,",
        "screen": "Screening by attribution, and then patching the largest of",
    }
    say(f"{how[arguments['method']]} {len(sites)} {grid.kind} sites on {data}")


def _print_effects(found: "Localization") -> None:
    frame = found.to_frame()
    rows = [
        [
            str(site_of(row)),
            row.position + printable(f" {row.token!r}") * bool(row.token),
            f"{row.effect:+.3g}",
            span(row.ci_low, row.ci_high, "+.3g"),
            number(row.recovered, "+.0%"),
            number(row.auc, ".3f"),
            row.method,
        ]
        for row in frame[:_N_PRINTED].itertuples()
    ]
    print_table(["site", "position", "effect", "95% interval", "recovered", "auc", "method"], rows)
    typer.echo(f"\nThe {len(rows)} largest of {len(frame)} effects, in nats. The metric: {found.gap}.")
    if not found.gap.is_clear:
        typer.echo("With no clear gap there is little to localise, and no share is given. Try more data.")
    if (frame["method"] == "attribution").any():
        typer.echo("attribution: a first-order approximation, which can miss or misjudge a large effect.")
