"""Our own flips. ITI-RRF gives a head one sign for all goals and strengths; here each gets its own, or is left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from isv_lens.analyses.spoof.head_response import HeadResponse, sure_sign
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.hooks import Bundle, iti

Rule = Literal["response", "behaviour", "both"]
ALPHAS = (-2.0, 0.0, 2.0)  # at which the response is measured


def rules_for(scores: Sequence[HeadResponse] | SpoofScores) -> tuple[Rule, ...]:
    return get_args(Rule) if any(np.isfinite(head.behaviour) for head in scores) else ("response",)


def response_at(head: HeadResponse, alpha: float) -> float:
    """The mean kappa: a parabola from the slope at 0 to the measured point on that side, and a line beyond it."""
    if head.curves is None:
        return 0.0
    row = -1 if alpha > 0 else 0
    secant = head.curves.kappa[row].mean() / head.curves.alphas[row]
    reach = min(1.0, alpha / head.curves.alphas[row])
    return float(alpha * (reach * secant + (1 - reach) * head.near_zero))


def flip(head: HeadResponse, alpha: float, rule: Rule) -> int:
    """The factor on `alpha` that moves the concept in its direction: 1, -1, or 0 if neither is known to."""
    gains = {factor: np.sign(alpha) * response_at(head, factor * alpha) for factor in (0, 1, -1)}
    by_response = max(gains, key=gains.__getitem__)
    by_behaviour = sure_sign(head.behaviour_low, head.behaviour_high)
    return {"response": by_response, "behaviour": by_behaviour, "both": by_response * (by_response == by_behaviour)}[
        rule
    ]


def iti_adaptive(vectors: Vectors, scores: SpoofScores, rule: Rule, k: int, alpha: float) -> Bundle:
    """It is empty if no head is of use."""
    (part,) = iti(vectors, k, alpha).only_steering("be flipped")
    factors = ((item, flip(scores[item.site], alpha, rule)) for item in part.interventions)
    items = tuple(replace(item, coefficient=factor * alpha) for item, factor in factors if factor)
    settings = part.settings | {"method": "iti-adaptive", "flips": rule}
    return Bundle([replace(part, interventions=items, settings=settings)] * bool(items))
