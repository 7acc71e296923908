"""Hook factories, on whichever kind of site the vectors were fitted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import InputError, check_option
from isv_lens.core.interventions import Positions
from isv_lens.core.operators import Ablate, Affine, Operator, as_operator
from isv_lens.core.sites import Site, SiteLike
from isv_lens.hooks.bundle import Bundle
from isv_lens.hooks.parts import Recorder, Steer

if TYPE_CHECKING:
    from isv_lens.analyses.spoof.result import SpoofScores
    from isv_lens.analyses.vectors.result import Vectors

Mask = Int[Tensor, "batch pos"] | None
Ranking = Float[Tensor, "layer head"] | None
Scaling = Literal["raw", "sigma"]


def intervene(
    vectors: Vectors,
    sites: SiteLike | Iterable[SiteLike],
    operator: Operator | str,
    strength: float = 1.0,
    *,
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Apply an `Operator`, or `"add"`, `"ablate"` or `"clamp"`, at each site with its vector. See `steer`."""
    if isinstance(strength, list | tuple):
        raise InputError("alpha is one number. For several, add bundles: steer(vectors, a, 1) + steer(vectors, b, -2).")
    strengths = dict.fromkeys(vectors.shape.heads(sites), strength)
    return _bundle(vectors, strengths, positions, attention_mask, {}, operator)


