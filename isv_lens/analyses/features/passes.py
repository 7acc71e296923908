"""Running a model over passages: reading and replacing activations at the samples, and predicting from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.analyses.diff.residuals import MASSIVE
from isv_lens.analyses.features.basis import Activations
from isv_lens.analyses.features.passages import Passage
from isv_lens.core.sites import Input, Kind, Point
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.guards import check_finite
from isv_lens.engine.routes import Hooks
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text

Values = Float[Tensor, "sample width"]  # passage after passage
Replaced = dict[Kind | Input, Values]


class Passes:
    """One model on some passages. The layers below `layer` run once, however many passes follow."""

    def __init__(
        self, lm: ModelAdapter, passages: Sequence[Passage], side: int, layer: int, batch_tokens: int | None
    ) -> None:
        self.lm, self.layer = lm, layer
        texts, self._positions = [Text(one.tokens[side]) for one in passages], [one.positions[side] for one in passages]
        self._starts = [0, *accumulate(map(len, self._positions))]
        # From its first sample on, a passage shares no token with another, so each sample can have its own value.
        marks = [
            [(i + 1) * (place >= positions[0]) for place in range(len(text.tokens))]
            for i, (text, positions) in enumerate(zip(texts, self._positions, strict=True))
        ]
        self._runner = BatchRunner(lm, texts, batch_tokens, marks=marks)

    def read(self, kinds: Sequence[Kind | Input], replaced: Replaced | None = None) -> list[Values]:
        """The activations at each kind of point in the layer."""

        def work(step: Pass) -> tuple[Tensor, Tensor]:
            samples, tokens = self._samples(step)
            reads = {Point(self.layer, kind): step.pick(tokens) for kind in kinds}
            output = step.run(self._edits(step, replaced or {}), reads)
            return samples, torch.stack([output.reads[point][0, :, 0] for point in reads], 1).cpu()

        self._runner.use([*kinds, *(replaced or ())])
        return list(self._in_order([value for _, value in self._runner.each(self.layer, work)]).unbind(1))

    def predict(self, scored: Bool[Tensor, " sample"], resid: Values | None = None) -> Float[Tensor, "scored vocab"]:
        """The logits at the `scored` samples, with `resid` in the place of the layer's output at all samples."""

        def work(step: Pass) -> tuple[Tensor, Tensor]:
            samples, tokens = self._samples(step)
            edits, kept = self._edits(step, {} if resid is None else {"resid": resid}), scored[samples]
            return samples[kept], step.run(edits, logits_at=tokens[kept]).logits[0].float().cpu()

        self._runner.use(["resid"])
        return self._in_order([value for _, value in self._runner.each(self.layer, work)])

    def _samples(self, step: Pass) -> tuple[Int[Tensor, " sample"], Int[Tensor, " sample"]]:
        """Which samples a batch holds, and where."""
        batch, starts = step.batch, self._starts
        tokens = [path[place] for i, path in zip(batch.texts, batch.paths, strict=True) for place in self._positions[i]]
        return torch.cat([torch.arange(starts[i], starts[i + 1]) for i in batch.texts]), batch.index(tokens)

    def _edits(self, step: Pass, replaced: Replaced) -> Hooks:
        samples, tokens = self._samples(step)
        return {
            Point(self.layer, kind): lambda z, values=values: z.index_copy(
                1, tokens.to(z.device), values[samples].to(z.device, z.dtype)[None, :, None]
            )
            for kind, values in replaced.items()
        }

    def _in_order(self, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
        samples, values = map(torch.cat, zip(*batches, strict=True))
        check_finite(values, self.lm)
        return values[samples.argsort()]


def read_around_mlp(base: Passes, tuned: Passes) -> Activations:
    """The tuned model's residual with the base's MLP in this layer, its own residual, and the MLP's input."""
    inputs, own = tuned.read(["mlp_in", "resid"])
    (output,) = base.read(["mlp"], {"mlp_in": inputs})
    return [*tuned.read(["resid"], {"mlp": output}), own, inputs]


def ordinary(activations: Activations) -> Bool[Tensor, " sample"]:
    """Without massive activations, a few of which would hold nearly all the variance."""
    norms = torch.stack([h.norm(dim=1) for h in activations])
    return (norms <= MASSIVE * norms.median(1, keepdim=True).values).all(0)


@dataclass(frozen=True, eq=False)
class HeldOut:
    passages: Sequence[Passage]
    activations: Activations

    @classmethod
    def of(cls, passages: Sequence[Passage], activations: Activations) -> "HeldOut":
        """Texts that begin alike have the same activations there, which is one piece of evidence and not several."""
        first: dict[int, int] = {}
        prefixes = [hash(one.tokens[0][: place + 1]) for one in passages for place in one.positions[0]]
        is_new = torch.tensor([first.setdefault(prefix, i) == i for i, prefix in enumerate(prefixes)], dtype=torch.bool)
        return cls(passages, activations).only(ordinary(activations) & is_new)

    @property
    def sizes(self) -> list[int]:
        return [passage.n_samples for passage in self.passages]

    def only(self, kept: Bool[Tensor, " sample"]) -> "HeldOut":
        """Each passage then ends at its last sample."""
        passages = []
        for passage, own in zip(self.passages, kept.split(self.sizes), strict=True):
            if own.any():
                positions = [torch.tensor(places)[own].tolist() for places in passage.positions]
                tokens = [ids[: places[-1] + 1] for ids, places in zip(passage.tokens, positions, strict=True)]
                passages.append(Passage(passage.group, tokens, positions))
        return HeldOut(passages, [h[kept] for h in self.activations])

    def strongest(self, values: Float[Tensor, " sample"], n: int) -> list[tuple[int, slice]]:
        """The passages with the largest positive values, one for each group, and where their samples are."""
        starts, peaks = [0, *accumulate(self.sizes)], [float(own.max()) for own in values.split(self.sizes)]
        best: dict[str, int] = {}
        for i in sorted(range(len(peaks)), key=lambda i: -peaks[i]):
            best.setdefault(self.passages[i].group, i)
        return [(i, slice(starts[i], starts[i + 1])) for i in list(best.values())[:n] if peaks[i] > 0]
