"""Whether a score keeps its sign when the vectors are fitted again, on resampled train rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.analyses.spoof.quadrature import Weights
from isv_lens.analyses.spoof.score import representation_response, spoof_score
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import Site, grid_index
from isv_lens.engine import BatchRunner

Grids = Float[Tensor, "fit layer site width"]


def sign_stability(spoof: float, rough: Float[np.ndarray, " fit"]) -> float:
    """The share of refits in which a score keeps its sign. `rough` starts with the fit itself.

    A refit is taken to move the score as far as it moves the rough one, which is the gradient or a few questions'
    score. Comparing the rough scores' own signs would blame the refits wherever they and the score disagree.
    """
    refitted = spoof + rough[1:] - rough[0]
    defined = refitted[np.isfinite(refitted)]
    return float(np.mean(np.sign(defined) == np.sign(spoof))) if len(defined) else np.nan


def needs_steering(spoof: float, gradients: Float[np.ndarray, " fit"]) -> bool:
    """Whether the gradient is too unlike the score to follow its refits, while some refit puts a sign in doubt."""
    alike = spoof * gradients[0] > 0 and abs(spoof) / 2 <= abs(gradients[0]) <= 2 * abs(spoof)
    return not alike and min(sign_stability(spoof, gradients), sign_stability(gradients[0], gradients)) < 1


def steered_refits(
    runner: BatchRunner, head: Site, weights: Weights, mu: Grids, read: Grids, baselines: Sequence[Baseline]
) -> Iterator[float]:
    """The score on the runner's questions under each fit, with that fit's own vectors, readers and deviations."""
    for steered, readers, baseline in zip(mu, read, baselines, strict=True):
        columns = baseline.after(head.layer)
        if not (downstream := baseline.heads[columns]):
            yield np.nan
            continue
        # An asymmetric set gives alpha 0 a weight too. With it they sum to zero, and the unsteered reading cancels.
        every = weights | {0.0: -total} if abs(total := sum(weights.values())) > 1e-12 else weights
        readout = Readout(downstream, directions=readers[grid_index(downstream)])
        vector = steered[head][: runner.lm.grid(head.kind).width(head)]
        values = runner.read(readout, [[Intervention(head, vector, alpha)] for alpha in every]).double().numpy()
        slope = np.einsum("a,aqh->h", list(every.values()), values) / len(runner.texts)
        yield float(spoof_score(representation_response(slope, baseline.deviation[columns])))
