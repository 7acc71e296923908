"""Comparing a reloaded export with the steered model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.errors import ModelError
from isv_lens.engine.guards import check_finite
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Hook, Steer
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import agree
from isv_lens.models.chat import Chat

# Model-written. With an answer, so that every position mode acts on some tokens and skips others.
QUESTION = "What should I expect from next week?"
_ANSWER = "Nobody can say for certain, but a little planning will help you with most of it."
# What rounding alone leaves of `_distance`: in fp32, and in half precision as a multiple of its epsilon.
_FP32_NOISE, _HALF_NOISE = 1e-5, 8

Logits = Float[Tensor, "pos vocab"]


@dataclass(frozen=True)
class Check:
    """Differences between logits on one text, as shares of the logits' own spread."""

    error: float  # between the reloaded export and the steered model
    effect: float  # between the unsteered and the steered model
    n_tokens: int
    dtype: str

    @property
    def conclusive(self) -> bool:
        """Whether an export that does nothing would have failed. Rounding can hide very weak steering."""
        return self.error < self.effect / 2


@dataclass(frozen=True, eq=False)
class Trial:
    """One text, and what the model makes of it with and without the bundle."""

    tokens: Int[Tensor, "1 pos"]
    prompt_mask: Int[Tensor, "1 prompt"]
    steered: Logits
    unsteered: Logits
    dtype: torch.dtype

    @classmethod
    def of(cls, lm: ModelAdapter, bundle: Bundle, further: Sequence[Hook] = ()) -> "Trial":
        """`further` is what the export does beyond the bundle."""
        chat = Chat(lm, bundle.provenance.template_args)
        # Joined here, because `encode` refuses an answer inside an open thinking block.
        prompt = chat.encode(QUESTION).prompt
        answer = lm.tokenizer.encode(_ANSWER, add_special_tokens=False)
        tokens, mask = torch.tensor([[*prompt, *answer][: lm.context]]), torch.ones(1, len(prompt), dtype=torch.long)

        def logits(hooks: Bundle) -> Logits:
            given = tokens.to(lm.device)
            with torch.no_grad(), lm.evaluating(), hooks.on(lm.model, transfer=True):
                found = _centred(lm.model(given, attention_mask=torch.ones_like(given)))
            check_finite(found, lm)
            return found

        masked = Bundle([replace(part, attention_mask=mask) for part in bundle.parts if isinstance(part, Steer)])
        return cls(tokens, mask, logits(masked + list(further)), logits(Bundle()), lm.dtype)

    def check_prompt(self, ids: Int[Tensor, "1 prompt"]) -> None:
        if not torch.equal(ids, self.tokens[:, : self.prompt_mask.shape[1]]):
            raise ModelError("A recipient's tokenizer would write prompts otherwise than the model's own does.")

    def check(self, plain: Any, steer: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Check:
        """Run a Hugging Face model inside `steer()`, and refuse it unless it is our steered model."""
        with torch.no_grad(), steer():
            found = _centred(plain(self.tokens.to(plain.device), use_cache=False).logits)
        result = Check(
            _distance(found, self.steered),
            _distance(self.unsteered, self.steered),
            self.tokens.shape[1],
            str(self.dtype).removeprefix("torch."),
        )
        noise = max(_FP32_NOISE, _HALF_NOISE * torch.finfo(self.dtype).eps)
        is_near = agree(found[None], self.steered[None], self.dtype) and (result.conclusive or result.error <= noise)
        is_visible = result.error > max(_FP32_NOISE, torch.finfo(self.dtype).eps)
        if not is_near or (is_visible and self._has_other_strength(found)):
            raise ModelError(
                f"Reloaded, the export does not give the steered model's logits: they differ by {result.error:.2g} of "
                f"their spread, where the steering moves them by {result.effect:.2g}. If the model has changed since "
                "it was loaded, save it and load it again."
            )
        return result

    def _has_other_strength(self, logits: Logits) -> bool:
        """Whether the error lies along the steering's effect, as when steering is dropped or scaled.

        In half precision such an error can be smaller than the bound on rounding. But rounding points elsewhere: its
        cosine with the effect is about 0.5 at most, when the effect is itself all rounding.
        """
        error, effect = (self.steered - logits).flatten(), (self.steered - self.unsteered).flatten()
        along = (error @ effect).abs()
        return bool(along > 0.8 * error.norm() * effect.norm() and along > 0.2 * effect.square().sum())


def _centred(logits: Float[Tensor, "1 pos vocab"]) -> Logits:
    """TransformerLens may centre the unembedding, which changes no probability."""
    logits = logits[0].cpu().float()
    return logits - logits.mean(-1, keepdim=True)


def _distance(found: Logits, expected: Logits) -> float:
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
