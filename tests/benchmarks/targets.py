"""Each speed target beside its measured ratio, by default on SmolLM2-135M. Run it on a quiet machine.

isv-lens is timed on its default call, set-up included. A loop is timed on one steered pass over a few questions,
without its set-up, and multiplied by its passes, the heads, and the padded tokens of the whole job. Except in `scores`,
or with --whole, isv-lens steers every fourth head, and the time after its first is multiplied. The shared passes are
timed whole.
"""

import json
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

import isv_lens as isv
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.benchmarks import baselines, generation, mining
from tests.benchmarks.common import (
    concept,
    distinct_rows,
    model_parser,
    models,
    show,
    show_machine,
    source,
    spread_heads,
    timed,
)

LOOP_QUESTIONS = 32
LOOPS = {"plain": baselines.PlainLoop, "tuned": baselines.TunedLoop}
PASSES = {"plain": 21, "tuned": 20}  # for each head. The tuned loop shares its unsteered pass among them
# For the first release, in a process of its own. It prints when each head was done.
RELEASED = """
import json, sys, time, isv_lens as isv
job = json.load(sys.stdin)
model, data = isv.load_model(job["model"], device=job["device"], dtype=job["dtype"]), isv.load_concept(job["source"])
data = isv.load_concept(train=data.train[:64], validation=data.validation[:64], test=data.test)
vectors = isv.fit_vectors(model, data)
start, response = time.perf_counter(), isv.RepresentationResponse(model, vectors, job["questions"], progress=False)
print(json.dumps([time.perf_counter() - start for _ in response.sweep(job["heads"])]))
"""


def model():
    return models(OPTIONS)[0]


def hugging_face():
    return models(OPTIONS)[1]


@cache
def vectors(name="myopia"):
    """Random weights detect little, so there the best sixth of the heads are downstream."""
    fitted = isv.fit_vectors(model(), concept(name, 64, 64), progress=False)
    if not OPTIONS.random_weights:
        return fitted
    threshold = {"downstream_auc": float(fitted.auc.quantile(5 / 6))}
    return replace(fitted, provenance=fitted.provenance.model_copy(update=threshold))


def some_of(heads, whole=False):
    """The first head, which bears the shared passes, and the middle one of every four after it."""
    return heads if whole or OPTIONS.whole else heads[:1] + heads[2::4]


def total(finished, n_heads):
    """From the times at which a sample of the heads were done."""
    return finished[0] + (finished[-1] - finished[0]) * (n_heads - 1) / max(1, len(finished) - 1)


def ours(rows, heads, method="fast", name="myopia", whole=False):
    """Seconds for all of `heads`."""
    fitted, results, finished = vectors(name), [], []
    start = time.perf_counter()
    response = isv.RepresentationResponse(model(), fitted, rows, progress=False)
    for result in response.sweep(some_of(heads, whole), method, stability=OPTIONS.stability):
        results.append(result)
        finished.append(time.perf_counter() - start)
    cells = [result.curves.n_questions[result.curves.alphas != 0].sum() for result in results if result.curves]
    print(
        f"{name}, {method}, {len(rows)} questions: {finished[0]:.0f} s to the first of {len(results)} heads, and "
        f"{finished[-1]:.0f} s in all. A head was steered on {np.mean([r.n_steered for r in results]):.0f} questions"
        + (f", {np.mean(cells):.0f} times" if cells else ""),
        file=sys.stderr,
    )
    return total(finished, len(heads))


def one_pass(loop, head):
    """A loop's seconds for each padded token under one steering, and its readings."""
    loop.prepare(head.layer)
    work = partial(loop.products, head, 5, vectors().downstream_of(head))
    return min(((took / loop.n_tokens, values) for took, values in (timed(work), timed(work))), key=lambda run: run[0])


def tokens(rows):
    return [isv.tokenize(model(), row.prompt)[0].tolist() for row in rows]


def loop_over(kind, rows):
    return LOOPS[kind](model() if kind == "plain" else hugging_face(), tokens(rows), vectors().mu)


@cache
def loop_seconds(kind):
    """For each padded token and steering, as a function of the layer. The loop must read what isv-lens reads."""
    rows, heads = distinct_rows("myopia", LOOP_QUESTIONS), spread_heads(vectors(), 32)
    loop, probes = loop_over(kind, rows), [heads[6], heads[-6]]
    runs = [one_pass(loop, head) for head in probes[kind == "plain" :]]  # the plain loop runs every layer for any head
    lm, head = ModelAdapter(model()), probes[-1]
    runner = BatchRunner(lm, [Chat(lm).encode(row.prompt) for row in rows])
    expected = runner.read(vectors().readout(vectors().downstream_of(head)), [[vectors().intervention(head, 5)]])[0]
    assert (runs[-1][1] - expected).norm() / expected.norm() < (1e-3 if OPTIONS.dtype == "float32" else 0.2)
    return np.poly1d(np.polyfit([head.layer for head in probes[-len(runs) :]], [run[0] for run in runs], len(runs) - 1))


def against_loops(job, n_heads, n_questions, targets, method="fast", whole=False):
    heads, rows = spread_heads(vectors(), n_heads), distinct_rows("myopia", n_questions)
    layers = [head.layer for head in heads]
    loops = {kind: PASSES[kind] * loop_over(kind, rows).n_tokens * loop_seconds(kind)(layers).sum() for kind in targets}
    took = ours(rows, heads, method, whole=whole)
    for kind, target in targets.items():
        yield f"{job}, {n_heads} heads, {n_questions} questions", f"the {kind} loop", loops[kind] / took, target


