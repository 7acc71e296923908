"""A split's examples, tokenized, and their activations at every site of one kind."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.core.errors import DataError
from isv_lens.core.interventions import Readout
from isv_lens.core.provenance import Provenance
from isv_lens.core.sites import Kind, Site
from isv_lens.data import Example, Row, examples
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat, Text


@dataclass(frozen=True, eq=False)
class Activations:
    examples: Sequence[Example]
    texts: Sequence[Text]
    lm: ModelAdapter
    source: Provenance
    batch_tokens: int | None

    @classmethod
    def of(cls, lm: ModelAdapter, rows: Sequence[Row], source: Provenance, batch_tokens: int | None) -> "Activations":
        chat, shown = Chat(lm, source.template_args), examples(rows, source.setting)
        if isinstance(source.read, str):
            return cls(shown, [chat.encode(e.prompt, e.answer) for e in shown], lm, source, batch_tokens)
        # An index counts from where the model would go on, so a labelled prompt gets the template's closing tokens.
        texts = [chat.encode(e.prompt, e.answer or None) for e in shown]
        if (shortest := min(len(text.tokens) for text in texts)) < -source.read:
            raise DataError(f"read is {source.read}, but the shortest text has only {shortest} tokens.")
        return cls(shown, texts, lm, source, batch_tokens)

    @cached_property
    def positive(self) -> Bool[np.ndarray, " example"]:
        return np.array([example.positive for example in self.examples])

    @cached_property
    def pairs(self) -> Int[np.ndarray, "2 pair"]:
        """Each positive example with each negative one of its row, as indices into the two sides."""
        by_row: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, members in enumerate((self.positive, ~self.positive)):
            for index, example in enumerate(compress(self.examples, members)):
                by_row[example.row][side].append(index)
        if not (pairs := [pair for sides in by_row.values() for pair in product(*sides)]):
            raise DataError("The estimator takes `pairs`, but no train row has both a positive and a negative answer.")
        return np.array(pairs).T

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return self.lm.grid(self.source.site).all_heads()

    def stream(self) -> Iterator[tuple[list[int], Float[Tensor, "example site width"]]]:
        return ((members, z) for members, (z,) in self.streams([self.source.site]))

    def streams(self, kinds: Sequence[Kind]) -> Iterator[tuple[list[int], list[Float[Tensor, "example site width"]]]]:
        """Every site of each of `kinds`, from one pass."""
        readouts = [Readout(self.lm.grid(kind).all_heads(), self.source.read) for kind in kinds]
        return BatchRunner(self.lm, self.texts, self.batch_tokens).streams(readouts)

    def sides(self) -> Iterator[tuple[Float[np.ndarray, "positive width"], Float[np.ndarray, "negative width"]]]:
        """Both sides of each site in turn. Unlike `stream`, this holds every example's activations on the host."""
        shape = self.lm.grid(self.source.site)
        z = torch.empty(len(self.texts), len(self.sites), shape.d_head)
        for members, part in self.stream():
            z[members] = part.cpu()
        by_site = (z.numpy()[:, i, : shape.width(site)] for i, site in enumerate(self.sites))
        return ((own[self.positive], own[~self.positive]) for own in by_site)
