"""Running a command in a process of its own, and killing it."""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import pandas as pd

COMMANDS = {
    "spoof": ["spoof", "--top-k", "12"],
    "mine": ["mine", "--top-k", "4", "--alphas", "-2,-1,1,2", "--min-effect", "0"],
    "iti": ["iti", "--scorer", "likelihood", "--ks", "2,4", "--alphas", "0.1,0.2", "--max-test-questions", "8"],
}
_FORKS = multiprocessing.get_context("forkserver")  # imports once, which takes longer than the commands
_FORKS.set_forkserver_preload(
    [
        "isv_lens.cli",
        "isv_lens.run.run",
        "isv_lens.report",
        "transformer_lens",
        "transformers.models.llama.modeling_llama",
    ]
)


def arguments(command, model):
    return [*COMMANDS[command], "--model", str(model), "--min-auc", "0.4", "--max-questions", "8"]


def _run(line):
    import torch

    from isv_lens.cli import main

    torch.set_num_threads(1)
    sys.argv = ["isv-lens", *line]
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    main()


def start(line, out):
    process = _FORKS.Process(target=_run, args=([*line, "--out", str(out)],))
    process.start()
    return process


def finish(line, out):
    process = start(line, out)
    process.join()
    assert process.exitcode == 0


def units(out):
    """Each finished unit's file, with what would change if it were written again."""
    files = [*out.glob("vectors.safetensors"), *out.glob("units/[!.]*")]
    return {str(file.relative_to(out)): file.stat().st_mtime_ns for file in files}


def survives(command, model, parent, n_kills, seed=0):
    """SIGKILL at seeded moments: a short, random time after a random number of units are on disk.

    A run that gets to its end is checked and begun again, so that every kill hits a running command.
    """
    line, rng, calm = arguments(command, model), random.Random(seed), parent / "calm"
    finish(line, calm)
    kills = rounds = 0
    while kills < n_kills:
        out, kept, rounds = parent / f"killed-{rounds}", {}, rounds + 1
        for goal in sorted(rng.randrange(len(units(calm)) + 1) for _ in range(n_kills - kills)):
            process = start(line, out)
            while process.is_alive() and len(units(out)) < goal:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            process.join()
            assert process.exitcode in (0, -9)
            kills += process.exitcode == -9
            kept = units(out) | kept
        finish(line, out)
        assert units(out).keys() == units(calm).keys()
        assert kept.items() <= units(out).items(), "a finished unit was computed again"
        assert not list(out.rglob("*.draft"))
        pd.testing.assert_frame_equal(*(pd.read_csv(own / f"{command}.csv") for own in (out, calm)), rtol=1e-9)
    return kills
