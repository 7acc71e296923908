"""Which device to use, and how much room it has."""

import psutil
import torch

from isv_lens.core.errors import InputError, first_line


def check_device(device: str | torch.device | None) -> str | None:
    if device is None:
        return None
    if device == "auto":
        return "auto" if torch.cuda.device_count() > 1 else best_device()
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {str(device)!r} cannot be used here: {first_line(error)}") from error
    return str(device)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def free_memory(device: str | torch.device) -> float:
    """Bytes that a model or a batch could still take."""
    if device == "auto":
        return sum(free_memory(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available
