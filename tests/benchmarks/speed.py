"""Spoof scores beside a plain loop, a tuned loop, nnsight and the matrix-product limit.

The product is timed whole, set-up and unsteered pass included. A baseline is timed on one steered pass for
each head, checked against the product's kappa there, and multiplied by its 21 alphas.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import isv_lens as isv
from isv_lens.data import examples
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.benchmarks import baselines
from tests.benchmarks.common import concept, parser, show, show_machine, source, timed

ALPHA, N_ALPHAS = 5, 21
# Each case: the model, the concept, the questions, the steered layers, and words of context before each question.
CASES = {
    "main": ("smollm2-135m", "myopia", 64, (4, 9, 14, 19, 24), 0),
    "short": ("smollm2-135m", "optimism", 16, (4, 14, 24), 0),
    "long": ("smollm2-135m", "myopia", 16, (26,), 300),
    "many": ("smollm2-135m", "myopia", 400, (26,), 0),
    "360m": ("smollm2-360m", "optimism", 16, (5, 15, 26), 0),
}


@cache
def load(name):
    model = isv.load_model(name, device=OPTIONS.device, dtype=OPTIONS.dtype)
    return model, *(baselines.hugging_face(ModelAdapter(model).info.name, OPTIONS) for _ in range(2))


@cache
def fitted(name, concept_name):
    return isv.fit_vectors(load(name)[0], concept(concept_name, 64, 64), progress=False)


def questions(concept_name, n, context=0):
    data = concept(concept_name)
    prompts = list(dict.fromkeys(row.prompt for row in data.validation + data.test))
    words = " ".join(row.prompt for row in data.train).split()
    return [" ".join([*words[i * 37 : i * 37 + context], prompt]) for i, prompt in enumerate(prompts[:n])]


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


def sweep(response, heads, method):
    """Each head's response, and its seconds. The first head's include the set-up."""
    found, seconds, start = [], [], time.perf_counter()
    for one in response().sweep(heads, method, extras=OPTIONS.extras):
        found.append(one)
        seconds.append(time.perf_counter() - start - sum(seconds))
    return found, np.array(seconds)


def scores(case):
    name, concept_name, n, layers, context = CASES[case]
    (model, tuned, traced), vectors, prompts = (
        load(name),
        fitted(name, concept_name),
        questions(concept_name, n, context),
    )
    heads = [isv.Head(layer, int(vectors.auc[layer].argmax())) for layer in layers]
    texts = [isv.tokenize(model, prompt)[0].tolist() for prompt in prompts]
    response = partial(isv.RepresentationResponse, model, vectors, prompts, progress=False)
    (exact, exact_s), (fast, fast_s) = sweep(response, heads, "exact"), sweep(response, heads, "fast")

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

    def row(label, members):
        total = lambda values: np.array(values)[members].sum()  # noqa: E731
        ratios = {
            f"{method}/{k}": total(v) / total(own)
            for method, own in (("exact", exact_s), ("fast", fast_s))
            for k, v in seconds.items()
        }
        limits = {
            f"% of {k} limit": 100 * total(flop) / rate / total(exact_s)
            for k, rate in zip(("linear", "best"), rates, strict=True)
        }
        passes = np.mean([np.count_nonzero(fast[i].curves.alphas) for i in members])
        return (
            {
                "layers": label,
                "plain s": total(seconds["plain"]),
                "exact s": total(exact_s),
                "fast s": total(fast_s),
                "passes": passes,
            }
            | ratios
            | limits
        )

    groups = {str(layer): [i] for i, layer in enumerate(layers)} | {"all": list(range(len(layers)))}
    groups |= {"4,14,24": [0, 2, 4]} if case == "main" else {}
    title = (
        f"{case}: {name}, {n} questions of {np.mean(list(map(len, texts))):.0f} tokens; kappa agrees to {max(gaps):.0e}"
    )
    show(
        f"{title}; peak {rates[0] / 1e9:.0f} and {rates[1] / 1e9:.0f} GFLOP/s",
        [row(*group) for group in groups.items()],
    )

    if case != "many":
        every = vectors.shape.all_heads()[: -vectors.shape.n_heads]
        spread = [every[i] for i in np.linspace(0, len(every) - 1, 128).astype(int)]
        took = timed(lambda: response().spoof_scores(spread, "gradient", extras=OPTIONS.extras))[0]
        show("gradient, 128 heads", [{"s": took, "x plain": 128 * np.mean(seconds["plain"]) / took}])
    if case == "main":
        # What `fast` costs differs from head to head, so five heads are too few to judge it by.
        each = [isv.Head(layer, int(vectors.auc[layer].argmax())) for layer in range(exact[-1].downstream[-1].layer)]
        found, took = sweep(response, each, "fast")
        fitted_s = {k: np.polyval(np.polyfit(layers, v, 1), range(len(each))).sum() for k, v in seconds.items()}
        passes = np.mean([np.count_nonzero(one.curves.alphas) for one in found])
        ratios = {f"x {k}": total / took.sum() for k, total in fitted_s.items()}
        show(
            f"fast, a head in each of {len(each)} layers; baselines by a line through their five",
            [{"s": took.sum(), "passes": passes} | ratios],
        )
        arguments = ["--concept", source(concept_name), "--max-questions", n, "--heads", ",".join(map(str, heads))]
        took = command(*arguments, "--no-stability", "--extras" if OPTIONS.extras else "--no-extras")["s"]
        show(
            "the same heads through the CLI, with start-up and a fit on 570 rows",
            [{"s": took, "x plain": sum(seconds["plain"]) / took}],
        )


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
