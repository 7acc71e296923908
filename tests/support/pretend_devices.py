"""CUDA's rules about devices, without a GPU. Values are computed on the CPU, and each storage is tagged with a device.

It does not see kernels, memory, other threads, or Python code that runs inside a backward pass.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

CPU, MEMORY = torch.device("cpu"), 80 * 10**9
_PROPERTIES = {
    "device": lambda device: device,
    "is_cuda": lambda device: True,
    "is_cpu": lambda device: False,
    "get_device": lambda device: device.index,
}
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__", "backward"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_READS = {"item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
_Generator = torch.Generator


class DeviceError(BaseException):
    """Not an Exception, so that no fallback swallows it."""


class Generator(_Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.kind = torch.device(device).type


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretend", None) or tensor.device


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _named(device):
    """torch asks the real machine what a bare number means."""
    return f"cuda:{device}" if type(device) is int else device


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("isv_lens")


def _tagged(tensor, device):
    if device.type == "cuda" and not tensor.is_meta:
        tensor.untyped_storage().pretend = device
    return tensor


class PretendDevices(TorchFunctionMode):
    def __init__(self, n):
        super().__init__()
        self.n = n
        self.readers = set()  # our modules that made the host wait for a value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in ("to", "cuda", "_parse_to", "device"):
            first = 1 if name in ("to", "cuda") else 0  # after the tensor
            args = [_named(arg) if i == first else arg for i, arg in enumerate(args)]
        if "device" in kwargs:
            kwargs["device"] = _named(kwargs["device"])
        with torch._C.DisableTorchFunction():
            devices = [device_of(tensor) for tensor in _tensors([args, *kwargs.values()])]
        gpus = {device for device in devices if device.type == "cuda"}
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, devices, *args, **kwargs)
        if gpus and name in _PROPERTIES:
            return _PROPERTIES[name](devices[0])
        if gpus and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError(f"A tensor on {devices[0]} cannot become a NumPy array.")
        if gpus and name in _READS:
            self._note_read()
        if func is torch.autograd.grad:
            found = zip(func(*args, **kwargs), _tensors([args[1]]), strict=True)
            return tuple(grad if grad is None else _tagged(grad.clone(), device_of(of)) for grad, of in found)

        place = devices[0] if name in _MAY_MIX | _INDEXING and devices else next(iter(gpus), CPU)
        asked = kwargs.get("device")
        if asked is None and func in _device._device_constructors():
            asked = _device.CURRENT_DEVICE  # of `with torch.device(...)`
        if asked is not None and name != "_parse_to":
            place = self._resolve(asked)
            kwargs["device"] = CPU if place.type == "cuda" else place
        elif name == "tensor" and isinstance(args[0], list | tuple):
            place = CPU
        elif gpus and len(set(devices)) > 1 and name not in _MAY_MIX:
            _check_mix(name, args, kwargs)
        if (generator := kwargs.get("generator")) and getattr(generator, "kind", "cpu") != place.type != "meta":
            raise DeviceError(f"{name} on {place} got another device's generator.")

        if gpus and name == "histc":  # CUDA alone takes integers, as transformers' experts know
            result = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and devices[:1] != [place] and (gpus or place != CPU):
            result = result.clone()
        for tensor in _tensors([result]) if place.type == "cuda" else ():
            _tagged(tensor, place)
        return result

    def _move(self, name, devices, tensor, *args, copy=False, **kwargs):
        target, dtype = CPU, None
        if name == "cuda":
            target = (*args, kwargs.get("device"))[0] or "cuda"
        elif name != "cpu":
            target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        target = devices[1] if len(devices) > 1 else devices[0] if target is None else self._resolve(target)
        if target == CPU and devices[0].type == "cuda":
            self._note_read()
        layout = {key: value for key, value in kwargs.items() if key == "memory_format"}
        real = CPU if target.type == "cuda" else target
        return _tagged(torch.Tensor.to(tensor, real, dtype, copy=copy or target != devices[0], **layout), target)

    def _resolve(self, given):
        device = torch.device(given)
        if device.type != "cuda":
            return device
        if (index := device.index or 0) >= self.n:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def _note_read(self):
        frame = sys._getframe()
        while frame and not _is_ours(frame):
            frame = frame.f_back
        if frame:
            self.readers.add(frame.f_globals["__name__"])


def _check_mix(name, args, kwargs):
    """Beside tensors on one GPU, an operation takes 0-dim CPU tensors as numbers, and CPU tensors as indices."""
    operands = [*args, *kwargs.values()]
    if name in _INDEXING:
        indices = [index for index in _tensors([args[1]]) if index.ndim]
        # Into a plain slice, a value is copied from anywhere.
        operands = [[args[0], *(index for index in indices if device_of(index) != CPU)], *(args[2:] if indices else ())]
    elif name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
        operands[0] = [args[0]]  # what is written to is no number
    numbers = [one for one in operands if isinstance(one, torch.Tensor) and not one.ndim and device_of(one) == CPU]
    found = {device_of(one) for one in _tensors(operands) if not any(one is number for number in numbers)}
    if len(found) > 1:
        raise DeviceError(f"{name} got tensors on {' and '.join(sorted(map(str, found)))}.")


@contextmanager
def pretend_devices(n):
    """A machine with `n` GPUs, for the length of the block."""
    answers = {
        "device_count": n,
        "current_device": 0,
        "is_bf16_supported": True,
        "mem_get_info": (MEMORY, MEMORY),
        "get_device_name": "Pretend GPU",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(name="Pretend GPU", total_memory=MEMORY, major=9, minor=0),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("synchronize", "reset_peak_memory_stats", "empty_cache")),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        for change in (
            # Only to our own code. Libraries would remember the answer, or call into CUDA itself.
            patch("torch.cuda.is_available", lambda: _is_ours(sys._getframe(1))),
            patch("torch.Generator", Generator),
            patch("transformers.modeling_utils.caching_allocator_warmup"),
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or transformers loads in other threads
        ):
            stack.enter_context(change)
        yield stack.enter_context(PretendDevices(n))
