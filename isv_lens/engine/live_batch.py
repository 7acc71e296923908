"""The answers that are being written together. Each row has its own steering, and may begin and end at any step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Steering, stack_edits
from isv_lens.engine.guards import check_finite
from isv_lens.engine.steppers import CachedStepper, Offsets, Stepper, of_rows
from isv_lens.models.adapter import ModelAdapter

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


class _Row(NamedTuple):
    place: int  # among all the requests
    request: Request
    draws: Float[np.ndarray, " token"]  # its own random numbers, so that its text does not depend on the batch
    answer: list[int]


class LiveBatch:
    _logits: Float[Tensor, "row vocab"]  # of each row's next token
    _offsets: Offsets

    def __init__(self, lm: ModelAdapter, stepper: Stepper, sampling: Sampling) -> None:
        self._lm, self._stepper, self._sampling = lm, stepper, sampling
        self._rows: list[_Row] = []

    @property
    def places(self) -> list[int]:
        return [row.place for row in self._rows]

    @property
    def progress(self) -> float:
        """In answers of the full length."""
        return sum(len(row.answer) for row in self._rows) / self._sampling.max_new_tokens

    def add(self, requests: Mapping[int, Request]) -> None:
        """By their places. They can join earlier rows only where the stepper `refills`."""
        new, sampling = list(requests.values()), self._sampling
        arguments = [request.prompt for request in new], self._offsets_of(new), distinct_steerings(new)[1]
        if self._rows:
            assert isinstance(self._stepper, CachedStepper)
            self._logits = torch.cat([self._logits, self._stepper.refill(*arguments)])
            self._offsets = self._offsets_of([row.request for row in self._rows] + new)
        else:
            self._logits, self._offsets = self._stepper.start(*arguments), arguments[1]
        for place, request in requests.items():
            draws = np.random.default_rng([sampling.seed, request.stream]).random(sampling.max_new_tokens)
            self._rows.append(_Row(place, request, draws, []))

    def advance(self) -> dict[int, tuple[int, ...]]:
        """Take a step, or a few on a GPU. Gives the answers that ended, by their places."""
        lm, rows, peaks, picked = self._lm, self._rows, list[Tensor](), list[Tensor]()
        n_steps = min(_steps_at_once(lm), self._sampling.max_new_tokens - max(len(row.answer) for row in rows))
        draws = np.stack([row.draws[len(row.answer) :][:n_steps] for row in rows], axis=1)
        for draw in torch.from_numpy(draws).float().to(self._logits.device):
            if picked:
                self._step(picked[-1])
            peak, tokens = _pick(self._logits, self._sampling.temperature, draw)
            peaks.append(peak)
            picked.append(tokens)
        check_finite(torch.stack(peaks), lm)
        goes_on = list(map(self._extend, rows, torch.stack(picked, dim=1).tolist(), strict=True))
        going = _filling_holes([i for i, goes in enumerate(goes_on) if goes])
        if 0 < len(going) < len(rows):
            kept = torch.tensor(going, device=lm.device)
            self._stepper.keep(kept)
            self._offsets, tokens = of_rows(self._offsets, kept), tokens[going]
        if going:
            self._step(tokens)
        self._rows = [rows[i] for i in going]
        return {row.place: tuple(row.answer) for row, goes in zip(rows, goes_on, strict=True) if not goes}

    def _step(self, tokens: Int[Tensor, " row"]) -> None:
        self._logits = self._stepper.step(tokens.to(self._lm.device), self._offsets)

    def _extend(self, row: _Row, tokens: Sequence[int]) -> bool:
        """Whether the answer goes on after these tokens."""
        for token in tokens:
            if token in self._lm.end_tokens:
                return False
            row.answer.append(token)
            if row.request.is_enough and row.request.is_enough(row.answer):
                return False
        return len(row.answer) < self._sampling.max_new_tokens

    def _offsets_of(self, requests: Sequence[Request]) -> Offsets:
        steerings, steering_of = distinct_steerings(requests)
        return of_rows(stack_edits(steerings, self._lm.shape), torch.tensor(steering_of, device=self._lm.device))


def distinct_steerings(requests: Sequence[Request]) -> tuple[list[Steering], list[int]]:
    """Each steering once, and each request's place among them."""
    distinct = {id(request.steering): request.steering for request in requests}
    place = {key: i for i, key in enumerate(distinct)}
    return list(distinct.values()), [place[id(request.steering)] for request in requests]


def _steps_at_once(lm: ModelAdapter) -> int:
    return 1 if lm.device.type == "cpu" else _GPU_STEPS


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
