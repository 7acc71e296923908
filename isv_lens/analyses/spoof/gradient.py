"""The spoof score in the limit of small alpha, for every head at once.

A head cannot affect its own or an earlier layer. So the slope of sum(<z, mu> / sd) over all downstream
heads, along one head's vector, is the sum of that head's Gammas: one backward pass gives all heads'.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.core.sites import Site, grid_index
from isv_lens.engine import BatchRunner


def gradient_scores(
    runner: BatchRunner,
    mu: Float[Tensor, "fit layer site width"],
    readers: Float[Tensor, "fit layer head d_head"],
    baselines: Sequence[Baseline],
    heads: Sequence[Site],
    advance: Callable[[int], object],
) -> Float[np.ndarray, "fit question head"]:
    """Their mean over the questions is each fit's score; NaN for a head with nothing downstream."""
    weights = torch.zeros_like(readers)
    for own, vectors, baseline in zip(weights, readers, baselines, strict=True):
        where = grid_index(baseline.heads)
        own[where] = vectors[where] / torch.from_numpy(baseline.deviation).float()[:, None]
    sums = np.zeros((len(mu), len(runner.texts), len(heads)))
    for members, slopes in runner.differentiate(weights, mu, min(heads).layer, heads[0].kind):
        sums[:, members] = slopes[:, :, *grid_index(heads)].cpu().numpy()
        advance(len(members))
    counts = [[len(baseline.heads[baseline.after(head.layer)]) or np.nan for head in heads] for baseline in baselines]
    return sums / np.array(counts)[:, None]


def sign_stability(spoof: float, gradients: Float[np.ndarray, " fit"]) -> float:
    """The share of refits in which a score keeps its sign. `gradients` starts with the fit itself.

    A refit is taken to move the score as far as it moves the gradient. Comparing the gradients' own signs
    would blame the refits wherever the small-alpha limit and the score disagree.
    """
    refitted = spoof + gradients[1:] - gradients[0]
    defined = refitted[np.isfinite(refitted)]
    return float(np.mean(np.sign(defined) == np.sign(spoof))) if len(defined) else np.nan
