"""Steered passes in which each alpha has its own questions, and all of them share the batches."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.spoof.subsample import Members
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import Site
from isv_lens.engine import BatchRunner, Pass, measurements

Cells = Mapping[float, Members]  # the questions to steer on, at each alpha
# These bound the values in memory, however many alphas and questions there are.
_ALPHAS_AT_ONCE = 32
_TEXTS_AT_ONCE = 512


def read_cells(
    runner: BatchRunner, vectors: Vectors | Through, head: Site, readout: Readout, cells: Cells
) -> Iterator[tuple[float, Members, Float[np.ndarray, "member head"]]]:
    """The readout with `head` steered, in portions: an alpha, some of its questions, and their values."""
    whole = [alpha for alpha, members in cells.items() if len(members) == len(runner.texts)]
    for alphas in (whole[i : i + _ALPHAS_AT_ONCE] for i in range(0, len(whole), _ALPHAS_AT_ONCE)):
        values = runner.read(readout, [[vectors.intervention(head, alpha)] for alpha in alphas]).numpy()
        yield from ((alpha, np.arange(len(runner.texts)), part) for alpha, part in zip(alphas, values, strict=True))

    rest = [(alpha, member) for alpha, members in cells.items() if alpha not in whole for member in members.tolist()]
    for i in range(0, len(rest), _TEXTS_AT_ONCE):
        strengths, members = map(np.array, zip(*rest[i : i + _TEXTS_AT_ONCE], strict=True))
        values = _read_each(runner, vectors.intervention(head, 1), readout, strengths, members.tolist())
        for alpha in np.unique(strengths).tolist():
            yield alpha, members[strengths == alpha], values[strengths == alpha]


def _read_each(
    runner: BatchRunner,
    unit: Intervention,
    readout: Readout,
    alphas: Float[np.ndarray, " text"],
    members: Sequence[int],
) -> Float[np.ndarray, "text head"]:
    """Each question under its own multiple of `unit`."""
    assert unit.adds, "any other operator is steered on every question"

    def work(step: Pass) -> Float[Tensor, "1 text head"]:
        by_token = np.zeros(len(step.batch.tokens), np.float32)
        for text, path in zip(step.batch.texts, step.batch.paths, strict=True):
            by_token[path] = alphas[text]

        def steer(z: Float[Tensor, "1 token head width"]) -> Tensor:
            z = z.clone()
            z[0, :, unit.site.head] += torch.outer(
                torch.from_numpy(by_token).to(z.device), unit.tensor.to(z.device)
            ).to(z)
            return z

        output = step.run({unit.site.point: steer}, measurements.reads_for(step, readout))
        return measurements.values_of(step, readout, output)

    runner.use([unit.site.kind])
    # Texts may share a token only if they are steered alike.
    kinds = np.unique(alphas, return_inverse=True)[1].tolist()
    marks = [[kind] * len(runner.texts[i].tokens) for kind, i in zip(kinds, members, strict=True)]
    return runner.part(members, marks, unit.site.layer).gather(unit.site.layer, work)[0].numpy()
