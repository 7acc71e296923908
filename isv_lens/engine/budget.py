"""How many tokens go into one pass."""

from isv_lens.core.errors import InputError
from isv_lens.models.adapter import ModelAdapter

_CPU_TOKENS = 1024  # enough to fill the matrix kernels, and few enough to stay in the cache
_GPU_TOKENS = 16384
_CPU_GRAPH_BYTES = 2e9
_GPU_GRAPH_BYTES = 16e9
_CACHE_BYTES = 8e9


def token_budget(lm: ModelAdapter, asked: int | None, gradients: bool = False) -> int:
    """A function of the model and the kind of device alone, so that a run can be repeated bit for bit."""
    if asked is not None:
        if asked < 1:
            raise InputError(f"batch_tokens must be at least 1; got {asked}.")
        return asked
    on_cpu = lm.device.type == "cpu"
    tokens = _CPU_TOKENS if on_cpu else _GPU_TOKENS
    if not gradients:
        return tokens
    # Autograd keeps about thirty vectors of the model's width for each token in each layer.
    per_token = 30 * lm.model.cfg.d_model * lm.shape.n_layers * lm.dtype.itemsize
    return max(1, min(tokens, int((_CPU_GRAPH_BYTES if on_cpu else _GPU_GRAPH_BYTES) / per_token)))


def cache_budget(lm: ModelAdapter, asked: int | None) -> int:
    """The most tokens in a generating batch. A cached token costs far less than one in a pass, but it stays."""
    config = lm.model.cfg
    kv_heads = getattr(config, "n_key_value_heads", None) or config.n_heads
    per_token = 2 * config.n_layers * kv_heads * config.d_head * lm.dtype.itemsize
    return min(32 * token_budget(lm, asked), int(_CACHE_BYTES / per_token))
