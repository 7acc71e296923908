"""Every head's steering vector, and how well it detects the concept."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.core import stats, storage
from isv_lens.core.display import Column, Table, share, site_column
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.core.interventions import Intervention, Operator, Positions, Readout
from isv_lens.core.operators import as_operator
from isv_lens.core.provenance import Provenance
from isv_lens.core.result import Result
from isv_lens.core.sites import Shape, Site, SiteLike, grid_index

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_TENSORS = ("mu", "projections", "positive", "refit_mu", "refit_auc", "seen")
_READERS = "readers/"
_PERFECT, _MANY_PERFECT = 0.9995, 0.05  # an AUC, and a share of the heads
_N_SHOWN = 16
_D_PRIME = "the gap between the positive and the negative examples, in standard deviations"


def stem_hashes(stems: Iterable[str]) -> Int[Tensor, " stem"]:
    digests = {hashlib.sha256(ascii(stem).encode()).digest()[:7] for stem in stems}
    return torch.tensor(sorted(map(int.from_bytes, digests)), dtype=torch.int64)


@dataclass(frozen=True, eq=False, repr=False)
class Vectors(Result):
    """What `fit_vectors` returns. Tensors are on the CPU, and follow the activations when they are used."""

    name, title, background = "vectors", "Detection", True
    about = "A vector detects the concept if the activation along it tells positive examples from negative ones."

    mu: Float[Tensor, "layer head d_head"]  # Eq. 2, not normalised
    projections: Float[Tensor, "example layer head"]  # <r, mu> of each validation example
    positive: Bool[Tensor, " example"]
    refit_mu: Float[Tensor, "refit layer head d_head"]  # fitted on resampled train rows
    refit_auc: Float[Tensor, "refit layer head"]
    provenance: Provenance
    head_vectors: "Vectors | None" = None  # the readers, where those are not these vectors themselves
    seen: Int[Tensor, " stem"] = field(default_factory=lambda: stem_hashes([]))  # of train and validation
    layers: tuple[tuple[int, int], ...] = ()  # as in `Shape`. Where there is no head, mu is 0 and the AUC is NaN

    @property
    def readers(self) -> "Vectors":
        """The heads' mean differences, along which every response is read.

        The residual stream will not do: its skip connection carries an offset straight to every later layer.
        """
        return self.head_vectors or self

    @property
    def shape(self) -> Shape:
        return Shape(*self.mu.shape, self.provenance.site, self.layers)  # type: ignore[call-arg]

    @cached_property
    def auc(self) -> Float[Tensor, "layer head"]:
        """The AUC of <r, mu> on validation."""
        return self._of_projections(stats.auc)

    @cached_property
    def d_prime(self) -> Float[Tensor, "layer head"]:
        return self._of_projections(stats.d_prime)

    def _of_projections(self, statistic: Callable[..., np.ndarray]) -> Float[Tensor, "layer head"]:
        values = torch.from_numpy(statistic(self.projections.numpy(), self.positive.numpy()))
        for layer, (count, _) in enumerate(self.layers):
            values[layer, count:] = torch.nan
        return values

    def _by_site(self, grid: Any) -> np.ndarray:
        """In the order of `all_heads`."""
        return np.asarray(grid)[grid_index(self.shape.all_heads())]

    def vector(self, head: SiteLike) -> Float[Tensor, " width"]:
        """A head's vector at its own width, which may be less than that of `mu`."""
        site = self.shape.head(head)
        return self.mu[site][: self.shape.width(site)]

    @cached_property
    def digest(self) -> str:
        """Identifies these vectors to the scores that are made from them."""
        return storage.checksum(
            {"readers": self.head_vectors.digest} if self.head_vectors else {},
            {"mu": self.mu.numpy(), "auc": self.auc.numpy()},
        )[:32]

    def top(self, k: int, min_auc: float = 0.0, *, by: Float[Tensor, "layer head"] | None = None) -> tuple[Site, ...]:
        """Up to `k` heads by AUC, or first `by` another number. Ties break by d', then by layer and head."""
        if by is not None and np.shape(by) != self.auc.shape:
            raise InputError(f"A ranking needs a number for each head, in the shape {tuple(self.auc.shape)}.")
        if k < 1:
            raise InputError(f"The number of heads must be at least 1; got {k}.")
        order = np.lexsort([-self._by_site(key) for key in (self.d_prime, self.auc, by) if key is not None])
        heads, kept = self.shape.all_heads(), set(self.discriminative(min_auc))
        return tuple(heads[i] for i in order if heads[i] in kept)[:k]

    def discriminative(self, min_auc: float | None = None) -> tuple[Site, ...]:
        """The heads that reach `min_auc`, in layer order. By default that is the concept's threshold."""
        min_auc = self.provenance.min_auc if min_auc is None else min_auc
        if not 0 <= min_auc <= 1:
            raise InputError(f"An AUC threshold must lie between 0 and 1; got {min_auc}.")
        has_direction = self._by_site(self.mu.any(-1)) | (self.provenance.direction != "given")
        return tuple(compress(self.shape.all_heads(), (self._by_site(self.auc) >= min_auc) & has_direction))

    def downstream_of(self, head: SiteLike, min_auc: float | None = None) -> tuple[Site, ...]:
        """The discriminative heads in strictly later layers."""
        layer = self.shape.head(head).layer
        threshold = self.provenance.downstream_auc if min_auc is None else min_auc
        return tuple(other for other in self.readers.discriminative(threshold) if other.layer > layer)

    def require_discriminative(self, min_auc: float) -> None:
        if not self.discriminative(min_auc):
            (best,), other = (
                self.top(1),
                "the open-ended setting with the likelihood scorer, " * (self.provenance.setting == "choice"),
            )
            raise DataError(
                f"No {self.shape.noun} is discriminative for {self.provenance.concept}: the best AUC is "
                f"{self.auc[best]:.3f}, in {best.title.lower()}, and the threshold is {min_auc:g}. Try a larger model, "
                f"more train rows, {other}or a lower --min-auc."
            )

    def require_unseen(self, stems: Iterable[str]) -> None:
        """Another seed, or another file with the same questions, can put fitted rows into test."""
        if n := int(torch.isin(stem_hashes(stems), self.seen).sum()):
            raise MismatchError(
                f"{n} of the test questions were in train or validation when these vectors were fitted. "
                "Load the concept as it was then, with the same seed, or give other test rows."
            )

    def intervention(
        self, head: Site, alpha: float, positions: Positions = "all", operator: Operator | str = "add"
    ) -> Intervention:
        if self.provenance.direction == "given" and not self.mu[head].any():
            raise InputError(f"{head.title} was given no direction.")
        # A copy, or pickling it for a worker would take the whole grid along.
        return Intervention(head, self.vector(head).clone(), float(alpha), positions, as_operator(operator))

    def readout(self, heads: tuple[Site, ...]) -> Readout:
        return Readout(heads, directions=self.mu[grid_index(heads)])

    def to_frame(self) -> pd.DataFrame:
        """A row for each head."""
        columns = {"auc": self.auc, "d_prime": self.d_prime, "mu_norm": self.mu.norm(dim=-1)}
        frame = pd.DataFrame([site.columns for site in self.shape.all_heads()])
        return frame.assign(**{name: self._by_site(values) for name, values in columns.items()})

    def plot(self, head: SiteLike | None = None) -> "Figure":
        """The layer by head map of AUC, or the projections of the validation examples on one head's vector."""
        from isv_lens.analyses.vectors import plots

        if head is None:
            return plots.auc_map(self.to_frame(), self.provenance.concept)
        layer, index = head = self.shape.head(head)
        frame = pd.DataFrame({"projection": self.projections[:, layer, index], "positive": self.positive})
        title = f"{head.title} on {self.provenance.concept}: AUC {self.auc[head]:.3f}"
        return plots.projections(frame, title)

    def csv_files(self) -> dict[str, pd.DataFrame]:
        return {}

    def figures(self) -> dict[str, "Figure"]:
        return {"auc-map": self.plot()}

    def site_details(self, site: Site) -> dict[str, "Figure | str"]:
        return {"projections": self.plot(site)}

    def tables(self) -> list[Table]:
        best = pd.DataFrame(self.top(_N_SHOWN), columns=Site._fields).merge(self.to_frame())
        columns = [
            site_column(self.shape.noun),
            Column("auc", "auc", "{auc:.3f}"),
            Column("d_prime", "d'", meaning=_D_PRIME),
        ]
        return [Table(best, columns, per_site=True)]

    def findings(self) -> list[Iterator[str]]:
        return [self._detection()]

    def too_easy(self) -> list[str]:
        """A warning, if most heads detect the concept and many of them perfectly. The residual stream often does."""
        heads = self.readers
        n, passing, perfect = heads.shape.n_sites, len(heads.discriminative()), len(heads.discriminative(_PERFECT))
        if passing <= n / 2 or perfect < _MANY_PERFECT * n:
            return []
        return [
            f"The data may be too easy: {passing} of {n} heads pass the AUC limit, and {perfect} tie at 1.000, so "
            "the AUC hardly ranks them. Vary the wording, or give more validation rows."
        ]

    def in_run(self, record: Mapping[str, Any]) -> Self:
        """With the AUC threshold that the run was last given. Older runs have it only in an analysis's settings."""
        sections = [record.get("thresholds"), *record.values()]
        given = [section["min_auc"] for section in sections if isinstance(section, dict) and "min_auc" in section]
        least = next((auc for auc in given if isinstance(auc, float | int)), self.provenance.min_auc)
        return replace(self, provenance=self.provenance.model_copy(update={"min_auc": least}))

    def _detection(self) -> Iterator[str]:
        (best,), source = self.top(1), self.provenance
        detecting = share(len(self.discriminative()), self.shape.n_sites, self.shape.noun, "detects", "detect")
        yield f"{detecting} the concept with an AUC of at least {source.min_auc:g}."
        if (tied := int((self.auc == self.auc[best]).sum())) > 1:
            yield f"{tied} tie for the highest AUC, and are ranked by how far apart they put the two sides (d')."
        yield f"The best is {best.title.lower()}, with {self.auc[best]:.3f} on {len(self.positive)} held-out examples."
        yield f"The vectors are {source.direction} directions, fitted in the {source.setting} setting."

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        parts = {"": self} | ({_READERS: self.head_vectors} if self.head_vectors else {})
        arrays = {prefix + name: getattr(part, name).numpy() for prefix, part in parts.items() for name in _TENSORS}
        arrays |= {f"{prefix}layers": np.array(part.layers) for prefix, part in parts.items() if part.layers}
        return self.provenance.model_dump(), arrays

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> "Vectors":
        def part(prefix: str, readers: Vectors | None = None, **changes: Any) -> Vectors:
            tensors = {name: torch.from_numpy(arrays[prefix + name]) for name in _TENSORS}
            layers = tuple((int(count), int(width)) for count, width in arrays.get(f"{prefix}layers", ()))
            return cls(**tensors, provenance=Provenance(**record | changes), head_vectors=readers, layers=layers)

        return part("", part(_READERS, site="head", direction="mean") if f"{_READERS}mu" in arrays else None)

    def __repr__(self) -> str:
        source = self.provenance
        return (
            f"Vectors({source.concept}, {source.setting}, {source.direction} directions, {source.model.name}: "
            f"{self.shape}; {len(self.discriminative())} {self.shape.noun}s with AUC >= {source.min_auc:g})"
        )
