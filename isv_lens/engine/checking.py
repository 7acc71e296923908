"""Choosing a route: the short cut is taken only after it has matched a plain pass on this model."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.errors import InputError, ModelError, NumericalError, SlowRouteWarning, first_line
from isv_lens.core.sites import Input, Kind, Point
from isv_lens.engine.model_copy import model_state
from isv_lens.engine.packing import Layout, pack
from isv_lens.engine.passes import Pass
from isv_lens.engine.routes import PackedRoute, PaddedRoute, Route, resume
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree
from isv_lens.models.chat import Text
from isv_lens.models.watching import is_watched

T = TypeVar("T")


@dataclass(frozen=True)
class _Verdict:
    state: tuple[Any, ...]
    length: int  # windows and rotary scaling show only on long texts, so a pass holds up to this length
    fault: str | None


_verdicts: WeakKeyDictionary[Any, dict[str, _Verdict]] = WeakKeyDictionary()


def choose_route(lm: ModelAdapter, texts: Sequence[Text], kind: Kind | Input = "head") -> Route:
    plain = PaddedRoute(lm)
    longest = max(texts, key=lambda text: len(text.tokens))

    def build() -> Route:
        return PackedRoute(lm) if lm.hugging_face else PaddedRoute(lm, resumes=True)

    def check(route: Route) -> bool:
        return agree(_trial(lm, route, longest, kind), _trial(lm, plain, longest, kind), lm.dtype)

    return short_cut(lm, f"read {kind}", len(longest.tokens), build, check) or plain


def short_cut(lm: ModelAdapter, job: str, length: int, build: Callable[[], T], check: Callable[[T], bool]) -> T | None:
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
            built = build()
            if known and known.length >= length:
                return built
            with torch.no_grad():
                fault = None if check(built) else "the short cut disagrees with a plain pass"
        except NumericalError:
            raise
        except torch.OutOfMemoryError:
            raise out_of_memory(lm, length) from None
        except Exception as error:  # an architecture that we have never seen can fail in any way
            fault = f"the short cut does not run on it: {first_line(error)}"
        verdicts[job] = _Verdict(state, length, fault)
        if fault is None:
            return built
    warnings.warn(f"Taking the plain, slower route on this model, because {fault}.", SlowRouteWarning, stacklevel=2)
    return None


def check_finite(values: Tensor, lm: ModelAdapter) -> None:
    if not values.isfinite().all():
        advice = "Use bfloat16 or float32" if lm.dtype == torch.float16 else "Check its weights, or lower alpha"
        raise NumericalError(f"The model produced a value that is not finite, in {lm.dtype}. {advice}.")


def out_of_memory(lm: ModelAdapter, n_tokens: int) -> ModelError:
    return ModelError(
        f"{lm.device} is out of memory on a single text of {n_tokens} tokens. "
        "Free the device, or load the model smaller (--dtype bfloat16, --quantize 8bit or 4bit)."
    )


def _unfit(lm: ModelAdapter) -> str | None:
    """What rules the short cut out, where a check in half precision could miss it."""
    if lm.has_hooks():
        return "it has hooks attached, which must see whole passes"
    if lm.hugging_face is None:
        return None
    if any(weight.is_meta for weight in lm.model.parameters()):
        return "some of its weights are offloaded"
    config = lm.hugging_face.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {min(other)}"
    return None


def _trial(lm: ModelAdapter, route: Route, text: Text, kind: Kind | Input) -> Float[Tensor, "text layer width"]:
    """Every layer's sites of one kind on a small tree around `text`, steered and resumed at a middle layer."""
    tokens = text.tokens
    fork = max(1, min(len(tokens) // 2, 16))
    ending = tokens[max(fork, len(tokens) - 8) :]
    texts = [Text(tokens), Text(tokens[:fork], ending[:-1]), Text(tokens[:fork] + ending)]
    middle = lm.shape.n_layers // 2
    points = [Point(layer, kind) for layer in range(middle, lm.shape.n_layers)]
    values = {}
    layout = Layout.TREE if route.packs else Layout.ROWS
    for batch in pack(texts, range(len(texts)), layout, len(tokens) + 16, lm.device):
        step = Pass(route, batch, resume(route, batch, middle))
        last = step.pick(batch.index([path[-1] for path in batch.paths]))
        edits = {points[0]: lambda z: z + torch.linspace(-0.5, 0.5, z.shape[-1]).to(z)}
        reads = step.run(edits, dict.fromkeys(points, last)).reads
        values |= dict(zip(batch.texts, torch.stack(list(reads.values()), dim=2)[0].flatten(2).cpu(), strict=True))
    result = torch.stack([values[i] for i in range(len(texts))])
    if isinstance(route, PaddedRoute) and not route.resumes:
        check_finite(result, lm)
    return result
