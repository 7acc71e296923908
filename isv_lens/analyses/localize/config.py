"""Localisation's settings, and localising in a run."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from isv_lens.analyses.options import Questions, Sites
from isv_lens.analyses.vectors.config import Fit, FitOptions
from isv_lens.core import storage
from isv_lens.core.config import option
from isv_lens.core.errors import InputError
from isv_lens.data.pairs import concept_sides, load_pairs, pairs_name

if TYPE_CHECKING:
    from isv_lens.analyses.localize.result import Localization
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run

Corruption = Literal["sides", "prompts", "noise"]
Method = Literal["patching", "attribution", "screen"]
TOP_K = 16
_POSITIONS = ("all", "ending", "changed", "last", "each")
# The options that only some kinds of input take, with their defaults.
_DEFAULTS: dict[Corruption, dict[str, Any]] = {
    "sides": {"shots": 1, "max_questions": None},
    "prompts": {"chat": False},
    "noise": {"chat": False, "noise": 3.0, "draws": 10},
}
_INPUTS = {"sides": "a concept", "prompts": "pairs with a corrupted prompt", "noise": "pairs with a subject"}


def _positions(given: Any) -> list[str]:
    items = (
        given.split(",") if isinstance(given, str) else given if isinstance(given, list | tuple | range) else [given]
    )
    names = [str(item).strip() for item in items]
    if not names or not all(name in _POSITIONS or re.fullmatch(r"-[1-9][0-9]*", name) for name in names):
        raise ValueError(f"takes {', '.join(_POSITIONS)}, or negative indices from the prompt's end")
    return names


class PatchOptions(Questions):
    positions: Annotated[tuple[str, ...], BeforeValidator(_positions)] | None = option(
        None,
        "Any of all, ending, changed, last, each, and indices such as -3, each patched apart.",
        "Patching",
        shown="ending for a concept; changed,last for a subject; else all, or each in the residual stream",
    )
    method: Method | None = option(
        None,
        "patching: exact. attribution: its first-order approximation. screen: estimate all, and patch the top k.",
        "Patching",
        shown="patching; screen for a concept",
    )
    heads: Sites = option(None, "Only these heads, or layers.", "Heads", metavar="12.3,14.0")
    top_k: int | None = option(None, "How many a screen patches.", "Heads", shown="128 on a GPU, 16 on a CPU", ge=1)
    shots: int | None = option(
        None, "Answered train questions before each of a concept's.", "Patching", shown="1", ge=1
    )
    chat: bool = option(False, "Put the pairs' strings through the chat template.", "Patching", flag="--chat")
    noise: float | None = option(
        None, "On a subject's embeddings, in their deviations.", "Patching", shown="3", gt=0, allow_inf_nan=False
    )
    draws: int | None = option(None, "Of that noise, for each pair.", "Patching", shown="10", ge=1)

    def for_input(self, corruption: Corruption) -> dict[str, Any]:
        """The options of this kind of input. One that it would ignore is refused."""
        given = {
            name: value
            for name, value in self.changed(PatchOptions).items()
            if any(name in d for d in _DEFAULTS.values())
        }
        if unused := given.keys() - _DEFAULTS[corruption]:
            raise InputError(f"{min(unused)} does not apply to {_INPUTS[corruption]}.")
        return _DEFAULTS[corruption] | given

    def chosen_method(self, corruption: Corruption) -> Method:
        screens = self.top_k is not None or (corruption == "sides" and self.heads is None)
        method = self.method or ("screen" if screens else "patching")
        if self.top_k is not None and method != "screen":
            raise InputError(f"top_k is how many the method screen patches; got {self.top_k} with {method}.")
        return method


class Localize(Fit, PatchOptions):
    """Find where a concept or a behaviour can be controlled, by activation patching or causal tracing."""

    name = "localize"

    pairs: Any = option(
        None,
        "Instead of a concept: a file with clean, corrupted or subject, answer and foil.",
        "Patching",
        metavar="FILE",
    )

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        if self.pairs is None:
            return super().default_folder(run)
        return run.loader.short_name, Path(pairs_name(self.pairs)).stem, "pairs"

    def default_figures(self) -> Any:
        return None if self.pairs is None else "html"

    def check(self, job: "Job") -> None:
        if self.heads is not None:
            job.loader.grid(self.site).heads(self.heads)
        if job.options.transfer:
            raise InputError("localize shows a model's own AUCs, so it takes no --transfer.")
        if self.pairs is None:
            super().check(job)
        elif unused := [*(self.changed(FitOptions).keys() - {"site"}), *["concept"] * job.options.names_concept]:
            raise InputError(f"--{unused[0]} is for a concept, not for --pairs.")

    def compute(self, job: "Job") -> "Localization":
        from isv_lens.analyses.localize.compute import localize
        from isv_lens.analyses.localize.result import Localization

        data = job.concept if self.pairs is None else self.pairs
        options = self._on_concept(job) if self.pairs is None else self._on_pairs(job)
        options = self.changed(PatchOptions) | options | job.engine_options
        found = localize(job.model, data, site=self.site, template_args=job.options.template_args, **options)
        earlier = job.stored(Localization)
        job.keep(earlier.merge(found) if earlier else found)
        return found

    def _on_concept(self, job: "Job") -> dict[str, Any]:
        shots, most = self.for_input("sides")["shots"], self.most_questions(job.loader.on_cpu)
        screens = self.chosen_method("sides") == "screen"
        n_questions = len(concept_sides(job.concept, self.setting, shots, most, job.options.seed))
        job.require("localize", {"shots": shots, "n_questions": n_questions})
        job.say(f"Localising by {self.chosen_method('sides')} on {n_questions} questions, each after {shots} answered")
        top_k = self.top_k or (TOP_K if job.loader.on_cpu else 128) if screens else None
        return {"setting": self.setting, "max_questions": most, "top_k": top_k, "vectors": self.fit(job)}

    def _on_pairs(self, job: "Job") -> dict[str, Any]:
        pairs = load_pairs(self.pairs)
        corruption: Corruption = "noise" if pairs[0].subject else "prompts"
        # Under the name that a concept's hash has, so that neither is ever run in the other's folder.
        job.require("vectors", {"data_hash": storage.checksum({"pairs": ascii(pairs)}, {})})
        shared = {"seed": job.options.seed, "template_args": job.options.template_args}
        job.require("localize", self.for_input(corruption) | shared)
        job.note("concept", {"name": pairs_name(self.pairs)})
        job.say(f"Localising by {self.chosen_method(corruption)} on {len(pairs)} pairs")
        return {}
