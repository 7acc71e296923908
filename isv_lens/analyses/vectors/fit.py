"""Steering vectors (Eq. 2): mu = mean(positive representations) - mean(negative representations)."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.vectors import directions
from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.directions import Direction, Estimator
from isv_lens.analyses.vectors.result import Vectors, stem_hashes
from isv_lens.core import stats
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.interventions import Read, padded, to_grid
from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import Provenance
from isv_lens.core.sites import Kind, grid_index
from isv_lens.data import Concept, Example, Setting
from isv_lens.engine import full_precision
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs, with_defaults

N_REFITS = 20


def fit_vectors(
    model: Model,
    concept: Concept,
    setting: Setting = "open-ended",
    *,
    site: Kind = "head",
    direction: Direction = "mean",
    read: Read = "last",
    template_args: TemplateArgs | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Vectors:
    """Every head's mean-difference vector on train, and its AUC on validation. Test rows are never read.

    Args:
        setting: `"open-ended"` reads each answer's text; `"choice"` shows the options and reads the letter.
        site: every `"head"`, every `"mlp"` output, or the `"resid"` stream after every layer.
        direction: `"mean"`, `"logistic"`, `"pca"` or `"random"`; a function from one site's positive and negative
            activations to a vector, which may also take `site` and `pairs`; or your own vectors, as a dict from sites
            or as a whole grid.
        read: the answer's `"last"` token, the `"mean"` over its tokens, or a negative index from the text's end.
        template_args: for the chat template. Thinking is off unless they turn it on.
        seed: for the refits on resampled train rows, from which `stability` comes.
        batch_tokens: the most tokens in one pass.
    """
    lm = ModelAdapter.of(model)
    source = describe_fit(lm, concept, setting, site, direction, read, template_args, seed)
    if not (isinstance(direction, str) or callable(direction)):  # checked before any pass is spent
        direction = directions.given_directions(direction, lm.grid(site))
    return fit(lm, concept, source, direction, None, batch_tokens, progress)


def describe_fit(
    lm: ModelAdapter,
    concept: Concept,
    setting: Setting,
    site: Kind,
    direction: Direction,
    read: Read,
    template_args: TemplateArgs | None,
    seed: int,
) -> Provenance:
    check_option("setting", setting, Setting)
    if not (isinstance(read, int) and read < 0):
        check_option("read, unless it is a negative index,", read, Literal["last", "mean"])
    if not isinstance(concept, Concept):
        raise InputError(f"Expected a concept, as load_concept gives; got {type(concept).__name__}.")
    return Provenance(
        model=lm.info,
        concept=concept.name,
        data_hash=concept.digest,
        setting=setting,
        read=read,
        template_args=with_defaults(template_args),
        seed=seed,
        min_auc=concept.min_auc(setting),
        downstream_auc=concept.downstream_auc(setting, lm.info.name),
        site=lm.grid(site).kind,
        direction=directions.name_of(direction),
    )


def fit(
    lm: ModelAdapter,
    concept: Concept,
    source: Provenance,
    direction: str | Estimator | Tensor,
    readers: Vectors | None,
    batch_tokens: int | None,
    progress: bool,
) -> Vectors:
    """Without `readers`, any that are needed are fitted too, from the same passes."""
    reader_source = source.model_copy(update={"site": "head", "direction": "mean"})
    sources = [reader_source] * (readers is None and source != reader_source) + [source]
    kinds = [each.site for each in sources]
    train, validation = (Activations.of(lm, rows, source, batch_tokens) for rows in (concept.train, concept.validation))
    with (
        progress_bar("Fitting vectors", len(train.texts) + len(validation.texts), progress) as bar,
        full_precision(),  # half precision or TF32 would drown the differences of means
    ):
        mus = [mu.to(lm.device) for mu in _directions(train, direction, kinds[:-1], bar.update)]
        projections = [torch.empty(len(validation.texts), *mu.shape[:2]) for mu in mus]
        for members, activations in validation.streams(kinds):
            for projected, z, mu in zip(projections, activations, mus, strict=True):
                projected[members] = torch.einsum("tsd,fsd->tfs", z, mu).cpu()
            bar.update(len(members))

    positive = torch.from_numpy(validation.positive)
    seen = stem_hashes(row.stem for row in concept.train + concept.validation)
    for each, mu, projected in zip(sources, mus, projections, strict=True):
        shape = lm.grid(each.site)
        mu, sites = to_grid(mu.cpu(), shape), grid_index(shape.all_heads())
        refit_auc = torch.full((len(mu) - 1, *shape[:2]), torch.nan, dtype=torch.float64)
        for i, refit in enumerate(projected[:, 1:].unbind(1)):
            refit_auc[i, *sites] = torch.from_numpy(stats.auc(refit.numpy(), validation.positive))
        fitted = mu[0].clone(), to_grid(projected[:, 0], shape), positive, mu[1:].clone(), refit_auc
        readers = vectors = Vectors(*fitted, each, readers, seen, shape.layers)
    return vectors


def _directions(
    train: Activations, direction: str | Estimator | Tensor, before: Sequence[Kind], advance: Callable[[int], object]
) -> list[Float[Tensor, "fit site width"]]:
    """The mean differences at the kinds of site in `before`, and then `direction`.

    The fit on all of train comes first. Only the mean difference has refits: running sums give them at no cost.
    """
    shape = train.lm.grid(train.source.site)

    def stacked(vectors: Iterable[Tensor]) -> Float[Tensor, "1 site width"]:
        return torch.stack([padded(vector, shape.d_head) for vector in vectors])[None]

    if isinstance(direction, str) and direction in ("mean", "random"):
        mus = _mean_differences(train, [*before, train.source.site], advance)
        if direction == "random":
            draw = partial(directions.random_direction, seed=train.source.seed, stream=1)
            means = zip(train.sites, mus[-1][0].cpu(), strict=True)
            mus[-1] = stacked(draw(site, mu[: shape.width(site)]) for site, mu in means)
        return mus
    sites = grid_index(train.sites)
    given = stacked(direction[sites] if isinstance(direction, Tensor) else directions.estimate(direction, train))
    if not before:
        advance(len(train.texts))
        return [given]
    return [*_mean_differences(train, before, advance), given]


def _mean_differences(
    train: Activations, kinds: Sequence[Kind], advance: Callable[[int], object]
) -> list[Float[Tensor, "fit site width"]]:
    weights = torch.from_numpy(_mean_difference_weights(train.examples, train.source.seed))
    weights = weights.to(train.lm.device, torch.float32)
    mus = [weights.new_zeros(len(weights), grid.n_sites, grid.d_head) for grid in map(train.lm.grid, kinds)]
    origins: list[Tensor] = []
    for members, activations in train.streams(kinds):
        # The weights sum to zero, so any origin will do. One near the data keeps fp32 from cancelling.
        origins = origins or [z[0].clone() for z in activations]
        for mu, z, origin in zip(mus, activations, origins, strict=True):
            mu += torch.einsum("ft,tsd->fsd", weights[:, members], z - origin)
        advance(len(members))
    return mus


def _mean_difference_weights(train: Sequence[Example], seed: int) -> Float[np.ndarray, "fit example"]:
    """Eq. 2 as a weighted sum of the examples: for train itself, and for each resample of its questions."""
    positive = np.array([example.positive for example in train])
    # Unpaired text can resample to one side only, so more are drawn than are needed.
    counts = stats.resample_counts([example.stem for example in train], 4 * N_REFITS, seed)
    counts = counts[counts[:, positive].any(1) & counts[:, ~positive].any(1)][:N_REFITS]
    counts = np.concatenate([np.ones((1, len(train))), counts])
    sides = counts * positive, counts * ~positive
    return sides[0] / sides[0].sum(1, keepdims=True) - sides[1] / sides[1].sum(1, keepdims=True)
