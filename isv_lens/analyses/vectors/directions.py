"""Directions other than the mean difference: estimated from one site's train activations, or given."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.vectors.activations import Activations
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.sites import Shape, Site, SiteLike

Side = Float[np.ndarray, "example width"]  # one site's activations on the positive examples, or on the negative
Estimator = Callable[..., Any]  # (positive, negative) -> vector; it may also require `site` and `pairs`
Named = Literal["mean", "logistic", "pca", "random"]
Direction = Named | Estimator | Mapping[SiteLike, Any] | Float[Tensor, "layer *head width"]


def name_of(direction: Direction) -> str:
    if isinstance(direction, str):
        check_option("direction", direction, Named)
        return direction
    return f"{getattr(direction, '__name__', type(direction).__name__)}()" if callable(direction) else "given"


def logistic_probe(positive: Side, negative: Side) -> Any:
    from sklearn.linear_model import LogisticRegression

    labels = np.arange(len(positive) + len(negative)) < len(positive)
    return LogisticRegression(max_iter=1000).fit(np.concatenate([positive, negative]), labels)


def estimate(direction: str | Estimator, train: Activations) -> Iterator[Float[Tensor, " width"]]:
    """Each site's vector in turn."""
    function: Estimator = partial(_like_mean_difference, direction) if isinstance(direction, str) else direction
    required = []
    with suppress(ValueError):  # a compiled function may have no signature
        # A parameter that has a default keeps it, as in `lambda positive, negative, site=site: ...`.
        parameters = list(inspect.signature(function).parameters.values())[2:]
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    extras: dict[str, Any] = {"pairs": train.pairs} if "pairs" in required else {}
    for site, sides in zip(train.sites, train.sides(), strict=True):
        vector = function(*sides, **extras, **({"site": site} if "site" in required else {}))
        yield as_vector(vector, sides[0].shape[1:], "The estimator's result")


def _like_mean_difference(name: str, positive: Side, negative: Side) -> Float[np.ndarray, " width"]:
    """A named estimate with the mean difference's norm and side, so that one alpha is an equal push for all."""
    mu = positive.mean(0) - negative.mean(0)
    if not mu.any():
        return mu
    vector = {"logistic": logistic_direction, "pca": _pca}[name](positive, negative)
    return vector * np.copysign(np.linalg.norm(mu) / np.linalg.norm(vector), vector @ mu)


def logistic_direction(positive: Side, negative: Side) -> Float[np.ndarray, " width"]:
    """One scale for all units: it keeps the geometry, and makes the penalty mean the same at every site."""
    both = np.concatenate([positive, negative])
    centre, scale = both.mean(0), both.var(0).mean() ** 0.5
    return logistic_probe((positive - centre) / scale, (negative - centre) / scale).coef_[0]


def _pca(positive: Side, negative: Side) -> Float[np.ndarray, " width"]:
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
        grid = as_vector(direction, shape.size, "direction, unless it is a dict from sites to vectors,")
        for layer, (count, width) in enumerate(shape.layers):
            if grid[layer, count:].any() or grid[layer, :, width:].any():
                raise InputError(f"direction must be zero outside the heads; layer {layer} has {count}, {width} wide.")
        return grid
    grid = torch.zeros(shape.size)
    for site, vector in zip(shape.heads(list(direction)), direction.values(), strict=True):
        grid[site][: shape.width(site)] = as_vector(vector, (shape.width(site),), f"The direction for {site}")
    return grid


def as_vector(value: Any, size: tuple[int, ...], what: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"{what} must be a tensor; got {type(value).__name__}.") from None
    if tensor.squeeze().shape != tuple(n for n in size if n != 1):
        raise InputError(f"{what} must have the shape {size}; got {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise InputError(f"{what} holds a value that is not finite.")
    return tensor.reshape(size)
