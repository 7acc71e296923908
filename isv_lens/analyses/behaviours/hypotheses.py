"""From pairs of answers to hypotheses: the helper names a difference in each, and like phrases are grouped.

A small helper seldom names how two answers differ. So it is also asked about common traits, and rules count others.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.behaviours.counting import RULES, counted
from isv_lens.scoring import encoders
from isv_lens.scoring.helper import DATA, Pair, Speaker, Style, Written, with_examples
from isv_lens.scoring.helper.asking import SURE, log_odds

SIDES = ("model", "other")
ALIKE = 0.6  # the cosine from which two phrases say the same
TRAITS = (
    "is longer", "is more formal", "is more cheerful", "is more polite", "refuses to help",
    "is more hesitant", "is incoherent", "goes off topic", "talks about itself", "flatters the user",
)  # fmt: skip
_LEAST_LEAN = 1.5  # standard errors, from which a trait that a rule counts is worth a test
N_SCREENED = 6  # the pairs on which each trait is tried
_MOST_WORDS, _TOKENS = 12, 12
_TASK = f"In a few words, say how the style or stance of B differs from A. Ignore the topic. {DATA}"
_EXAMPLES = [
    (str(Pair("Water it?", "Once a month.", "Oh sure, drown it.")), "B is sarcastic"),
    (str(Pair("Is it hard?", "No, just boil it.", "1. Boil it. 2. Drain it.")), "B uses a numbered list"),
]


class Hypothesis(NamedTuple):
    text: str  # completes "This answer ..."
    side: str  # whose answers it should fit


def propose(helper: Speaker, pairs: Sequence[Pair], most: int, seed: int) -> list[Hypothesis]:
    """Traits take at most half of the places. The helper is never told whose answer is whose."""
    unlike = [pair for pair in pairs if pair.first != pair.second]
    traits = (_leaning(unlike) + _screened(helper, unlike[:N_SCREENED]))[: (most + 1) // 2]
    return list(dict.fromkeys(traits + _described(helper, unlike, most, seed)))[:most]


def _leaning(pairs: Sequence[Pair]) -> list[Hypothesis]:
    """The traits with a rule that lean to one side, the strongest first."""
    votes = {trait: counted(trait, pairs) for trait in RULES}
    leans = {trait: some.sum() / np.abs(some).sum() ** 0.5 for trait, some in votes.items() if some.any()}
    order = sorted(leans, key=lambda trait: -abs(leans[trait]))
    return [Hypothesis(trait, SIDES[int(leans[trait] < 0)]) for trait in order if abs(leans[trait]) >= _LEAST_LEAN]


def _screened(helper: Speaker, pairs: Sequence[Pair]) -> list[Hypothesis]:
    """The traits that lean to one side, the strongest first."""
    odds = log_odds(helper, [(trait, pair) for trait in TRAITS for pair in pairs], "Screening")
    leans = np.nansum(odds.reshape(len(TRAITS), len(pairs)), axis=1) / max(1, len(pairs))
    order = np.argsort(-np.abs(leans), kind="stable")
    return [Hypothesis(TRAITS[i], SIDES[int(leans[i] < 0)]) for i in order if abs(leans[i]) >= SURE / 2]


def _described(helper: Speaker, pairs: Sequence[Pair], most: int, seed: int) -> list[Hypothesis]:
    """Each pair is shown in both orders, so that each side is described."""
    shown = [(pair, side) for pair in pairs for side in (0, 1)]
    prompts = [with_examples(_TASK, _EXAMPLES, str(pair if side else pair.swapped)) for pair, side in shown]
    phrases = map(_phrase, helper.write(prompts, Style(_TOKENS, seed=seed), "Describing"))
    said = [(phrase, 1 - 2 * side) for phrase, (_, side) in zip(phrases, shown, strict=True) if phrase]
    if not said:
        return []
    texts, votes = zip(*said, strict=True)
    return leading(texts, np.array(votes), encoders.embed(texts), most)


def leading(
    texts: Sequence[str], votes: Float[np.ndarray, " phrase"], embedded: Float[np.ndarray, "phrase width"], most: int
) -> list[Hypothesis]:
    """The groups that lean most to one side, each by its most central phrase. A vote is 1 for the first side, or -1."""
    cosines, free, found = embedded @ embedded.T, np.ones(len(texts), bool), list[Hypothesis]()
    while len(found) < most and free.any():
        members = (cosines >= ALIKE) & free & free[:, None]
        leans = members @ votes
        best = np.abs(leans).argmax()
        if leans[best] == 0:
            break
        own = np.flatnonzero(members[best] & (votes * leans[best] > 0))
        central = own[cosines[np.ix_(own, own)].sum(1).argmax()]
        found.append(Hypothesis(texts[central], SIDES[int(leans[best] < 0)]))
        free &= ~members[best]
    return found


def _phrase(written: Written | None) -> str:
    """Empty unless the reply has the form that was asked for."""
    if written is None or not written.text.startswith("B "):
        return ""
    clause, *rest = re.split(r"[.,;:]| (?:while|whereas|than|unlike|but) ", written.text[2:])
    is_whole = (rest or not written.cut) and len(clause.split()) <= _MOST_WORDS
    return clause.strip() if is_whole and clause.isprintable() and "<" not in clause else ""
