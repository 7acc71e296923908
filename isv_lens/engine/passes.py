"""The engine's one kind of pass: edit, read and differentiate at any points. Nothing here copies to the host."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import ModelError
from isv_lens.core.interventions import Steering, inner_products, padded, stack_edits
from isv_lens.core.sites import Point
from isv_lens.engine.packing import Batch
from isv_lens.engine.routes import NO_HOOKS, Checkpoint, Hooks, Route, Stop, edit_hooks


@dataclass
class Output:
    reads: dict[Point, Tensor] = field(default_factory=dict)
    logits: Float[Tensor, "copy n vocab"] = field(default_factory=lambda: torch.empty(0))
    # For each of the metric's objectives. Each costs a backward pass when it is taken.
    gradients: Iterator[dict[Point, Float[Tensor, "copy token head width"]]] = field(default_factory=lambda: iter(()))


@dataclass(frozen=True)
class Pass:
    """A batch, and where it starts. `measurements.py` shows how it is used."""

    route: Route
    batch: Batch
    start: Checkpoint | None = None

    def run(
        self,
        edits: Hooks = NO_HOOKS,
        reads: Hooks = NO_HOOKS,
        *,
        logits_at: Int[Tensor, " n"] | None = None,
        copies: int = 1,
        metric: Callable[[Output], Iterable[Float[Tensor, ""]]] | None = None,
        wrt: Sequence[Point] = (),
    ) -> Output:
        """Run `copies` of the batch side by side. Every hook sees `[copy, token, head, width]`.

        An edit sees the heads as its layer has them. Reads and gradients are padded with zeros to the grid's size.

        Args:
            edits: each returns its point's new activation. `steer` makes them from interventions.
            reads: each returns what to keep of its point's activation, after the edit there.
            logits_at: the tokens whose logits are wanted. Without it, the pass ends in the last layer that is read.
            metric: what to differentiate, as a function of the reads and logits. Give unrelated objectives as a list:
                if they are stacked, each one's backward pass goes through all of them.
            wrt: the points in whose activations it is differentiated. A read at the same point does not count, and
                points above the end of the pass are left out.
        """
        output, taps, shape = Output(), dict[Point, Tensor](), self.route.lm.shape
        points = {*edits, *reads, *wrt}
        pending = {point for point in points if logits_at is not None or point.layer <= max(reads).layer}

        def whole(point: Point, z: Tensor) -> Tensor:
            return padded(z, *shape.size[1:]) if point.kind == "head" else z

        def visit(point: Point, z: Tensor) -> Tensor:
            if point.kind == "head" and z.shape[2:] != shape.at(point.layer):
                raise ModelError(f"This model's {point.name} does not hold its heads: it is {tuple(z.shape[2:])}.")
            if point in edits:
                z = edits[point](z)
            if point in reads:
                output.reads[point] = reads[point](whole(point, z))
            if point in wrt:  # the graph begins at the first of them
                z = taps[point] = z.view_as(z) if taps and z.requires_grad else z.detach().requires_grad_()
            pending.discard(point)
            if logits_at is None and not pending:
                raise Stop
            return z

        hooks = {point: partial(visit, point) for point in pending}
        at = self.batch.tokens[:0] if logits_at is None else logits_at
        with torch.set_grad_enabled(metric is not None or torch.is_grad_enabled()):
            with suppress(Stop):
                output.logits = self.route.logits(self.batch, self.start, copies, hooks, at).to(at.device)
            if pending:
                raise ModelError(f"This model's forward pass never reaches {min(pending).name}.")
            if metric is not None:
                gradients = _gradients(list(metric(output)), taps)
                output.gradients = ({point: whole(point, g) for point, g in each.items()} for each in gradients)
        return output

    def advanced(self, layer: int, edits: Hooks = NO_HOOKS) -> "Pass":
        """The same batch from `layer` on, with the edits below it made. It may start lower, so use `remaining`."""
        layer = min(layer, self.route.last_start)
        while Point(layer - 1, "resid") in edits:  # a checkpoint can be taken ahead of that edit
            layer -= 1
        if layer <= self.first_layer:
            return self
        return replace(self, start=self.route.advance(self.batch, self.start, layer, self.remaining(edits)))

    def remaining(self, hooks: Hooks) -> Hooks:
        """Those at points that this pass still has to run."""
        return {point: hook for point, hook in hooks.items() if point.layer >= self.first_layer}

    @property
    def first_layer(self) -> int:
        return self.start.layer if self.start else 0

    def steer(self, steerings: Sequence[Steering]) -> Hooks:
        """The edits that apply each steering to a copy of its own."""
        return edit_hooks(stack_edits(steerings, self.route.lm.shape), self.batch.roles[None])

    def pick(self, tokens: Int[Tensor, " n"]) -> Callable[[Tensor], Float[Tensor, "copy n head width"]]:
        """A read of these tokens, in fp32."""
        return lambda z: z[:, tokens.to(z.device)].to(tokens.device, torch.float32)

    def slopes(
        self, output: Output, directions: Float[Tensor, "objective layer site width"]
    ) -> Float[Tensor, "objective text layer site"]:
        """Each objective's slope in the alpha of every site, when that site alone is steered along its direction.

        `wrt` had at most one point in a layer. A token that texts share counts towards the first of them.
        """
        owner = [0] * len(self.batch.tokens)
        for text, path in reversed(list(enumerate(self.batch.paths))):
            for token in path:
                owner[token] = text
        owners = self.batch.index(owner)
        slopes = torch.zeros(len(directions), len(self.batch.texts), *directions.shape[1:3], device=owners.device)
        for i, gradients in enumerate(output.gradients):
            for point, gradient in gradients.items():
                along = inner_products(gradient[0], directions[i, point.layer])
                slopes[i, :, point.layer].index_add_(0, owners, along.to(owners.device))
        return slopes


def _gradients(objectives: Sequence[Tensor], taps: Mapping[Point, Tensor]) -> Iterator[dict[Point, Tensor]]:
    for i, objective in enumerate(objectives, 1):
        if not objective.requires_grad:  # all that it reads comes before the points
            yield {point: torch.zeros_like(tap) for point, tap in taps.items()}
            continue
        keep = i < len(objectives)
        gradients = torch.autograd.grad(objective, list(taps.values()), retain_graph=keep, materialize_grads=True)
        yield dict(zip(taps, gradients, strict=True))
