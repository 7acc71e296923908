"""Steered generation. A batch can hold a different steering in each row, and finished rows leave it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Intervention, Steering, stack_edits
from isv_lens.core.sites import Kind
from isv_lens.engine.budget import cache_budget, token_budget
from isv_lens.engine.checking import SHORT, choose_route, fixed_noise, short_cut
from isv_lens.engine.guards import check_finite, out_of_memory, running
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.steppers import CachedStepper, Offsets, PlainStepper, Stepper
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree, agree_when_steered
from isv_lens.models.chat import Text


class Request(NamedTuple):
    prompt: tuple[int, ...]
    steering: Steering = ()
    stream: int = 0  # requests with one stream and seed draw the same random numbers


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Nothing is taken from the model's stored generation config but its end tokens."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1; got {self.max_new_tokens}.")
        if not 0 <= self.temperature < math.inf or self.seed < 0:
            raise InputError(f"temperature and seed must not be negative; got {self.temperature} and {self.seed}.")


def decode(
    lm: ModelAdapter,
    requests: Sequence[Request],
    sampling: Sampling,
    batch_tokens: int | None = None,
    advance: Callable[[int], object] = lambda n: None,
) -> list[tuple[int, ...]]:
    """Each request's new tokens, without the one that ended its turn. `advance` counts finished requests."""
    order = sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt))
    kinds = {item.site.kind for request in requests for item in request.steering}
    stepper = _choose_stepper(lm, requests[order[0]].prompt, sampling.max_new_tokens, kinds)
    budget = (cache_budget if isinstance(stepper, CachedStepper) else token_budget)(lm, batch_tokens)
    answers: dict[int, tuple[int, ...]] = {}
    regime = Rotary.of(lm).regime

    def group(i: int) -> Any:
        """Rows whose rotary frequencies change as they grow must all change at the same step."""
        n = len(requests[i].prompt)
        return regime(n) if regime(n) == regime(n + sampling.max_new_tokens - 1) else n

    while len(answers) < len(requests):
        length = len(requests[order[len(answers)]].prompt) + sampling.max_new_tokens
        batch = list(next(groupby(order[len(answers) :][: max(1, budget // length)], group))[1])
        try:
            with running():
                found = _decode_batch(lm, stepper, [requests[i] for i in batch], sampling)
        except MemoryError:
            if len(batch) == 1:
                raise out_of_memory(lm, length) from None
            budget = len(batch) // 2 * length
            continue
        answers.update(zip(batch, found, strict=True))
        advance(len(batch))
    return [answers[i] for i in range(len(requests))]


def _decode_batch(
    lm: ModelAdapter, stepper: Stepper, requests: Sequence[Request], sampling: Sampling
) -> list[tuple[int, ...]]:
    offsets: Offsets = stack_edits([request.steering for request in requests], lm.shape)
    offsets = _each_offset(offsets, lambda offset: offset.to(lm.device))
    # Each row has its own random numbers, so its text does not depend on the batch that it is in.
    draws = np.stack(
        [np.random.default_rng([sampling.seed, r.stream]).random(sampling.max_new_tokens) for r in requests]
    )
    answers: list[list[int]] = [[] for _ in requests]
    live = list(range(len(requests)))
    logits = stepper.start([request.prompt for request in requests], offsets)
    for step in range(sampling.max_new_tokens):
        check_finite(logits.amax(-1), lm)
        tokens = _pick(logits, sampling.temperature, draws[live, step]).tolist()
        going = [i for i, token in enumerate(tokens) if token not in lm.end_tokens]
        for i in going:
            answers[live[i]].append(tokens[i])
        if not going or step + 1 == sampling.max_new_tokens:
            break
        if len(going) < len(live):
            going = _filling_holes(going)
            kept = torch.tensor(going, device=lm.device)
            stepper.keep(kept)
            offsets, live = _each_offset(offsets, itemgetter(kept)), [live[i] for i in going]
        logits = stepper.step(torch.tensor([tokens[i] for i in going], device=lm.device), offsets)
    return [tuple(answer) for answer in answers]


def _filling_holes(going: list[int]) -> list[int]:
    """The last rows take the places of the finished ones, so that the rest of the cache stays where it is."""
    staying, last = set(going), reversed(going)
    return [i if i in staying else next(last) for i in range(len(going))]


def _pick(
    logits: Float[Tensor, "row vocab"], temperature: float, draws: Float[np.ndarray, " row"]
) -> Int[Tensor, " row"]:
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    targets = torch.from_numpy(draws).to(cumulative)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets)[:, 0]


def _each_offset(offsets: Offsets, change: Callable[[Tensor], Tensor]) -> Offsets:
    return {point: {step: change(tensor) for step, tensor in own.items()} for point, own in offsets.items()}


def _choose_stepper(lm: ModelAdapter, prompt: tuple[int, ...], n_new: int, kinds: set[Kind]) -> Stepper:
    """The cache is trusted only after it has matched uncached passes, with padding, steering and a dropped row."""
    short, regime = prompt[:SHORT], Rotary.of(lm).regime
    while regime(len(short)) != regime(0):  # the trial's rows differ in length, and share a pass
        short = short[: len(short) // 2]
    head, device = short[: max(1, len(short) - 2)], lm.device
    middle = [site for site in lm.shape.all_heads() if site.layer == lm.shape.n_layers // 2]
    steering = [Intervention(*pair, 2.0) for pair in zip(middle, fixed_noise(*lm.shape.size[1:]), strict=True)]

    def trial(stepper: Stepper) -> Float[Tensor, "2 pair vocab"]:
        offsets = stack_edits([(), (), steering], lm.shape)
        first = stepper.start([head, head[:3], head[:3]], offsets)
        second = stepper.step(torch.tensor(short[-1:] * 3, device=device), offsets)
        stepper.keep(torch.tensor([2, 1], device=device))
        third = stepper.step(torch.tensor(short[:1] * 2, device=device), stack_edits([steering, ()], lm.shape))
        # The long row is never steered, so it is its own pair.
        logits = torch.stack([first[[0, 0]], second[[0, 0]], first[1:], second[1:], third.flip(0)], dim=1).float()
        return logits - logits.mean(-1, keepdim=True)  # a shift of all logits changes no prediction

    def check(cached: CachedStepper) -> bool:
        expected = trial(PlainStepper(lm))
        check_finite(expected[0], lm)
        if not agree_when_steered(trial(cached), expected, lm.dtype):
            return False
        return not lm.hugging_face or agree(*cached.far_step(prompt[:16], max(2, length - 1)), lm.dtype)

    # Only a read can show that the copy has the other kinds of site where the bridge has them.
    if lm.hugging_face and not all(choose_route(lm, [Text(short)], kind).packs for kind in kinds - {"head"}):
        return PlainStepper(lm)
    length = len(prompt) + n_new if lm.hugging_face else len(short)
    return short_cut(lm, "generate", length, lambda: CachedStepper(lm), check) or PlainStepper(lm)
