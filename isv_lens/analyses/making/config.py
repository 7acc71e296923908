"""The settings of `data make`."""

from typing import Any

from isv_lens.analyses.helper_options import HelperOptions
from isv_lens.core.config import option
from isv_lens.data.splits import MIN_QUESTIONS, SPLITS

DEFAULT_ROWS, LEAST_ROWS = 120, len(SPLITS) * MIN_QUESTIONS


class MakeOptions(HelperOptions):
    rows: int | None = option(None, "How many questions to keep.", shown="120, or all of --questions", ge=LEAST_ROWS)
    questions: Any = option(None, "Your own, in any file of questions.", shown="the helper's", metavar="FILE")
    opposite: str = option("is plain and neutral", "Describes the speaker of the negative answers.")
    balance: bool = option(True, "Even out the two sides' length and last character.")
    tokens: int = option(48, "The longest answer of a local helper.", ge=1)
    seed: int = option(0, "Seeds the topics and the sampling.", ge=0)
    replace: bool = option(False, "Overwrite other rows, or another rubric, at --out.", flag="--replace")
    device: Any = option(None, "For a local helper: cpu, cuda, cuda:1, mps or auto.", "Helper", shown="a GPU")
    dtype: Any = option(None, "float32, bfloat16 or float16.", "Helper", shown="bfloat16 on a GPU")
    progress: bool = option(True, "Say what is about to run, and show the time left.")
