"""What steering adds to the residual stream, token by token, before anything reads it.

For most models that is alpha * W_O mu. Where a norm follows attention it differs at each token and is not linear in
alpha, so it is measured and not taken from the weights.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isv_lens.analyses.explain.readers import Reader, group_members, group_size
from isv_lens.core.interventions import Intervention
from isv_lens.core.sites import Point
from isv_lens.engine import Pass
from isv_lens.engine.routes import NO_HOOKS, Hooks

Write = Float[Tensor, "token d_model"]
Heads = Float[Tensor, "1 token head d_head"]


def write_at(step: Pass, steering: Intervention) -> Write:
    """At the steering's own alpha."""
    layer = steering.site.layer
    # The layer's MLP is a reader, so both copies give it the unsteered input.
    edits = {**step.steer([(), [steering]]), Point(layer, "mlp_in"): lambda x: x[:1].expand_as(x)}
    ((before, after),) = step.run(edits, {Point(layer, "resid"): Tensor.float}, copies=2).reads.values()
    return (after - before)[:, 0]


def write_slope(step: Pass, steering: Intervention) -> Write:
    """Its derivative in alpha, at 0."""
    return _derivatives(step, steering.site.point, steering.site.head, steering.tensor)[0]


def passed_on(step: Pass, reader: Reader, write: Write) -> tuple[Write, Heads]:
    """What `reader` writes in turn when it alone sees `write`, and how its layer's heads move. Both to first order."""
    size = group_size(step.route.lm, reader.kind)
    column, member = divmod(reader.head, size)
    others_held = {Point(reader.layer): lambda z: z.where(group_members(z, size, member), z.detach())}
    return _derivatives(step, reader.point, column, write, others_held)


def add_to_column(x: Float[Tensor, "copy token column width"], column: int, offset: Tensor) -> Tensor:
    """`offset` is one vector, or one for each token."""
    chosen = torch.arange(x.shape[2], device=x.device) == column
    return x + offset.to(x).unsqueeze(-2) * chosen[:, None]


@torch.enable_grad()
def _derivatives(step: Pass, point: Point, column: int, offset: Tensor, held: Hooks = NO_HOOKS) -> tuple[Write, Heads]:
    """Of the stream after the point's layer, and of that layer's heads, in the size of an offset at the point."""
    size = torch.zeros((), device=offset.device, requires_grad=True)
    # Unless it is the MLP that gets the offset, that sees no change.
    edits = {Point(point.layer, "mlp_in"): Tensor.detach, **held}
    edits[point] = lambda x: add_to_column(x, column, size * offset)
    points = Point(point.layer, "resid"), Point(point.layer)
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        reads = step.run(edits, dict.fromkeys(points, Tensor.float)).reads
    # A backward pass is linear in its weights, so its own gradient in them is the forward derivative. PyTorch's
    # forward mode would be shorter, but lacks mixtures of experts and custom activations.
    weights = [torch.zeros_like(reads[point], requires_grad=True) for point in points]
    weighted = torch.stack([(reads[point] * weight).sum() for point, weight in zip(points, weights, strict=True)])
    (slope,) = torch.autograd.grad(weighted.sum(), size, create_graph=True)
    stream, heads = torch.autograd.grad(slope, weights, materialize_grads=True)
    return stream[0, :, 0].detach(), heads.detach()
