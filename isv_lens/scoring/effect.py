"""What a bundle was measured to do. It travels in a chosen bundle's settings, and stands on an export's card."""

from collections.abc import Mapping, Sequence
from typing import Any

from isv_lens.core.provenance import Record

_N_SAMPLES = 3


class Reading(Record):
    """One steering's mean score on test rows."""

    score: float
    ci_low: float
    ci_high: float
    degraded: float  # the share of generated answers that loop or are garbled


class Sample(Record):
    question: str
    unsteered: str
    steered: str


class Effect(Record):
    fingerprint: str  # of the model that it was measured on
    drift: float  # KL on unrelated prompts, in nats a token
    capability: float | None = None  # the share of right answers to unrelated questions that survive
    limits: str | None = None  # whether a search's choice kept to its limits on damage, on test
    goal: str | None = None  # of that search
    lead: tuple[float, float, float] | None = None  # towards it, paired by question, with the 95% interval
    n_parts: int = 1  # of the bundle. Each holds this record, which is true only of them all
    # The rest needs a concept's rows.
    concept: str | None = None
    scorer: str | None = None
    n_questions: int = 0
    unsteered: Reading | None = None
    steered: Reading | None = None
    samples: tuple[Sample, ...] = ()


def first_samples(unsteered: Sequence[Mapping[str, Any]], steered: Sequence[Mapping[str, Any]]) -> tuple[Sample, ...]:
    """The first, so that nobody picked them."""
    pairs = zip(unsteered[:_N_SAMPLES], steered, strict=False)
    return tuple(Sample(question=a["question"], unsteered=a["answer"], steered=b["answer"]) for a, b in pairs)
