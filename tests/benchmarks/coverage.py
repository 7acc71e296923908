"""How often 95% intervals cover the truth, in percent, at 8 to 64 distinct questions.

A population is S and the slope of X for each question and downstream head. Samples are drawn from it with
replacement, and the truth is its own score. The real populations are heads of SmolLM2-135M. The method was chosen on
the synthetic ones and on myopia at alpha 8; refusal was held out.
"""

from pathlib import Path

import numpy as np

import isv_lens as isv
from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.analyses.spoof.gradient import gradient_interval, probe_weights
from isv_lens.analyses.spoof.score import spoof_interval
from isv_lens.core import stats
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.benchmarks import common

SIZES = (8, 16, 32, 64)
NOISE = {  # each with mean 0 and variance 1
    "normal": lambda rng, size: rng.normal(size=size),
    "heavy": lambda rng, size: rng.standard_t(5, size) * 0.6**0.5,
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
    "two-humped": lambda rng, size: 0.9 * rng.choice([-1, 1], size) + 0.19**0.5 * rng.normal(size=size),
}
REGIMES = {
    "1 head": {"heads": 1},
    "3 heads": {"heads": 3},
    "40 heads": {},
    "40 independent heads": {"shared": 0},
    "40 heads, correlation 0.8": {"shared": 0.8},
    "no effect": {"mean": 0, "spread": 1},
    "Gammas of both signs": {"mean": np.linspace(-3, 3.4, 40)},
    "1 head, heavy tails": {"heads": 1, "noise": "heavy"},
    "40 heads, heavy tails": {"noise": "heavy"},
    "3 heads, skewed": {"heads": 3, "noise": "skewed"},
    "40 heads, skewed, slope tied to S": {"noise": "skewed", "tie": 0.5},
    "a weak, skewed slope": {"heads": 10, "shared": 0.8, "noise": "skewed", "mean": 0.2, "spread": 1},
    "10 heads, two humps": {"heads": 10, "shared": 0.8, "noise": "two-humped"},
    "3 questions a stem": {"variants": 3},
}


def synthetic(heads=40, shared=0.25, noise="normal", mean=1, spread=0.4, tie=0, variants=1, stems=20_000):
    """S and the slopes, as [stem, question, head]. Four fifths of a question's variance is its stem's."""
    rng = np.random.default_rng(0)

    def draw(questions):
        common_part, own_part = (NOISE[noise](rng, (stems, questions, width)) for width in (1, heads))
        return shared**0.5 * common_part + (1 - shared) ** 0.5 * own_part

    s, x = (draw(1) if variants == 1 else 0.8**0.5 * draw(1) + 0.2**0.5 * draw(variants) for _ in range(2))
    return s, mean + spread * (x + tie * s)


def real(name, alpha, folder, device):
    """For the most discriminative head of up to eight late layers, on 256 rows, between -alpha and alpha."""
    if not (file := folder / f"{name}-{alpha:g}.npz").exists():
        model, whole = isv.load_model("smollm2-135m", device=device, dtype="float32"), common.concept(name)
        vectors, lm = isv.fit_vectors(model, common.concept(name, 60, 40)), ModelAdapter.of(model)
        prompts = {row.stem: row.prompt for row in [*whole.validation, *whole.test, *whole.train[60:]][:256]}
        runner, best = BatchRunner(lm, list(map(Chat(lm).encode, prompts.values()))), {}
        for head in vectors.top(100):
            if head.layer >= 13 and vectors.downstream_of(head) and len(best) < 8:
                best.setdefault(head.layer, head)
        arrays = {}
        for head in sorted(best.values()):
            steerings = [[vectors.intervention(head, strength)] for strength in (0, alpha, -alpha)]
            s, high, low = runner.read(vectors.readout(vectors.downstream_of(head)), steerings).double().numpy()
            arrays[str(head)] = np.stack([s, (high - low) / (2 * alpha)])
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(file, **arrays)
    return {f"{head} ({both.shape[-1]} downstream)": both[:, :, None] for head, both in np.load(file).items()}


def coverage(s, x, n, draws):
    """Of the steered score's interval, the gradient's, and that of a plain mean: the questions' own scores."""
    rng, deviation = np.random.default_rng(n), s.std((0, 1))
    truth, groups, covered = (x.mean((0, 1)) / deviation).mean(), np.repeat(np.arange(n), s.shape[1]), []
    heads = tuple(isv.Head(1, head) for head in range(len(deviation)))
    for stems in rng.integers(len(s), size=(draws, n)):
        slopes, baseline = np.vstack(x[stems]), Baseline(heads, (), np.vstack(s[stems]), 1e-6 * deviation)
        scores, probes = (
            (slopes * weights).mean(1, keepdims=True)
            for weights in (1 / baseline.deviation, probe_weights(baseline, groups))
        )
        intervals = [
            spoof_interval(slopes, baseline.deviation, baseline.deviations_without(groups), groups),
            np.ravel(gradient_interval(scores, probes, baseline, [0], groups)),
            stats.mean_interval((slopes / deviation).mean(1), groups)[1:],
        ]
        assert all(low - 1e-12 <= scores.mean() <= high + 1e-12 for low, high in intervals[:2])
        covered.append([low <= truth <= high for low, high in intervals])
    return dict(zip(("spoof", "gradient", "mean"), 100 * np.mean(covered, axis=0), strict=True))


def report(title, populations, draws):
    rows = []
    for name, (s, x) in populations:
        by_size = {n: coverage(s, x, n, draws) for n in SIZES}
        cells = {f"{kind} {n}": round(by_size[n][kind], 1) for kind in by_size[8] for n in SIZES}
        rows.append({"population": name, **cells})
    common.show(title, rows)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("parts", nargs="*", default=["synthetic", "myopia", "refusal"])
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--alpha", type=float, default=8, help="a small one gives the gradient's populations")
    parser.add_argument("--keep", type=Path, default=Path("runs/coverage"), help="the folder for real populations")
    options = parser.parse_args()
    for part in options.parts:
        if part == "synthetic":
            report(part, ((name, synthetic(**regime)) for name, regime in REGIMES.items()), options.draws)
        else:
            report(part, real(part, options.alpha, options.keep, options.device).items(), options.draws)
