"""The facts about a machine that a bug report needs. None of them names a person, a host or a path."""

import platform
import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import psutil
import torch

_LIBRARIES = "isv-lens", "torch", "transformers", "transformer-lens"


def versions() -> str:
    libraries = [f"{name} {version(name)}" for name in _LIBRARIES]
    return ", ".join([*libraries, f"Python {platform.python_version()}", f"{platform.system()} {platform.machine()}"])


def describe(devices: list[torch.device]) -> str:
    def described(device: torch.device) -> str:
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            return f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
        cpu = f", {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads" * (device.type == "cpu")
        return f"{device.type}{cpu}, {psutil.virtual_memory().total / 1e9:.0f} GB"

    return "; ".join(map(described, devices))


def peak_memory(devices: list[torch.device]) -> float:
    """The most bytes that this process has held on these GPUs, or else in main memory."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        return sum(map(torch.cuda.max_memory_allocated, gpus))
    if devices[0].type == "mps":  # it records no peak, but keeps what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed[T](job: Callable[[], T]) -> tuple[T, float]:
    """For a job that ends with its values on the host, so that no device is still at work."""
    start = time.perf_counter()
    return job(), time.perf_counter() - start
