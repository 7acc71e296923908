"""The commands on a bundle: make one by hand, generate with it, and export it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import isv_lens as isv
from isv_lens.cli.help import App
from isv_lens.core.display import printable
from isv_lens.core.progress import say
from isv_lens.run.options import ConceptOptions, ModelOptions

app = App("Make a bundle (a saved steering) by hand, from saved vectors.")

Bundle = Annotated[Path, typer.Option(help="A saved bundle. Its model is the default for --model.")]
Scale = Annotated[float, typer.Option(help="Multiply the bundle's strength.")]
Vectors = Annotated[Path, typer.Option(help="Saved vectors, such as a run's vectors.safetensors.")]
Sites = Annotated[str, typer.Option(help="As layer.head; for other sites, layers.", metavar="12.3,14.0")]
Out = Annotated[Path, typer.Option(help="The bundle's file.")]
Positions = Annotated[Literal["all", "last", "prompt", "generated"], typer.Option(help="The tokens that it acts on.")]


@app.command()
def steer(
    vectors: Vectors,
    heads: Sites,
    out: Out,
    alpha: Annotated[float, typer.Option(help="The strength.")],
    positions: Positions = "all",
) -> None:
    """Add alpha times its own vector at each site."""
    _save(isv.steer(isv.Vectors.load(vectors), heads, alpha, positions=positions), out)


@app.command()
def ablate(
    vectors: Vectors,
    heads: Sites,
    out: Out,
    every_layer: Annotated[bool, typer.Option("--every-layer", help="Take one layer's direction out of all.")] = False,
    positions: Positions = "all",
) -> None:
    """Project its own vector out of each site."""
    _save(isv.ablate(isv.Vectors.load(vectors), heads, every_layer=every_layer, positions=positions), out)


@app.command()
def clamp(
    vectors: Vectors,
    heads: Sites,
    out: Out,
    value: Annotated[float, typer.Option(help="The inner product of activation and vector.")],
    positions: Positions = "all",
) -> None:
    """Move each site along its own vector, until their inner product has this value."""
    _save(isv.clamp(isv.Vectors.load(vectors), heads, value, positions=positions), out)


@app.command()
def affine(
    vectors: Vectors,
    heads: Sites,
    out: Out,
    alpha: Annotated[float, typer.Option(help="0 is a typical negative example, and 1 a positive one.")],
    positions: Positions = "all",
) -> None:
    """Put each site at the negative side's level along its own vector, and add alpha times that vector."""
    _save(isv.affine(isv.Vectors.load(vectors), heads, alpha, positions=positions), out)


def generate(
    model: ModelOptions,
    prompts: Annotated[list[str], typer.Argument(help="One or more questions.", metavar="PROMPT...")],
    bundle: Bundle,
    scale: Scale = 1.0,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.", min=1)] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0)] = 0.0,
    seed: Annotated[int, typer.Option(help="Seeds the sampling.", min=0)] = 0,
) -> None:
    """Print steered text beside unsteered."""
    from isv_lens.data import as_prompts
    from isv_lens.run.loader import Loader

    steering, asked = isv.load_bundle(bundle) * scale, as_prompts(prompts)
    say(printable(repr(steering)))
    loaded = Loader.for_result(model, steering.model).model
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    options |= _per_pass(model) | {"template_args": steering.provenance.template_args | model.template_args}
    steered, free = (isv.generate(loaded, asked, hooks, **options) for hooks in (steering, None))
    for prompt, before, after in zip(prompts, free, steered, strict=True):
        for label, text in (("prompt", prompt), ("unsteered", before), ("steered", after)):
            typer.echo(f"{label:>9}: " + printable(text).replace("\n", "\n" + " " * 11))
        typer.echo()


def export(
    model: ModelOptions,
    concept_options: ConceptOptions,
    bundle: Bundle,
    format: Annotated[
        Literal["hooks", "weights", "gguf"],
        typer.Option(help="A script for Hugging Face models, a checkpoint, or a llama.cpp control vector."),
    ] = "hooks",
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="exports/<bundle>-<format>")] = None,
    scale: Scale = 1.0,
    whole_model: Annotated[
        bool,
        typer.Option(
            "--whole-model",
            help="For weights: take the direction of `ablate --every-layer` out of all that writes to the stream.",
        ),
    ] = False,
) -> None:
    """Write a bundle for someone without isv-lens, and check that it reloads as the steered model.

    With a concept, the card's effect is measured on its test rows.
    """
    from isv_lens.exporting import check_export
    from isv_lens.exporting.card import describe_check, describe_effect
    from isv_lens.run.loader import Loader

    steering = isv.load_bundle(bundle) * scale
    out = out or Path("exports", f"{bundle.name.removesuffix('.safetensors')}-{format}")
    # The seed of the vectors' own split, or the test rows would hold rows that they were fitted on.
    rows = concept_options.load_concept(steering.provenance.seed) if concept_options.names_concept else None
    check_export(steering, out, format, rows, whole_model=whole_model)
    loader = Loader.for_result(model, steering.model)
    check_export(steering, out, format, rows, loader.plan, whole_model)
    say(printable(f"Exporting {steering!r} as {format}"))
    done = isv.export(loader.model, steering, out, format, concept=rows, whole_model=whole_model, **_per_pass(model))
    typer.echo(printable("\n".join([*describe_effect(done.effect), describe_check(format, done.check)])))
    say(f"Wrote {done.path}")


def _per_pass(model: ModelOptions) -> dict[str, Any]:
    return {name: getattr(model, name) for name in ("template_args", "transfer", "batch_tokens")}


def _save(bundle: "isv.Bundle", out: Path) -> None:
    say(printable(repr(bundle)), f"Wrote {bundle.save(out)}")
