"""Choosing a route: the short cut is taken only after it has matched a plain pass on this model."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.errors import InputError, NumericalError, SlowRouteWarning, first_line
from isv_lens.core.sites import Input, Kind, Point
from isv_lens.engine.budget import token_budget
from isv_lens.engine.guards import check_finite, out_of_memory, running
from isv_lens.engine.hooked_route import HookedRoute, can_pack
from isv_lens.engine.model_copy import model_state
from isv_lens.engine.packing import pack
from isv_lens.engine.passes import Pass
from isv_lens.engine.rotary import Rotary
from isv_lens.engine.routes import PackedRoute, PaddedRoute, Route, resume
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree, agree_when_steered
from isv_lens.models.chat import Text
from isv_lens.models.layers import only_attends, own_attention
from isv_lens.models.watching import is_watched

# The plain route's attention is eager, and its memory grows with the square of the length. So it checks only this many
# tokens. Beyond them, the model's copy runs as Hugging Face would run it, and is the reference.
SHORT = 128


@dataclass(frozen=True)
class _Verdict:
    state: tuple[Any, ...]
    length: int  # windows and rotary scaling show only on long texts, so a pass holds up to this length
    fault: str | None


_verdicts: WeakKeyDictionary[Any, dict[str, _Verdict]] = WeakKeyDictionary()


def choose_route(lm: ModelAdapter, texts: Sequence[Text], kind: Kind | Input = "head") -> Route:
    plain, tokens = PaddedRoute(lm), max((text.tokens for text in texts), key=len)

    def build() -> Route:
        if lm.hugging_face:
            return PackedRoute(lm, can_share_rows(lm))
        return HookedRoute(lm) if can_pack(lm) else PaddedRoute(lm, resumes=True)

    def check(route: Route) -> bool:
        short = [_trial(way, tokens[:SHORT], kind, copies=2) for way in (route, plain)]
        check_finite(short[1][0], lm)
        if not agree_when_steered(short[0], short[1], lm.dtype):
            return False
        if len(tokens) <= SHORT or not route.packs:  # only packing replaces the model's attention
            return True
        unpacked = PackedRoute(lm, packs=False) if lm.hugging_face else plain
        long = [_trial(way, tokens, kind, copies=1)[0] for way in (route, unpacked)]
        check_finite(long[1], lm)
        return agree(long[0], long[1], lm.dtype)

    return short_cut(lm, f"read {kind}", len(tokens), build, check) or plain


def can_share_rows(lm: ModelAdapter) -> bool:
    """Whether our attention may replace a bridge's. A recurrent layer would run on from one text into the next."""
    return only_attends(lm.hugging_face) and own_attention(lm.hugging_face) == "sdpa"


def short_cut[T](
    lm: ModelAdapter, job: str, length: int, build: Callable[[], T], check: Callable[[T], bool]
) -> T | None:
    """`build()`, if it passes `check` on this model; otherwise None, with a warning that says why."""
    if is_watched(lm):
        raise InputError(
            "A bundle that depends on positions cannot follow the passes that isv-lens makes itself. "
            "Leave the `with bundle.on(model)` block; `generate` takes the bundle as an argument."
        )
    verdicts, state = _verdicts.setdefault(lm.model, {}), model_state(lm)
    known = verdicts.get(job) if job in verdicts and verdicts[job].state == state else None
    fault = _unfit(lm) or (known.fault if known else None)
    if fault is None:
        try:
            with running():
                built = build()
                if known and known.length >= length:
                    return built
                fault = None if check(built) else "the short cut disagrees with a plain pass"
        except NumericalError:
            raise
        except MemoryError:  # this says nothing about the short cut, so it is not remembered
            raise out_of_memory(lm, length) from None
        except Exception as error:  # an architecture that we have never seen can fail in any way
            fault = f"the short cut does not run on it: {first_line(error)}"
        verdicts[job] = _Verdict(state, length, fault)
        if fault is None:
            return built
    warnings.warn(f"Taking the plain, slower route on this model, because {fault}.", SlowRouteWarning, stacklevel=2)
    return None


def _unfit(lm: ModelAdapter) -> str | None:
    """What rules the short cut out, where a check in half precision could miss it."""
    if lm.has_hooks():
        return "it has hooks attached, which must see whole passes"
    if lm.hugging_face and any(weight.is_meta for weight in lm.model.parameters()):
        return "some of its weights are offloaded"
    return None


def _trial(
    route: Route, tokens: tuple[int, ...], kind: Kind | Input, copies: int
) -> Float[Tensor, "copy text layer width"]:
    """A kind of point from a middle layer on, in a small tree around `tokens`. A second copy is steered there."""
    lm, fork = route.lm, max(1, min(len(tokens) // 2, 16))
    ending = tokens[max(fork, len(tokens) - 8) :]
    texts = [Text(tokens), Text(tokens[:fork], ending[:-1]), Text(tokens[:fork] + ending)]
    layers = range(lm.shape.n_layers) if kind in ("mlp", "resid", "mlp_in") else lm.shape.occupied
    points = [Point(layer, kind) for layer in layers[len(layers) // 2 :]]

    def steer(z: Tensor) -> Tensor:
        """By as much as the activation itself, so that the effect stands clear of rounding on any model."""
        size = z[1:].float().square().mean((2, 3), keepdim=True).sqrt()
        return torch.cat([z[:1], z[1:] + (size * fixed_noise(*z.shape[2:]).to(z.device)).to(z.dtype)])

    budget = token_budget(lm, None) if route.packs else 1
    regime, values = Rotary.of(lm).regime, dict[int, Tensor]()
    for batch in pack(texts, range(3), route.packs, budget, lm.device, group=lambda i: regime(len(texts[i].tokens))):
        step = Pass(route, batch, resume(route, batch, points[0].layer))
        last = step.pick(batch.index([path[-1] for path in batch.paths]))
        reads = step.run({points[0]: steer}, dict.fromkeys(points, last), copies=copies).reads
        values |= dict(zip(batch.texts, torch.stack(list(reads.values()), dim=2).flatten(3).unbind(1), strict=True))
    return torch.stack([values[i] for i in range(3)], dim=1).cpu()


def fixed_noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
