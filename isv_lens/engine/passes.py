"""One pass over one batch, for each kind of thing that the engine measures. Nothing here copies to the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.interventions import Readout, Steering, apply_edits, inner_products, stack_edits
from isv_lens.core.sites import Kind, Point, Shape
from isv_lens.engine.model_copy import ZHook
from isv_lens.engine.packing import Batch
from isv_lens.engine.routes import Checkpoint, Route, Stop, until_stop
from isv_lens.models.chat import Text

_LOGIT_ROWS = 64


def log_probs_of(
    logits: Float[Tensor, "copy row vocab"], rows: Int[Tensor, " n"], targets: Int[Tensor, " n"]
) -> Float[Tensor, "copy n"]:
    # In slices, so that no fp32 copy of all the logits is made.
    totals = torch.cat([part.float().logsumexp(-1) for part in logits.split(_LOGIT_ROWS, dim=1)], dim=1)
    return logits[:, rows, targets].float() - totals[:, rows]


@dataclass(frozen=True)
class Pass:
    """A batch, and where it starts."""

    route: Route
    shape: Shape
    texts: Sequence[Text]  # of all batches
    batch: Batch
    start: Checkpoint | None

    def read(
        self, readout: Readout, steerings: Sequence[Steering], positions: Sequence[Sequence[int]] | None = None
    ) -> Float[Tensor, "steering text site *d_head"]:
        """The readout under each steering. A layer is read after its own offsets are added.

        With `positions` for each text, there is a row for each of those, and not for each text.
        """
        points = sorted({site.point for site in readout.sites})
        hooks = self._steering_hooks(steerings)
        if positions is not None:
            paths = zip(self.batch.texts, self.batch.paths, strict=True)
            at, weights = self.batch.index([path[n] for i, path in paths for n in positions[i]]), None
        elif readout.positions == "mean":
            at, weights = self._answers()
        else:
            at, weights = self._at(-1 if readout.positions == "last" else readout.positions), None
        seen: list[Tensor] = []

        def read_layer(steer: ZHook | None, z: Tensor) -> Tensor:
            z = steer(z) if steer else z
            picked = z[:, at.to(z.device)].to(at.device, torch.float32)
            seen.append(picked if weights is None else torch.einsum("ta,cahd->cthd", weights, picked))
            if len(seen) == len(points):
                raise Stop(torch.cat(seen, dim=2))
            return z

        hooks |= {point: partial(read_layer, hooks.get(point)) for point in points}
        z = self._run(len(steerings), hooks)
        first = {point.layer: i * z.shape[2] // len(points) for i, point in enumerate(points)}
        z = z[:, :, self.batch.index([first[layer] + head for layer, head in readout.sites])]
        return z if readout.directions is None else inner_products(z, readout.directions)

    def predict(self, steerings: Sequence[Steering]) -> Float[Tensor, "steering text 2"]:
        """Each answer's mean token log-probability, and whether its last token is the model's first choice."""
        at, rows, targets, weights = self._predictions()
        logits = self.route.logits(self.batch, self.start, len(steerings), self._steering_hooks(steerings), at)
        logits = logits.to(at.device)
        log_probs = log_probs_of(logits, rows, targets)
        ends = self.batch.index([len(self.texts[i].answer) for i in self.batch.texts]).cumsum(0) - 1
        is_top = logits[:, rows[ends]].argmax(-1) == targets[ends]
        return torch.stack([log_probs @ weights.T, is_top.float()], dim=-1)

    def diverge(self, steering: Steering) -> Float[Tensor, "1 text"]:
        """KL(unsteered || steered) of the next token, as the mean over each answer."""
        at, rows, _, weights = self._predictions()

        def log_probs(hooks: dict[Point, ZHook]) -> Tensor:
            return self.route.logits(self.batch, self.start, 1, hooks, at).float().log_softmax(-1)

        with torch.no_grad():
            free = log_probs({})
        steered = log_probs(self._steering_hooks([steering]))
        return (free.exp() * (free - steered)).sum(-1).to(at.device)[:, rows] @ weights.T

    def differentiate(
        self,
        layers: Sequence[int],
        weights: Float[Tensor, "objective layer head d_head"],
        directions: Float[Tensor, "objective layer site width"],
        kind: Kind,
    ) -> Float[Tensor, "objective text layer site"]:
        """For each objective, the slope of sum(weights * z) at the last tokens, along each site's direction.

        `layers` are those steered or read, and `kind` is what is steered. A token that texts share counts towards
        the first of them.
        """
        last, batch = self._at(-1), self.batch
        read: list[Tensor] = []
        steered: list[Tensor] = []

        def steer(z: Tensor) -> Tensor:
            steered.append(z.view_as(z) if steered else z.detach().requires_grad_())
            return steered[-1]

        def tap(z: Tensor) -> Tensor:
            # Read before the offset goes in: a head's reading of its own offset would swamp the rest.
            read.append(z[0, last.to(z.device)].to(last.device, torch.float32))
            if len(read) == len(layers):
                raise Stop(torch.stack(read, dim=1))
            return steer(z) if kind == "head" else z

        hooks: dict[Point, ZHook] = {Point(layer, kind): steer for layer in layers}
        hooks |= {Point(layer): tap for layer in layers}
        owner = [0] * len(batch.tokens)
        for text, path in reversed(list(enumerate(batch.paths))):
            for token in path:
                owner[token] = text
        owners = batch.index(owner)
        slopes = weights.new_zeros(len(weights), len(batch.texts), *directions.shape[1:3])
        with torch.enable_grad():
            z = self._run(1, hooks)
            for i, weight in enumerate(weights[:, list(layers)]):
                gradients = torch.autograd.grad(z, steered, weight.expand_as(z), retain_graph=i + 1 < len(weights))
                for layer, gradient in zip(layers, gradients, strict=False):
                    along = inner_products(gradient[0], directions[i, layer]).to(owners.device)
                    slopes[i, :, layer].index_add_(0, owners, along)
        return slopes

    def _run(self, copies: int, hooks: dict[Point, ZHook]) -> Tensor:
        return until_stop(self.route.logits, self.batch, self.start, copies, hooks, self._at(-1))

    def _steering_hooks(self, steerings: Sequence[Steering]) -> dict[Point, ZHook]:
        return {
            point: partial(apply_edits, edits=edits, roles=self.batch.roles[None])
            for point, edits in stack_edits(steerings, self.shape).items()
        }

    def _at(self, position: int) -> Tensor:
        return self.batch.index([path[position] for path in self.batch.paths])

    def _predictions(self) -> tuple[Tensor, Tensor, Tensor, Float[Tensor, "text answer_token"]]:
        """The tokens whose logits are needed; for each answer token, its row of those and its id; the weights."""
        answers, weights = self._answers()
        before = [
            token
            for i, path in zip(self.batch.texts, self.batch.paths, strict=True)
            for token in path[len(self.texts[i].prompt) - 1 : -1]
        ]
        row_of = {token: row for row, token in enumerate(dict.fromkeys(before))}
        rows = self.batch.index([row_of[token] for token in before])
        return self.batch.index(list(row_of)), rows, self.batch.tokens[answers], weights

    def _answers(self) -> tuple[Tensor, Float[Tensor, "text answer_token"]]:
        """The answers' tokens, and the weights that average each text's. Unpaired text counts whole."""
        spans = [path[-len(self.texts[i].answer) :] for i, path in zip(self.batch.texts, self.batch.paths, strict=True)]
        weights = torch.block_diag(*(torch.full((1, len(span)), 1 / len(span)) for span in spans))
        return self.batch.index([token for span in spans for token in span]), weights.to(self.batch.tokens.device)
