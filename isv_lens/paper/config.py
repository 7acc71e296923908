"""What to reproduce: the options, and the presets that fill them in."""

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from isv_lens.analyses.options import JudgeOptions, Method, Thresholds
from isv_lens.core.config import Integers, Numbers, UserPath, option
from isv_lens.run.options import DeviceOptions, WorkerOptions


def _names(given: Any) -> list[str]:
    names = [str(item).strip() for item in (given.split(",") if isinstance(given, str) else given)]
    if not names or not all(names):
        raise ValueError("takes names between commas")
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_design = partial(option, None, panel="Experiments", shown="the preset's")
_SMALL: dict[str, Any] = {
    "models": "smollm2-135m",
    "concepts": "optimism",
    "mining_scorer": "likelihood",
    "iti_scorer": "likelihood",
    "top_k": 12,
    "max_questions": 16,
    "mining_alphas": "-6,-4,-2,2,4,6",
    "ks": "8,16",
    "iti_alphas": "1,2",
    "method": "fast",
}


class ReproduceOptions(DeviceOptions, Thresholds, JudgeOptions, WorkerOptions):
    """What is still None after the preset has filled it in is as in the paper."""

    preset: Literal["paper", "small"] = option(
        "paper", "paper: needs a GPU and a judge. small: minutes on a CPU, with no key."
    )
    models: Names | None = _design("Aliases, hub ids or folders, between commas.")
    concepts: Names | None = _design("Names or files, between commas.")
    experiments: Names | None = _design(
        "Any of mining (Fig. 2, 4 and 5), iti (Tables 1 and 4) and examples (Fig. 2, open-ended)."
    )
    mining_scorer: Literal["choice", "likelihood"] | None = _design(
        "likelihood: for a model that cannot pick a letter."
    )
    iti_scorer: Literal["judge", "likelihood"] | None = _design("likelihood: needs no key.")
    top_k: int | None = _design("Mine at most this many heads.", ge=1)
    max_questions: int | None = _design("The most questions of validation, and of test.", ge=1)
    mining_alphas: Numbers | None = _design("Strengths of both signs, as in -8,-4,4,8.")
    race: bool = option(False, "Race mining's heads, as mine does. The paper measures every point.", "Experiments")
    ks: Integers | None = _design("ITI's numbers of heads, as in 16,32.")
    iti_alphas: Numbers | None = _design("ITI's strengths, as in 0.5,1.")
    method: Method | None = _design("For the spoof scores that ITI-RRF flips by.")
    seed: int = option(0, "Seeds the splits and all resampling.", ge=0)
    out: UserPath | None = option(None, "The folder of all runs.", shown="runs/reproduce-<preset>")

    def with_preset(self) -> Self:
        return type(self)(**(_SMALL if self.preset == "small" else {}) | self.changed(type(self)))
