"""A set of texts, packed once and then read or differentiated under any number of steerings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from isv_lens.core.cache import digest
from isv_lens.core.conditions import Condition
from isv_lens.core.interventions import Readout, Steering, conditions_of, decided
from isv_lens.core.sites import Input, Kind, Resid
from isv_lens.engine import measurements
from isv_lens.engine.budget import residual_budget, token_budget
from isv_lens.engine.checking import choose_route
from isv_lens.engine.guards import check_finite, out_of_memory, running
from isv_lens.engine.packing import Batch, Marks, pack
from isv_lens.engine.passes import Pass
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.routes import Checkpoint, PaddedRoute, Residuals, Route, resume
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.models.user_hooks import without_hooks


class Predictions(NamedTuple):
    log_prob: Float[np.ndarray, "steering text"]  # the mean over the answer's tokens
    is_top: Bool[np.ndarray, "steering text"]  # whether the answer's last token was the most likely one


class BatchRunner:
    """Holds one layer's residual for each batch, so a sweep in layer order runs each lower layer once.

    It holds as many as memory allows. The other batches run their lower layers again in every pass.

    Args:
        batch_tokens: the most tokens in one pass; by default chosen from the device and the model.
        gradients: size the batches for a backward pass.
        marks: texts share a token only where these agree. With a mark for each text, `Pass.slopes` tells them apart.
        beside: for each text, another that its passes also run.
        fill: the share of the budget that a batch takes, where its passes need room to branch.
        start: another runner's `residuals`, which hold all these texts. The layers below them are then not run.
    """

    def __init__(
        self,
        lm: ModelAdapter,
        texts: Sequence[Text],
        batch_tokens: int | None = None,
        *,
        gradients: bool = False,
        marks: Marks | None = None,
        beside: Sequence[Text] = (),
        fill: float = 1.0,
        start: Residuals | None = None,
    ) -> None:
        self.lm, self.texts, self._marks, self._fill = lm, texts, marks, fill
        self.budget, self._start = token_budget(lm, batch_tokens, gradients), start
        self._most_held = residual_budget(lm)
        self._by_conditions: dict[str, list[tuple[tuple[bool, ...], list[int], BatchRunner]]] = {}
        self._kinds: set[Kind | Input] = {"head"}
        self._all, regime = [*texts, *beside], Rotary.of(lm).regime
        self._regimes = [[regime(len(text.tokens)) for text in self._all[i :: len(texts)]] for i in range(len(texts))]
        self._take(choose_route(lm, self._all))

    def read(
        self, readout: Readout, steerings: Sequence[Steering] = ((),)
    ) -> Float[Tensor, "steering text site *d_head"]:
        """The readout of every text under each steering, in fp32 on the host."""
        self.use([readout.sites[0].kind])
        return self._steered(partial(measurements.read, readout=readout), steerings, min(readout.sites).layer)

    def predict(self, steerings: Sequence[Steering] = ((),)) -> Predictions:
        """How likely each text's answer is under each steering."""
        log_prob, is_top = self._steered(measurements.predict, steerings, self.lm.shape.n_layers).unbind(-1)
        return Predictions(log_prob.double().numpy(), is_top.bool().numpy())

    def diverge(self, steering: Steering) -> Float[Tensor, " text"]:
        """How far `steering` moves the next-token distribution along each text's answer, in nats a token."""
        return self._steered(measurements.diverge, [steering], self.lm.shape.n_layers)[0]

    def stream(
        self, readout: Readout, layer: int = 0, positions: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[list[int], Float[Tensor, "text site *d_head"]]]:
        """The unsteered readout, a batch at a time and on the device, with the indices of the batch's texts.

        The residual at `layer`, which must not lie above a site, is kept for the passes that follow.
        `positions` names several tokens in each text, and then each gets a row, text after text.
        """
        return ((members, values) for members, (values,) in self.streams([readout], layer, positions))

    def streams(
        self, readouts: Sequence[Readout], layer: int = 0, positions: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[list[int], list[Float[Tensor, "text site *d_head"]]]]:
        """As `stream`, for several readouts in one pass. Those of one kind must read the same tokens."""

        def work(step: Pass) -> list[Tensor]:
            reads = [measurements.reads_for(step, readout, positions) for readout in readouts]
            output = step.run(reads={point: keep for some in reads for point, keep in some.items()})
            return [measurements.values_of(step, readout, output)[0] for readout in readouts]

        self.use(readout.sites[0].kind for readout in readouts)
        for members, values in self.each(layer, work):
            for value in values:
                check_finite(value, self.lm)
            yield members, values

    def gather(
        self, layer: int, work: Callable[[Pass], Tensor], advance: Callable[[int], object] = int
    ) -> Float[Tensor, "any text *value"]:
        """`work` on every batch from `layer` on, joined on the host in the texts' order. `advance` counts texts.

        This is how a new measurement runs. Call `use` first, with the kinds of point that it touches.
        """
        order, values = [], []
        for members, value in self.each(layer, work):
            order += members
            values.append(value)
            advance(len(members))
        gathered = torch.cat(values, dim=1).cpu()[:, torch.tensor(order).argsort()]  # the one copy to the host
        check_finite(gathered, self.lm)
        return gathered

    def residuals(self, layer: int) -> Residuals | None:
        """Every text's input of `layer`, or of one below. None where there is nothing to resume from, or no room."""
        by_text, layer = {}, min(layer, self.route.last_start)
        has_room = sum(len(batch.tokens) for batch in self._batches) <= self._most_held
        if not has_room or (self._start and self._start.layer == layer):
            return self._start if self._start and self._start.layer <= layer else None
        for members, step in self.each(layer, lambda step: step):
            if step.start is None:
                return None
            for i, path in zip(members, step.batch.paths, strict=True):
                by_text[self.texts[i]] = step.start.residual.flatten(0, 1), path
        return Residuals(layer, by_text)

    def part(self, members: Sequence[int], marks: Marks | None, layer: int) -> "BatchRunner":
        """A runner of some of the texts, which may repeat. It starts from this one's residuals at `layer`."""
        part = copy(self)
        part.texts, part._regimes = [self.texts[i] for i in members], [self._regimes[i] for i in members]
        part._marks, part._kinds, part._start = marks, set(self._kinds), self.residuals(layer)
        part._by_conditions = {}
        part._take(self.route)
        return part

    def use(self, kinds: Iterable[Kind | Input]) -> None:
        """The short cut is checked for each kind of point when that is first met."""
        for kind in sorted(set(kinds) - self._kinds):
            self._kinds.add(kind)
            if (route := choose_route(self.lm, self._all, kind)) == PaddedRoute(self.lm):
                self._take(route)

    def _take(self, route: Route) -> None:
        self.route = route
        self._batches = self._pack(range(len(self.texts)))

    def _pack(self, members: Sequence[int]) -> list[Batch]:
        tree, budget = self.route.packs, int(self.budget * self._fill)
        return pack(self.texts, members, tree, budget, self.lm.device, self._marks, self._regimes.__getitem__)

    def _steered(
        self, measure: Callable[[Pass, Sequence[Steering]], Tensor], steerings: Sequence[Steering], lowest_read: int
    ) -> Tensor:
        """`measure` under each steering, with as many side by side as fill the budget."""

        def work(step: Pass) -> Tensor:
            copies = max(1, self.budget // len(step.batch.tokens))
            return torch.cat([measure(step, steerings[i : i + copies]) for i in range(0, len(steerings), copies)])

        self.use(item.site.kind for steering in steerings for item in steering)
        if conditions := tuple(conditions_of(chain(*steerings))):
            order, values = [], []
            for met, members, part in self._split_by(conditions):
                order += members
                values.append(part._steered(measure, [decided(steering, met) for steering in steerings], lowest_read))
            return torch.cat(values, dim=1)[:, torch.tensor(order).argsort()]
        steered = [item.site.layer for steering in steerings for item in steering]
        return self.gather(min(lowest_read, min(steered, default=0)), work)

    def _split_by(
        self, conditions: tuple[Condition, ...]
    ) -> list[tuple[frozenset[Condition], list[int], "BatchRunner"]]:
        """A runner for the texts that meet the same conditions, since only those can share a steered token."""
        if (key := digest(conditions)) not in self._by_conditions:  # a worker gets new objects with each unit
            held = conditions_met(self.lm, [text.asked for text in self.texts], conditions, self.budget)
            met = [tuple(condition in own for condition in conditions) for own in held]
            groups = {same: [i for i, each in enumerate(met) if each == same] for same in dict.fromkeys(met)}
            self._by_conditions[key] = [(same, own, self.part(own, None, 0)) for same, own in groups.items()]
        return [(frozenset(compress(conditions, same)), own, part) for same, own, part in self._by_conditions[key]]

    def each[T](self, layer: int, work: Callable[[Pass], T]) -> Iterator[tuple[list[int], T]]:
        """`work` on every batch from `layer` on. Out of memory, the batches still to come are halved."""
        done = n_tokens = 0
        while done < len(self._batches):
            batch = self._batches[done]
            try:
                with running():
                    if self._start and Checkpoint not in batch.cache and self.route != PaddedRoute(self.lm):
                        batch.cache[Checkpoint] = self._start.checkpoint(batch, self.texts)
                    result = work(Pass(self.route, batch, resume(self.route, batch, layer)))
            except MemoryError:
                self._back_off(done)
                continue
            if (n_tokens := n_tokens + len(batch.tokens)) > self._most_held:
                batch.cache.clear()
            elif self._start and self._start.layer == layer:  # that one is quickly made again
                batch.cache.pop(Checkpoint, None)
            done += 1
            yield batch.texts, result

    def _back_off(self, done: int) -> None:
        batch = self._batches[done]
        if len(batch.texts) == 1 and self.budget < 2 * len(batch.tokens):
            raise out_of_memory(self.lm, len(batch.tokens)) from None
        self.budget = max(1, self.budget // 2)
        for old in self._batches:
            old.cache.clear()
        self._batches[done:] = self._pack([i for batch in self._batches[done:] for i in batch.texts])


def conditions_met(
    lm: ModelAdapter, prompts: Sequence[tuple[int, ...]], conditions: Sequence[Condition], batch_tokens: int | None
) -> list[frozenset[Condition]]:
    """Those that each prompt meets. It is read alone: with no answer, no steering and no hook of the user's."""
    distinct, sites = list(dict.fromkeys(prompts)), tuple(Resid(n) for n in sorted({c.layer for c in conditions}))
    with without_hooks(lm.model):
        (z,) = BatchRunner(lm, list(map(Text, distinct)), batch_tokens).read(Readout(sites))
    holds = {condition: condition.holds(z[:, sites.index(Resid(condition.layer))]) for condition in conditions}
    met = {prompt: frozenset(c for c in conditions if holds[c][i]) for i, prompt in enumerate(distinct)}
    return [met[prompt] for prompt in prompts]
