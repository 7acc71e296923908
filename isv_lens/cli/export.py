"""`isv-lens export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from isv_lens.cli.concept_options import ColumnsOption, TestOption, TrainOption, ValidationOption, concept_from_options
from isv_lens.cli.options import ModelOptions, grouped, panel_option
from isv_lens.cli.output import printable, say
from isv_lens.core.errors import InputError


@grouped
def command(
    model: ModelOptions,
    bundle: Annotated[Path, typer.Option(help="A saved bundle. Its model is the default for --model.")],
    format: Annotated[
        Literal["hooks", "weights", "gguf"],
        typer.Option(help="A script for Hugging Face models, a checkpoint, or a llama.cpp control vector."),
    ] = "hooks",
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="exports/<bundle>-<format>")] = None,
    scale: Annotated[float, typer.Option(help="Multiply the bundle's strength.")] = 1.0,
    concept: Annotated[
        str | None,
        panel_option("Concept", "Measure the card's effect on this concept's test rows.", metavar="NAME_OR_FILE"),
    ] = None,
    train: TrainOption = None,
    validation: ValidationOption = None,
    test: TestOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Write a bundle for someone without isv-lens, and check that it reloads as the steered model."""
    from isv_lens.cli.loader import load_from, plan_from
    from isv_lens.exporting import check_export, export
    from isv_lens.exporting.card import describe_check, describe_effect
    from isv_lens.hooks import load_bundle

    steering = load_bundle(bundle)
    steering = steering if scale == 1 else steering * scale
    out = out or Path("exports", f"{bundle.name.removesuffix('.safetensors')}-{format}")
    rows = None
    if concept or train or validation or test:
        # The seed of the vectors' own split, or the test rows would hold rows that they were fitted on.
        rows = concept_from_options(concept, train, validation, test, columns, steering.provenance.seed)
    elif columns:
        raise InputError("--columns names the columns of --concept, which was not given.")
    check_export(steering, out, format, rows)
    model = model.defaulting_to(steering.model)
    plan = plan_from(model)
    check_export(steering, out, format, rows, plan)
    say(printable(f"Exporting {steering!r} as {format}"))
    done = export(
        load_from(model, plan),
        steering,
        out,
        format,
        concept=rows,
        template_args=model.template_args,
        transfer=model.transfer,
        batch_tokens=model.batch_tokens,
    )
    for line in (*describe_effect(done.effect), describe_check(format, done.check)):
        typer.echo(printable(line))
    say(f"Wrote {done.path}")
