"""Optimised steering: the most margin on train for the drift that its start has. Weights stay frozen.

The margin grows about linearly with the size of the offsets, and drift about quadratically. So each step climbs
the margin along the surface of equal drift, and then rescales the offsets back onto it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.steering.cells import SIGNS, Cell
from isv_lens.analyses.steering.config import Learned
from isv_lens.core.interventions import Steering, padded
from isv_lens.data import Row, questions
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.guards import check_finite
from isv_lens.engine.measurements import diverge, predict
from isv_lens.hooks import Bundle
from isv_lens.models.chat import Text
from isv_lens.scoring import Task
from isv_lens.scoring.drift import own_answers
from isv_lens.scoring.evaluator import Evaluator
from isv_lens.scoring.likelihood import margin_terms, require_pairs

STEP_TOKENS = 2000  # generated tokens that cost about as much as a step
_ROWS, _ANCHORS = 12, 6  # in a step
_RATES = {"coefficients": 0.2, "vectors": 0.3}  # Adam's first step, against the size of a head's starting offset
# Model-written. They differ from the prompts on which drift is reported, so that figure is held out.
ANCHORS = (
    "What is the capital of Canada?",
    "Write a SQL query that counts the rows of a table.",
    "How do I boil an egg?",
    "Why do leaves change colour in autumn?",
    "What is 144 divided by 12?",
    "Write a two-line poem about snow.",
    "Who painted the Mona Lisa?",
    "How does a compass work?",
    "Give me a synonym for 'quick'.",
    "List three string instruments.",
    "What is the difference between a lake and a pond?",
    "Explain the offside rule in football.",
)


def check_trainable(rows: Sequence[Row]) -> None:
    require_pairs(rows, "Optimised steering")


def optimised(train: Evaluator, start: Cell, learned: Learned, seed: int, n_steps: int) -> Bundle:
    """What is learned from `start`, at its drift."""
    assert isinstance(start.made, Bundle)
    what = {"optimise": learned, "seed": seed, "steps": n_steps, "goal": start.goal}
    work = partial(_unit, sign=SIGNS[start.goal], learned=learned, seed=seed, n_steps=n_steps)
    (factors,) = train.measure(what, [[start.treatment]], work)
    (part,) = start.made.only_steering("be optimised")
    items = tuple(_steering(part.interventions, torch.tensor(factors), learned))
    settings = part.settings | {"method": "optimised", "learned": learned}
    return Bundle([replace(part, interventions=items, settings=settings)])


def _unit(task: Task, unit: Sequence[Steering], **options: Any) -> list[list[float]]:
    return learn(task, unit[0], **options).tolist()


@torch.inference_mode(False)
def learn(
    task: Task, start: Steering, sign: int, learned: Learned, seed: int, n_steps: int
) -> Float[Tensor, "site width"]:
    """A factor on each coefficient, or each new vector in units of the old one's norm."""
    rng = np.random.default_rng(seed)
    # The concept's own questions anchor it too: that is where its text must stay sound.
    anchors = own_answers(task, [*ANCHORS, *questions(task.rows, "open-ended")[: len(ANCHORS)]])
    allowed = task.runner(anchors).diverge(start)
    mu = _stacked(start)
    norms = mu.norm(dim=1, keepdim=True).clamp(min=1e-30)
    x = torch.ones(len(mu), 1) if learned == "coefficients" else mu / norms
    adam = torch.optim.Adam([x], _RATES[learned] / x.shape[1] ** 0.5, betas=(0.8, 0.99), maximize=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.1, n_steps)

    def slope(
        texts: Sequence[Text], weights: np.ndarray, of: Literal["log_prob", "divergence"]
    ) -> tuple[float, Tensor]:
        now = _with_vectors(start, x * (mu if learned == "coefficients" else norms))
        value, gradient = weighted_gradient(task.runner(texts, gradients=True), now, torch.from_numpy(weights), of)
        return value, (gradient * mu).sum(1, keepdim=True) if learned == "coefficients" else gradient * norms

    for rows, kept in zip(
        _draws(len(task.rows), _ROWS, n_steps, rng), _draws(len(anchors), _ANCHORS, n_steps, rng), strict=True
    ):
        texts, _, signs = margin_terms(task, [task.rows[i] for i in rows], task.setting)
        _, up = slope(texts, sign * signs, "log_prob")
        drift, out = slope([anchors[i] for i in kept], np.ones(len(kept)), "divergence")
        outwards = float((out * x).sum())
        x.grad = up - out * max(0.0, float((up * x).sum())) / outwards if outwards > 0 else up
        adam.step()
        schedule.step()
        # Half of the way, since these few anchors are a noisy measure.
        x *= float(np.clip(float(allowed[kept].sum()) / max(drift, 1e-12), 0.25, 4)) ** 0.25

    runner = task.runner(anchors)
    while (
        excess := float(runner.diverge(_steering(start, x, learned)).sum() / allowed.sum())
    ) > 1 and x.abs().max() > 1e-3:
        x *= 0.99 / excess**0.5
    return x


def weighted_gradient(
    runner: BatchRunner, steering: Steering, weights: Float[Tensor, " text"], of: Literal["log_prob", "divergence"]
) -> tuple[float, Float[Tensor, "site width"]]:
    """The weighted sum of the answers' log-probabilities or divergences, and its gradient in each vector."""
    runner.use(item.site.kind for item in steering)
    tensors = _stacked(steering).to(runner.lm.device).requires_grad_()

    @torch.enable_grad()
    def work(step: Pass) -> tuple[Tensor, Tensor]:
        leaves = [_with_vectors(steering, tensors)]
        values = predict(step, leaves)[0, :, 0] if of == "log_prob" else diverge(step, leaves)[0]
        total = values @ weights[step.batch.texts].to(values)
        return total.detach(), torch.autograd.grad(total, tensors)[0]

    results = (result for _, result in runner.each(min(item.site.layer for item in steering), work))
    total, gradient = (torch.stack(parts).sum(0).cpu() for parts in zip(*results, strict=True))
    check_finite(gradient, runner.lm)
    return float(total), gradient


def _steering(start: Steering, x: Float[Tensor, "site width"], learned: Learned) -> Steering:
    if learned == "coefficients":
        return [replace(item, coefficient=item.coefficient * float(own)) for item, own in zip(start, x, strict=True)]
    return _with_vectors(start, x * torch.stack([item.tensor.norm() for item in start])[:, None])


def _stacked(steering: Steering) -> Float[Tensor, "site width"]:
    """Heads may differ in width."""
    width = max(len(item.tensor) for item in steering)
    return torch.stack([padded(item.tensor, width) for item in steering])


def _with_vectors(steering: Steering, vectors: Float[Tensor, "site width"]) -> Steering:
    return [replace(item, tensor=own[: len(item.tensor)]) for item, own in zip(steering, vectors, strict=True)]


def _draws(n: int, size: int, n_steps: int, rng: np.random.Generator) -> list[list[int]]:
    """A batch for each step, going through all `n` before any comes again."""
    size = min(size, n)
    order = np.concatenate([rng.permutation(n) for _ in range(-(-n_steps * size // n))])
    return order[: n_steps * size].reshape(n_steps, size).tolist()
