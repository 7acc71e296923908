"""Which device to use, and how much room it has."""

import os
import re
import subprocess
import warnings

import psutil
import torch

from isv_lens.core.errors import InputError, first_line

_LEAST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_ON_CPU = "To run on the CPU, give --device cpu."


def check_device(device: str | torch.device | None) -> str | None:
    if device is None:
        return None
    if device == "auto":  # torch counts the GPUs that it cannot use too
        return "auto" if (best := best_device()) == "cuda" and torch.cuda.device_count() > 1 else best
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        if str(device).startswith("cuda") and not _cuda_starts():
            _refuse_unusable_gpu()
        cause, usual = first_line(error).split(". ")[0].rstrip("."), "cpu, cuda, cuda:1, mps and auto"
        raise InputError(f"The device {str(device)!r} cannot be used here: {cause}. The usual are {usual}.") from error
    return str(device)


def best_device() -> str:
    """Never the CPU beside an NVIDIA GPU, since a large model would seem to hang there."""
    if _cuda_starts():
        _refuse_old_gpu()
        return "cuda"
    _refuse_unusable_gpu()
    return "mps" if torch.backends.mps.is_available() else "cpu"


def free_memory(device: str | torch.device) -> float:
    """Bytes that a model or a batch could still take, with those that torch holds in reserve."""
    if device == "auto":
        return sum(free_memory(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    if torch.device(device).type == "mps":  # it shares the main memory, and should take only a part of it
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return max(0, min(available + cached, torch.mps.recommended_max_memory() - used))
    return available


def _cuda_starts() -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization: The NVIDIA driver")  # our error says more
        return torch.cuda.is_available()


def _refuse_old_gpu() -> None:
    """CUDA 13 starts on a GPU from before Turing, and then has no kernel for it."""
    if (torch.version.cuda or "").startswith("13.") and torch.cuda.get_device_capability() < (7, 5):
        name = torch.cuda.get_device_name()
        raise InputError(f"torch {torch.__version__} has no kernels for this machine's {name}. {_install('cu126')}")


def _refuse_unusable_gpu() -> None:
    """For when CUDA does not start. A machine without an NVIDIA GPU passes, and so does one that hides them."""
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return
    answer = _ask_driver("name,driver_version,compute_cap")
    if "version mismatch" in answer:
        raise InputError(f"The NVIDIA driver does not match its library; a reboot usually mends that. {_ON_CPU}")
    if "not a valid field" in answer:  # an old driver
        answer = _ask_driver("name,driver_version")
    if gpu := re.search(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+\.\d+))?", answer, re.MULTILINE):
        name, driver, capability = gpu[1], int(gpu[2]), float(gpu[3] or 0)
        raise InputError(f"torch {torch.__version__} cannot use this machine's {name}: {_why(driver, capability)}")


def _why(driver: int, capability: float) -> str:
    built_for = torch.version.cuda
    if built_for is None:
        cause = "it was built without CUDA"
    elif driver < (least := _LEAST_DRIVER.get(int(built_for.split(".")[0]), 0)):
        cause = f"CUDA {built_for} needs driver {least} or later, and this is {driver}"
    else:
        return f"CUDA {built_for} does not start on driver {driver}. Check CUDA_VISIBLE_DEVICES. {_ON_CPU}"
    # CUDA 13 has dropped the GPUs before Turing (7.5), and 12.6 lacks Blackwell (10).
    if driver < _LEAST_DRIVER[13 if capability >= 10 else 12]:
        return f"{cause}. Update the NVIDIA driver to {_LEAST_DRIVER[13]} or later. {_ON_CPU}"
    return f"{cause}. {_install('cu130' if driver >= _LEAST_DRIVER[13] and capability >= 7.5 else 'cu126')}"


def _install(build: str) -> str:
    release = torch.__version__.partition("+")[0]
    return f"Run `pip install torch=={release}+{build} --index-url https://download.pytorch.org/whl/{build}`. {_ON_CPU}"


def _ask_driver(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except OSError, subprocess.TimeoutExpired:
        return ""
    return done.stdout + done.stderr
