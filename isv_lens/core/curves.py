"""The equations of the curved operators. A `hooks` export carries a copy of this file, so it imports only torch.

Each takes activations `z` as [token, width], the site's vector and a strength, and then its operator's fields.
"""

from torch import Tensor


def kernel(
    z: Tensor,
    vector: Tensor,
    strength: float,
    degree: int,
    mean: Tensor,
    scale: float,
    reach: float,
    examples: Tensor,
    centre: Tensor,
    encoder: Tensor,
    codes: Tensor,
    decoder: Tensor,
    direction: Tensor,
) -> Tensor:
    """z + psi(phi(z) + alpha v) - psi(phi(z)), with kernel PCA phi and its pre-image psi (Raval et al. 2026)."""

    def similarity(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T + 1) ** degree

    x = (z - mean) / scale
    # A polynomial explodes far from its examples, and an attention sink lies a hundred times as far out as they do.
    x = x * (reach / x.norm(dim=-1, keepdim=True).clamp(min=reach))
    phi = (similarity(x, examples) - centre) @ encoder
    return z + scale * (similarity(phi + strength * direction, codes) - similarity(phi, codes)) @ decoder


def subspace(z: Tensor, vector: Tensor, strength: float, basis: Tensor) -> Tensor:
    """z + alpha P P^T (vector - z). At alpha 1, z agrees with `vector` in the span of P, and keeps all else."""
    return z + strength * ((vector - z) @ basis) @ basis.T
