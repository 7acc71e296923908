"""Scorers: how much a steered model shows the concept, and whether it is degraded."""

from typing import Literal

from isv_lens.core.errors import InputError
from isv_lens.scoring.choice import Choice
from isv_lens.scoring.function import FunctionScorer, ScoreFunction
from isv_lens.scoring.likelihood import Likelihood
from isv_lens.scoring.protocol import Measure, Outcome, Scorer, Task

ScorerLike = Literal["likelihood", "choice"] | Scorer | ScoreFunction


def as_scorer(scorer: ScorerLike) -> Scorer:
    if hasattr(scorer, "prepare") and (isinstance(scorer, type) or not isinstance(scorer, Scorer)):
        raise InputError("A scorer of your own is an instance, with settings, scale, reads_text and prepare.")
    if isinstance(scorer, Scorer):
        return scorer
    if callable(scorer):
        return FunctionScorer(scorer)
    if scorer not in ("likelihood", "choice"):
        raise InputError(f"scorer must be 'likelihood', 'choice', a Judge or a function; got {scorer!r}.")
    return Likelihood() if scorer == "likelihood" else Choice()


__all__ = ["Measure", "Outcome", "Scorer", "ScorerLike", "Task", "as_scorer"]
