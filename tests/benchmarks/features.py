"""The trainer of `features`, on synthetic activations: python -m tests.benchmarks.features recovery|speed|fit|memory"""

import resource
import statistics
import subprocess
import sys
from functools import partial

import torch

from isv_lens.analyses.features import training
from isv_lens.analyses.features.dictionary import Dictionary
from isv_lens.analyses.features.planning import usual_rate
from isv_lens.analyses.features.training import Schedule, Trainer
from tests.benchmarks import common
from tests.support.sparse import HELD_OUT, World


def recovery():
    """300 shared features and 50 in each model alone, in 128 dimensions, with 8 on a token."""
    rows = []
    for other_width, seed in ((None, 1), (None, 2), (192, 3)):
        world = World(128, 300, 50, 8, other_width, seed=seed)
        schedule = Schedule(100_000, 6, 65_536, 512, 16, usual_rate(other_width or 128, 1170), seed)
        rows.append({"widths": f"128, {other_width or 128}", **world.score(world.train(schedule, 1024))})
    common.show("Exclusive features", rows)


def _trainers(rows, size, k, n_steps, rate):
    """Ours and SAELens's, each as a step on standardised rows and a reconstruction. Both hold one learning rate."""
    import sae_lens
    from sae_lens.config import SAETrainerConfig

    ours = Trainer(Dictionary.start(rows, (rows.shape[1],), size, k, 0), k, n_steps)
    torch.manual_seed(0)
    sae = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(d_in=rows.shape[1], d_sae=size, k=k))
    config = SAETrainerConfig(n_steps * len(rows), len(rows), rate, rate, dead_feature_window=ours.patience)
    theirs = sae_lens.SAETrainer(config, sae, iter(()))

    def their_step(batch):
        theirs.step(batch)
        theirs.n_training_steps += 1

    return {
        "isv-lens": (partial(ours.step, rate=rate), lambda x: ours.dictionary.decode(ours.dictionary.encode(x))),
        "SAELens": (their_step, sae),
    }


def _standardised(world, n, chunk):
    rows = world.draw(n, chunk)[0] - 1
    return rows / world.draw(2048, 0)[0].sub(1).std()


def speed():
    """Width 576, 9,216 features, k 32 and 2,048 tokens. The two take turns, and the first steps are left out."""
    world = World(576, 2000, 0, 32)
    trainers, seconds = _trainers(_standardised(world, 2048, 0), 9216, 32, 1000, 3e-4), {}
    for chunk in range(8):
        batch = _standardised(world, 2048, chunk)
        for name, (step, _) in trainers.items():
            seconds.setdefault(name, []).append(common.timed(partial(step, batch))[0])
    medians = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    common.show("Seconds a step", [medians | {"ratio": medians["SAELens"] / medians["isv-lens"]}])


def fit():
    """Width 64, 512 features, k 8, and the same 1,000 batches of 512, at three learning rates."""
    world, rows = World(64, 300, 0, 8), []
    held_out = _standardised(world, 8192, HELD_OUT)
    for rate in (1e-3, 4e-3, usual_rate(64, 1000)):
        trainers = _trainers(_standardised(world, 512, 0), 512, 8, 1000, rate)
        for chunk in range(10):
            for batch in _standardised(world, 51_200, chunk).split(512):
                for step, _ in trainers.values():
                    step(batch)
        with torch.no_grad():
            errors = {name: (rebuild(held_out) - held_out).square().mean() for name, (_, rebuild) in trainers.items()}
        rows.append({"rate": rate} | {name: float(1 - e / held_out.var(0).mean()) for name, e in errors.items()})
    common.show("Variance explained on held-out rows", rows)


def memory(tokens=None):
    """Each size in a process of its own. A million rows would take 2 GB."""
    if tokens:
        training.SAVE_SECONDS = 0.5  # so that the short run saves too, which holds a second copy of the buffer
        World(256, 50, 5).train(Schedule(int(tokens), 1, 50_000, 2048, 4, 0.01, 0), 64)
        print(f"{int(tokens):,} tokens: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB at most")
    for n in () if tokens else (100_000, 1_000_000, 3_000_000):
        subprocess.run([sys.executable, "-m", "tests.benchmarks.features", "memory", str(n)], check=True)


if __name__ == "__main__":
    {part.__name__: part for part in (recovery, speed, fit, memory)}[sys.argv[1]](*sys.argv[2:])
