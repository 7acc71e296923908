"""Steered generation. A batch can hold a different steering in each row, and finished rows leave it."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import InputError, SlowRouteWarning
from isv_lens.core.interventions import Intervention, Steering, conditions_of, decided, stack_edits
from isv_lens.core.sites import Head, Kind
from isv_lens.engine.budget import cache_budget, most_rows, prompt_budget, token_budget
from isv_lens.engine.checking import SHORT, choose_route, fixed_noise, short_cut
from isv_lens.engine.guards import check_finite, out_of_memory, running
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.routes import PaddedRoute
from isv_lens.engine.runner import conditions_met
from isv_lens.engine.steppers import CachedStepper, PlainStepper, Stepper, of_rows
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree, agree_when_steered
from isv_lens.models.chat import Text

_LEAST_PACKED = 8  # fewer prompts do not repay the check of the packed route
_GPU_STEPS = 8  # that are queued before the host reads their tokens, and drops the finished rows


class Request(NamedTuple):
    prompt: tuple[int, ...]
    steering: Steering = ()
    stream: int = 0  # requests with one stream and seed draw the same random numbers
    is_enough: Callable[[Sequence[int]], bool] | None = None  # ends the answer early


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
    advance: Callable[[float], object] = lambda n: None,
) -> list[tuple[int, ...]]:
    """Each request's new tokens, without the one that ended its turn. `advance` counts requests, step by step."""
    requests = _decided(lm, requests, batch_tokens)
    (steerings, steering_of), lengths = _distinct_steerings(requests), [len(request.prompt) for request in requests]
    kinds = {item.site.kind for steering in steerings for item in steering}
    packed_tokens = token_budget(lm, batch_tokens) if len(requests) >= _LEAST_PACKED else 0
    longest = max((request.prompt for request in requests), key=len)
    stepper = _choose_stepper(lm, longest, sampling.max_new_tokens, kinds, packed_tokens)
    # Within a factor of two in length, rows with one steering stay together, so that they share their common start.
    sizes = [n.bit_length() for n in lengths] if stepper.pads else lengths
    order = sorted(range(len(requests)), key=lambda i: (-sizes[i], steering_of[i], -lengths[i]))
    budget = (cache_budget if isinstance(stepper, CachedStepper) else token_budget)(lm, batch_tokens)
    most_prompt_tokens = math.inf if stepper.packs else prompt_budget(lm, batch_tokens)
    row_limit = most_rows(lm)
    answers: dict[int, tuple[int, ...]] = {}
    regime, told = Rotary.of(lm).regime, 0.0

    def tell(done_in_batch: float) -> None:
        nonlocal told
        done = max(told, len(answers) + done_in_batch)  # a batch that ran out of memory starts again
        advance(done - told)
        told = done

    def group(i: int) -> Any:
        """Rows whose rotary frequencies change as they grow must all change at the same step."""
        n = lengths[i]
        return regime(n) if stepper.pads and regime(n) == regime(n + sampling.max_new_tokens - 1) else n

    while len(answers) < len(requests):
        waiting = order[len(answers) :][: max(1, budget // (lengths[order[len(answers)]] + sampling.max_new_tokens))]
        length = max(lengths[i] for i in waiting) + sampling.max_new_tokens
        n_rows = min(budget // length, most_prompt_tokens / (length - sampling.max_new_tokens), row_limit)
        batch = list(next(groupby(waiting[: max(1, int(n_rows))], group))[1])
        try:
            with running():
                found = _decode_batch(lm, stepper, [requests[i] for i in batch], sampling, tell)
        except MemoryError:
            if len(batch) == 1:
                raise out_of_memory(lm, length) from None
            budget = len(batch) // 2 * length
            continue
        answers.update(zip(batch, found, strict=True))
        tell(0)
    return [answers[i] for i in range(len(requests))]


def _decided(lm: ModelAdapter, requests: Sequence[Request], batch_tokens: int | None) -> Sequence[Request]:
    """Each request with the part of its steering that its prompt calls for. Those that are alike still share one."""
    if not (conditions := conditions_of(chain(*_distinct_steerings(requests)[0]))):
        return requests
    met = conditions_met(lm, [request.prompt for request in requests], conditions, batch_tokens)
    keys = [(id(request.steering), own) for request, own in zip(requests, met, strict=True)]
    steerings = {
        key: decided(request.steering, key[1]) for key, request in dict(zip(keys, requests, strict=True)).items()
    }
    return [request._replace(steering=steerings[key]) for key, request in zip(keys, requests, strict=True)]


def _distinct_steerings(requests: Sequence[Request]) -> tuple[list[Steering], list[int]]:
    """Each steering once, and each request's place among them."""
    distinct = {id(request.steering): request.steering for request in requests}
    place = {key: i for i, key in enumerate(distinct)}
    return list(distinct.values()), [place[id(request.steering)] for request in requests]


def _decode_batch(
    lm: ModelAdapter, stepper: Stepper, requests: Sequence[Request], sampling: Sampling, tell: Callable[[float], None]
) -> list[tuple[int, ...]]:
    steerings, steering_of = _distinct_steerings(requests)
    offsets = of_rows(stack_edits(steerings, lm.shape), torch.tensor(steering_of, device=lm.device))
    # Each row has its own random numbers, so its text does not depend on the batch that it is in.
    streams = [np.random.default_rng([sampling.seed, r.stream]).random(sampling.max_new_tokens) for r in requests]
    answers: list[list[int]] = [[] for _ in requests]
    live, unread, peaks = list(range(len(requests))), list[Tensor](), list[Tensor]()
    logits = stepper.start([request.prompt for request in requests], offsets, steering_of)
    draws, at_once = torch.from_numpy(np.stack(streams)).float().to(logits.device), _steps_at_once(lm)
    for step in range(1, sampling.max_new_tokens + 1):
        peak, tokens = _pick(logits, sampling.temperature, draws[:, step - 1])
        peaks.append(peak)
        unread.append(tokens)
        if step % at_once == 0 or step == sampling.max_new_tokens:
            check_finite(torch.stack(peaks), lm)
            rows = enumerate(zip(live, torch.stack(unread, dim=1).tolist(), strict=True))
            going = [row for row, (i, new) in rows if _extend(answers[i], new, requests[i], lm)]
            unread, peaks = [], []
            if not going or step == sampling.max_new_tokens:
                break
            tell(len(requests) - len(going) * (1 - step / sampling.max_new_tokens))
            if len(going) < len(live):
                going = _filling_holes(going)
                kept = torch.tensor(going, device=lm.device)
                stepper.keep(kept)
                offsets, live, tokens, draws = (
                    of_rows(offsets, kept),
                    [live[i] for i in going],
                    tokens[going],
                    draws[going],
                )
        logits = stepper.step(tokens.to(lm.device), offsets)
    return [tuple(answer) for answer in answers]


def _steps_at_once(lm: ModelAdapter) -> int:
    return 1 if lm.device.type == "cpu" else _GPU_STEPS


def _extend(answer: list[int], tokens: Sequence[int], request: Request, lm: ModelAdapter) -> bool:
    """Whether the answer goes on after these tokens."""
    for token in tokens:
        if token in lm.end_tokens:
            return False
        answer.append(token)
        if request.is_enough and request.is_enough(answer):
            return False
    return True


def _filling_holes(going: list[int]) -> list[int]:
    """The last rows take the places of the finished ones, so that the rest of the cache stays where it is."""
    staying, last = set(going), reversed(going)
    return [i if i in staying else next(last) for i in range(len(going))]


def _pick(
    logits: Float[Tensor, "row vocab"], temperature: float, draws: Float[Tensor, " row"]
) -> tuple[Float[Tensor, " row"], Int[Tensor, " row"]]:
    """The largest logit, which shows any that is not finite, and the next token."""
    peak, greedy = logits.max(-1)
    if temperature == 0:
        return peak, greedy
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
    return peak, drawn.clamp(max=logits.shape[1] - 1)  # a NaN must reach its check, and not fail as an index first


def _choose_stepper(
    lm: ModelAdapter, prompt: tuple[int, ...], n_new: int, kinds: set[Kind], packed_tokens: int
) -> Stepper:
    """The cache is trusted only after it has matched uncached passes, with padding, steering and a dropped row."""
    short, regime = prompt[:SHORT], Rotary.of(lm).regime
    while regime(len(short)) != regime(0):  # the trial's rows differ in length, and share a pass
        short = short[: len(short) // 2]
    head, device = short[: max(1, len(short) - 2)], lm.device
    middle = lm.shape.occupied[len(lm.shape.occupied) // 2]
    steering = [Intervention(Head(middle, i), noise, 2.0) for i, noise in enumerate(fixed_noise(*lm.shape.at(middle)))]

    def trial(stepper: Stepper, other: tuple[int, ...]) -> Float[Tensor, "2 pair vocab"]:
        offsets = stack_edits([(), (), steering], lm.shape)
        first = stepper.start([head, other, other], offsets, [0, 0, 1])
        second = stepper.step(torch.tensor(short[-1:] * 3, device=device), offsets)
        stepper.keep(torch.tensor([2, 1], device=device))
        third = stepper.step(torch.tensor(short[:1] * 2, device=device), stack_edits([steering, ()], lm.shape))
        # The long row is never steered, so it is its own pair.
        logits = torch.stack([first[[0, 0]], second[[0, 0]], first[1:], second[1:], third.flip(0)], dim=1).float()
        return logits - logits.mean(-1, keepdim=True)  # a shift of all logits changes no prediction

    def check(cached: CachedStepper) -> bool:
        other = head[:3] if cached.pads else head[::-1]
        expected = trial(PlainStepper(lm), other)
        check_finite(expected[0], lm)
        if not agree_when_steered(trial(cached, other), expected, lm.dtype):
            return False
        return not cached.own_cache or agree(*cached.far_step(prompt[:16], max(2, length - 1)), lm.dtype)

    # Only a read can show that the copy has the other kinds of site where the bridge has them.
    if lm.hugging_face and any(choose_route(lm, [Text(short)], kind) == PaddedRoute(lm) for kind in kinds - {"head"}):
        return PlainStepper(lm)
    length = len(prompt) + n_new if lm.hugging_face else len(short)
    with warnings.catch_warnings(action="ignore", category=SlowRouteWarning):  # prompts are then padded, as usual
        packed_tokens *= bool(packed_tokens and lm.hugging_face and choose_route(lm, [Text(prompt)]).packs)
    job = "generate packed" if packed_tokens else "generate"
    return short_cut(lm, job, length, lambda: CachedStepper(lm, packed_tokens), check) or PlainStepper(lm)