def steer(
    vectors: Vectors,
    heads: SiteLike | Iterable[SiteLike],
    alpha: float = 1.0,
    *,
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Add `alpha` times each head's vector to its output (Sec. 3).

    Args:
        heads: one head, such as `(12, 3)`, or many. For MLP and residual vectors, layers.
        positions: `"all"`; the `"prompt"`; the prompt's `"last"` token; or the `"generated"` tokens after it.
            All but the first need `attention_mask`, or a `with bundle.on(model):` block.
        attention_mask: the prompts' mask. In a longer pass, the positions beyond it count as generated.
    """
    return intervene(vectors, heads, "add", alpha, positions=positions, attention_mask=attention_mask)


def ablate(
    vectors: Vectors,
    heads: SiteLike | Iterable[SiteLike],
    *,
    every_layer: bool = False,
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Project each site's vector out of its activation.

    Args:
        every_layer: take one layer's direction out of every layer, as is done with a refusal vector.
    """
    items = [vectors.intervention(site, 0, positions, Ablate()) for site in vectors.shape.heads(heads)]
    if every_layer:
        if vectors.shape.kind == "head" or len(items) > 1:
            raise InputError("every_layer takes one layer of MLP or residual vectors: heads share no space.")
        items = [replace(items[0], site=site) for site in vectors.shape.all_heads()]
    return Bundle([Steer(vectors.provenance, vectors.shape, attention_mask, tuple(items))])


def clamp(
    vectors: Vectors,
    heads: SiteLike | Iterable[SiteLike],
    value: float,
    *,
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Move each site along its vector until <z, mu> is `value`, on the scale of `vectors.projections`."""
    return intervene(vectors, heads, "clamp", value, positions=positions, attention_mask=attention_mask)


def affine(
    vectors: Vectors,
    heads: SiteLike | Iterable[SiteLike],
    alpha: float = 1.0,
    *,
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Remove each site's component along its vector, measured from the negative side's mean, and add alpha * mu.

    Alpha 0 is a typical negative example of validation, and alpha 1 about a typical positive one.
    """
    levels = vectors.projections[~vectors.positive].mean(0)
    sites = vectors.shape.heads(heads)
    items = tuple(vectors.intervention(site, alpha, positions, Affine(float(levels[site]))) for site in sites)
    return Bundle([Steer(vectors.provenance, vectors.shape, attention_mask, items)])


def iti(
    vectors: Vectors,
    k: int,
    alpha: float,
    *,
    ranking: Ranking = None,
    scaling: Scaling = "raw",
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """Inference-Time Intervention: steer the `k` most discriminative heads, all with one sign.

    Args:
        ranking: a number for each head to rank by in place of AUC, such as the original ITI's `probe_accuracy`.
        scaling: `"raw"` adds alpha * mu. `"sigma"`, the original ITI's, adds alpha standard deviations of the
            validation examples along mu.
    """
    coefficients, settings = _iti(vectors, k, alpha, ranking, scaling)
    return _bundle(vectors, coefficients, positions, attention_mask, settings | {"method": "iti"})


def iti_rrf(
    vectors: Vectors,
    scores: SpoofScores,
    k: int,
    alpha: float,
    *,
    ranking: Ranking = None,
    scaling: Scaling = "raw",
    positions: Positions = "all",
    attention_mask: Mask = None,
) -> Bundle:
    """ITI with the sign flipped in each head whose spoof score is negative (Sec. 4).

    The point estimate decides, as in the paper. A head whose score is undefined keeps its sign.
    """
    scores.check_vectors(vectors)
    coefficients, settings = _iti(vectors, k, alpha, ranking, scaling)
    if missing := [head for head in coefficients if head not in scores]:
        raise InputError(
            f"{len(missing)} of the top {k} heads were never scored, such as {missing[0]}. "
            f"Score them all with spoof_scores(vectors.top({k}))."
        )
    coefficients = {head: -value if scores[head].spoof < 0 else value for head, value in coefficients.items()}
    settings |= {"method": "iti-rrf", "spoof": scores.settings.model_dump()}
    return _bundle(vectors, coefficients, positions, attention_mask, settings)


class Probe(Bundle):
    """A bundle that records. Keep it, to read `values` after the pass."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__([recorder])
        self._recorder = recorder

    @property
    def heads(self) -> tuple[Site, ...]:
        return self._recorder.readout.sites

    @property
    def values(self) -> Float[Tensor, "text *pos head"]:
        """The latest pass's inner products in fp32, with a column for each of `heads`."""
        return self._recorder.values


def record_inner_products(
    vectors: Vectors,
    heads: SiteLike | Iterable[SiteLike],
    *,
    every_token: bool = False,
    attention_mask: Mask = None,
    detach: bool = True,
) -> Probe:
    """Record <z, mu> in each head, at each text's last token.

    Args:
        every_token: keep `[text, position, head]`, padding included.
        attention_mask: needed for a batch, unless it runs inside `with probe.on(model):`.
        detach: off, the values stay in the autograd graph.
    """
    readout = vectors.readout(vectors.shape.heads(heads))
    return Probe(Recorder(vectors.provenance, vectors.shape, attention_mask, readout, every_token, detach))


def _iti(
    vectors: Vectors, k: int, alpha: float, ranking: Ranking, scaling: Scaling
) -> tuple[dict[Site, float], dict[str, Any]]:
    check_option("scaling", scaling, Scaling)
    heads = vectors.top(k, by=ranking)
    if len(heads) < k:
        raise InputError(f"k is {k}, but the model has only {len(heads)} {vectors.shape.noun}s.")
    coefficients = dict.fromkeys(heads, float(alpha))
    if scaling == "sigma":  # sigma * mu / |mu|, where sigma = sd(<r, mu>) / |mu|
        factors = (vectors.projections.std(0) / vectors.mu.square().sum(-1)).nan_to_num(0, 0)
        coefficients = {head: alpha * float(factors[head]) for head in heads}
    ranked_by = "auc" if ranking is None else "given"
    return coefficients, {"k": int(k), "alpha": float(alpha), "ranking": ranked_by, "scaling": scaling}


def _bundle(
    vectors: Vectors,
    strengths: Mapping[Site, float],
    positions: Positions,
    mask: Mask,
    settings: dict[str, Any],
    operator: Operator | str = "add",
) -> Bundle:
    items = (vectors.intervention(site, value, positions, as_operator(operator)) for site, value in strengths.items())
    return Bundle([Steer(vectors.provenance, vectors.shape, mask, tuple(items), settings)])
