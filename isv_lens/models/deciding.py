"""Deciding conditions in a user's own passes.

A prompt's steering starts before its last token is read. So each prompt is first run without hooks, as far as needed.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers.cache_utils import Cache

from isv_lens.core.errors import InputError
from isv_lens.core.sites import Point
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.bridge import is_a
from isv_lens.models.user_hooks import without_hooks

Test = Callable[[Float[Tensor, "batch pos d_model"]], Bool[Tensor, " batch"]]
_KEPT = "_isv_lens_decisions"  # on a KV cache, so that they follow it into later passes and into copies
PARTIAL_PASS = "A conditional bundle needs a pass that starts from the tokens, and reaches its condition's layer."


class _Decided(Exception):
    pass


class Decider:
    def __init__(self, lm: ModelAdapter) -> None:
        self.tests: dict[str, tuple[int, Test]] = {}  # each with the layer whose stream it reads
        self._lm, self._met = lm, dict[str, Tensor]()

    def met(self, key: str, batch: int) -> Bool[Tensor, " batch"]:
        """Which rows of the running pass have passed a test."""
        if len(self._met.get(key, ())) != batch:
            raise InputError(
                "A conditional bundle did not see this pass's prompts. Run them inside `with bundle.on(model):` too."
            )
        return self._met[key]

    def begin(self, forward: Callable[..., Any], arguments: Mapping[str, Any], cached: bool) -> None:
        """Ahead of each pass. One that continues a cache keeps the decisions of the pass that began it."""
        self._met = {}
        if cached:
            self._met = next((getattr(cache, _KEPT, {}) for cache in filter(_is_cache, arguments.values())), {})
        elif self.tests:
            uncached = {name: value for name, value in arguments.items() if not _is_cache(value)}
            self._decide(partial(forward, **uncached))

    def keep_in(self, values: Iterable[Any]) -> None:
        for cache in filter(_is_cache, values) if self._met else ():
            vars(cache)[_KEPT] = getattr(cache, _KEPT, {}) | self._met

    def _decide(self, forward: Callable[[], Any]) -> None:
        def read(key: str, test: Test, module: Any, args: Any, z: Tensor) -> None:
            self._met[key] = test(z)
            if len(self._met) == len(self.tests):
                raise _Decided

        with without_hooks(self._lm.model), self._lm.evaluating(), torch.no_grad(), ExitStack() as stack:
            points = self._lm.model.hook_dict
            for key, (layer, test) in self.tests.items():
                stack.enter_context(points[Point(layer, "resid").name].register_forward_hook(partial(read, key, test)))
            try:
                forward()
            except _Decided:
                return
            except Exception as error:  # a bridge would return this unsteered pass's activation as the user's
                if not is_a(error, "StopAtLayerException"):
                    raise
        raise InputError(PARTIAL_PASS)


def _is_cache(value: Any) -> bool:
    return isinstance(value, Cache) or is_a(value, "TransformerLensKeyValueCache")
