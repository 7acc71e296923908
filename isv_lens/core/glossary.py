"""Plain definitions, which a summary or a page gives where it first uses a term."""

import re
from collections.abc import Mapping

# Those that several analyses use. A result adds its own in `terms`.
TERMS = {
    "vector": "a direction in the model's activations that stands for the concept. Steering adds it as the model runs",
    "alpha": "the strength of steering, as a multiple of the vector. A negative alpha subtracts it",
    "AUC": "how well a number tells two groups apart, such as texts with and without the concept. "
    "0.5 is chance and 1 is perfect",
    "validation": "the questions on which settings are chosen. Test questions are others, kept for the final numbers",
    "spoof score": "how much more of the concept later attention heads read as a vector is added. "
    "Below 0, they read less",
    "inverted": "the vector detects the concept, but adding it moves the model away from it, unlike a regular one",
    "text score": "how much a generated answer resembles the concept's positive examples, from 0 to 1",
    "likelihood score": "how far the model prefers the given answers with the concept to those without it",
    "bundle": "a saved steering, ready to apply to the model",
    "degraded": "an answer that is garbled or repeats itself, or a strength that gives too many such answers",
    "capability": "the share of its right answers to an unrelated quiz that the model keeps when it is steered",
    "drift": "how far steering moves the model's predictions on unrelated prompts (KL divergence, in nats a token)",
}


class Glossary:
    """Defines each term once."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()

    def new_in(self, text: str, own: Mapping[str, str]) -> dict[str, str]:
        """The terms of `text` that are not defined yet, in the order of use, and then those that their meanings use."""
        places = {
            entry: match.start()
            for entry in {**TERMS, **own}.items()
            if entry not in self._given and (match := re.search(rf"(?i)\b{re.escape(entry[0])}[rs]?(?![\w-])", text))
        }
        self._given.update(places)
        terms = dict(sorted(places, key=places.__getitem__))
        return terms and terms | self.new_in(" ".join(terms.values()), own)
