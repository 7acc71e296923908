"""A model's residual stream at the samples, kept on disk so that memory holds one layer at a time."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.analyses.diff.samples import Tokens
from isv_lens.core.errors import StorageError
from isv_lens.core.interventions import Readout
from isv_lens.core.progress import progress_bar
from isv_lens.engine import BatchRunner
from isv_lens.engine.budget import token_budget
from isv_lens.models.adapter import ModelAdapter

MASSIVE = 10  # times a layer's median norm
_BATCH_BYTES = 5e8  # of one batch's readout


@dataclass(frozen=True, eq=False)
class Residuals:
    """A file for each layer, with the samples in the order in which the engine gave them.

    The files have no name, so they go with this object, or with a process that is killed.
    """

    files: dict[int, IO[bytes]]
    dtype: torch.dtype
    rows: Int[Tensor, " sample"]  # where each sample is in the files
    massive: Bool[Tensor, " sample"]  # in any layer. A few such samples would hold nearly all the variance

    def layer(self, layer: int, samples: Bool[Tensor, " sample"]) -> Float[Tensor, "sample width"]:
        values = torch.from_numpy(np.memmap(self.files[layer], np.uint8, "c")).view(self.dtype)
        return values.view(len(self.rows), -1)[self.rows[samples]]


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """A bf16 model's activations lose nothing in bf16, and take half the room."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def check_room(n_bytes: int) -> None:
    if n_bytes > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise StorageError(
            f"The activations take {n_bytes / 1e9:.1f} GB in {tempfile.gettempdir()}, and {free / 1e9:.1f} GB are "
            "free. Set TMPDIR to a larger disk, or lower --max-samples."
        )


def write_residuals(
    lm: ModelAdapter, tokens: Tokens, layers: Sequence[int], batch_tokens: int | None, progress: bool
) -> Residuals:
    """Each of `layers`' output at every sample."""
    grid, dtype = lm.grid("resid"), stored_dtype(lm.dtype)
    readout = Readout(tuple(site for site in grid.all_heads() if site.layer in layers))
    fitting = max(1, int(_BATCH_BYTES / (4 * len(layers) * grid.d_head)))
    runner = BatchRunner(lm, tokens.texts, batch_tokens or min(token_budget(lm, None), fitting))
    starts = [0, *accumulate(map(len, tokens.positions))]
    files: dict[int, IO[bytes]] = {layer: tempfile.TemporaryFile() for layer in layers}  # noqa: SIM115
    order: list[int] = []
    norms = torch.empty(len(tokens), len(layers))
    with progress_bar(f"Reading {lm.info.name}", len(tokens), progress) as bar:
        for members, values in runner.stream(readout, positions=tokens.positions):
            samples = [sample for i in members for sample in range(starts[i], starts[i + 1])]
            order += samples
            norms[samples] = values.norm(dim=-1).cpu()
            for site, own in zip(readout.sites, values.unbind(1), strict=True):
                _append(files[site.layer], own.to("cpu", dtype))
            bar.update(len(samples))
    return Residuals(files, dtype, torch.tensor(order).argsort(), (norms > MASSIVE * norms.median(0).values).any(1))


def _append(file: IO[bytes], values: Tensor) -> None:
    try:
        file.write(values.contiguous().view(torch.uint8).numpy().data)
        file.flush()
    except OSError as error:
        raise StorageError(f"Cannot write the activations: {error.strerror}. Set TMPDIR to a larger disk.") from error
