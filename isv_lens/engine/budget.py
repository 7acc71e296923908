"""How many tokens go into one pass."""

import math

from isv_lens.core.errors import InputError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.devices import free_memory
from isv_lens.models.layers import only_attends

_CPU_TOKENS = 1024  # enough to fill the matrix kernels, and few enough to stay in the cache
_GPU_TOKENS = 16384
_CPU_GRAPH_BYTES, _CPU_CACHE_BYTES = 2e9, 8e9  # more would be no faster
_SHARE = 0.65  # of the free memory
_VECTORS = 30  # of the model's width, that a layer makes for each token. Autograd keeps those of every layer
_STATE_VECTORS = 256  # in fp32, that a recurrent layer keeps, roughly. Qwen 3.5's default config has 128


def token_budget(lm: ModelAdapter, asked: int | None, gradients: bool = False) -> int:
    if asked is not None:
        if asked < 1:
            raise InputError(f"batch_tokens must be at least 1; got {asked}.")
        return asked
    per_token = _VECTORS * lm.model.cfg.d_model * lm.dtype.itemsize * (lm.shape.n_layers if gradients else 1)
    most = _CPU_TOKENS if lm.device.type == "cpu" else _GPU_TOKENS
    return max(1, min(most, int(_room(lm, _CPU_GRAPH_BYTES) / per_token)))


def cache_budget(lm: ModelAdapter, asked: int | None) -> int:
    """The most tokens in a generating batch. A cached token costs far less than one in a pass, but it stays."""
    config = lm.model.cfg
    kv_heads = getattr(config, "n_key_value_heads", None) or config.n_heads
    per_token = 2 * config.n_layers * kv_heads * config.d_head * lm.dtype.itemsize
    return min(32 * token_budget(lm, asked), int(_room(lm, _CPU_CACHE_BYTES) / per_token))


def residual_budget(lm: ModelAdapter) -> int:
    """The most tokens whose residuals are kept between passes. A sweep holds them twice."""
    return int(_room(lm, math.inf) / 4 / (lm.model.cfg.d_model * lm.dtype.itemsize))


def prompt_budget(lm: ModelAdapter, asked: int | None) -> int:
    """The most tokens in a generating batch's prompts, where one pass reads them all. A CPU has room for more."""
    return token_budget(lm, asked) * (8 if asked is None and lm.device.type == "cpu" else 1)


def most_rows(lm: ModelAdapter) -> float:
    """In a generating batch. A recurrent layer keeps a state for each row, however short its text."""
    if lm.hugging_face is None or only_attends(lm.hugging_face):
        return math.inf
    return _room(lm, _CPU_CACHE_BYTES) / (_STATE_VECTORS * lm.model.cfg.d_model * lm.shape.n_layers * 4)


def _room(lm: ModelAdapter, on_cpu: float) -> float:
    """In bytes. It is a power of two, so that a little more or less free memory gives the same batches and bits."""
    room = 2.0 ** math.floor(math.log2(max(1, _SHARE * free_memory(lm.device))))
    return min(room, on_cpu) if lm.device.type == "cpu" else room
