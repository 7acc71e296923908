"""A sparse dictionary: f = pre * (pre * sum_m ||d^m|| > threshold), with pre = W_enc x + b_enc, and y = f D + b_dec.

An SAE has one output part. A crosscoder has one for each model. A transcoder's input is not its output.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from isv_lens.core import storage

Rows = Float[Tensor, "token column"]  # a separate input if there is one, and then each output part
Codes = Float[Tensor, "token feature"]
_NOISE = 0.5  # of a new feature, beside the token that it starts from. Equal tokens would give equal features


@dataclass(frozen=True, eq=False)
class Dictionary:
    """The weights apply to standardised rows: centred, and with each part scaled to a mean square of 1."""

    widths: tuple[int, ...]  # of the output parts
    centre: Float[Tensor, " column"]
    scale: Float[Tensor, " column"]
    encoder: Float[Tensor, "feature input"]
    encoder_bias: Float[Tensor, " feature"]
    decoder: Float[Tensor, "feature output"]
    decoder_bias: Float[Tensor, " output"]
    threshold: Float[Tensor, " 1"]

    @classmethod
    def start(cls, rows: Rows, widths: tuple[int, ...], size: int, k: int, seed: int, tied: bool = False) -> Self:
        """Each feature starts near one of the rows, which a short run needs. With `tied` the decoders start equal."""
        n_out, centre = sum(widths), rows.mean(0)
        n_in = rows.shape[1] - n_out
        parts = [n_in] * bool(n_in) + list(widths)
        variances = rows.var(0).split(parts)
        scale = torch.cat([part.mean().sqrt().clamp(min=1e-12).expand(len(part)) for part in variances])
        random = np.random.default_rng(seed)
        drawn = (rows[random.choice(len(rows), size, replace=size > len(rows)).tolist()] - centre) / scale
        drawn += _NOISE * torch.from_numpy(random.standard_normal(drawn.shape, dtype=np.float32))
        outputs = drawn[:, n_in:].split(list(widths), 1)
        decoder = torch.cat([F.normalize(outputs[0] if tied else part) for part in outputs], 1)
        # Small enough that k features which overlap do not overshoot.
        encoder = (F.normalize(drawn[:, :n_in]) if n_in else decoder / len(widths)) / k**0.5
        return cls(widths, centre, scale, encoder, torch.zeros(size), decoder, torch.zeros(n_out), torch.zeros(1))

    @property
    def weights(self) -> list[Tensor]:
        return [self.encoder, self.encoder_bias, self.decoder, self.decoder_bias]

    @property
    def norms(self) -> Float[Tensor, " feature"]:
        return torch.stack([part.norm(dim=1) for part in self.decoder.split(list(self.widths), 1)]).sum(0)

    @property
    def decoders(self) -> tuple[Float[Tensor, "feature width"], ...]:
        """Of each part, in the model's own units."""
        return tuple((self.decoder * self.scale[-sum(self.widths) :]).split(list(self.widths), 1))

    def standardise(self, rows: Rows) -> tuple[Float[Tensor, "token input"], Float[Tensor, "token output"]]:
        rows = (rows - self.centre) / self.scale
        return rows[:, : self.encoder.shape[1]].contiguous(), rows[:, -sum(self.widths) :]

    def encode(self, rows: Rows) -> Codes:
        pre = torch.addmm(self.encoder_bias, self.standardise(rows)[0], self.encoder.T)
        return pre * (pre * self.norms > self.threshold)

    def decode(self, codes: Codes) -> Float[Tensor, "token output"]:
        n = sum(self.widths)
        return torch.addmm(self.decoder_bias, codes, self.decoder) * self.scale[-n:] + self.centre[-n:]

    def to(self, device: torch.device | str) -> Self:
        """Always a copy, since training changes the weights in place."""
        return replace(self, **{name: tensor.to(device, copy=True) for name, tensor in self._tensors().items()})

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"widths": self.widths}, {name: tensor.numpy(force=True) for name, tensor in self._tensors().items()}

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> Self:
        return cls(tuple(record["widths"]), *(torch.from_numpy(arrays[field.name]) for field in fields(cls)[1:]))

    def _tensors(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}
