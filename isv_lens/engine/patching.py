"""Activation patching over many contrasts, exactly or to first order."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core.sites import Kind
from isv_lens.engine.contrasts import Contrast, Patch
from isv_lens.engine.patch_passes import Item, PatchPass
from isv_lens.engine.runner import BatchRunner
from isv_lens.models.adapter import ModelAdapter

_FILL = 0.25  # a batch leaves the rest of the budget to its patched branches


class Patcher:
    """Holds one layer's residual of both runs, so a sweep in layer order runs each lower layer once.

    Args:
        kind: of the sites that are patched.
        gradients: size the batches for `attribute`.
    """

    def __init__(
        self,
        lm: ModelAdapter,
        contrasts: Sequence[Contrast],
        kind: Kind,
        batch_tokens: int | None = None,
        *,
        gradients: bool = False,
    ) -> None:
        self._n_contrasts, self._grid = len(contrasts), lm.grid(kind)
        self._items = [
            Item(i, contrast, text, targets)
            for i, contrast in enumerate(contrasts)
            for text, targets in contrast.texts().items()
        ]
        texts, marks = [item.text for item in self._items], [item.marks for item in self._items]
        clean, fill = [item.source for item in self._items], 1 if gradients else _FILL
        self._runner = BatchRunner(lm, texts, batch_tokens, gradients=gradients, marks=marks, beside=clean, fill=fill)
        self._runner.use([kind])

    def metrics(self) -> Float[np.ndarray, "2 contrast"]:
        """The metric of the clean runs, and of the corrupted ones."""
        return self._gather(PatchPass.metrics)

    def patch(self, patches: Sequence[Patch]) -> Float[np.ndarray, "patch contrast"]:
        """The metric of the corrupted runs, with each patch alone taken from the clean runs. All are in one layer."""
        (point,) = {patch.site.point for patch in patches}
        return self._gather(lambda one: one.patch(point, patches, self._runner.budget))

    def attribute(self, advance: Callable[[float], object]) -> Float[np.ndarray, "layer head span contrast"]:
        """Every patch's change of the metric to first order: (clean - corrupted) times the corrupted run's gradient."""
        return self._gather(lambda one: one.attribute(self._grid), advance)

    def _gather(
        self, work: Callable[[PatchPass], Float[Tensor, "*value text"]], advance: Callable[[float], object] = float
    ) -> Float[np.ndarray, "*value contrast"]:
        """A contrast's value is the sum of its texts'. `advance` is told each batch's share of the work."""
        values = self._runner.gather(
            0,
            lambda step: work(PatchPass(step.route, self._items, step.batch)).movedim(-1, 1),
            lambda n: advance(n / len(self._items)),
        )
        values, owners = values.movedim(1, -1).double(), torch.tensor([item.index for item in self._items])
        return values.new_zeros(*values.shape[:-1], self._n_contrasts).index_add(-1, owners, values).numpy()
