"""What held-out activations say of each feature: whose it is, whether that is an artefact, and how much it explains.

delta = ((s_model - s_other) / max(s_model, s_other) + 1) / 2, for the feature's strength s in each model.
nu = beta_lacking / beta_having, with beta = sum_i f_i <u, y_i> / sum_i f_i^2 along the having model's decoder u.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from isv_lens.analyses.features.basis import Activations, Basis, Parts

EXCLUSIVE, SHARED = 0.4, 0.1  # delta's distance from a half: at least, and at most
MAX_NU_ERROR, MAX_NU_RECONSTRUCTION = 0.2, 0.5
MIN_FIRINGS = 10
_MIN_COSINE = 0.5
_CELLS = 1 << 24  # of the codes that are held at once


def share_coordinates(activations: Activations) -> bool:
    """Whether a direction means the same in both models, as after fine-tuning. A rotated copy has other coordinates."""
    if len(activations) < 2 or activations[0].shape != activations[1].shape:
        return False
    first, second = ((h - h.mean(0)).flatten() for h in activations[:2])
    return bool(F.cosine_similarity(first, second, dim=0) > _MIN_COSINE)


def without_features(basis: Basis, activations: Activations) -> list[Float[Tensor, "token width"]]:
    """The best guess at each model's activations that uses no feature. A fit is measured against it."""
    if basis.relative:
        return [activations[0], activations[0] + (activations[1] - activations[0]).mean(0)]
    return [h.mean(0).expand_as(h) for h in activations]


