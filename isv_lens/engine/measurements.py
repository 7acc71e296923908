"""What is commonly measured on one batch, each as a use of `Pass.run`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.interventions import Readout, Steering, inner_products
from isv_lens.engine.contrasts import Target
from isv_lens.engine.packing import Batch
from isv_lens.engine.passes import Output, Pass
from isv_lens.engine.routes import Hooks

_LOGIT_ROWS = 64


@dataclass(frozen=True)
class Targets:
    """The tokens that a batch is to predict, and the weights that add them up for each text."""

    at: Int[Tensor, " row"]  # where logits are needed
    rows: Int[Tensor, " target"]
    tokens: Int[Tensor, " target"]
    weights: Float[Tensor, "text target"]

    @classmethod
    def of(cls, batch: Batch, paths: Sequence[Sequence[int]], targets: Sequence[Sequence[Target]]) -> "Targets":
        pairs = [(path[t.position], t.token) for path, some in zip(paths, targets, strict=True) for t in some]
        at, rows = np.unique([place for place, _ in pairs], return_inverse=True)
        weights = _blocks(batch, [[target.weight for target in some] for some in targets])
        return cls(batch.index(at), batch.index(rows), batch.index([token for _, token in pairs]), weights)

    @classmethod
    def answers(cls, batch: Batch) -> "Targets":
        """The mean over each text's answer."""
        targets = [[Target(i - len(a) - 1, token, 1 / len(a)) for i, token in enumerate(a)] for a in batch.answers]
        return cls.of(batch, batch.paths, targets)

    def log_prob(self, logits: Float[Tensor, "copy row vocab"]) -> Float[Tensor, "copy text"]:
        # In slices, so that no fp32 copy of all the logits is made.
        totals = torch.cat([part.float().logsumexp(-1) for part in logits.split(_LOGIT_ROWS, dim=1)], dim=1)
        return (logits[:, self.rows, self.tokens].float() - totals[:, self.rows]) @ self.weights.T


def read(
    step: Pass, steerings: Sequence[Steering], readout: Readout, positions: Sequence[Sequence[int]] | None = None
) -> Float[Tensor, "steering text site *d_head"]:
    """The readout under each steering. With `positions` for each text, each of those gets a row."""
    output = step.run(step.steer(steerings), reads_for(step, readout, positions), copies=len(steerings))
    return values_of(step, readout, output)


def reads_for(step: Pass, readout: Readout, positions: Sequence[Sequence[int]] | None = None) -> Hooks:
    """What a pass has to keep, for `values_of`."""
    batch, weights = step.batch, None
    if positions is not None:
        tokens = [path[n] for i, path in zip(batch.texts, batch.paths, strict=True) for n in positions[i]]
    elif readout.positions == "mean":  # a text without an answer counts whole
        spans = [path[-len(answer) :] for path, answer in zip(batch.paths, batch.answers, strict=True)]
        tokens = [token for span in spans for token in span]
        weights = _blocks(batch, [[1 / len(span)] * len(span) for span in spans])
    else:
        tokens = [path[-1 if readout.positions == "last" else readout.positions] for path in batch.paths]
    pick = step.pick(batch.index(tokens))
    keep = pick if weights is None else lambda z: torch.einsum("ta,cahd->cthd", weights, pick(z))
    return {site.point: keep for site in readout.sites}


def values_of(step: Pass, readout: Readout, output: Output) -> Float[Tensor, "copy text site *d_head"]:
    points = sorted({site.point for site in readout.sites})
    z = torch.cat([output.reads[point] for point in points], dim=2)
    first = {point.layer: i * z.shape[2] // len(points) for i, point in enumerate(points)}
    z = z[:, :, step.batch.index([first[layer] + head for layer, head in readout.sites])]
    return z if readout.directions is None else inner_products(z, readout.directions)


def predict(step: Pass, steerings: Sequence[Steering]) -> Float[Tensor, "steering text 2"]:
    """Each answer's mean token log-probability, and whether its last token is the model's first choice."""
    answers = Targets.answers(step.batch)
    logits = step.run(step.steer(steerings), logits_at=answers.at, copies=len(steerings)).logits
    ends = step.batch.index([len(answer) for answer in step.batch.answers]).cumsum(0) - 1
    is_top = logits[:, answers.rows[ends]].argmax(-1) == answers.tokens[ends]
    return torch.stack([answers.log_prob(logits), is_top.float()], dim=-1)


def diverge(step: Pass, steerings: Sequence[Steering]) -> Float[Tensor, "steering text"]:
    """KL(unsteered || steered) of the next token, as the mean over each answer."""
    answers = Targets.answers(step.batch)
    with torch.no_grad():
        free = step.run(logits_at=answers.at).logits
    steered = step.run(step.steer(steerings), logits_at=answers.at, copies=len(steerings)).logits
    return divergence(free, steered)[:, answers.rows] @ answers.weights.T


def divergence(reference: Float[Tensor, "*#n vocab"], logits: Float[Tensor, "*n vocab"]) -> Float[Tensor, "*n"]:
    """KL(reference || logits), in nats."""
    expected = reference.float().log_softmax(-1)
    return (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1)


def _blocks(batch: Batch, weights: Sequence[Sequence[float]]) -> Float[Tensor, "text term"]:
    """The matrix that gives each text the weighted sum of its own terms."""
    return torch.block_diag(*(torch.tensor([row]) for row in weights)).to(batch.tokens.device)
