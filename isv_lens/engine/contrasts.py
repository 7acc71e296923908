"""What is patched, as frozen data: two runs that differ, the tokens to restore, and the metric's answers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from isv_lens.core.sites import Site
from isv_lens.models.chat import Text

Tokens = tuple[int, ...]


class Span(NamedTuple):
    """One token, counted from the prompt's end, where -1 is the last. `onward` adds all later ones, answers too."""

    start: int
    onward: bool = False


class Patch(NamedTuple):
    site: Site
    span: int  # an index into each contrast's spans


class Noise(NamedTuple):
    """Gaussian noise on the embeddings of the tokens from `start` to `stop`."""

    start: int
    stop: int
    scale: float  # in standard deviations of each embedding's own entries
    seed: tuple[int, ...]

    def draw(self, width: int) -> Float[np.ndarray, "token width"]:
        return self.scale * np.random.default_rng(self.seed).standard_normal((self.stop - self.start, width))


class Target(NamedTuple):
    """One term of the metric: `weight` times the log-probability of `token`, predicted at `position`."""

    position: int
    token: int
    weight: float


@dataclass(frozen=True)
class Contrast:
    """A clean and a corrupted prompt, aligned at their ends.

    The metric of either is the weighted sum of the answers' mean token log-probabilities.
    """

    clean: Tokens
    corrupted: Tokens
    answers: tuple[tuple[Tokens, float], ...]
    noise: Noise | None = None
    spans: tuple[Span, ...] = ()

    @property
    def shift(self) -> int:
        """From a token of the corrupted run to its counterpart in the clean run."""
        return len(self.clean) - len(self.corrupted)

    @cached_property
    def first_change(self) -> int:
        return self.noise.start if self.noise else n_common(self.clean, self.corrupted)

    @cached_property
    def ending(self) -> int:
        """How many of the prompt's tokens follow the last change."""
        if self.noise:
            return len(self.clean) - self.noise.stop
        return n_common(self.clean[self.first_change :][::-1], self.corrupted[self.first_change :][::-1])

    @cached_property
    def parting(self) -> int:
        """Before this token of the corrupted run, a patch would write what is already there."""
        return min(self.first_change, len(self.corrupted) - 1) if self.shift else self.first_change

    def restored(self, span: int, length: int) -> range:
        """The tokens that a span changes, in a corrupted text of `length` tokens."""
        start, onward = self.spans[span]
        start += len(self.corrupted)
        return range(max(start, self.parting), length if onward else start + 1)

    def texts(self) -> dict[Text, list[Target]]:
        """The corrupted texts to run. An answer's last token is only predicted, so one text can serve several."""
        found: dict[Text, list[Target]] = {}
        for answer, weight in self.answers:
            found.setdefault(Text(self.corrupted, answer[:-1]), []).extend(
                Target(len(self.corrupted) - 1 + i, token, weight / len(answer)) for i, token in enumerate(answer)
            )
        return found


def n_common(*texts: Sequence[Hashable]) -> int:
    """How many tokens all the texts begin with."""
    columns = enumerate(zip(*texts, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, texts)))
