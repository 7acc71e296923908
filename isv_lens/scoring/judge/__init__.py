"""The LLM judge (Sec. 5): it reads generated answers, scores the concept in each, and flags degraded ones."""

from isv_lens.scoring.judge.rubric import Rubric, load_rubric
from isv_lens.scoring.judge.scorer import Judge
from isv_lens.scoring.remote.errors import CallLimitError, EndpointError

JudgeError = EndpointError

__all__ = ["CallLimitError", "Judge", "JudgeError", "Rubric", "load_rubric"]
