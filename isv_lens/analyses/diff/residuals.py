"""A model's residual stream at the samples, kept on disk so that memory holds one layer at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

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
    """A file for each layer, with the samples in the order in which the engine gave them."""

    folder: Path
    dtype: torch.dtype
    rows: Int[Tensor, " sample"]  # where each sample is in the files
    massive: Bool[Tensor, " sample"]  # in any layer. A few such samples would hold nearly all the variance

    def layer(self, layer: int, samples: Bool[Tensor, " sample"]) -> Float[Tensor, "sample width"]:
        file = self.folder / str(layer)
        values = torch.from_file(str(file), size=file.stat().st_size // self.dtype.itemsize, dtype=self.dtype)
        return values.view(len(self.rows), -1)[self.rows[samples]]


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """A bf16 model's activations lose nothing in bf16, and take half the room."""
    return dtype if dtype == torch.bfloat16 else torch.float32


@contextmanager
def scratch_folder(n_bytes: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="isv-lens-diff-") as name:
        if n_bytes > (free := shutil.disk_usage(name).free):
            raise StorageError(
                f"The activations take {n_bytes / 1e9:.1f} GB in {Path(name).parent}, and {free / 1e9:.1f} GB are "
                "free. Set TMPDIR to a larger disk, or lower --max-samples."
            )
        yield Path(name)


def write_residuals(
    lm: ModelAdapter, tokens: Tokens, layers: Sequence[int], folder: Path, batch_tokens: int | None, progress: bool
) -> Residuals:
    """Each of `layers`' output at every sample."""
    grid, dtype = lm.grid("resid"), stored_dtype(lm.dtype)
    readout = Readout(tuple(site for site in grid.all_heads() if site.layer in layers))
    fitting = max(1, int(_BATCH_BYTES / (4 * len(layers) * grid.d_head)))
    runner = BatchRunner(lm, tokens.texts, batch_tokens or min(token_budget(lm, None), fitting))
    starts = [0, *accumulate(map(len, tokens.positions))]
    order: list[int] = []
    norms = torch.empty(len(tokens), len(layers))
    with progress_bar(f"Reading {lm.info.name}", len(tokens), progress) as bar:
        for members, values in runner.stream(readout, positions=tokens.positions):
            samples = [sample for i in members for sample in range(starts[i], starts[i + 1])]
            order += samples
            norms[samples] = values.norm(dim=-1).cpu()
            for site, own in zip(readout.sites, values.unbind(1), strict=True):
                _append(folder / str(site.layer), own.to("cpu", dtype))
            bar.update(len(samples))
    return Residuals(folder, dtype, torch.tensor(order).argsort(), (norms > MASSIVE * norms.median(0).values).any(1))


def _append(file: Path, values: Tensor) -> None:
    try:
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as opened:
            opened.write(values.contiguous().view(torch.uint8).numpy().data)
    except OSError as error:
        raise StorageError(f"Cannot write {file}: {error.strerror}. Set TMPDIR to a larger disk.") from error
