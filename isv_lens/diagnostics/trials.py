"""A small job for each of the engine's tuned routes. Each gives values that any route must agree on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.interventions import Intervention, Readout, Steering
from isv_lens.core.sites import Kind, Point, Site
from isv_lens.engine import BatchRunner, Request, Sampling, decode
from isv_lens.engine.checking import fixed_noise
from isv_lens.engine.contrasts import Contrast, Patch, Span
from isv_lens.engine.measurements import Targets
from isv_lens.engine.passes import Pass
from isv_lens.engine.patching import Patcher
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text

_LONG, _NEW_TOKENS = 1280, 12  # the first is past Gemma 3's sliding window


@dataclass(frozen=True, eq=False)
class Inputs:
    """Texts come in pairs that share a question. Edits are made in a middle layer."""

    lm: ModelAdapter
    texts: Sequence[Text]

    def has(self, kind: Kind) -> bool:
        names = (Point(layer, kind).name for layer in range(self.lm.shape.n_layers))
        return kind == "head" or all(name in self.lm.model.hook_dict for name in names)

    def sites(self, kind: Kind) -> tuple[Site, ...]:
        return self.lm.grid(kind).all_heads()

    def edited(self, kind: Kind) -> tuple[Site, ...]:
        return tuple(site for site in self.sites(kind) if site.layer == self._layer)

    def steering(self, kind: Kind) -> Steering:
        """Noise as large as the activations, so that its effect stands clear of rounding."""
        sites = self.edited(kind)
        z = BatchRunner(self.lm, self.texts[:1]).read(Readout(sites))[0, 0, :, : self.lm.grid(kind).at(self._layer)[1]]
        size = float(z.square().mean().sqrt())
        return [Intervention(site, noise, size) for site, noise in zip(sites, fixed_noise(*z.shape), strict=True)]

    @cached_property
    def _layer(self) -> int:
        return self.lm.shape.occupied[(len(self.lm.shape.occupied) - 1) // 2]


class Trial(NamedTuple):
    """`prepare` gives the job, which is all that is timed."""

    name: str
    prepare: Callable[[Inputs], Callable[[], Tensor]]
    is_effect: bool = True  # a difference of two passes, which half precision blurs more
    kind: Kind = "head"  # of the sites that it needs


def _reading(kind: Kind, long: bool = False) -> Callable[[Inputs], Callable[[], Tensor]]:
    def prepare(inputs: Inputs) -> Callable[[], Tensor]:
        texts, readout = inputs.texts, Readout(inputs.sites(kind))
        if long:
            length = min(inputs.lm.context, _LONG // 2 if inputs.lm.device.type == "cpu" else _LONG)
            texts = [Text(tuple(islice(cycle(chain(*(text.tokens for text in texts))), length)))]
        return lambda: BatchRunner(inputs.lm, texts).read(readout)

    return prepare


def _steering(kind: Kind) -> Callable[[Inputs], Callable[[], Tensor]]:
    def prepare(inputs: Inputs) -> Callable[[], Tensor]:
        steering = inputs.steering(kind)
        readout = Readout(tuple(site for site in inputs.sites(kind) if site >= steering[0].site))
        later = slice(len(steering) if len(readout.sites) > len(steering) else 0, None)
        return lambda: BatchRunner(inputs.lm, inputs.texts).read(readout, [(), steering]).diff(dim=0)[:, :, later]

    return prepare


def _likelihood(inputs: Inputs) -> Callable[[], Tensor]:
    steerings = [(), inputs.steering("head")]
    return lambda: torch.from_numpy(BatchRunner(inputs.lm, inputs.texts).predict(steerings).log_prob).diff(dim=0)


def _gradients(inputs: Inputs) -> Callable[[], Tensor]:
    lm, directions = inputs.lm, fixed_noise(1, *inputs.lm.shape.size)
    points = [Point(layer, "head") for layer in lm.shape.occupied]
    marks = [[i] * len(text.tokens) for i, text in enumerate(inputs.texts)]

    def slopes(step: Pass) -> Tensor:
        answers = Targets.answers(step.batch)
        output = step.run(logits_at=answers.at, metric=lambda out: answers.log_prob(out.logits).sum(1), wrt=points)
        return step.slopes(output, directions)

    return lambda: BatchRunner(lm, inputs.texts, gradients=True, marks=marks).gather(0, slopes)


def _patching(inputs: Inputs) -> Callable[[], Tensor]:
    """Each question is corrupted into the next, and its last token's residual stream is restored."""
    texts, patch = inputs.texts[::2], Patch(inputs.edited("resid")[0], 0)
    contrasts = [
        Contrast(text.prompt, other.prompt, ((text.answer[:1], 1.0),), spans=(Span(-1),))
        for text, other in zip(texts, [*texts[1:], texts[0]], strict=True)
    ]
    return lambda: _centred(torch.from_numpy(Patcher(inputs.lm, contrasts, "resid").patch([patch])))


def _centred(values: Float[Tensor, "any text"]) -> Float[Tensor, "any text"]:
    """Or what all the texts have in common would hide an error."""
    return values - values.mean()


TRIALS = [
    Trial("reading heads", _reading("head"), is_effect=False),
    Trial("reading a long text", _reading("head", long=True), is_effect=False),
    Trial("steering heads", _steering("head")),
    Trial("steering an MLP", _steering("mlp"), kind="mlp"),
    Trial("steering the stream", _steering("resid"), kind="resid"),
    Trial("likelihood", _likelihood),
    Trial("gradients", _gradients),
    Trial("patching", _patching, kind="resid"),
]


@dataclass(frozen=True, eq=False)
class Generation:
    """One near tie sends two sound routes into different texts. So the plain route reads what the tuned one wrote."""

    lm: ModelAdapter
    requests: Sequence[Request]

    @classmethod
    def of(cls, inputs: Inputs) -> "Generation":
        steerings = cycle([(), inputs.steering("head")])
        return cls(inputs.lm, [Request(text.prompt, next(steerings)) for text in inputs.texts])

    def write(self) -> list[tuple[int, ...]]:
        return decode(self.lm, self.requests, Sampling(_NEW_TOKENS))

    def regret(self, answers: Sequence[tuple[int, ...]]) -> float:
        """How far the written tokens lie below the likeliest, in the mean, in deviations of the logits."""
        written = [(request, answer) for request, answer in zip(self.requests, answers, strict=True) if answer]
        gaps = [torch.zeros(0)]
        for request, answer in written:

            def gap(step: Pass, steering: Steering = request.steering) -> Float[Tensor, "1 1 token"]:
                targets = Targets.answers(step.batch)
                logits = step.run(step.steer([steering]), logits_at=targets.at).logits[0].float()
                return ((logits.amax(-1) - logits[targets.rows, targets.tokens]) / logits.std(-1))[None, None]

            gaps.append(BatchRunner(self.lm, [Text(request.prompt, answer)]).gather(0, gap)[0, 0])
        return float(torch.cat(gaps).mean())
