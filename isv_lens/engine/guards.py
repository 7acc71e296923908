"""What surrounds every pass: no autocast, and one error each for a full device and a value that is not finite."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from isv_lens.core.errors import ModelError, NumericalError
from isv_lens.models.adapter import ModelAdapter

# Only CUDA has an exception for this. A CPU and Apple's MPS raise a plain RuntimeError.
_NO_MEMORY = re.compile("DefaultCPUAllocator: |std::bad_alloc|out of memory|Invalid buffer size: ")


@contextmanager
def no_autocast() -> Iterator[None]:
    """Compute in the tensors' own types, inside a caller's `torch.autocast` too. It also works as a decorator."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def running() -> Iterator[None]:
    """Without gradients or autocast. Running out of memory raises `MemoryError`, on any device."""
    try:
        with torch.no_grad(), no_autocast():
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
