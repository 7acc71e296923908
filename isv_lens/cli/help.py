"""`--help` as two plain columns, grouped by job. Typer's own tables leave 20 of 80 columns for the text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

_JOBS = {
    "Prepare a concept": ("data",),
    "Find inverted heads": ("spoof", "mine", "fit"),
    "Explain": ("explain", "localize"),
    "Steer": ("compare", "generate", "iti", "layers", "bundle"),
    "Share": ("report", "export"),
    "Compare two models": ("diff", "features", "behaviours"),
    "Check and reproduce": ("check", "reproduce", "sample-size"),
}
_LAST_PANELS = ("Model", "Concept", "Heads", "Damage", "Judge", "Workers", "Output")  # a command's own come first
_WIDEST_TERM = 22


class App(typer.Typer):
    def __init__(self, help: str, epilog: str | None = None) -> None:
        plain: dict[str, Any] = {"rich_markup_mode": None, "add_completion": False, "pretty_exceptions_enable": False}
        super().__init__(help=help, epilog=epilog, cls=_Group, no_args_is_help=True, **plain)

    def command(self, name: str | None = None, **options: Any) -> Any:
        return super().command(name, cls=_Command, **options)


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, _parameters(self, ctx), ("Arguments", "Options"), _LAST_PANELS)


class _Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        jobs = {name: job for job, names in _JOBS.items() for name in names if ctx.parent is None}
        names = [*(name for name in jobs if name in self.commands), *(n for n in self.commands if n not in jobs)]
        rows = [(jobs.get(name, "Commands"), name, (self.commands[name].help or "").split("\n\n")[0]) for name in names]
        _write_sections(formatter, [*rows, *_parameters(self, ctx)], (), ("Options",))


def _parameters(command: Any, ctx: Any) -> Iterable[tuple[str, str, str]]:
    for parameter in command.get_params(ctx):
        if record := parameter.get_help_record(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            term, text = record
            yield parameter.rich_help_panel or usual, term, text


def _write_sections(
    formatter: Any, rows: Iterable[tuple[str, str, str]], first: Sequence[str], last: Sequence[str]
) -> None:
    """`rows` are a section, a term and its text. Every section has the same columns."""
    sections = defaultdict[str, list[tuple[str, str]]](list)
    for section, term, text in rows:
        leads = term.startswith(f"--{section.lower()} ")  # --model, under Model
        sections[section].insert(0 if leads else len(sections[section]), (term, text))
    width = min(_WIDEST_TERM, max(len(term) for terms in sections.values() for term, _ in terms))
    for section in (*first, *(name for name in sections if name not in (*first, *last)), *last):
        if section in sections:
            with formatter.section(section):
                formatter.write_dl([(term.ljust(width), text) for term, text in sections[section]], width)
