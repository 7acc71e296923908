"""Finding the hooks that a user has put on a model, among those that the libraries put there."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from isv_lens.core.errors import ModelError
from isv_lens.models.bridge import is_bridge

_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.", "peft.")


def hooked_modules(model: Any) -> tuple[str, ...]:
    """The names of the modules with a user's hook, of TransformerLens's kind or PyTorch's, or a replaced `forward`."""
    if any(getattr(every_module, f"_global{kind}") for kind in _TORCH_HOOKS):
        return ("every module",)
    roots = [model, model.original_model] if is_bridge(model) else [model]
    hooked = {module: name or "the model" for root in roots for name, module in root.named_modules() if _hooked(module)}
    return tuple(hooked.values())


@contextmanager
def without_hooks(model: Any) -> Iterator[None]:
    """Lift TransformerLens's forward hooks for a block. Permanent ones, and PyTorch's, count as part of the model."""
    with ExitStack() as stack:
        for point in {point for point in model.hook_dict.values() if point.fwd_hooks}:
            lifted = {handle.hook.id for handle in point.fwd_hooks if not handle.is_permanent}
            stack.callback(vars(point).update, fwd_hooks=point.fwd_hooks, _forward_hooks=point._forward_hooks)
            vars(point).update(
                fwd_hooks=[handle for handle in point.fwd_hooks if handle.is_permanent],
                _forward_hooks=OrderedDict(pair for pair in point._forward_hooks.items() if pair[0] not in lifted),
            )
        yield


def check_unhooked(model: nn.Module) -> None:
    """TransformerLens computes attention, and more, without calling the Hugging Face modules or their hooks."""
    if hooked := [name or "the model" for name, module in model.named_modules() if _hooked(module)]:
        raise ModelError(
            f"This Hugging Face model has a PyTorch hook or a replaced forward on {hooked[0]}, which TransformerLens "
            "may never call. Remove it, wrap the model with load_model(model), and hook the model that this returns."
        )


def _hooked(module: nn.Module) -> bool:
    attributes = vars(module)
    hooks = [hook for kind in _TORCH_HOOKS for hook in attributes[kind].values()]
    forward = attributes.get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        hooks.append(forward)
    # The bridge wires some hook points, such as OPT's MLP, with permanent hooks of its own.
    return not all(_comes_from(hook, _LIBRARIES) for hook in hooks) or not all(
        handle.is_permanent and _comes_from(getattr(handle, "user_hook", None), ("transformer_lens.model_bridge.",))
        for handle in (*attributes.get("fwd_hooks", ()), *attributes.get("bwd_hooks", ()))
    )


def _comes_from(hook: object, packages: tuple[str, ...]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    # Not `__module__`, which `functools.wraps` copies from the library's function to the user's.
    return getattr(hook, "__globals__", {}).get("__name__", "").startswith(packages)
