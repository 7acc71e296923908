"""Rubrics: what the judge is asked about an answer, and what each score means."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from isv_lens.core.errors import InputError, first_line
from isv_lens.core.storage import PathLike

BUILT_IN = {file.stem: file for file in sorted(Path(__file__).with_name("rubrics").glob("*.toml"))}


@dataclass(frozen=True)
class Rubric:
    """The highest of the `levels` is the most of the concept, as in the rows' positive answers."""

    question: str
    levels: Mapping[int, str]
    references: bool = False  # whether the judge also sees each row's positive and negative answers

    def __post_init__(self) -> None:
        scores = list(self.levels) if isinstance(self.levels, Mapping) else []
        if len(scores) < 2 or any(type(s) is not int for s in scores) or max(scores) - min(scores) >= len(scores):
            raise InputError("A rubric's levels must be two or more consecutive whole numbers, such as 1 to 4.")
        if not all(isinstance(text, str) and text.strip() for text in (self.question, *self.levels.values())):
            raise InputError("A rubric's question, and each of its levels, must be some text.")
        if not isinstance(self.references, bool):
            raise InputError("A rubric's references must be true or false.")
        object.__setattr__(self, "levels", dict(sorted(self.levels.items())))

    @property
    def scale(self) -> tuple[int, int]:
        return min(self.levels), max(self.levels)


def load_rubric(source: Rubric | PathLike) -> Rubric:
    """A named concept's rubric, or the one in a TOML file."""
    if isinstance(source, Rubric):
        return source
    file = BUILT_IN.get(str(source).lower()) or Path(str(source)).expanduser()
    try:
        fields = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if not isinstance(fields.get("levels"), dict) or fields.keys() - {"references"} != {"question", "levels"}:
            raise InputError("It takes question, [levels] and optionally references, and nothing else.")
        fields["levels"] = {int(score): text for score, text in fields["levels"].items()}
        return Rubric(**fields)
    except OSError:
        raise InputError(
            f"The rubric {str(source)[:80]!r} is neither a readable file nor one of {', '.join(BUILT_IN)}."
        ) from None
    except ValueError as error:
        raise InputError(f"{file} is not a rubric in TOML: {first_line(error)}") from None
