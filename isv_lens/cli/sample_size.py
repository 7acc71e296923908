"""`isv-lens sample-size`."""

from typing import Annotated

import typer

from isv_lens.analyses.spoof.bounds import Bounds
from isv_lens.core.errors import InputError


def command(
    bx: Annotated[float, typer.Option(help="A bound on |X|, the change that steering makes to <z, mu>.")],
    bs: Annotated[float, typer.Option(help="A bound on |S|, the unsteered <z, mu>.")],
    v0: Annotated[float, typer.Option(help="A lower bound on the variance of S.")],
    epsilon: Annotated[float | None, typer.Option(help="The error that you accept in kappa.")] = None,
    delta: Annotated[float, typer.Option(help="The chance that the error is larger.")] = 0.05,
    n: Annotated[int | None, typer.Option(help="Instead of --epsilon: print what n questions guarantee.")] = None,
) -> None:
    """Print how many questions Theorem 4.3 needs for one inner-product response."""
    bounds = Bounds(bx, bs, v0)
    if epsilon is not None and n is None:
        typer.echo(bounds.required_samples(epsilon, delta))
    elif n is not None and epsilon is None:
        promise = bounds.guarantee(n, delta)
        none = f"none: the theorem promises nothing below {promise.least_n} questions"
        typer.echo(none if promise.epsilon is None else f"{promise.epsilon:.6g}")
    else:
        raise InputError("Give either --epsilon or --n.")
