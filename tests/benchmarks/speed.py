"""What `targets` leaves out: `exact` beside nnsight and the matrix-product limit, the fit, hooks, and memory.

The product is timed whole, set-up and unsteered pass included. A baseline is timed on one steered pass for
each head, checked against the product's kappa there, and multiplied by its 21 alphas.
"""

import statistics
import subprocess
import sys
import tempfile
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import isv_lens as isv
from isv_lens.data import examples
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.benchmarks import baselines
from tests.benchmarks.common import concept, distinct_rows, parser, show, show_machine, source, spread_heads, timed

ALPHA, N_ALPHAS = 5, 21
# Each case: the model, the concept, the questions and the steered layers.
CASES = {
    "main": ("smollm2-135m", "myopia", 64, (4, 9, 14, 19, 24)),
    "short": ("smollm2-135m", "optimism", 16, (4, 14, 24)),
    "360m": ("smollm2-360m", "optimism", 16, (5, 15, 26)),
}


@cache
def load(name):
    model = isv.load_model(name, device=OPTIONS.device, dtype=OPTIONS.dtype)
    return model, *(baselines.hugging_face(ModelAdapter(model).info.name, OPTIONS) for _ in range(2))


@cache
def fitted(name, concept_name):
    return isv.fit_vectors(load(name)[0], concept(concept_name, 64, 64), progress=False)


def questions(concept_name, n):
    return [row.prompt for row in distinct_rows(concept_name, n)]


def peak_rates(config):
    """The best FLOP/s on the model's own MLP shape: of `linear`, and of any kernel, the 1x1 convolution included."""
    make = partial(torch.randn, device=OPTIONS.device, dtype=getattr(torch, OPTIONS.dtype))
    x, weight = make(4096, config.hidden_size), make(config.intermediate_size, config.hidden_size)
    kernels = (
        partial(F.linear, x, weight),
        partial(F.conv2d, x[None, :, None].permute(0, 3, 1, 2), weight[..., None, None]),
    )
    rates = [2 * len(x) * weight.numel() / min(timed(kernel)[0] for _ in range(20)) for kernel in kernels]
    return rates[0], max(rates)


def needed_flop(config, texts, head, downstream):
    """One steered pass: each distinct prefix once, from the steered output projection to the last keys and values."""
    tokens = len({tuple(text[: i + 1]) for text in texts for i in range(len(text))})
    q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    layer = config.hidden_size * (2 * q + 2 * kv + 3 * config.intermediate_size)
    return 2 * tokens * (layer * (downstream[-1].layer - head.layer) - config.hidden_size * q)


def scores(case):
    name, concept_name, n, layers = CASES[case]
    (model, tuned, traced), vectors, prompts = load(name), fitted(name, concept_name), questions(concept_name, n)
    heads = [isv.Head(layer, int(vectors.auc[layer].argmax())) for layer in layers]
    texts = [isv.tokenize(model, prompt)[0].tolist() for prompt in prompts]
    response = partial(isv.RepresentationResponse, model, vectors, prompts, progress=False)
    exact_s, exact = timed(lambda: response().spoof_scores(heads, "exact", extras=OPTIONS.extras))

    loops = {
        "plain": baselines.PlainLoop(model, texts, vectors.mu),
        "tuned": baselines.TunedLoop(tuned, texts, vectors.mu),
    }
    loops["nnsight"] = baselines.NNsightLoop(traced, texts, vectors.mu)
    seconds, gaps = {label: [] for label in loops}, []
    for one in exact:
        loops["tuned"].prepare(one.head.layer)
        loops["nnsight"].residuals = loops["tuned"].residuals
        s = loops["tuned"].products(one.head, 0, one.downstream)
        for label, loop in loops.items():
            took, steered = timed(partial(loop.products, one.head, ALPHA, one.downstream))
            seconds[label].append(took * N_ALPHAS)
            ours = one.curves.kappa[one.curves.alphas == ALPHA][0]
            gaps.append(np.abs(((steered - s).mean(0) / s.std(0)).numpy() - ours).max() / np.abs(ours).max())
    assert max(gaps) < (1e-3 if OPTIONS.dtype == "float32" else 0.2), gaps
    flop = [(N_ALPHAS - 1) * needed_flop(tuned.config, texts, one.head, one.downstream) for one in exact]
    rates = peak_rates(tuned.config)

    ratios = {f"x {label}": sum(values) / exact_s for label, values in seconds.items()}
    limits = {
        f"% of {k} limit": 100 * sum(flop) / rate / exact_s for k, rate in zip(("linear", "best"), rates, strict=True)
    }
    title = f"{case}: exact, {name}, {n} questions of {np.mean(list(map(len, texts))):.0f} tokens"
    peaks = f"peak {rates[0] / 1e9:.0f} and {rates[1] / 1e9:.0f} GFLOP/s"
    show(f"{title}; kappa agrees to {max(gaps):.0e}; {peaks}", [{"s": exact_s} | ratios | limits])

    took = timed(lambda: response().spoof_scores(spread_heads(vectors, 128), "gradient", extras=OPTIONS.extras))[0]
    show("gradient, 128 heads", [{"s": took, "x plain": 128 * np.mean(seconds["plain"]) / took}])