def in_slices(basis: Basis, activations: Activations) -> Iterator[tuple[Activations, Parts]]:
    """A few tokens at a time, on the dictionary's device."""
    decoder = basis.decoders[0]
    for some in zip(*(h.split(max(1, _CELLS // len(decoder))) for h in activations), strict=True):
        moved = [h.to(decoder.device) for h in some]
        yield moved, basis.split(moved)


@dataclass(frozen=True, eq=False)
class Statistics:
    table: pd.DataFrame  # a row for each feature, in their own order
    common: Bool[np.ndarray, " feature"]  # it fires often enough to be judged
    directions: list[Float[Tensor, "feature width"]]  # what a feature adds to each model, on average where it fires
    variance_explained: list[float]
    active: list[float]  # features on a token, on average


def measure(basis: Basis, activations: Activations, aligned: bool) -> Statistics:
    """`aligned` is what `share_coordinates` says."""
    sides, n = range(len(basis.decoders)), len(activations[0])
    sums = _sums(basis, activations, aligned)
    decoders = [decoder.cpu() for decoder in basis.decoders]
    spreads = [_spread(activations[side]) for side in sides]
    energies = [sums["ff", side, side] * decoders[side].square().sum(1) for side in sides]
    shares = [energy / (n * spread**2) for energy, spread in zip(energies, spreads, strict=True)]
    table = pd.DataFrame({"feature": range(len(decoders[0])), "kind": "model", "frequency": sums["fires"].numpy() / n})
    if len(sides) == 2:
        table = table.assign(**_kinds(basis, sums, shares))
    common = sums["fires"].numpy() >= MIN_FIRINGS
    table.loc[~common, "kind"] = "unclear"
    table["share"] = (_share_of_difference(sums, decoders, activations) if aligned else _largest(shares)).numpy()
    guesses = without_features(basis, activations)
    totals = [(activations[side] - guesses[side]).double().square().sum() for side in sides]
    return Statistics(
        table.assign(**basis.columns),
        common,
        [(sums["f", side] / sums["fires"].clamp(min=1)).float()[:, None] * decoders[side] for side in sides],
        [float(1 - sums["error", side] / totals[side]) for side in sides],
        [float(sums["active", side] / n) for side in sides],
    )


def _spread(h: Float[Tensor, "token width"]) -> float:
    """The root mean square distance from the mean. In these units the strengths in two models can be compared."""
    return float(h.var(0, correction=0).sum().sqrt())


def _largest(values: list[Tensor]) -> Tensor:
    return torch.stack(values).amax(0)


def _sums(basis: Basis, activations: Activations, aligned: bool) -> dict[Any, Tensor]:
    """Over all tokens, in one pass. Most have a value for each feature."""
    decoders, sides = basis.decoders, range(len(basis.decoders))
    means = [activations[side].mean(0).to(decoders[0].device) for side in sides]
    spreads = [_spread(activations[side]) for side in sides]
    units = _unit_directions(decoders, activations, aligned) if len(sides) == 2 and not basis.relative else {}
    sums: dict[Any, Any] = defaultdict(float)

    def add(key: Any, values: Tensor) -> None:
        sums[key] += values.sum(0).cpu().double()

    for some, (codes, rebuilt) in in_slices(basis, activations):
        add("fires", torch.stack([f != 0 for f in codes]).any(0))
        errors = [some[side] - rebuilt[side] for side in sides]
        for side, f in enumerate(codes):
            add(("f", side), f)
            add(("active", side), (f != 0).sum(1))
            add(("error", side), errors[side].square().sum(1))
            if basis.relative:
                add(("along", side), (some[side] - means[side]) @ decoders[1].T * codes[1])
            if aligned:
                add(("difference", side), (some[1] - means[1] - some[0] + means[0]) @ decoders[side].T * f)
        for having, side in product(sides, sides):
            both = codes[having] * codes[side]
            add(("ff", having, side), both)
            if (unit := units.get((having, side))) is not None:
                weights = codes[having] / spreads[side]
                own = both * (unit * decoders[side]).sum(1) / spreads[side]  # the error is that without this feature
                add(("beta error", having, side), errors[side] @ unit.T * weights + own)
                add(("beta reconstruction", having, side), (rebuilt[side] - means[side]) @ unit.T * weights)
    return sums


def _unit_directions(decoders: Any, activations: Activations, aligned: bool) -> dict[tuple[int, int], Tensor]:
    """Each model's decoders in each model's coordinates. If those differ, the best rotation carries them over."""
    carried = {(having, side): decoders[having] for having, side in product(range(2), repeat=2)}
    if not aligned:
        first, second = (h - h.mean(0) for h in activations[:2])
        left, _, right = torch.linalg.svd(first.T @ second, full_matrices=False)
        rotation = (left @ right).to(decoders[0].device)
        carried |= {(0, 1): decoders[0] @ rotation, (1, 0): decoders[1] @ rotation.T}
    return {key: F.normalize(directions) for key, directions in carried.items()}


def _kinds(basis: Basis, sums: dict[Any, Tensor], shares: list[Tensor]) -> dict[str, Any]:
    # A feature of the difference has no strength in either model, but how far each lies along it where it fires.
    strengths = [sums["along", side].abs() if basis.relative else shares[side].sqrt() for side in range(2)]
    delta = (((strengths[0] - strengths[1]) / _largest(strengths) + 1) / 2).numpy()
    exclusive, columns = abs(delta - 0.5) > EXCLUSIVE, {"delta": delta}
    passes = np.full_like(exclusive, not basis.relative)  # one that cannot be tested is never called exclusive
    for name, most in () if basis.relative else (("error", MAX_NU_ERROR), ("reconstruction", MAX_NU_RECONSTRUCTION)):
        nus = [sums[f"beta {name}", side, 1 - side] / sums[f"beta {name}", side, side].clamp(min=0) for side in (0, 1)]
        columns[f"nu_{name}"] = nu = np.where(exclusive, np.where(delta > 0.5, *(nu.numpy() for nu in nus)), np.nan)
        passes &= abs(nu) < most
    cases = [exclusive & passes & (delta > 0.5), exclusive & passes, abs(delta - 0.5) <= SHARED]
    return {"kind": np.select(cases, ["model", "other", "shared"], "unclear"), **columns}


def _share_of_difference(sums: dict[Any, Tensor], decoders: list[Tensor], activations: Activations) -> Tensor:
    """How much of the variance of h_other - h_model goes when the feature's own f^o d^o - f^m d^m is taken from it."""
    n, signs = len(activations[0]), (-1, 1)
    variance = torch.zeros(len(decoders[0]), dtype=torch.float64)
    for a, b in product(range(2), repeat=2):
        covariance = sums["ff", a, b] - sums["f", a] * sums["f", b] / n
        variance += signs[a] * signs[b] * covariance * (decoders[a].double() * decoders[b]).sum(1)
    total = n * _spread(activations[1] - activations[0]) ** 2
    return (2 * (sums["difference", 1] - sums["difference", 0]) - variance) / total if total else 0 * variance
