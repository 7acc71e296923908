"""`isv-lens check`."""

import typer

import isv_lens as isv
from isv_lens.core.display import printable
from isv_lens.diagnostics.config import CheckOptions


def command(options: CheckOptions) -> None:
    """Compare each tuned route with the plain one on this machine, and print what a bug report needs.

    It takes about a minute, and exits with 1 on a mismatch.
    """
    result = isv.check(**options.changed(CheckOptions))
    typer.echo(printable(repr(result)))
    raise typer.Exit(0 if result.passed else 1)
