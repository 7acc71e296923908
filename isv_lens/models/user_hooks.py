"""Finding the hooks that a user has put on a model, among those that the libraries put there."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from isv_lens.models.bridge import is_bridge

_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hooked_modules(model: Any) -> tuple[str, ...]:
    """The names of the modules with a user's hook, of TransformerLens's kind or PyTorch's."""
    if any(getattr(every_module, f"_global{kind}") for kind in _TORCH_HOOKS):
        return ("every module",)
    roots = nn.ModuleDict({"model": model} | ({"original_model": model.original_model} if is_bridge(model) else {}))
    return tuple(name for name, module in roots.named_modules() if any(_users_hooks(module)))


def _users_hooks(module: nn.Module) -> Iterator[bool]:
    yield from (not _is_librarys(hook) for kind in _TORCH_HOOKS for hook in getattr(module, kind).values())
    # The bridge wires some hook points, such as OPT's MLP, with permanent hooks of its own.
    for handle in (*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ())):
        yield not (handle.is_permanent and _is_librarys(getattr(handle, "user_hook", None)))


def _is_librarys(hook: object) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0] in ("transformer_lens", "transformers")