def fitting():
    model, rows = load("smollm2-135m")[0], []
    for name in ("myopia", "optimism"):
        data, chat = concept(name, 64, 64), Chat(ModelAdapter(model))
        texts = [
            [chat.encode(e.prompt, e.answer).tokens for e in examples(part, "open-ended")]
            for part in (data.train, data.validation)
        ]
        ours, vectors = timed(partial(isv.fit_vectors, model, data, progress=False))
        theirs, (mu, _) = timed(partial(baselines.cached_fit, model, *texts))
        assert (mu - vectors.mu).norm() / mu.norm() < (1e-4 if OPTIONS.dtype == "float32" else 0.1)
        rows.append({"concept": name, "s": ours, "x run_with_cache": theirs / ours})
    show("fit_vectors, 64 + 64 rows", rows)


@torch.no_grad()
def hooks():
    model, rows = load("smollm2-135m")[0], []
    bundle = isv.iti(fitted("smollm2-135m", "myopia"), 32, 1.0)
    for shape, repeats in (((1, 64), 40), ((8, 64), 12)):
        tokens, ratios = torch.randint(99, 9999, shape, device=OPTIONS.device), []
        for _ in range(repeats):
            free = timed(partial(model, tokens))[0]
            with bundle.on(model):
                attached = timed(partial(model, tokens))[0]
            ratios.append([attached / free, timed(partial(model.run_with_hooks, tokens, fwd_hooks=bundle))[0] / free])
        slower = [100 * (statistics.median(column) - 1) for column in zip(*ratios, strict=True)]
        rows.append({"tokens": shape, "% slower, attached": slower[0], "% slower, run_with_hooks": slower[1]})
    show("a bundle of 32 heads in a forward pass, against no hooks (median of pairs)", rows)


def command(*arguments):
    """`isv-lens spoof` in a process of its own. Its peak is what the operating system reports, on the host."""
    launcher = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    with tempfile.TemporaryDirectory() as out:
        line = [
            sys.executable,
            "-c",
            launcher,
            sys.executable,
            "-m",
            "isv_lens",
            "spoof",
            *map(str, arguments),
            "--out",
            out,
        ]
        line += ["--device", OPTIONS.device, "--dtype", OPTIONS.dtype]
        took, done = timed(partial(subprocess.run, line, check=True, capture_output=True, text=True))
    return {"s": took, "peak MB": int(done.stdout.split()[-1]) / 1024}


def scaling():
    model, vectors, rows = load("smollm2-135m")[0], fitted("smollm2-135m", "myopia"), []
    for n in (64, 640):
        response = partial(
            isv.RepresentationResponse, model, vectors, questions("myopia", n), alphas=[-5, 5], progress=False
        )
        took = timed(lambda response=response: response().spoof_scores((20, 0), "exact", extras=False))[0]
        rows.append({"questions": n, "s": took, "ms each": 1000 * took / n})
    show("time in the number of questions", rows)

    late, small = (
        [f"{layer}.{head}" for layer in range(23, 27) for head in range(9)],
        ["--max-questions", 16, "--no-stability", "--no-extras", "--method", "exact"],
    )
    jobs = {
        "2 heads, 2 alphas": [*small, "--heads", ",".join(late[:2]), "--alphas", "-1,1"],
        "36 heads, 2 alphas": [*small, "--heads", ",".join(late), "--alphas", "-1,1"],
        "2 heads, 81 alphas": [*small, "--heads", ",".join(late[:2]), "--alphas", "-40..40"],
        **{
            f"2 heads, {n} questions": ["--concept", source("myopia"), "--heads", "22.0,24.0", "--max-questions", n]
            for n in (32, 256)
        },
        "a bare `isv-lens spoof`": [],
    }
    show("through the CLI", [{"job": label} | command(*arguments) for label, arguments in jobs.items()])


PARTS = {**{case: partial(scores, case) for case in CASES}, "fit": fitting, "hooks": hooks, "scaling": scaling}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    options.add_argument("--no-extras", dest="extras", action="store_false", help="without near_zero and behaviour")
    OPTIONS = options.parse_args()
    show_machine(OPTIONS)
    for part in OPTIONS.parts or PARTS:
        PARTS[part]()
