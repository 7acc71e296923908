"""Time and peak memory of `diff`: python -m tests.benchmarks.diffing unlike|flip|wide"""

import resource
import tempfile

import torch

import isv_lens as isv
from isv_lens.analyses.diff.similarity import similarities
from isv_lens.models.planning import resolve
from tests.benchmarks import common
from tests.support.constructed import save_negated


def unlike(place):
    """GPT-2 against DistilGPT-2."""
    seconds, found = common.timed(lambda: isv.diff("gpt2", "distilbert/distilgpt2", **place))
    common.show(repr(found), found.to_frame())
    return seconds


def flip(place):
    """SmolLM2-135M against a copy in which head 19.2 writes the opposite."""
    concept = isv.load_concept(common.source("myopia"))
    with tempfile.TemporaryDirectory() as folder:
        save_negated(resolve("smollm2-135m"), folder, (19, 2))
        seconds, found = common.timed(lambda: isv.diff("smollm2-135m", folder, concept, **place))
    common.show(repr(found), found.to_frame("heads").query("flipped"))
    return seconds


def wide(place):
    """One layer of width 5,120, on random numbers, at the most samples that the default takes."""
    x, y = (torch.randn(20_480, 5120, dtype=torch.bfloat16, device=place["device"]) for _ in range(2))
    seconds, (unrelated, chance) = common.timed(lambda: similarities(x, y))
    common.show("Unrelated samples, and the chance level", [unrelated, chance])
    return seconds


if __name__ == "__main__":
    parts = {part.__name__: part for part in (unlike, flip, wide)}
    parser = common.parser(__doc__)
    parser.add_argument("part", choices=parts)
    options = parser.parse_args()
    common.show_machine(options)
    seconds = parts[options.part]({"device": options.device, "dtype": options.dtype})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{options.part}: {seconds:.0f} s, at most {peak:.1f} GB of host memory")
