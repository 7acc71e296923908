"""The comparison's settings, and what it refuses before the model loads."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from isv_lens.analyses.steering.config import N_STEPS, Learned, Searching
from isv_lens.core.config import Integers, option
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.analyses.compare.result import Comparison
    from isv_lens.hooks import Bundle
    from isv_lens.run.job import Job

METHODS = ("prompt", "caa", "iti", "iti-rrf", "iti-adaptive", "optimised")
ON_REQUEST = ("kernel", "affine", "conditional")
RESERVED = ("baseline", "best", *METHODS)
CPU_STEPS = 8
_DEPTHS = {True: (0.35, 0.5, 0.65), False: (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)}  # of CAA's layers; on a CPU, or not


class Compare(Searching):
    """Search prompting, residual and head steering within limits on damage, test each once, and save the best."""

    name = "compare"

    methods: tuple[str, ...] = option(
        METHODS, f"Which to search. Only if named: {', '.join(ON_REQUEST)}.", "Methods", metavar="A,B"
    )
    describe: str | None = option(
        None, "The concept in words, for a system prompt.", "Methods", shown="train examples alone", metavar="TEXT"
    )
    opposite: str | None = option(None, "Its opposite in words, to suppress it.", "Methods", metavar="TEXT")
    bundles: Any = option(
        (),
        "Your own steering, as one more method. Repeat it for several.",
        "Methods",
        flag="--bundle",
        metavar="FILE",
        repeated=True,
    )
    layers: Integers | None = option(
        None, "The layers of CAA, and of the methods that run only if named.", "Methods", shown="7 on a GPU, 3 on a CPU"
    )
    optimise: Learned = option("vectors", "What optimised steering learns.", "Methods")
    steps: int | None = option(
        None, "Its steps.", "Methods", shown=f"{N_STEPS} on a GPU, {CPU_STEPS} on a CPU", ge=1, le=10_000
    )

    @field_validator("methods", mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        names = {str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given)}
        known = METHODS + ON_REQUEST
        if unknown := names - {*known, "baseline"}:
            raise ValueError(f"has no {min(unknown)!r}; it takes {', '.join(known)}")
        return tuple(name for name in known if name in names)

    @field_validator("describe", "opposite")
    @classmethod
    def _not_blank(cls, text: str | None) -> str | None:
        if text is not None and not text.strip():
            raise ValueError("must not be blank")
        return text

    @cached_property
    def given_bundles(self) -> dict[str, "Bundle"]:
        """By their method's name: a dict's key, a file's name, or `bundle`."""
        from isv_lens.hooks import Bundle, load_bundle

        given = [self.bundles] if isinstance(self.bundles, str | Path | Bundle) else self.bundles
        named = given.items() if isinstance(given, Mapping) else [(_name_of(source), source) for source in given]
        bundles: dict[str, Bundle] = {}
        for name, source in named:
            if (
                name != Path(name).name
                or name.lower() in (*RESERVED, *self.methods, *map(str.lower, bundles))
                or not name
            ):
                raise InputError(f"A bundle cannot be called {name!r}: each method needs a plain name of its own.")
            bundles[name] = source if isinstance(source, Bundle) else load_bundle(source)
            if not bundles[name].only_steering("be compared"):
                raise InputError(f"The bundle {name} is empty.")
        return bundles

    def caa_layers(self, job: "Job") -> list[int]:
        shape = job.loader.grid("resid")
        usual = {int(depth * shape.n_layers) for depth in _DEPTHS[job.loader.on_cpu]}
        return sorted(site.layer for site in shape.heads(list(usual if self.layers is None else self.layers)))

    def check(self, job: "Job") -> None:
        from isv_lens.analyses.steering.optimise import check_trainable
        from isv_lens.scoring.evaluator import check_promptable

        if self.rule == "paper":
            raise InputError("The paper's rule is for its two methods: use `iti --rule paper`.")
        if not (self.methods or self.given_bundles):
            raise InputError("There is nothing to compare: give --methods or --bundle.")
        if (self.describe or self.opposite) and "prompt" not in self.methods:
            raise InputError("A description is for the method prompt, which --methods leaves out.")
        if "optimised" in self.methods:
            check_trainable(job.concept.train)
        if "prompt" in self.methods:
            check_promptable(self.scorer)
        self.caa_layers(job)
        super().check(job)

    def search(self, job: "Job") -> "Comparison":
        from isv_lens.analyses.compare.compute import compare

        return compare(self, job)


def _name_of(source: Any) -> str:
    return Path(source).name.removesuffix(".safetensors") if isinstance(source, str | Path) else "bundle"
