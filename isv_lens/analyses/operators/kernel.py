"""Fitting kernel-PCA steering (Raval et al. 2026). Its equation is in `core/curves.py`."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from scipy.linalg import orth
from torch import Tensor

from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.errors import DataError, InputError, MismatchError, check_option
from isv_lens.core.interventions import Positions, Readout
from isv_lens.core.operators import Kernel
from isv_lens.core.sites import Site, SiteLike
from isv_lens.data import Concept, Row
from isv_lens.engine import BatchRunner, full_precision
from isv_lens.hooks import Bundle
from isv_lens.hooks.factories import Mask
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import Model, ModelAdapter

DEGREES, COMPONENTS = (1, 2, 3), (1, 5, 20)
RIDGE = 0.1  # of the pre-image's regression, on activations with a mean squared length of 1
_REACH = 1.5  # times the farthest train example's distance from the mean
_MOST_EXAMPLES = 256  # on a side. Each steered token is compared with them all
Side = Float[Tensor, "example width"]
Sides = tuple[Side, Side]  # positive, and negative


@full_precision()
def fit_kernel(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    sites: SiteLike | Iterable[SiteLike],
    alpha: float = 1.0,
    *,
    degrees: Sequence[int] = DEGREES,
    components: Sequence[int] = COMPONENTS,
    positions: Positions = "all",
    attention_mask: Mask = None,
    transfer: bool = False,
    batch_tokens: int | None = None,
) -> Bundle:
    """Kernel-PCA steering at each site, fitted on train as `vectors` were. The bundle scales.

    Each site takes the candidate that carries each side of validation nearest to the other.

    Args:
        alpha: in differences between the two sides' means in the kernel's space.
        degrees: of the candidates' polynomial kernels. 1 is the linear kernel.
        components: the candidates' numbers of components.
    """
    lm, source, chosen = ModelAdapter.of(model), vectors.provenance, vectors.shape.heads(sites)
    lm.check_owns(source, vectors.shape, transfer)
    check_option("positions", positions, Positions)
    for name, values in (("degrees", degrees), ("components", components)):
        if not (isinstance(values, Sequence) and values and all(type(n) is int and n > 0 for n in values)):
            raise InputError(f"{name} must be a list of positive whole numbers; got {values!r}.")
    if concept.digest != source.data_hash:
        raise MismatchError("A kernel needs the train and validation rows that the vectors were fitted on.")

    def read(rows: Sequence[Row]) -> dict[Site, Sides]:
        shown, rng = Activations.of(lm, rows, source, batch_tokens), np.random.default_rng(source.seed)
        members = [rng.permutation(np.flatnonzero(shown.positive == side))[:_MOST_EXAMPLES] for side in (True, False)]
        runner = BatchRunner(lm, [shown.texts[i] for i in np.concatenate(members).tolist()], batch_tokens)
        high, low = runner.read(Readout(chosen, source.read))[0].split(list(map(len, members)))
        width = vectors.shape.width
        return {site: (high[:, i, : width(site)], low[:, i, : width(site)]) for i, site in enumerate(chosen)}

    train, validation, items, settings = read(concept.train), read(concept.validation), [], {}
    for site in chosen:
        if (torch.cat(train[site]) == train[site][0][0]).all():
            raise DataError(f"{site.title} is the same in every train example, so there is no kernel to fit.")
        operator, gap = choose_kernel(train[site], validation[site], degrees, components)
        items.append(vectors.intervention(site, alpha, positions, operator))
        settings[str(site)] = {"degree": operator.degree, "components": len(operator.direction), "gap": gap}
    return Bundle([Steer(source, vectors.shape, attention_mask, tuple(items), {"kernels": settings})])


def choose_kernel(
    train: Sides, validation: Sides, degrees: Sequence[int] = DEGREES, components: Sequence[int] = COMPONENTS
) -> tuple[Kernel, float]:
    """The best candidate, and the share of the distance between validation's two sides that it leaves at alpha 1."""
    positive, negative = validation

    def gap(operator: Kernel) -> float:
        up, down = (operator.apply(z, operator.mean, alpha) for z, alpha in ((negative, 1), (positive, -1)))
        return (energy_distance(up, positive) + energy_distance(down, negative)) / 2

    gaps = {(each := kernel_pca(train, *size)): gap(each) for size in product(degrees, components)}
    best = min(gaps, key=gaps.__getitem__)
    return best, gaps[best] / max(energy_distance(positive, negative), 1e-12)


def kernel_pca(train: Sides, degree: int, n_components: int) -> Kernel:
    from sklearn.decomposition import KernelPCA
    from sklearn.metrics.pairwise import polynomial_kernel

    z, n = torch.cat(train).double().numpy(), len(train[0])
    mean = z.mean(0)
    scale = float(np.square(z - mean).sum(1).mean() ** 0.5)
    x, kernel = (z - mean) / scale, {"degree": degree, "gamma": 1, "coef0": 1}
    options = {"alpha": RIDGE, "fit_inverse_transform": True, "eigen_solver": "dense"}
    pca = KernelPCA(n_components, kernel="poly", remove_zero_eig=True, **options, **kernel).fit(x)
    kept = pca.eigenvalues_ > 1e-8 * pca.eigenvalues_[0]  # the others are rounding, which the encoder would blow up
    encoder, codes = (pca.eigenvectors_ / np.sqrt(pca.eigenvalues_))[:, kept], pca.X_transformed_fit_[:, kept]
    # Most of the regression's weights can lie where no kernel value does. They cancel, but not in fp32.
    used = orth(polynomial_kernel(codes, **kernel))
    arrays = {
        "mean": mean,
        "examples": x,
        "centre": polynomial_kernel(x, **kernel).mean(0),
        "encoder": encoder,
        "codes": codes,
        "decoder": used @ (used.T @ pca.dual_coef_),
        "direction": codes[:n].mean(0) - codes[n:].mean(0),
    }
    tensors = {name: torch.tensor(np.ascontiguousarray(array), dtype=torch.float32) for name, array in arrays.items()}
    return Kernel(degree=degree, scale=scale, reach=_REACH * float(np.linalg.norm(x, axis=1).max()), **tensors)


def energy_distance(a: Side, b: Side) -> float:
    """0 only if two samples are distributed alike. It needs no pairs."""
    a, b = a.double(), b.double()
    return float(2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean())
