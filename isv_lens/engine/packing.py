"""Laying texts out as batches: a prefix tree in one row, or one padded row for each text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from isv_lens.core.interventions import Role
from isv_lens.engine.contrasts import n_common
from isv_lens.models.chat import Text

Marks = Sequence[Sequence[int]]  # a number for each token of each text


@dataclass(eq=False)
class Batch:
    """Texts as one list of tokens. In a tree, the tokens are in depth-first order."""

    texts: list[int]  # indices into all the texts
    n_rows: int
    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    roles: Int[Tensor, " token"]
    paths: list[list[int]]  # where each text's tokens are in the list
    answers: list[tuple[int, ...]]
    cache: dict[Any, Any] = field(default_factory=dict)  # what is derived from the layout, and can be made again

    def index(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.tokens.device)


def pack(
    texts: Sequence[Text],
    members: Sequence[int],
    tree: bool,
    budget: int,
    device: torch.device,
    marks: Marks | None = None,
    group: Callable[[int], Any] = lambda i: 0,
) -> list[Batch]:
    """`members` of `texts`, in batches of at most `budget` tokens. A longer text goes alone.

    In a `tree`, a batch is one row, and texts share the tokens of a common prefix. Otherwise each text has a row,
    padded on the right. Texts share a batch only where `group` gives their indices one value.
    """
    # A token's role and mark decide what is done to it. So texts share a token only where those agree too.
    keys = {i: _key(texts[i], marks[i] if marks else [0] * len(texts[i].tokens)) for i in members}
    order = sorted(members, key=keys.__getitem__ if tree else (lambda i: -len(keys[i])))
    parts = (list(part) for _, part in groupby(sorted(order, key=group), group))
    return [_lay_out(texts, some, keys, tree, device) for part in parts for some in _groups(part, keys, tree, budget)]


Key = list[tuple[int, int, int]]


def _key(text: Text, marks: Sequence[int]) -> Key:
    roles = [Role.PROMPT] * (len(text.prompt) - 1) + [Role.LAST] + [Role.GENERATED] * len(text.answer)
    return list(zip(text.tokens, map(int, roles), marks, strict=True))


def _shared(before: Key, key: Key, tree: bool) -> int:
    """In sorted order, a text's longest common prefix with any earlier text is that with the one before."""
    return n_common(before, key) if tree else 0


def _groups(order: list[int], keys: dict[int, Key], tree: bool, budget: int) -> Iterator[list[int]]:
    group: list[int] = []
    size = 0
    for i in order:
        if group:
            added = len(keys[i if tree else group[0]]) - _shared(keys[group[-1]], keys[i], tree)
            if size + added <= budget:
                group.append(i)
                size += added
                continue
            yield group
        group, size = [i], len(keys[i])
    if group:
        yield group


def _lay_out(texts: Sequence[Text], group: list[int], keys: dict[int, Key], tree: bool, device: torch.device) -> Batch:
    cells: list[tuple[int, int, int]] = []  # token, role, position
    paths: list[list[int]] = []
    before: Key = []
    for i in group:
        key = keys[i]
        shared = _shared(before, key, tree)
        own = range(len(cells), len(cells) + len(key) - shared)
        paths.append((paths[-1][:shared] if shared else []) + list(own))
        if not tree:  # attention is causal, so padding on the right needs no mask
            key = key + [(key[-1][0], int(Role.PAD), 0)] * (len(keys[group[0]]) - len(key))
        cells += [(*key[position][:2], position) for position in range(shared, len(key))]
        before = key
    tokens, roles, positions = torch.tensor(cells, device=device).T.contiguous()
    n_rows = 1 if tree else len(group)
    return Batch(group, n_rows, tokens, positions, roles, paths, [texts[i].answer for i in group])
