"""The options of `--scorer judge`. The key is none of them, since a command line is seen and logged."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from isv_lens.cli.options import panel_option
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.data import Concept
    from isv_lens.scoring.judge import Judge

_judge = functools.partial(panel_option, "Judge")


@dataclass(frozen=True)
class JudgeOptions:
    judge_model: Annotated[
        str | None, _judge("The model that grades. The paper's is gpt-4.1-mini.", show_default="gpt-5.4-mini")
    ] = None
    judge_url: Annotated[
        str | None,
        _judge("A compatible endpoint, with any key in ISV_LENS_JUDGE_KEY.", show_default="OpenAI, OPENAI_API_KEY"),
    ] = None
    rubric: Annotated[str | None, _judge("A named concept, or a TOML file.", show_default="the concept's")] = None
    max_calls: Annotated[
        int | None, _judge("Stop after this many calls, with all grades kept.", min=1, show_default="10000")
    ] = None
    judge_concurrency: Annotated[int | None, _judge("The most calls at once.", min=1, show_default="8")] = None
    judge_cache: Annotated[Path | None, _judge("The folder of grades.", show_default="in the user's cache")] = None
    judge_tokens: Annotated[
        int | None, _judge("The most tokens in a judged answer, thinking included.", min=1, show_default="128")
    ] = None

    @property
    def given(self) -> bool:
        return self != JudgeOptions()

    def build(self, concept: "Concept", log: Path | None) -> "Judge":
        from isv_lens.scoring.judge import Judge

        rubric = concept.known_as if self.rubric is None else self.rubric
        if rubric is None:
            raise InputError(f"The judge has no rubric for {concept.name!r}. Give --rubric a TOML file or a concept.")
        options: dict[str, Any] = {
            "model": self.judge_model,
            "base_url": self.judge_url,
            "max_calls": self.max_calls,
            "concurrency": self.judge_concurrency,
            "cache": self.judge_cache,
            "max_new_tokens": self.judge_tokens,
        }
        return Judge(rubric, log=log, **{name: value for name, value in options.items() if value is not None})
