"""Sweeping alpha through an operator other than addition, for `spoof` and `mine`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.errors import InputError
from isv_lens.core.interventions import Intervention
from isv_lens.core.operators import Ablate
from isv_lens.core.sites import Site
from isv_lens.hooks import Bundle
from isv_lens.models.adapter import ModelAdapter

_KERNEL_CAUTION = (
    "At one alpha a kernel can move much further than addition, so sizes are not comparable with those of added "
    "vectors, random ones included."
)


@dataclass(frozen=True, eq=False)
class Through:
    """A bundle's intervention at each site, with alpha in place of its strength. It stands in for the vectors'."""

    items: Mapping[Site, Intervention]

    @classmethod
    def of(cls, bundle: Bundle, vectors: Vectors, lm: ModelAdapter, transfer: bool) -> "Through":
        if not isinstance(bundle, Bundle):
            raise InputError(f"through takes a bundle, as affine or fit_kernel gives; got {type(bundle).__name__}.")
        bundle.only_steering("be swept")
        bundle.check_model(lm, transfer)
        sites = vectors.shape.heads([item.site for item in bundle.interventions])
        if any(type(item.operator) is Ablate for item in bundle.interventions):
            raise InputError("Ablation has no strength to sweep.")
        return cls(dict(zip(sites, bundle.interventions, strict=True)))

    @property
    def name(self) -> str:
        """Such as `kernel`, or `conditional add at last positions`."""
        names = (
            "conditional " * bool(item.conditions)
            + item.operator.name
            + f" at {item.positions} positions" * (item.positions != "all")
            for item in self.items.values()
        )
        name = " and ".join(dict.fromkeys(names))
        return "add of a given bundle" if name == "add" else name  # whose vectors may be any

    def only(self, sites: Iterable[Site]) -> "Through":
        if missing := [site for site in sites if site not in self.items]:
            raise InputError(f"{missing[0].title} is not in the bundle that was given as `through`.")
        return Through({site: self.items[site] for site in sites})

    def intervention(self, site: Site, alpha: float) -> Intervention:
        return replace(self.items[site], coefficient=float(alpha))


def operator_note(name: str) -> list[str]:
    """For a result's findings."""
    notes = [f"Alpha is here the strength of the operator {name}, and not of plain addition."] * (name != "add")
    return notes + [_KERNEL_CAUTION] * ("kernel" in name)
