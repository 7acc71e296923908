"""Hook bundles for TransformerLens, and the factories that make them."""

from isv_lens.hooks.bundle import Bundle, load_bundle
from isv_lens.hooks.factories import Probe, ablate, affine, clamp, intervene, iti, iti_rrf, record_inner_products, steer

__all__ = [
    "Bundle",
    "Probe",
    "ablate",
    "affine",
    "clamp",
    "intervene",
    "iti",
    "iti_rrf",
    "load_bundle",
    "record_inner_products",
    "steer",
]
