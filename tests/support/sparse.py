"""Activations of two models that are sums of known features: some in both, and some in one alone."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F

from isv_lens.analyses.features import basis, statistics
from isv_lens.analyses.features.checkpoints import Checkpoint
from isv_lens.analyses.features.dictionary import Dictionary
from isv_lens.analyses.features.training import Training
from isv_lens.core.cache import Cache

CPU, CHUNK, HELD_OUT = torch.device("cpu"), 1000, 10**6


@dataclass
class World:
    width: int = 32
    n_shared: int = 40
    n_exclusive: int = 10  # in each model
    active: float = 3.0  # features on a token
    other_width: int | None = None  # if given, the other model has coordinates of its own
    noise: float = 0.02
    seed: int = 0

    @cached_property
    def kinds(self):
        return np.repeat(["shared", "model", "other"], [self.n_shared, self.n_exclusive, self.n_exclusive])

    @cached_property
    def directions(self):
        random = torch.Generator().manual_seed(self.seed)
        first = second = F.normalize(torch.randn(len(self.kinds), self.width, generator=random))
        if self.other_width:
            second = first @ torch.linalg.qr(torch.randn(self.other_width, self.width, generator=random)).Q.T
        return [
            d * torch.from_numpy(self.kinds != lacks)[:, None] for d, lacks in ((first, "other"), (second, "model"))
        ]

    def draw(self, n, chunk):
        """Frequencies span a factor of ten. The other model has another mean and scale."""
        random, size = torch.Generator().manual_seed(chunk + 1000 * self.seed + 1), len(self.kinds)
        chances = 10 ** (torch.arange(size) * 0.618 % 1)
        fires = torch.rand(n, size, generator=random) < chances * self.active / chances.sum()
        codes = fires * (0.5 + torch.rand(n, size, generator=random))
        first, second = (codes @ d + self.noise * torch.randn(n, d.shape[1], generator=random) for d in self.directions)
        return [first + 1, 1.5 * second - 2]

    def chunks(self, first):
        return (torch.cat(self.draw(CHUNK, chunk), 1) for chunk in count(first))

    def train(self, schedule, size, checkpoint=None, chunks=None):
        widths = self.width, self.other_width or self.width
        return Training(schedule, checkpoint or Checkpoint(Cache()), CPU, False).run(
            chunks or self.chunks,
            lambda rows: Dictionary.start(rows, widths, size, schedule.k, schedule.seed, tied=not self.other_width),
        )

    def score(self, dictionary, n=8000):
        """The share of exclusive features that are found, and of the claims that match none. A match has cosine 0.8."""
        held_out = self.draw(n, HELD_OUT)
        found = statistics.measure(basis.joint(dictionary), held_out, statistics.share_coordinates(held_out))
        recovered, false = [], []
        for side, kind in enumerate(["model", "other"]):
            claimed = F.normalize(dictionary.decoders[side][np.flatnonzero(found.table["kind"] == kind)])
            matches = claimed @ self.directions[side][self.kinds == kind].T > 0.8
            recovered += matches.any(0).tolist()
            false += (~matches.any(1)).tolist()
        scores = {"recovered": np.mean(recovered or [np.nan]), "claimed": len(false), "false": np.mean(false or [0])}
        return scores | {"variance": min(found.variance_explained), "dead": (found.table["frequency"] == 0).mean()}
