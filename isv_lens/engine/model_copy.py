"""A copy of the Hugging Face model inside a bridge, on the same weights, without the bridge.

The engine takes its short cuts on this copy, so the user's model is never patched, frozen or left hooked.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from isv_lens.core.interventions import on_grid
from isv_lens.core.sites import EMBEDDING, Point
from isv_lens.engine.rotary import Rotary
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.bridge import decoder_of, plain_modules, share_weights, unwrapped
from isv_lens.models.identity import settings_of

ZHook = Callable[[Float[Tensor, "batch pos head d_head"]], Float[Tensor, "batch pos head d_head"]]


def model_state(lm: ModelAdapter) -> tuple[Any, ...]:
    """Changes with the weights, the config, or any hook, buffer or setting of a module."""

    def mark(value: Any) -> Any:
        if isinstance(value, dict):
            return [id(item) for item in value.values()]
        return value if isinstance(value, int | float | str) else id(value)

    modules = plain_modules(lm.hugging_face) if lm.hugging_face else ()
    return lm.state, settings_of(lm.model), [mark(value) for _, module in modules for value in vars(module).values()]


class _Skeleton:
    """The copied modules. They hold the weights only while in use, so moving or dropping a model frees its memory."""

    def __init__(self, model: nn.Module, state: tuple[Any, ...]) -> None:
        copies: dict[int, Any] = {}
        share_weights(model, copies)
        self.state, self._users, self._filled = state, 0, list[dict[str, Any]]()
        self.n_extras: int | None = None  # how much a block returns after its output, if it returns a tuple
        self.modules = {id(module): copies[id(module)] for _, module in plain_modules(model)}
        for module in self.modules.values():
            if _faster_in_onednn(module):
                vars(module)["forward"] = lambda x, linear=module: _onednn_linear(linear.weight, linear.bias, x)

    def borrow(self, model: nn.Module) -> None:
        self._users += 1
        for _, module in plain_modules(model) if self._users == 1 else ():
            if (copy := self.modules[id(module)]) is not module:  # a quantised module is shared whole
                weights = module.named_parameters(recurse=False, remove_duplicate=False)
                copy._parameters.update((name, nn.Parameter(weight.data, False)) for name, weight in weights)
                self._filled.append(copy._parameters)

    def give_back(self) -> None:
        self._users -= 1
        while self._filled and not self._users:
            weights = self._filled.pop()
            weights.update(dict.fromkeys(weights))


_skeletons: WeakKeyDictionary[Any, _Skeleton] = WeakKeyDictionary()


class ModelCopy:
    """Cheap to make: the modules are copied once for each state of a model."""

    def __init__(self, lm: ModelAdapter, attention: str) -> None:
        skeleton, state = _skeletons.get(lm.model), model_state(lm)
        if skeleton is None or skeleton.state != state:
            skeleton = _skeletons[lm.model] = _Skeleton(lm.hugging_face, state)
        skeleton.borrow(lm.hugging_face)
        finalize(self, skeleton.give_back)
        self._lm, self._skeleton, self._attention = lm, skeleton, attention
        self.model, self.rotary = self._copy_of(lm.hugging_face), Rotary.of(lm)
        self.blocks = [self._copy_of(block) for block in lm.model.blocks]
        self._modules: dict[Point, nn.Module] = {EMBEDDING: self.model.get_input_embeddings()}

    def logits(self, attention: str | None = None, /, **inputs: Any) -> Float[Tensor, "row token vocab"]:
        decoder_of(self.model).config._attn_implementation = attention or self._attention
        self.rotary.reset(self.model)
        return self.model(**inputs).logits

    @contextmanager
    def hooked(self, hooks: Mapping[Point, ZHook]) -> Iterator[None]:
        """Apply each hook where the bridge has its hook point. `hook_z` is the input of the output projection."""
        with ExitStack() as stack:
            for point, hook in hooks.items():
                for handle in self._register(point, hook):
                    stack.enter_context(handle)
            yield

    def _register(self, point: Point, hook: ZHook) -> Iterator[RemovableHandle]:
        module, d_head = self._module(point), self._lm.shape.at(point.layer)[1]
        if point.kind == "head":
            yield module.register_forward_pre_hook(
                lambda _, args: hook(args[0].unflatten(-1, (-1, d_head))).flatten(-2)
            )
        elif point.kind == "mlp_in":
            yield module.register_forward_pre_hook(lambda _, args: (on_grid(hook, args[0]), *args[1:]))
        elif point.kind == "mlp" and (scale := _mlp_scale(self._lm.model.blocks[point.layer])):
            yield module.register_forward_hook(lambda _, args, output: _scaled(hook, output, scale))
        elif point.kind in ("mlp", "resid"):
            yield module.register_forward_hook(lambda _, args, output: _in_place_of_first(hook, output))
        else:
            norm = self._copy_of(self._lm.model.blocks[point.layer].submodules.get("ln1"))
            yield from _fork_input(module, norm, hook, d_head)

    def _module(self, point: Point) -> nn.Module:
        if point not in self._modules:
            part = self._lm.model.blocks[point.layer]
            if point.kind == "mlp" and _mlp_scale(part):
                part = part.submodules[part.scaled_mlp_submodule]
            elif point.kind == "mlp":  # the MLP itself, or a norm after it
                target = self._lm.model.hook_dict[point.name]
                part = next(inner for inner in part.modules() if inner._modules.get("hook_out") is target)
            elif point.kind == "mlp_in":
                part = part.mlp if part.mlp_reads_resid_directly else part.ln2
            elif point.kind != "resid":
                part = getattr(part.attn, "o" if point.kind == "head" else point.kind)
            self._modules[point] = self._copy_of(part)
        return self._modules[point]

    def _copy_of(self, part: nn.Module | None) -> Any:
        """None for a part that the bridge made itself, such as the q of a fused qkv."""
        return None if part is None else self._skeleton.modules.get(id(unwrapped(part)))

    def logits_at(self, tokens: Int[Tensor, " n"], copies: int = 1) -> AbstractContextManager[Any]:
        """Compute logits for these tokens of each copy alone.

        `logits_to_keep` would fail on a model spread over devices, and hide tokens from Gemma 4's last layers.
        """

        def pick(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            return args[0].reshape(copies, -1, args[0].shape[-1])[:, tokens.to(args[0].device)]

        return self.model.get_output_embeddings().register_forward_pre_hook(pick)

    def residual_of(self, output: Any) -> Float[Tensor, "batch token d_model"]:
        """Of what a block returned. `resumed` will return the like."""
        self._skeleton.n_extras = None if isinstance(output, Tensor) else len(output) - 1
        return output if isinstance(output, Tensor) else output[0]

    @contextmanager
    def resumed(self, layer: int, residual: Float[Tensor, "batch token d_model"]) -> Iterator[None]:
        """Make the blocks below `layer` return `residual` without computing anything."""
        before = [(vars(block), vars(block).get("forward")) for block in self.blocks[:layer]]
        output = residual if (n_extras := self._skeleton.n_extras) is None else (residual, *[None] * n_extras)
        try:
            for attributes, _ in before:
                attributes["forward"] = lambda *args, **kwargs: output
            yield
        finally:
            for attributes, forward in before:
                attributes.pop("forward", None)
                if forward is not None:  # accelerate's, on a model that is spread over devices
                    attributes["forward"] = forward


def _in_place_of_first(hook: ZHook, output: Any) -> Any:
    """Older blocks also return their attention pattern, and some mixtures of experts their routing."""
    return on_grid(hook, output) if isinstance(output, Tensor) else (on_grid(hook, output[0]), *output[1:])


def _mlp_scale(block: nn.Module) -> float | None:
    """Granite multiplies its MLP's output on the way to the residual stream, and the site is that product."""
    return getattr(block, "mlp_contribution_scale", None)


