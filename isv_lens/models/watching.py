"""Following a user's own passes through a model, to tell hooks which token is which."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.cache_utils import Cache

from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Role, roles_of
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.deciding import PARTIAL_PASS, Decider

_GENERATORS = ("generate", "generate_stream", "hf_generate")


def is_watched(lm: ModelAdapter) -> bool:
    return getattr(vars(lm.model).get("forward"), "watched", False)


class Watch:
    """Sees each pass's mask and cache, which a hook does not.

    A pass is a prompt, unless it continues a KV cache or follows the first pass of a `generate` call.
    """

    def __init__(self, lm: ModelAdapter) -> None:
        self._lm, self.decider = lm, Decider(lm)
        self._mask: Tensor | None = None
        self._maybe_padded = False
        self._cached = False
        self._generating = 0
        self._prompt_mask: Tensor | None = None  # of the running `generate` call
        self._text_mask: Tensor | None = None  # of a list of strings, which TransformerLens pads itself

    @contextmanager
    def attached(self) -> Iterator[None]:
        model, inner = self._lm.model, self._lm.hugging_face
        with ExitStack() as stack:
            stack.enter_context(_wrapped(model, "forward", self._forward))
            for owner in filter(None, (model, inner)):
                for name in _GENERATORS:
                    if hasattr(type(owner), name):
                        stack.enter_context(_wrapped(owner, name, self._generate))
            if inner is not None:
                stack.enter_context(inner.register_forward_pre_hook(self._inner_forward, with_kwargs=True))
                stack.enter_context(inner.register_forward_hook(self._inner_output))
            yield

    def roles(self, batch: int, length: int) -> Int[Tensor, "batch pos"]:
        """The role of each token in the running pass."""
        if self._cached:
            return torch.full((batch, length), int(Role.GENERATED))
        if self._prompt_mask is not None and length > self._prompt_mask.shape[1]:
            return roles_of(self._prompt_mask, length - self._prompt_mask.shape[1])
        if self._mask is None and self._maybe_padded:
            raise InputError(
                "This batch may be padded: a row starts or ends with the pad token, and no mask says which "
                "tokens are real. Pass attention_mask= to the model."
            )
        mask = torch.ones(batch, length) if self._mask is None else self._mask
        if mask.shape != (batch, length):
            raise InputError(f"Expected an attention mask of shape {(batch, length)}; got {tuple(mask.shape)}.")
        if self._generating:
            self._prompt_mask = mask
        return roles_of(mask)

    @contextmanager
    def _forward(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        tokens, cache = arguments.get("input"), arguments.get("past_kv_cache")
        if isinstance(tokens, list):
            self._text_mask = self._mask_of(tokens, arguments.get("prepend_bos"), arguments.get("padding_side"))
        self._see(tokens, arguments.get("attention_mask"), cache is not None and cache[0].past_keys.shape[1] > 0)
        try:
            if self.decider.tests and arguments.get("start_at_layer"):
                raise InputError(PARTIAL_PASS)
            if self._lm.hugging_face is None:  # a bridge's pass is decided in the model that it wraps
                model = self._lm.model
                self.decider.begin(functools.partial(type(model).forward, model), arguments, self._cached)
                self.decider.keep_in([cache])
            yield
        finally:
            self._text_mask = None

    def _inner_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = {**dict(zip(inspect.signature(module.forward).parameters, args, strict=False)), **kwargs}
        # By its type, since transformers has renamed the argument.
        cached = any(isinstance(value, Cache) and value.get_seq_length() > 0 for value in arguments.values())
        self._see(arguments.get("input_ids"), arguments.get("attention_mask"), cached)
        self.decider.begin(module.forward, arguments, cached)
        self.decider.keep_in(arguments.values())

    def _inner_output(self, module: Any, args: Any, output: Any) -> None:
        self.decider.keep_in(output.values() if isinstance(output, Mapping) else output)

    @contextmanager
    def _generate(self, _: Mapping[str, Any]) -> Iterator[None]:
        self._generating += 1
        try:
            yield
        finally:
            self._generating -= 1
            self._prompt_mask = None

    def _see(self, tokens: Any, mask: Tensor | None, cached: bool) -> None:
        self._mask, self._cached = self._text_mask if mask is None else mask, cached
        pad = getattr(self._lm.model.tokenizer, "pad_token_id", None)
        pad = -1 if pad is None else int(pad)
        self._maybe_padded = False
        if self._mask is None and isinstance(tokens, Tensor) and tokens.ndim > 1 and len(tokens) > 1:
            # Where the pad token is also the BOS, every row starts with one; left padding makes a second.
            edges = tokens[:, [min(1, tokens.shape[1] - 1), -1]] == pad
            first = tokens[:, 0] == pad
            self._maybe_padded = tokens.ndim > 2 or bool(edges.any() or first.any() != first.all())

    def _mask_of(self, texts: list[str], prepend_bos: bool | None, side: str | None) -> Int[Tensor, "batch pos"]:
        model = self._lm.model
        lengths = torch.tensor([model.to_tokens(text, prepend_bos=prepend_bos).shape[1] for text in texts])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        return mask.flip(1) if (side or model.tokenizer.padding_side) == "left" else mask


@contextmanager
def _wrapped(owner: Any, name: str, around: Callable[[Mapping[str, Any]], Any]) -> Iterator[None]:
    """Run a method inside the context `around(arguments)`, on this one object and for this block."""
    method, before = getattr(owner, name), vars(owner).get(name)
    names = list(inspect.signature(method).parameters)

    def streamed(stream: Iterator[Any]) -> Iterator[Any]:
        with around({}):
            yield from stream

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with around({**dict(zip(names, args, strict=False)), **kwargs}):
            result = method(*args, **kwargs)
        return streamed(result) if inspect.isgenerator(result) else result

    wrapper.watched = True  # type: ignore[attr-defined]
    vars(owner)[name] = wrapper  # not setattr, which a bridge forwards to the module that it wraps
    try:
        yield
    finally:
        if before is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before
