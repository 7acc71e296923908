"""`isv-lens generate`."""

from pathlib import Path
from typing import Annotated

import typer

from isv_lens.cli.options import ModelOptions, grouped
from isv_lens.cli.output import printable, say


@grouped
def command(
    model: ModelOptions,
    prompts: Annotated[list[str], typer.Argument(help="One or more questions.", metavar="PROMPT...")],
    bundle: Annotated[Path, typer.Option(help="A saved bundle. Its model is the default for --model.")],
    scale: Annotated[float, typer.Option(help="Multiply the bundle's strength.")] = 1.0,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.", min=1)] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0)] = 0.0,
    seed: Annotated[int, typer.Option(help="Seeds the sampling.", min=0)] = 0,
) -> None:
    """Print steered text beside unsteered."""
    from isv_lens.analyses.generation import generate
    from isv_lens.cli.loader import load_from, plan_from
    from isv_lens.data import as_prompt
    from isv_lens.hooks import load_bundle

    steering, asked = load_bundle(bundle) * scale, [as_prompt(prompt) for prompt in prompts]
    source = steering.provenance
    model = model.defaulting_to(steering.model)
    plan = plan_from(model)
    say(printable(repr(steering)))
    loaded = load_from(model, plan)
    steered, free = (
        generate(
            loaded,
            asked,
            hooks,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            template_args=source.template_args | model.template_args,
            transfer=model.transfer,
            batch_tokens=model.batch_tokens,
        )
        for hooks in (steering, None)
    )
    for prompt, before, after in zip(prompts, free, steered, strict=True):
        for label, text in (("prompt", prompt), ("unsteered", before), ("steered", after)):
            typer.echo(f"{label:>9}: " + printable(text).replace("\n", "\n" + " " * 11))
        typer.echo()
