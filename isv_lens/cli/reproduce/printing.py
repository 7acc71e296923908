"""The end of a reproduction: its tables, each with its departures, and then what failed."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import typer

from isv_lens.cli import report
from isv_lens.cli.options import FiguresOption
from isv_lens.cli.output import print_table, say
from isv_lens.core.errors import IsvLensError
from isv_lens.paper import published, tables
from isv_lens.paper.experiments import Experiment, Kind, merged_departures
from isv_lens.paper.pooled import Reproduction

_SHOWN_IN = {"iti": "Tables 1 and 4", "mining": "Fig. 2, 4 and 5", "examples": "Fig. 2, open-ended"}
_TABLES = {"iti": (tables.scores, tables.choices), "mining": (tables.separation,), "examples": ()}


def print_results(folder: Path, failed: Sequence[Experiment], figures: FiguresOption) -> None:
    found = Reproduction.load(folder)
    for kind in dict.fromkeys(one.kind for one in found.results):
        for table in (make(found) for make in _TABLES[kind]):
            typer.echo(f"\n{table.title}")
            print_table(table.header, table.rows)
            typer.echo(table.note)
        print_departures(kind, found.done(kind))
    typer.echo()
    for sentences in tables.headlines(found):
        typer.echo(" ".join(sentences))
    if found.results:
        typer.echo(f'Rows marked "paper" hold the published numbers of "{published.CREDIT}".')
    for one in failed:
        say(f"Failed: {one}: {one.error}")
    report.command(folder, figures)
    if failed:
        raise IsvLensError(f"{len(failed)} of the experiments failed. The same command again keeps all finished work.")


def print_departures(kind: Kind, experiments: Iterable[Experiment]) -> None:
    typer.echo(f"\nWhere {kind} ({_SHOWN_IN[kind]}) departs from the paper:")
    for departure in merged_departures(experiments):
        typer.echo(f"- {departure.what}: {departure.ours}. The paper: {departure.paper}.")