def hooked():
    job = "Default scores on a HookedTransformer"
    if OPTIONS.hooked:
        line = [OPTIONS.hooked, "-m", "tests.benchmarks.targets", "hooked", "--json", *flags()]
        yield from json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    elif ModelAdapter(model()).hugging_face is None:
        yield from against_loops(job, 32, 256, {"plain": 40})
    else:
        yield job, "not run: needs --hooked", np.nan, 40


def flags():
    return [
        *(f"--{name}={getattr(OPTIONS, name)}" for name in ("model", "device", "dtype")),
        *["--whole"] * OPTIONS.whole,
        *["--stability"] * OPTIONS.stability,
    ]


def released():
    for name in ("wealth", "refusal"):
        job = f"Default scores, 32 heads, 256 questions of {name}"
        if not OPTIONS.released:
            yield job, "not run: needs --released", np.nan, 3.5
            continue
        rows, heads = distinct_rows(name, 256), spread_heads(vectors(name), 32)
        asked = [row.prompt for row in rows]
        given = {"model": OPTIONS.model, "device": OPTIONS.device, "dtype": OPTIONS.dtype, "source": source(name)}
        given |= {"questions": asked, "heads": [str(head) for head in some_of(heads)]}
        done = subprocess.run(
            [sys.executable, "-c", RELEASED],
            input=json.dumps(given).encode(),
            cwd=OPTIONS.released,
            check=True,
            stdout=subprocess.PIPE,
        )
        theirs = total(json.loads(done.stdout.splitlines()[-1]), len(heads))
        yield job, "the first release", theirs / ours(rows, heads, name=name), 3.5


def fitting():
    """Those packages fit on train alone. isv-lens also reads as many validation rows, and fits every head."""
    job, data = 'fit_vectors(site="resid"), 32 rows', concept("myopia", 32, 32)
    try:
        fits = baselines.residual_fits(hugging_face(), model(), data.train)
    except ImportError as error:
        yield job, f"not run: needs {error.name}", np.nan, 4
        return
    fresh = isv.load_model(hugging_face(), tokenizer=model().tokenizer)
    fit_ours = partial(isv.fit_vectors, fresh, data, site="resid", progress=False)
    first = timed(fit_ours)[0]  # a model's first call also checks the engine's short cuts
    seconds = {name: min(timed(fit), timed(fit), key=lambda run: run[0]) for name, fit in fits.items()}
    took, fitted = timed(fit_ours)
    expected = torch.stack([vector for _, vector in sorted(seconds["steering-vectors"][1].layer_activations.items())])
    gap = ((fitted.mu[:, 0] - expected.cpu()).norm(dim=1) / expected.cpu().norm(dim=1)).max()
    assert gap < (1e-3 if OPTIONS.dtype == "float32" else 0.2), gap
    print(f"The fit took {took:.1f} s, and {first:.1f} s the first time.", file=sys.stderr)
    for name, (theirs, _) in seconds.items():
        yield job, name, theirs / took, 4
        yield "The same, as a model's first call", name, theirs / first, 4


def worst():
    """One late head on long prompts: the unsteered layers below it count for isv-lens, and not for the loop."""
    words = " ".join(row.prompt for row in concept("myopia").train).split()
    rows = [
        replace(row, prompt=" ".join([*words[i * 37 : i * 37 + 300], row.prompt]))
        for i, row in enumerate(distinct_rows("myopia", 16))
    ]
    head = isv.Head(26, int(vectors().auc[26].argmax()))
    loop = loop_over("tuned", rows)
    theirs = PASSES["tuned"] * loop.n_tokens * one_pass(loop, head)[0]
    for method in ("fast", "exact"):
        yield f"A late head on 16 long prompts, {method}", "the tuned loop", theirs / ours(rows, [head], method), 1


ROWS = {
    "scores": partial(against_loops, "Default scores", 32, 256, {"plain": 100, "tuned": 25}, whole=True),
    "scores-64": partial(against_loops, "Default scores", 32, 64, {"plain": 40}),
    "released": released,
    "signs": partial(against_loops, "Signs", 128, 200, {"plain": 250}, "sign"),
    "hooked": hooked,
    "mining": lambda: mining.rows(OPTIONS, whole=OPTIONS.whole),
    "generation": lambda: generation.rows(OPTIONS),
    "fit": fitting,
    "worst": worst,
}

if __name__ == "__main__":
    options = model_parser(__doc__)
    options.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    options.add_argument("--whole", action="store_true", help="steer every head, and mine every point")
    options.add_argument("--stability", action="store_true", help="with stability, as the command has by default")
    options.add_argument("--hooked", metavar="PYTHON", help="an interpreter that has TransformerLens 3.9")
    options.add_argument("--released", metavar="FOLDER", help="a checkout of the first release, 7d987f5")
    options.add_argument("--json", action="store_true", help="print the rows as JSON")
    OPTIONS, table = options.parse_args(), []
    if unknown := set(OPTIONS.rows) - set(ROWS):
        options.error(f"no row is named {min(unknown)}")
    show_machine(OPTIONS)
    for name in OPTIONS.rows or ROWS:
        for job, beside, ratio, target in ROWS[name]():
            table.append((job, beside, float(ratio), target))
            print(f"{job} | {beside} | {ratio:.3g} | {target}", flush=True)
    if OPTIONS.json:
        print(json.dumps(table))
    else:
        show("Ratios", [dict(zip(("job", "beside", "ratio", "target"), row, strict=True)) for row in table])
