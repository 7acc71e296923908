"""Scorers: how much a steered model shows the concept, and whether it is degraded."""

import inspect
from collections.abc import Callable
from typing import Any

from isv_lens.core.errors import InputError
from isv_lens.data import Concept
from isv_lens.scoring import answers, encoders
from isv_lens.scoring.choice import Choice
from isv_lens.scoring.function import FunctionScorer, ScoreFunction
from isv_lens.scoring.likelihood import Likelihood
from isv_lens.scoring.protocol import Measure, Outcome, Scorer, Task

ScorerLike = str | Scorer | ScoreFunction | Callable[[str, str], float]


def as_scorer(scorer: ScorerLike, concept: Concept | None = None) -> Scorer:
    """Only `text` needs the concept."""
    if hasattr(scorer, "prepare") and (isinstance(scorer, type) or not isinstance(scorer, Scorer)):
        raise InputError("A scorer of your own is an instance, with settings, scale, reads_text and prepare.")
    if isinstance(scorer, Scorer):
        return scorer
    if callable(scorer):
        function: Any = scorer
        return answers.calling(function) if _reads_answers(function) else FunctionScorer(function)
    match str(scorer).split(":", 1):
        case ["likelihood"]:
            return Likelihood()
        case ["choice"]:
            return Choice()
        case ["text"] if concept:
            return encoders.fit_probe(concept)
        case ["regex", pattern]:
            return answers.matching(pattern)
        case ["classifier", source]:
            return encoders.classifying(source)
    raise InputError(
        "scorer must be 'likelihood', 'choice', 'text', 'regex:PATTERN', 'classifier:MODEL:LABEL', a Judge or a "
        f"function; got {scorer!r}."
    )


def _reads_answers(function: Callable[..., Any]) -> bool:
    """It requires a question and an answer, and not a model, rows and a bundle."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional) == 2 and all(p.name != "bundle" for p in positional)


__all__ = ["Measure", "Outcome", "Scorer", "ScorerLike", "Task", "as_scorer"]
