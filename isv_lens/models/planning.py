"""What loading a model will take, worked out from its config before any weight is downloaded."""

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from isv_lens.core.errors import InputError, ModelError, check_option, first_line
from isv_lens.core.sites import Kind, Shape
from isv_lens.models.bridge import check_decoder, decoder_of
from isv_lens.models.devices import best_device, check_device, free_memory
from isv_lens.models.layers import planned_shape

ALIASES = {
    "gemma-3-12b": "google/gemma-3-12b-it",
    "qwen-2.5-14b": "Qwen/Qwen2.5-14B-Instruct",
    "olmo-3-7b": "allenai/Olmo-3-7B-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
}
TEXT_ONLY = ("gemma3", "gemma4", "gemma4_unified")  # their towers for vision and sound are never loaded
Quantize = Literal["8bit", "4bit"]
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.5625}  # 4bit keeps one fp32 scale for every 64 weights
_LARGE = 3e9  # parameters above which a CPU, too, loads in bf16
_WORKING_ROOM = 1.1  # the weights, and the smallest batch beside them


@dataclass(frozen=True)
class Plan:
    """A model that is about to be loaded."""

    source: str  # a hub id or a folder
    revision: str | None
    config: Any  # of the language model
    device: str  # one device, or "auto" for all the GPUs
    dtype: torch.dtype
    quantize: Quantize | None
    n_parameters: int
    weight_bytes: float

    @property
    def shape(self) -> Shape:
        return planned_shape(self.config.get_text_config())

    @property
    def needed_bytes(self) -> float:
        return self.weight_bytes * _WORKING_ROOM

    def grid(self, kind: Kind) -> Shape:
        if kind == "head":
            return self.shape
        return Shape(self.shape.n_layers, 1, self.config.get_text_config().hidden_size, kind)

    def __str__(self) -> str:
        precision = self.quantize or str(self.dtype).removeprefix("torch.")
        return (
            f"{self.source}: {self.n_parameters / 1e6:,.0f}M parameters, {self.weight_bytes / 1e9:.1f} GB "
            f"in {precision} on {'all GPUs' if self.device == 'auto' else self.device}"
        )


def plan_model(
    name: str | os.PathLike[str],
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    quantize: Quantize | None = None,
    must_fit: bool = True,
) -> Plan:
    """Choose a device and a dtype, and refuse a model that cannot work or cannot fit."""
    if quantize is not None:
        check_option("quantize", quantize, Quantize)
    chosen_device, chosen_dtype = check_device(device), as_dtype(dtype)
    source = resolve(name)
    if revision and Path(source).is_dir():
        raise InputError(f"{source} is a folder, which has no revisions.")
    with hub_errors(source):
        if not Path(source).is_dir():  # the cache keeps each file in a folder that is named for its commit
            revision = Path(hf_hub_download(source, "config.json", revision=revision)).parent.name
        config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    check_decoder(config, source)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"{source} is a {config.model_type} model, which does not load as a causal language model.")
    stored = getattr(config, "quantization_config", None)
    if stored and quantize:
        raise InputError(f"{source} is quantised already; leave --quantize out.")
    if config.model_type in TEXT_ONLY:
        config = config.get_text_config()
        if stored:
            config.quantization_config = stored
    with hub_errors(source), torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    total, inner = skeleton.num_parameters(), decoder_of(skeleton).num_parameters(exclude_embeddings=True)

    place = chosen_device or best_device()
    chosen_dtype = chosen_dtype or _best_dtype(place, total)
    packed = quantize or (stored and ("4bit" if stored.get("load_in_4bit") or stored.get("bits") == 4 else "8bit"))
    inner_bytes = _QUANTIZED_BYTES[packed] if packed else chosen_dtype.itemsize
    weight_bytes = inner * inner_bytes + (total - inner) * chosen_dtype.itemsize
    plan = Plan(source, revision, config, place, chosen_dtype, quantize, total, weight_bytes)
    needed = plan.needed_bytes
    if chosen_device is None and place == "cuda" and needed > free_memory(place) and torch.cuda.device_count() > 1:
        plan = replace(plan, device=(place := "auto"))
    if must_fit and needed > free_memory(place):
        ways = ["--dtype bfloat16"] if chosen_dtype == torch.float32 else []
        if not stored:
            ways += {None: ["--quantize 8bit", "--quantize 4bit"], "8bit": ["--quantize 4bit"], "4bit": []}[quantize]
        ways += ["--device auto to spread it over several GPUs", "or a smaller model"]
        raise ModelError(
            f"{plan} does not fit: it needs {needed / 1e9:.1f} GB, and {free_memory(place) / 1e9:.1f} GB "
            f"are free. Try {', '.join(ways)}."
        )
    return plan


def resolve(name: str | os.PathLike[str]) -> str:
    """The hub id or folder that `name` means. An alias wins over a folder; write `./gpt2` for the folder."""
    if isinstance(name, str) and name.lower() in ALIASES:
        return ALIASES[name.lower()]
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").exists():
            hint = " It holds an adapter: give it as --adapter." if (path / "adapter_config.json").exists() else ""
            raise ModelError(f"The folder {name} holds no model: it has no config.json.{hint}")
        return str(path)
    if path.is_file():
        raise ModelError(f"{name} is a file. Give the model's folder.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ModelError(f"There is no model folder at {name}.")
    return name


def as_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.").lower()
    name = _SHORT_DTYPES.get(name, name)
    if name not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}.")
    return _DTYPES[name]


@contextmanager
def hub_errors(source: str) -> Iterator[None]:
    """Turn what transformers and the hub raise into one line that says what to do."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(_explain(source, error)) from error


def _explain(source: str, error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    access = f"accept its licence at https://huggingface.co/{source}, then log in with `hf auth login` or set HF_TOKEN."
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{source} is gated: {access}"
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{source} has no such revision."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes) or statuses & {401, 403, 404}:
        if source in ALIASES.values():
            return f"The hub refused {source}. To get access, {access}"
        close = difflib.get_close_matches(source.lower(), ALIASES, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The aliases are {', '.join(ALIASES)}."
        return f"{source} is not an alias, a folder, or a model that the hub shows you. {hint} If it is gated, {access}"
    return f"Cannot load {source}: {first_line(error)}"


def _best_dtype(device: str, n_parameters: int) -> torch.dtype:
    """Never fp16, in which Gemma overflows."""
    fast_in_bf16 = device.startswith(("cuda", "auto")) and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if fast_in_bf16 or n_parameters > _LARGE else torch.float32
