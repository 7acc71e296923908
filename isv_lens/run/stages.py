"""The stages that commands share. Each loads what the folder already holds, and computes only the rest."""

from collections.abc import Callable, Sequence

from isv_lens.analyses.spoof.head_response import Method
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.sites import Site
from isv_lens.core.storage import SUFFIX
from isv_lens.run.folder import RunFolder

VECTORS = "vectors.safetensors"
_HEADS = "spoof"


def stored_vectors(folder: RunFolder) -> Vectors | None:
    return Vectors.load(folder.path / VECTORS) if (folder.path / VECTORS).exists() else None


def stored_scores(folder: RunFolder) -> SpoofScores | None:
    file = folder.path / f"spoof{SUFFIX}"
    return SpoofScores.load(file) if file.exists() else None


def spoof_stage(
    folder: RunFolder,
    response: RepresentationResponse,
    heads: Sequence[Site],
    method: Method,
    stability: bool,
    announce: Callable[[Sequence[Site]], None],
) -> SpoofScores:
    """Score `heads`, saving each as it is done. The folder's table also keeps the heads of earlier calls."""
    settings = response.settings(method)
    folder.claim("spoof", settings.model_dump(exclude={"model"}) | {"stability": stability})
    files = sorted((folder.path / _HEADS).glob("*.safetensors"))
    done = {one.head: one for file in files for one in SpoofScores.load(file)}
    todo = [head for head in heads if head not in done]
    announce(todo)
    for one in response.sweep(todo, method, stability=stability) if todo else ():
        SpoofScores((one,), response.vectors.shape, settings, response.vectors.provenance).save(
            folder.path / _HEADS / str(one.head)
        )
        done[one.head] = one
    everything = response.collect(done.values(), method)
    everything.save(folder.path / "spoof")
    folder.write_table("spoof.csv", everything.to_frame())
    return response.collect([done[head] for head in heads], method)
