"""The passes of activation patching over one batch of corrupted texts. Nothing here copies to the host.

A patch cannot change an earlier token or a lower layer. So each becomes a branch of the prefix tree that begins at its
first patched token, and the pass over the branches resumes at the patched layer.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.core.sites import EMBEDDING, Point, Shape
from isv_lens.engine.contrasts import Contrast, Patch, Target
from isv_lens.engine.measurements import Targets
from isv_lens.engine.packing import Batch, Marks, pack
from isv_lens.engine.passes import Pass
from isv_lens.engine.routes import NO_HOOKS, Checkpoint, Hooks, PackedRoute, Route, resume
from isv_lens.models.chat import Text


@dataclass(frozen=True)
class Item:
    """One of a contrast's corrupted texts."""

    index: int  # of the contrast
    contrast: Contrast
    text: Text
    targets: Sequence[Target]

    @property
    def source(self) -> Text:
        return Text(self.contrast.clean, self.text.answer)

    @cached_property
    def marks(self) -> list[int]:
        """Once the runs have parted, equal tokens of two contrasts get different patches, and cannot be shared."""
        parting = self.contrast.parting
        return [0] * parting + [1 + self.index] * (len(self.text.tokens) - parting)

    def restored(self, span: int) -> range:
        return self.contrast.restored(span, len(self.text.tokens))


@dataclass(frozen=True)
class _Branches:
    """A batch with a branch of every text for each of several spans."""

    batch: Batch
    targets: Targets
    origin: Int[Tensor, " token"]  # each token's place in the batch without branches
    # Which tokens are overwritten, from which of the clean batch's, and in which branch.
    written: Int[Tensor, " edit"]
    sources: Int[Tensor, " edit"]
    branch: Int[Tensor, " edit"]


