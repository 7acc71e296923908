"""Directions other than the mean difference: estimated from one site's train activations, or given."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.errors import InputError, check_option
from isv_lens.core.sites import Shape, Site, SiteLike

Activations = Float[np.ndarray, "example width"]
Estimator = Callable[[Activations, Activations], Any]  # from the positive and the negative side, a vector
Named = Literal["mean", "logistic", "pca", "random"]
Direction = Named | Estimator | Mapping[SiteLike, Any] | Float[Tensor, "layer *head width"]


def name_of(direction: Direction) -> str:
    if isinstance(direction, str):
        check_option("direction", direction, Named)
        return direction
    return f"{getattr(direction, '__name__', type(direction).__name__)}()" if callable(direction) else "given"


def logistic_probe(positive: Activations, negative: Activations) -> Any:
    from sklearn.linear_model import LogisticRegression

    labels = np.arange(len(positive) + len(negative)) < len(positive)
    return LogisticRegression(max_iter=1000).fit(np.concatenate([positive, negative]), labels)


def estimator_for(direction: str | Estimator) -> Estimator:
    """Ours have the mean difference's norm, so that one alpha is an equal push for all of them."""
    if not isinstance(direction, str):
        return direction

    def estimate(positive: Activations, negative: Activations) -> Float[np.ndarray, " width"]:
        mu = positive.mean(0) - negative.mean(0)
        if not mu.any():
            return mu
        found = {"logistic": _logistic, "pca": _pca}[direction](positive, negative)
        return found * np.copysign(np.linalg.norm(mu) / np.linalg.norm(found), found @ mu)

    return estimate


def _logistic(positive: Activations, negative: Activations) -> Float[np.ndarray, " width"]:
    """One scale for all units: it keeps the geometry, and makes the penalty mean the same at every site."""
    both = np.concatenate([positive, negative])
    centre, scale = both.mean(0), both.var(0).mean() ** 0.5
    return logistic_probe((positive - centre) / scale, (negative - centre) / scale).coef_[0]


def _pca(positive: Activations, negative: Activations) -> Float[np.ndarray, " width"]:
    from sklearn.decomposition import PCA

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return PCA(1, random_state=0).fit(np.concatenate([positive, negative])).components_[0]


def random_direction(site: Site, like: Float[Tensor, " width"], seed: int, stream: int = 0) -> Float[Tensor, " width"]:
    """A direction of the norm of `like`, the same whichever other sites draw one. Mining's control is stream 0."""
    draw = torch.from_numpy(np.random.default_rng([seed, *site, stream]).normal(size=len(like)))
    return (draw / draw.norm() * like.norm()).float()


def given_directions(direction: Any, shape: Shape) -> Float[Tensor, "layer head width"]:
    """A whole grid, or a mapping from sites to vectors with zero elsewhere."""
    if not isinstance(direction, Mapping):
        return as_vector(direction, shape.size, "direction, unless it is a dict from sites to vectors,")
    grid = torch.zeros(shape.size)
    for site, vector in zip(shape.heads(list(direction)), direction.values(), strict=True):
        grid[site] = as_vector(vector, shape.size[2:], f"The direction for {site}")
    return grid


def as_vector(value: Any, size: tuple[int, ...], what: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} must be a tensor; got {type(value).__name__}.") from None
    if tensor.squeeze().shape != tuple(n for n in size if n != 1):
        raise InputError(f"{what} must have the shape {size}; got {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise InputError(f"{what} holds a value that is not finite.")
    return tensor.reshape(size)
