"""What the tests of several formats share."""

import runpy
from contextlib import ExitStack
from types import SimpleNamespace

import torch

import isv_lens as isv

HEADS = [(0, 1), (2, 0), (2, 3)]


def heads(case, **options):
    return isv.steer(case.vectors, HEADS, 6, **options) + isv.steer(case.vectors, (3, 2), -4, **options)


def script(folder):
    return SimpleNamespace(**runpy.run_path(f"{folder.path}/steering.py"))


def ours(model, bundle, tokens):
    with torch.no_grad():
        return model.run_with_hooks(tokens, fwd_hooks=bundle, attention_mask=torch.ones_like(tokens))


def assert_steered(found, model, bundle, tokens):
    torch.testing.assert_close(found, ours(model, bundle, tokens), atol=1e-4, rtol=0)
    assert (found - ours(model, [], tokens)).abs().max() > 0.01


def without_direction(model, vector):
    """Keep a direction out of a Hugging Face model's stream wherever a norm reads it, which is everywhere."""
    unit, stack = vector / vector.norm(), ExitStack()
    for name, module in model.named_modules():
        if "Norm" in type(module).__name__ and "attn." not in name:
            hook = module.register_forward_pre_hook(lambda _, args: args[0] - (args[0] @ unit)[..., None] * unit)
            stack.enter_context(hook)
    return stack
