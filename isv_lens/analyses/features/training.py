"""The one trainer. Rows stream into a buffer of fixed size, which is shuffled, trained on, and then filled again."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.optim.adam import adam

from isv_lens.analyses.features.checkpoints import Checkpoint
from isv_lens.analyses.features.dictionary import Dictionary, Rows
from isv_lens.analyses.features.step import gradients
from isv_lens.core.errors import DataError, NumericalError
from isv_lens.core.progress import progress_bar

SAVE_SECONDS = 20.0
_SAVING_SHARE = 0.05  # of the time, at most: a large dictionary is saved less often
_MOST_REVIVED = 256  # dead features in one step, whose products are dense
_WARM_UP, _DECAY = 0.03, 0.4  # shares of the run
_MOMENTUM = 0.95  # of the threshold's running mean

Chunks = Callable[[int], Iterator[Rows]]  # the rows, from the chunk of this number on


@dataclass(frozen=True)
class Schedule:
    tokens: int
    passes: int  # over each filling of the buffer
    buffer: int
    batch: int
    k: int
    learning_rate: float
    seed: int

    @property
    def n_fillings(self) -> int:
        return math.ceil(self.tokens / self.buffer)

    @property
    def n_steps(self) -> int:
        return max(1, self.tokens * self.passes // self.batch)

    def size_of(self, filling: int) -> int:
        """All are alike, since many passes over a small last one would overfit it."""
        return (filling + 1) * self.tokens // self.n_fillings - filling * self.tokens // self.n_fillings

    def rate_at(self, share: float) -> float:
        return self.learning_rate * min(1, share / _WARM_UP, (1 - share) / _DECAY)


class Trainer:
    """A dictionary with Adam's state. Its steps change the dictionary in place."""

    def __init__(self, dictionary: Dictionary, k: int, n_steps: int) -> None:
        self.dictionary, self.k, self.n_done = dictionary, k, 0
        self.patience = min(max(5, n_steps // 20), 2000)  # steps without firing, after which a feature is dead
        self.last_fired = torch.zeros_like(dictionary.encoder_bias, dtype=torch.long)
        self.moments = [[torch.zeros_like(weight) for weight in dictionary.weights] for _ in range(2)]

    def step(self, rows: Rows, rate: float) -> None:
        dictionary = self.dictionary
        dead = (self.n_done - self.last_fired > self.patience).nonzero()[:, 0]
        dead = dead.roll(-self.n_done * _MOST_REVIVED % max(1, len(dead)))[:_MOST_REVIVED]  # they take turns
        step = gradients(dictionary, rows, self.k, dead)
        counts = [rows.new_full((), self.n_done) for _ in step.gradients]
        usual = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
        adam(dictionary.weights, step.gradients, *self.moments, [], counts, fused=True, lr=rate, **usual)  # type: ignore
        self.n_done += 1
        self.last_fired[step.fired] = self.n_done
        dictionary.threshold.lerp_(step.smallest, max(1 - _MOMENTUM, 1 / self.n_done))

    @property
    def state(self) -> dict[str, torch.Tensor]:
        moments = {f"moment.{i}.{j}": value for i, some in enumerate(self.moments) for j, value in enumerate(some)}
        return moments | {"last_fired": self.last_fired}


@dataclass
class _Place:
    """How far a run has come."""

    filling: int = 0
    n_rows: int = 0  # in the buffer
    step: int = 0  # within this filling
    chunk: int = 0
    n_taken: int = 0  # of that chunk's rows


class Training:
    """One run. Interrupted and resumed, it ends with the very weights that it would have had."""

    def __init__(self, schedule: Schedule, checkpoint: Checkpoint, device: torch.device, progress: bool) -> None:
        self.schedule, self.checkpoint, self.device, self.progress = schedule, checkpoint, device, progress
        self.place, self.buffer = _Place(), torch.empty(0, 0)
        self.trainer: Trainer | None = None
        self._due = time.monotonic() + SAVE_SECONDS

    def run(self, chunks: Chunks, start: Callable[[Rows], Dictionary], title: str = "Training") -> Dictionary:
        """`start` makes the first weights from the first filling."""
        schedule = self.schedule
        if stored := self.checkpoint.load():
            if "place" not in stored[0]:
                return Dictionary.from_stored(*stored)
            self._restore(*stored)
        del stored
        source = _Source(chunks(self.place.chunk))
        # Half of the bar is for reading, and half for the steps.
        with progress_bar(title, 2 * schedule.tokens, self.progress) as bar:
            bar.n = bar.initial = 2 * sum(map(schedule.size_of, range(self.place.filling))) + self.place.n_rows
            while self.place.filling < schedule.n_fillings:
                self._fill(source, bar.update)
                if self.place.n_rows >= schedule.batch:
                    self.trainer = self.trainer or self._trainer(start(self.buffer[: self.place.n_rows]))
                    self._train(self.trainer, bar.update)
                self.place = replace(self.place, filling=self.place.filling + 1, n_rows=0, step=0)
        if self.trainer is None:
            raise DataError(f"The texts gave fewer than {schedule.batch} tokens to train on. Give more with --texts.")
        dictionary = self.trainer.dictionary.to("cpu")
        if not all(weight.isfinite().all() for weight in dictionary.weights):
            raise NumericalError("Training gave weights that are not finite. Lower --learning-rate.")
        self.checkpoint.save(*dictionary.to_stored())
        return dictionary

    def _fill(self, source: "_Source", advance: Callable[[float], object]) -> None:
        place, size = self.place, self.schedule.size_of(self.place.filling)
        while place.n_rows < size and (rows := source.take(place, size - place.n_rows)) is not None:
            self._append(rows)
            advance(len(rows))
            self._save_if_due()

    def _append(self, rows: Rows) -> None:
        if not len(rows):
            return
        if not len(self.buffer):
            self.buffer = torch.empty(math.ceil(self.schedule.tokens / self.schedule.n_fillings), rows.shape[1])
        self.buffer[self.place.n_rows :][: len(rows)] = rows
        self.place.n_rows += len(rows)

    def _train(self, trainer: Trainer, advance: Callable[[float], object]) -> None:
        schedule, place = self.schedule, self.place
        per_pass = place.n_rows // schedule.batch
        n_steps = per_pass * schedule.passes
        advance(place.step * place.n_rows / n_steps)
        while place.step < n_steps:
            turn, first = divmod(place.step, per_pass)
            order = np.random.default_rng([schedule.seed, place.filling, turn]).permutation(place.n_rows)
            for batch in torch.from_numpy(order).split(schedule.batch)[first:per_pass]:
                share = (place.filling + (place.step + 0.5) / n_steps) / schedule.n_fillings
                trainer.step(self.buffer[batch].to(self.device), schedule.rate_at(share))
                place.step += 1
                advance(place.n_rows / n_steps)
                self._save_if_due()

    def _trainer(self, dictionary: Dictionary) -> Trainer:
        return Trainer(dictionary.to(self.device), self.schedule.k, self.schedule.n_steps)

    def _save_if_due(self) -> None:
        if (began := time.monotonic()) < self._due:
            return
        record: dict[str, Any] = {"place": asdict(self.place)}
        arrays = {"buffer": self.buffer[: self.place.n_rows].numpy()}
        if self.trainer:
            sizes, weights = self.trainer.dictionary.to_stored()
            record |= sizes | {"n_done": self.trainer.n_done}
            arrays |= weights | {name: value.numpy(force=True) for name, value in self.trainer.state.items()}
        self.checkpoint.save(record, arrays)
        ended = time.monotonic()
        self._due = ended + (SAVE_SECONDS and max(SAVE_SECONDS, (ended - began) / _SAVING_SHARE))

    def _restore(self, record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.place = _Place(**record["place"] | {"n_rows": 0})
        self._append(torch.from_numpy(arrays["buffer"]))
        if "n_done" in record:
            self.trainer = self._trainer(Dictionary.from_stored(record, arrays))
            self.trainer.n_done = record["n_done"]
            for name, value in self.trainer.state.items():
                value.copy_(torch.from_numpy(arrays[name]))


@dataclass
class _Source:
    """Deals out the rows of one chunk after another, and notes how far it has come."""

    chunks: Iterator[Rows]
    current: Rows | None = None

    def take(self, place: _Place, most: int) -> Rows | None:
        if (chunk := next(self.chunks, None) if self.current is None else self.current) is None:
            return None
        rows = chunk[place.n_taken :][:most]
        self.current, place.n_taken = chunk, place.n_taken + len(rows)
        if place.n_taken >= len(chunk):
            self.current, place.chunk, place.n_taken = None, place.chunk + 1, 0
        return rows
