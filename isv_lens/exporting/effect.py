"""The effect that stands on the card: a search's own, or one that is measured now."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isv_lens.core import stats
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, SlowRouteWarning
from isv_lens.core.provenance import Provenance
from isv_lens.data import Concept, Row, load_concept
from isv_lens.data.concept import is_known
from isv_lens.data.quiz import quiz_halves
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Hook, Steer
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Likelihood, Outcome, Task
from isv_lens.scoring.damage import Damage
from isv_lens.scoring.drift import drift
from isv_lens.scoring.effect import Effect, Reading, first_samples
from isv_lens.scoring.evaluator import Evaluator

N_QUESTIONS, N_GENERATED = 64, 12


def recorded_effect(bundle: Bundle, lm: ModelAdapter) -> Effect | None:
    """What the search measured, unless the bundle has since been scaled, added to, split or moved to another model."""
    records = [part.settings.get("effect") if isinstance(part, Steer) else None for part in bundle.parts]
    if not records[0] or len(set(map(digest, records))) > 1:
        return None
    effect = Effect(**records[0])
    return None if effect.n_parts != len(records) or bundle.model.differences(lm.info) else effect


def own_concept(provenance: Provenance) -> Concept | None:
    """The named concept that the vectors were fitted on. A user's file may share its name, but not its hash."""
    if is_known(provenance.concept):
        with suppress(DataError):  # it cannot be downloaded now; the card then says what was not measured
            concept = load_concept(provenance.concept, seed=provenance.seed)
            return concept if concept.digest == provenance.data_hash else None
    return None


def check_concept(concept: Concept) -> None:
    if not concept.test:
        raise DataError("The concept has no test rows, and the card's effect is measured on them: give --test.")
    if not _can_score(concept):
        raise DataError("The card's effect is a likelihood score, which needs both answers to every test question.")


def measure_effect(
    lm: ModelAdapter, bundle: Bundle, concept: Concept | None, batch_tokens: int | None, further: Sequence[Hook] = ()
) -> Effect:
    """Drift and capability, and with a concept the likelihood score and degraded answers on its test rows.

    `further` is what the export does beyond the bundle. Such hooks act on every pass, so they leave out drift and
    degraded answers, for which the unsteered model reads beside the steered.
    """
    rows: tuple[Row, ...] = concept.test[:N_QUESTIONS] if concept and _can_score(concept) else ()
    task, steering = Task(lm, rows, bundle.provenance, batch_tokens), bundle.interventions
    evaluator = Evaluator(task, Likelihood())
    damage = Damage(evaluator, rows, quiz_halves()[1])
    known = damage.known
    before = (evaluator.outcomes([()])[0], evaluator.texts([()], N_GENERATED)[0]) if rows else None
    quiet = warnings.catch_warnings(action="ignore" if further else None, category=SlowRouteWarning)
    with lm.model.hooks(fwd_hooks=list(further)), quiet:  # the hooks are ours, so the user can do nothing about them
        evaluator = Evaluator(task, Likelihood()) if further else evaluator  # the first has cached unhooked work
        capability = 1 - damage.lost([steering])[0].share if known else None
        after = (evaluator.outcomes([steering])[0], evaluator.texts([steering], N_GENERATED)[0]) if rows else None
    moved = math.nan if further else drift(task, [steering])[0]
    effect = Effect(fingerprint=lm.info.fingerprint, drift=moved, capability=capability)
    if not (concept and before and after):
        return effect

    def reading(outcome: Outcome, text: dict[str, Any]) -> Reading:
        score, low, high = stats.mean_interval(outcome.values, [row.stem for row in rows])
        return Reading(score=score, ci_low=low, ci_high=high, degraded=math.nan if further else text["share"])

    scored = {"concept": concept.name, "scorer": "likelihood", "n_questions": len(rows)}
    scored |= {"unsteered": reading(*before), "steered": reading(*after)}
    return effect.model_copy(update=scored | {"samples": first_samples(before[1]["samples"], after[1]["samples"])})


def _can_score(concept: Concept) -> bool:
    return bool(concept.test) and all(row.positive and row.negative for row in concept.test)
