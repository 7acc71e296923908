"""SAELens's SAEs as our fixed basis, and ours in its format."""

import re
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.features.dictionary import Codes, Dictionary
from isv_lens.core import storage
from isv_lens.core.errors import InputError, MismatchError, StorageError, first_line, require_extra
from isv_lens.core.sites import Point

_HOOK = re.compile(r"blocks\.(\d+)\.hook_(?:(resid_post|out)|resid_pre|in)")


@dataclass(frozen=True, eq=False)
class ForeignSae:
    """It encodes and decodes by its own code, whatever its architecture."""

    sae: Any

    @classmethod
    def load(cls, source: Any, device: torch.device) -> Self:
        """From a folder, from RELEASE:ID, or from an SAE in memory."""
        library = require_extra("sae_lens", "features").SAE
        if isinstance(source, library):
            return cls(deepcopy(source).to(device, torch.float32))
        folder, (release, _, name) = Path(str(source)).expanduser(), str(source).partition(":")
        if not (folder.is_dir() or name):
            raise InputError(f"--sae takes an SAELens folder, or a published SAE as RELEASE:ID; got {source!r:.80}.")
        try:
            if folder.is_dir():
                return cls(library.load_from_disk(folder, device=str(device), dtype="float32"))
            return cls(library.from_pretrained(release, name, device=str(device), dtype="float32"))
        except Exception as error:  # its loaders raise whatever their files make them
            raise StorageError(f"SAELens cannot load {source}: {first_line(error)}") from error

    @property
    def layer(self) -> int:
        """Whose output it reads. A layer's input is the output of the one before."""
        name = self.sae.cfg.metadata.hook_name
        if not (match := _HOOK.fullmatch(name or "")) or (layer := int(match[1]) - (not match[2])) < 0:
            raise MismatchError(
                f"The SAE is for {name or 'a site that it does not name'}, and features reads the residual stream "
                "after a layer."
            )
        return layer

    def check(self, layer: int, width: int) -> None:
        if self.layer != layer:
            raise MismatchError(f"The SAE reads the output of layer {self.layer}, and --layer is {layer}.")
        if self.sae.cfg.d_in != width:
            raise MismatchError(f"The SAE is for a width of {self.sae.cfg.d_in}, and the model's is {width}.")
        (decoder,) = self.decoders
        rows = torch.randn(4, decoder.shape[1], generator=torch.Generator().manual_seed(0)).to(decoder.device)
        codes = self.encode(3 * rows) + (torch.arange(len(decoder), device=decoder.device) < 2)
        expected = codes @ decoder + self.sae.b_dec
        if not (self.decode(codes) - expected).norm() <= 1e-3 * expected.norm():
            raise MismatchError("The SAE rescales each token, so its features are not fixed directions in the model.")

    @cached_property
    def decoders(self) -> tuple[Float[Tensor, "feature width"]]:
        decoder = self.sae.W_dec.detach()
        return (F.normalize(decoder) if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False) else decoder,)

    @property
    def digest(self) -> str:
        weights = {name: value.numpy(force=True) for name, value in self.sae.state_dict().items()}
        config = {name: str(value) for name, value in self.sae.cfg.to_dict().items()}
        return storage.checksum(config | {"device": "", "metadata": ""}, weights)[:32]

    @torch.no_grad()
    def encode(self, rows: Tensor) -> Codes:
        return self.sae.encode(rows).to_dense()

    @torch.no_grad()
    def decode(self, codes: Codes) -> Tensor:
        return self.sae.decode(codes)


def check_target(folder: storage.PathLike) -> Path:
    require_extra("sae_lens", "features")
    path = Path(folder).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StorageError(f"{path} exists already. Give the SAE a new or empty folder.")
    return path


def save(dictionary: Dictionary, folder: storage.PathLike, model: str, layer: int) -> Path:
    """As a JumpReLU SAE with unit decoders that takes raw activations, which is how SAELens keeps a BatchTopK one."""
    path, library = check_target(folder), require_extra("sae_lens", "features")
    (decoder,), encoder, n = dictionary.decoders, dictionary.encoder / dictionary.scale, len(dictionary.encoder)
    config = library.JumpReLUSAEConfig(d_in=decoder.shape[1], d_sae=n, apply_b_dec_to_input=False)
    config.metadata.model_name, config.metadata.hook_name = model, Point(layer, "resid").name
    sae, norms = library.JumpReLUSAE(config), decoder.norm(dim=1)
    weights = {
        "W_enc": encoder.T * norms,
        "b_enc": (dictionary.encoder_bias - encoder @ dictionary.centre) * norms,
        "threshold": dictionary.threshold / dictionary.norms * norms,
        "W_dec": F.normalize(decoder),
        "b_dec": dictionary.decode(torch.zeros(1, n))[0],
    }
    sae.load_state_dict(weights)
    try:
        sae.save_model(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
    return path
