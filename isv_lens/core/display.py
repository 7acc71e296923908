"""Tables and sentences as plain text, which the terminal, the notebook and the report all show."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from isv_lens.core.sites import site_of

if TYPE_CHECKING:
    import pandas as pd

_MOST_NAMED = 12


class Column(NamedTuple):
    name: str  # in the frame: what the column sorts by. Where that value is missing, the cell is a dash
    title: str
    layout: str | Callable[[Any], str] = ""  # over the row's fields, as in "{low:.2f} to {high:.2f}"
    meaning: str = ""

    def text(self, row: Any) -> str:
        value = getattr(row, self.name)
        if value is None or value != value:
            return "-"
        if callable(self.layout):
            return self.layout(row)
        return self.layout.format_map(row._asdict()) if self.layout else f"{value:{'.3g' * isinstance(value, float)}}"


def site_column(title: str) -> Column:
    return Column("layer", title, lambda row: str(site_of(row)))


class Excerpts(NamedTuple):
    """Texts as tokens, each marked with a strength from 0 to 1."""

    title: str
    note: str
    texts: Sequence[Sequence[tuple[str, float]]]


class Table(NamedTuple):
    frame: "pd.DataFrame"
    columns: Sequence[Column]
    title: str = ""
    note: str = ""
    per_site: bool = False  # it has one row for each site, so the report joins it with others like it
    excerpts: Sequence[Excerpts] = ()  # which the report shows below it

    @classmethod
    def of(cls, frame: "pd.DataFrame", title: str = "", note: str = "") -> "Table":
        """Every column of `frame`, under its own name."""
        columns = [Column(f"column{i}", str(name)) for i, name in enumerate(frame)]
        return cls(frame.set_axis([column.name for column in columns], axis=1), columns, title, note)

    @property
    def header(self) -> list[str]:
        return [column.title for column in self.columns]

    @property
    def rows(self) -> list[list[str]]:
        return [[column.text(row) for column in self.columns] for row in self.frame.itertuples()]

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.title, aligned(self.header, self.rows), self.note]))


class Samples(NamedTuple):
    """Several steerings' answers to the same questions."""

    title: str
    answers: dict[str, "pd.DataFrame"]  # by label, with the columns question, answer and degraded


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain aligned text, which reads the same in a terminal, a log and a pipe."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths, strict=True)).rstrip() for row in (header, *rows))


def printable(text: str) -> str:
    """A model's text, with anything that a terminal would obey shown as an escape."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def named(rows: "pd.DataFrame", before: str = "") -> str:
    """The sites of a table's first rows, or nothing if it has none."""
    names = [str(site_of(row)) for row in rows.itertuples()]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    return before * bool(names) + listed(names)


def share(n: int, total: int, noun: str, singular: str, plural: str) -> str:
    """As in "1 of 4 heads is"."""
    return f"{n} of {count(total, noun)} {singular if 1 in (n, total) else plural}"


def estimate(value: float, low: float, high: float, layout: str) -> str:
    return format(value, layout) + ("" if math.isnan(low) else f" (95% interval {low:{layout}} to {high:{layout}})")