def _scaled(hook: ZHook, output: Float[Tensor, "batch pos d_model"], scale: float) -> Tensor:
    """Only the change is scaled back, so that a read adds no rounding."""
    added = output * scale
    return output + (hook(added[:, :, None])[:, :, 0] - added) / scale


def _fork_input(projection: Any, norm: nn.Module | None, hook: ZHook, d_head: int) -> Iterator[RemovableHandle]:
    """Give each head of a q, k or v projection its own copy of the residual stream, which `hook` sees."""
    if type(projection) is not nn.Linear:
        raise NotImplementedError("its q, k and v are fused or quantised")
    weight, residuals = projection.weight.unflatten(0, (-1, d_head)), list[Tensor]()

    def project(*_: Any) -> Tensor:
        x = hook(residuals.pop()[:, :, None].expand(-1, -1, len(weight), -1))
        y = torch.einsum("bthm,hdm->bthd", norm.forward(x) if norm else x, weight).flatten(-2)
        return y if projection.bias is None else y + projection.bias

    yield (norm or projection).register_forward_pre_hook(lambda _, args: residuals.append(args[0]))
    yield projection.register_forward_hook(project)


def _faster_in_onednn(module: nn.Module) -> bool:
    """On a CPU, PyTorch sends fp32 products to MKL. Only oneDNN uses AVX-512 on AMD processors, at twice the rate."""
    return (
        type(module) is nn.Linear
        and "forward" not in vars(module)
        and module.weight.device.type == "cpu"
        and module.weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
    )


def _onednn_linear(
    weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None, x: Float[Tensor, "*batch in"]
) -> Float[Tensor, "*batch out"]:
    """oneDNN's own linear layer has no gradient. Where one is needed, the layer runs as a 1x1 convolution."""
    rows = x.reshape(-1, x.shape[-1])
    # PyTorch keeps an image of up to 20,480 values from oneDNN, and a few rows do not repay the call.
    if len(rows) < 4 or max(x.numel(), weight.numel()) <= 20480:
        return F.linear(x, weight, bias)
    if not x.requires_grad:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "").reshape(*x.shape[:-1], -1)
    image = rows.reshape(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)  # channels last, which needs no copy
    # Dilating a 1x1 kernel changes nothing, but without it PyTorch gives a single thread's work back to MKL.
    dilation = 2 if torch.get_num_threads() == 1 else 1
    product = F.conv2d(image, weight[:, :, None, None], bias, dilation=dilation)
    return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