@dataclass(frozen=True)
class PatchPass:
    route: Route
    all_items: Sequence[Item]
    batch: Batch

    def metrics(self) -> Float[Tensor, "2 text"]:
        runs = [(*self._clean(), NO_HOOKS), (self.batch, self.batch.paths, self._noise())]
        return torch.stack(
            [self._metric(batch, _targets(batch, paths, self._items), edits) for batch, paths, edits in runs]
        )

    def patch(self, point: Point, patches: Sequence[Patch], budget: int) -> Float[Tensor, "patch text"]:
        clean = self._read_clean([point])[point]
        start = resume(self.route, self.batch, point.layer, self._noise())

        def run(some: Sequence[Patch]) -> Tensor:
            spans = tuple(patch.span for patch in some)
            tree = self._kept(spans, lambda: self._branches(spans))
            heads = self.batch.index([patch.site.head for patch in some])[tree.branch]

            def restore(z: Tensor) -> Tensor:
                written, sources, head = (index.to(z.device) for index in (tree.written, tree.sources, heads))
                return z[0].index_put((written, head), clean[sources, head, : z.shape[3]])[None]

            # The model's copy embeds in a resumed pass too, and Gemma 4 shows the embeddings to every layer.
            embeds = start is None or isinstance(self.route, PackedRoute)
            edits = {**(self._noise(tree.origin) if embeds else NO_HOOKS), point: restore}
            if start is None:
                return self._metric(tree.batch, tree.targets, edits)
            residual = start.residual.flatten(0, 1)[tree.origin.to(start.residual.device)]
            branched = Checkpoint(start.layer, residual.unflatten(0, (tree.batch.n_rows, -1)))
            return self._metric(tree.batch, tree.targets, edits, branched)

        return torch.cat([run(some) for some in self._side_by_side(patches, budget)]).view(len(patches), -1)

    def attribute(self, grid: Shape) -> Float[Tensor, "layer head span text"]:
        points = [Point(layer, grid.kind) for layer in grid.occupied]
        clean, targets = self._read_clean(points), _targets(self.batch, self.batch.paths, self._items)
        output = Pass(self.route, self.batch).run(
            self._noise(),
            dict.fromkeys(points, lambda z: z[0].detach()),
            logits_at=targets.at,
            metric=lambda output: targets.log_prob(output.logits).sum(1),
            wrt=points,
        )
        gradients, (sources, members) = next(output.gradients), self._membership()
        products = [
            ((clean[p][sources.to(z.device)].float() - z.float()) * gradients[p][0].float()).sum(-1).to(members.device)
            for p, z in output.reads.items()
        ]
        effects = members.new_zeros(*grid[:2], *members.shape[1:])
        effects[grid.occupied] = torch.einsum("lkh,kst->lhst", torch.stack(products), members)
        return effects

    @cached_property
    def _items(self) -> list[Item]:
        return [self.all_items[i] for i in self.batch.texts]

    def _metric(
        self, batch: Batch, targets: Targets, edits: Hooks, start: Checkpoint | None = None
    ) -> Float[Tensor, " text"]:
        return targets.log_prob(Pass(self.route, batch, start).run(edits, logits_at=targets.at).logits)[0]

    def _kept[T](self, key: Any, build: Callable[[], T]) -> T:
        """A layout is the same in every layer."""
        if (PatchPass, key) not in self.batch.cache:
            self.batch.cache[PatchPass, key] = build()
        return self.batch.cache[PatchPass, key]

    def _pack(self, texts: Sequence[Text], marks: Marks | None = None) -> tuple[Batch, list[list[int]]]:
        """One batch, and the texts' paths in the order given."""
        (batch,) = pack(texts, range(len(texts)), self.route.packs, sys.maxsize, self.batch.tokens.device, marks)
        return batch, [path for _, path in sorted(zip(batch.texts, batch.paths, strict=True))]

    def _clean(self) -> tuple[Batch, list[list[int]]]:
        """The clean batch, and for each corrupted token from the parting on, its counterpart there."""

        def build() -> tuple[Batch, list[list[int]]]:
            batch, paths = self._pack([item.source for item in self._items])
            shifts = [item.contrast.shift for item in self._items]
            return batch, [[0] * -shift + path[max(shift, 0) :] for path, shift in zip(paths, shifts, strict=True)]

        return self._kept("clean", build)

    def _read_clean(self, points: Sequence[Point]) -> dict[Point, Float[Tensor, "token head width"]]:
        batch = self._clean()[0]
        step = Pass(self.route, batch, resume(self.route, batch, points[0].layer))
        return step.run(reads=dict.fromkeys(points, lambda z: z[0])).reads

    def _noise(self, tokens: Int[Tensor, " token"] | slice = slice(None)) -> Hooks:
        """What corrupts the embeddings of the batch's `tokens`, if anything does."""

        def draw() -> Tensor:
            drawn = np.zeros((len(self.batch.tokens), self.route.lm.model.cfg.d_model), np.float32)
            for item, path in zip(self._items, self.batch.paths, strict=True):
                if noise := item.contrast.noise:
                    drawn[path[noise.start : noise.stop]] = noise.draw(drawn.shape[1])
            return torch.from_numpy(drawn).to(self.batch.tokens.device)

        if not any(item.contrast.noise for item in self._items):
            return NO_HOOKS
        return {EMBEDDING: partial(_add_noise, self._kept("noise", draw)[tokens])}

    def _side_by_side(self, patches: Sequence[Patch], budget: int) -> Iterator[Sequence[Patch]]:
        """As many patches as fill the budget."""
        shared = len(self.batch.tokens) if self.route.packs else 0
        first, size = 0, shared
        for i, patch in enumerate(patches):
            added = self._kept(patch.span, partial(self._branch_size, patch.span))
            if size + added > budget and i > first:
                yield patches[first:i]
                first, size = i, shared
            size += added
        yield patches[first:]

    def _branch_size(self, span: int) -> int:
        if not self.route.packs:
            return len(self.batch.tokens)
        pairs = zip(self._items, self.batch.paths, strict=True)
        return len({token for item, path in pairs for token in path[item.restored(span).start :]})

    def _branches(self, spans: Sequence[int]) -> _Branches:
        copies = [
            (branch, j, item.restored(span)) for branch, span in enumerate(spans) for j, item in enumerate(self._items)
        ]
        items, marks = [self._items[j] for _, j, _ in copies], []
        for item, (branch, _, restored) in zip(items, copies, strict=True):
            own = -1 - branch - len(spans) * item.index  # negative, unlike any mark of the batch itself
            marks.append(item.marks[: restored.start] + [own] * (len(item.marks) - restored.start))
        batch, paths = self._pack([item.text for item in items], marks)
        origin, counterparts = np.zeros(len(batch.tokens), np.int64), self._clean()[1]
        edits: dict[int, tuple[int, int]] = {}
        for path, (branch, j, restored) in zip(paths, copies, strict=True):
            origin[path] = self.batch.paths[j]
            edits |= {path[i]: (counterparts[j][i], branch) for i in restored}
        sources, branches = batch.index(list(edits.values())).view(-1, 2).T
        return _Branches(
            batch, _targets(batch, paths, items), batch.index(origin), batch.index(list(edits)), sources, branches
        )

    def _membership(self) -> tuple[Int[Tensor, " token"], Float[Tensor, "token span text"]]:
        """Each token's counterpart, and the spans that it lies in. One that texts share counts for one of them."""
        n_tokens, n_spans = len(self.batch.tokens), len(self._items[0].contrast.spans)
        sources, members = np.zeros(n_tokens, np.int64), np.zeros((n_tokens, n_spans, len(self._items)), np.float32)
        for j, (item, path, counterparts) in enumerate(
            zip(self._items, self.batch.paths, self._clean()[1], strict=True)
        ):
            sources[path], members[path] = counterparts, 0
            for span in range(n_spans):
                members[[path[i] for i in item.restored(span)], span, j] = 1
        return self.batch.index(sources), torch.from_numpy(members).to(self.batch.tokens.device)


def _targets(batch: Batch, paths: Sequence[Sequence[int]], items: Sequence[Item]) -> Targets:
    return Targets.of(batch, paths, [item.targets for item in items])


def _add_noise(
    noise: Float[Tensor, "token width"], z: Float[Tensor, "1 token 1 width"]
) -> Float[Tensor, "1 token 1 width"]:
    return (z + z.float().std(-1, keepdim=True) * noise.to(z.device)[:, None]).to(z.dtype)
