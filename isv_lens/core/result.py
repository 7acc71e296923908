"""What every analysis returns. A result stores itself, and describes itself to the terminal, notebook and report."""

import dataclasses
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args, get_type_hints

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from isv_lens.core import storage
from isv_lens.core.display import Samples, Table
from isv_lens.core.glossary import Glossary
from isv_lens.core.notebook import card
from isv_lens.core.registry import register
from isv_lens.core.sites import Site

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

RESULTS: dict[str, type["Result"]] = {}


class Result:
    """Subclass it as a frozen dataclass. Only `name` and `to_frame` are required.

    Its fields may be data frames, arrays, records, plain values, and other results or bundles.
    """

    name: ClassVar[str]  # of its files in a run's folder
    kind: ClassVar[str] = ""  # what a stored file says that it holds; by default its name
    title: ClassVar[str] = ""  # of its section in the report; by default its name
    about: ClassVar[str] = ""  # a few sentences under that title
    background: ClassVar[bool] = False  # others build on it, so its sites are listed only where no other lists any
    leads: ClassVar[bool] = False  # its findings and figures open the report
    terms: ClassVar[Mapping[str, str]] = {}  # its own words and their meanings, shown where they are first used

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register(RESULTS, cls)

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def csv_files(self) -> dict[str, pd.DataFrame]:
        """What a run writes, by the file's name without `.csv`."""
        return {self.name: self.to_frame()}

    def bundle_files(self) -> dict[str, Any]:
        """The bundles that a run writes into `bundles/`."""
        return {}

    def tables(self) -> list[Table]:
        """What is shown."""
        return [Table.of(self.to_frame())]

    def findings(self) -> Iterable[Iterable[str]]:
        """Paragraphs, as sentences of which the first is the headline."""
        return []

    def figures(self) -> dict[str, "Figure"]:
        """By the name of the file that each is saved as. One whose name ends in `-map` shows layers by heads."""
        return {}

    def site_details(self, site: Site) -> dict[str, "Figure | str"]:
        """Figures, and notes, for the report to show when that site is chosen."""
        return {}

    def generations(self) -> Iterable[Samples]:
        return []

    def in_run(self, record: Mapping[str, Any]) -> Self:
        """As the report of a run with that record shows it."""
        return self

    def summary(self) -> str:
        """The tables, the findings and the terms that those use, as the command prints them."""
        paragraphs, terms = self._prose()
        fill = textwrap.TextWrapper(100, break_on_hyphens=False).fill
        defined = "\n".join(fill(f"{term}: {meaning}.") for term, meaning in terms.items())
        return "\n\n".join(filter(None, [*map(str, self.tables()), *map(fill, paragraphs), defined]))

    def _repr_html_(self) -> str:
        paragraphs, terms = self._prose()
        cards = [
            card(table.title or repr(self), pd.DataFrame(table.rows, columns=table.header)) for table in self.tables()
        ]
        defined = card("Terms", pd.DataFrame(list(terms.items()), columns=["term", "meaning"])) if terms else ""
        return "".join([*cards, *map(card, paragraphs), defined])

    def _prose(self) -> tuple[list[str], dict[str, str]]:
        paragraphs = [" ".join(sentences) for sentences in self.findings()]
        return paragraphs, Glossary().new_in(" ".join(paragraphs), self.terms)

    def save(self, path: storage.PathLike) -> Path:
        """Write one `.safetensors` file."""
        return storage.save(path, self.kind or self.name, *self.to_stored())

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """What `save` wrote. The suffix may be left out."""
        stored = storage.load(path, cls.kind or cls.name)
        with storage.reading(Path(path)):
            return cls.from_stored(*stored)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A record for JSON, and arrays. A frame's numbers are arrays, so that they come back exactly."""
        record: dict[str, Any] = {"tables": {}}
        arrays: dict[str, np.ndarray] = {}
        for name, hint in self._field_types().items():
            value = getattr(self, name)
            if isinstance(value, pd.DataFrame):
                value = flat(value)
                numeric = {column for column in value if pd.api.types.is_numeric_dtype(value[column])}
                record["tables"][name] = {c: None if c in numeric else value[c].tolist() for c in value}
                arrays |= {f"{name}/{column}": value[column].to_numpy() for column in numeric}
            elif isinstance(value, np.ndarray):
                arrays[name] = value
            elif value is None:
                record[name] = None
            elif parts_type := _type_of_parts(hint):
                record[name] = {}
                for key, part in ({name: value} if parts_type is hint else value).items():
                    record[name][key], inner = part.to_stored()
                    arrays |= {f"{key}/{inner_key}": array for inner_key, array in inner.items()}
            else:
                record[name] = TypeAdapter(hint).dump_python(value)
        return record, arrays

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> Self:
        values: dict[str, Any] = {}
        for name, hint in cls._field_types().items():
            if (layout := record["tables"].get(name)) is not None:
                columns = {
                    column: arrays[f"{name}/{column}"] if text is None else text for column, text in layout.items()
                }
                values[name] = pd.DataFrame(columns)
            elif record.get(name) is None:
                values[name] = arrays.get(name)
            elif parts_type := _type_of_parts(hint):
                parts = {
                    key: parts_type.from_stored(part, {k.removeprefix(f"{key}/"): array for k, array in arrays.items()})
                    for key, part in record[name].items()
                }
                values[name] = parts[name] if parts_type is hint else parts
            else:
                values[name] = TypeAdapter(hint).validate_python(record[name])
        return cls(**values)

    @classmethod
    def _field_types(cls) -> dict[str, Any]:
        hints = get_type_hints(cls)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}  # type: ignore[arg-type]


class StoredTable(Result):
    """All that can be shown of a result without its class."""

    def __init__(self, name: str, table: pd.DataFrame) -> None:
        vars(self).update(name=name, to_frame=table.copy)


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """As it is stored: an index that holds labels becomes columns, and columns are named by text."""
    labelled = any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)
    return frame.reset_index(drop=not labelled or frame.empty).rename(columns=str)


def _type_of_parts(hint: Any) -> Any:
    """For a field that holds a result or a bundle, or a dict of them: that class."""
    return next((kind for kind in (hint, *get_args(hint)) if hasattr(kind, "from_stored")), None)
