"""What surrounds every pass: full precision, sound kernels, and one error each for a full device and a NaN."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isv_lens.core.errors import ModelError, NumericalError
from isv_lens.models.adapter import ModelAdapter

# Only CUDA has an exception for this. A CPU and Apple's MPS raise a plain RuntimeError.
_NO_MEMORY = re.compile("DefaultCPUAllocator: |std::bad_alloc|out of memory|Invalid buffer size: ")
# Not cuDNN's, which torch prefers on an H100. Its masked backward pass gives NaN at 64, 192, 320... keys
# (github.com/pytorch/pytorch/issues/196678), and it plans anew for every shape, which is every step of generation.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
_backends: Any = torch.backends
_FP32_BACKENDS = _backends.cuda.matmul, _backends.cudnn.conv, _backends.mkldnn.matmul, _backends.mkldnn.conv


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute in the tensors' own types, whatever autocast or TF32 the caller has on. It also works as a decorator."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        for backend in _FP32_BACKENDS:
            if (before := backend.fp32_precision) not in ("ieee", "none"):
                stack.callback(setattr, backend, "fp32_precision", before)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def running() -> Iterator[None]:
    """Without gradients, and at full precision. Running out of memory raises `MemoryError`, on any device."""
    try:
        with torch.no_grad(), full_precision(), sdpa_kernel(_ATTENTION):
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            raise MemoryError from None
        raise


def out_of_memory(lm: ModelAdapter, n_tokens: int) -> ModelError:
    return ModelError(
        f"{lm.device} is out of memory on a single text of {n_tokens} tokens. "
        "Free the device, or load the model smaller (--dtype bfloat16, --quantize 8bit or 4bit)."
    )


def check_finite(values: Tensor, lm: ModelAdapter) -> None:
    if not values.isfinite().all():
        advice = "Use bfloat16 or float32" if lm.dtype == torch.float16 else "Check its weights, or lower alpha"
        raise NumericalError(f"The model produced a value that is not finite, in {lm.dtype}. {advice}.")
