"""Steered generation: which requests share a batch, and on which route."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, islice, takewhile
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.errors import SlowRouteWarning
from isv_lens.core.interventions import Intervention, conditions_of, decided, stack_edits
from isv_lens.core.sites import Head, Kind
from isv_lens.engine.budget import cache_budget, most_rows, prompt_budget, token_budget
from isv_lens.engine.checking import SHORT, choose_route, fixed_noise, short_cut
from isv_lens.engine.guards import check_finite, out_of_memory, running
from isv_lens.engine.live_batch import LiveBatch, Request, Sampling, distinct_steerings
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.routes import PaddedRoute
from isv_lens.engine.runner import conditions_met
from isv_lens.engine.steppers import CachedStepper, PlainStepper, Stepper
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree, agree_when_steered
from isv_lens.models.chat import Text

_LEAST_PACKED = 8  # fewer prompts do not repay the check of the packed route
_REFILL_AT = 0.25  # of a batch's rows. Refilling copies the cache, so it waits until few are left


def decode(
    lm: ModelAdapter,
    requests: Sequence[Request],
    sampling: Sampling,
    batch_tokens: int | None = None,
    advance: Callable[[float], object] = lambda n: None,
) -> list[tuple[int, ...]]:
    """Each request's new tokens, without the one that ended its turn. `advance` counts requests, step by step."""
    requests = _decided(lm, requests, batch_tokens)
    (steerings, steering_of), lengths = distinct_steerings(requests), [len(request.prompt) for request in requests]
    kinds = {item.site.kind for steering in steerings for item in steering}
    packed_tokens = token_budget(lm, batch_tokens) if len(requests) >= _LEAST_PACKED else 0
    longest = max((request.prompt for request in requests), key=len)
    stepper = _choose_stepper(lm, longest, sampling.max_new_tokens, kinds, packed_tokens)
    # Within a factor of two in length, rows with one steering stay together, so that they share their common start.
    sizes = [n.bit_length() for n in lengths] if stepper.pads else lengths
    order = sorted(range(len(requests)), key=lambda i: (-sizes[i], steering_of[i], -lengths[i]))
    budget = (cache_budget if isinstance(stepper, CachedStepper) else token_budget)(lm, batch_tokens)
    most_prompt_tokens = math.inf if stepper.packs else prompt_budget(lm, batch_tokens)
    n_new, row_limit, regime = sampling.max_new_tokens, most_rows(lm), Rotary.of(lm).regime

    def group(i: int) -> Any:
        """Rows whose rotary frequencies change as they grow must all change at the same step."""
        n = lengths[i]
        return regime(n) if stepper.pads and regime(n) == regime(n + n_new - 1) else n

    def joining(live: list[int], waiting: deque[int]) -> list[int]:
        if not waiting or (live and not (stepper.refills and group(live[0]) == regime(lengths[live[0]]))):
            return []
        near = list(islice(waiting, max(1, budget // (lengths[waiting[0]] + n_new))))
        length, first = max(lengths[i] for i in live + near), (live or near)[0]
        n_rows = max(1, int(min(budget // (length + n_new), most_prompt_tokens / length, row_limit)))
        room = n_rows - len(live) if len(live) <= _REFILL_AT * n_rows else 0
        return list(takewhile(lambda i: group(i) == group(first), near[:room]))

    answers: dict[int, tuple[int, ...]] = {}
    batch, waiting, told = LiveBatch(lm, stepper, sampling), deque(order), 0.0
    while (rows := batch.places) or waiting:
        new = [waiting.popleft() for _ in joining(rows, waiting)]
        try:
            with running():
                if new:
                    fullest = rows + new
                    batch.add({i: requests[i] for i in new})
                answers |= batch.advance()
        except MemoryError:  # these rows start again, in smaller batches
            length = max(lengths[i] for i in fullest) + n_new
            if len(fullest) == 1:
                raise out_of_memory(lm, length) from None
            budget = len(fullest) // 2 * length
            batch, waiting = LiveBatch(lm, stepper, sampling), deque(i for i in order if i not in answers)
        done = max(told, len(answers) + batch.progress)
        advance(done - told)
        told = done
    return [answers[i] for i in range(len(requests))]


def _decided(lm: ModelAdapter, requests: Sequence[Request], batch_tokens: int | None) -> Sequence[Request]:
    """Each request with the part of its steering that its prompt calls for. Those that are alike still share one."""
    if not (conditions := conditions_of(chain(*distinct_steerings(requests)[0]))):
        return requests
    met = conditions_met(lm, [request.prompt for request in requests], conditions, batch_tokens)
    keys = [(id(request.steering), own) for request, own in zip(requests, met, strict=True)]
    steerings = {
        key: decided(request.steering, key[1]) for key, request in dict(zip(keys, requests, strict=True)).items()
    }
    return [request._replace(steering=steerings[key]) for key, request in zip(keys, requests, strict=True)]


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
