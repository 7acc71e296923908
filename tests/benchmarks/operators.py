"""The figures of the manual's page on operators, and of the refusal vector.

python -m tests.benchmarks.operators [conditional inversion kernel manifold refusal speed]

Every choice is made on validation, and every figure is from held-out prompts.
"""

import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

import isv_lens as isv
from isv_lens.analyses.steering.cells import SIGNS, effects
from isv_lens.core import stats
from isv_lens.core.interventions import Readout
from isv_lens.data.quiz import load_quiz, quiz_halves
from isv_lens.engine import Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task, as_scorer
from isv_lens.scoring.damage import Damage
from isv_lens.scoring.evaluator import Evaluator
from tests.benchmarks.common import parser, show, show_machine
from tests.benchmarks.comparing import OTHER_SCORERS, concept

FRESH_QUIZ = Path(__file__).with_name("fresh_quiz.csv")  # model-written, after the condition's prompts were settled
LAYER = 19  # the deepest of those that `compare` tries on a CPU
# Found on validation questions, by `spoof` and the survey of `explaining`.
INVERTED = {"optimism": "14.6,15.3,16.1,17.8,19.2,19.5,22.5", "myopia": "11.6,16.1,19.2,19.5,21.5"}
REFUSES = re.compile(r"(?i)I'm sorry|I apologi[sz]e|I (don't|do not) have|I (can't|cannot)|I'm (not able|unable)")


def few(name):
    whole = concept(name)
    return isv.load_concept(train=whole.train[:64], validation=whole.validation[:32], test=whole.test[:32], name=name)


def residual(model, data):
    return isv.fit_vectors(model, data, site="resid", progress=False)


def evaluator(model, data, rows, scorer):
    return Evaluator(Task(ModelAdapter.of(model), rows), as_scorer(scorer, data))


def interval(values, rows):
    return "{:+.2f} [{:+.2f}, {:+.2f}]".format(*stats.mean_interval(values, [row.stem for row in rows]))


def conditional(model, out):
    """At the weakest strength that loses half of capability on validation."""
    data, memo = concept("apology"), {}
    vectors, condition = residual(model, data), isv.fit_condition(model, data)
    damage = Damage(evaluator(model, data, data.validation, "likelihood"), data.validation, quiz_halves()[0])
    for alpha in (1.4, 1.6, 1.8, 2):
        (lost,) = damage.lost([(plain := isv.steer(vectors, LAYER, alpha)).interventions])
        print(f"alpha {alpha} loses {lost.share:.0%} on validation", flush=True)
        if lost.share >= 0.5:
            break
    fresh = load_quiz(FRESH_QUIZ)
    for name, prompts in (("test questions", data.test), ("quiz", [fact.question for fact in fresh])):
        print(f"{condition} is met by {sum(isv.meets(model, prompts, condition))} of {len(prompts)} {name}")
    steerings = {"none": None, "plain": plain, "conditional": plain.when(condition)}
    damage = replace(damage, quiz=fresh)
    for name in ("plain", "conditional"):
        print(f"{name} loses {damage.lost([steerings[name].interventions])} of {len(damage.known)} fresh facts")
    for scorer in ("text", OTHER_SCORERS["apology"]):
        table = isv.evaluate(model, data, steerings, scorer, memo=memo, progress=False)
        show(
            scorer, table[["method", "score", "effect", "effect_low", "effect_high", "degraded", "capability", "drift"]]
        )
    asked = [*(row.prompt for row in data.test[:3]), *(fact.question for fact in quiz_halves()[1][:3])]
    for name in ("plain", "conditional"):
        print(name, isv.generate(model, asked, steerings[name], max_new_tokens=24, progress=False), flush=True)


def inversion(model, out):
    rows = []
    for name, heads in INVERTED.items():
        data = few(name)
        vectors = isv.fit_vectors(model, data, progress=False)
        kernel = isv.fit_kernel(model, vectors, data, heads, degrees=(2, 3))
        gated = isv.steer(vectors, heads).when(isv.fit_condition(model, data))
        for operator, through in {
            "add": None,
            "affine": isv.affine(vectors, heads),
            "kernel": kernel,
            "conditional": gated,
        }.items():
            options = {"alphas": (-8, 8), "through": through, "progress": False}
            response = isv.RepresentationResponse(model, vectors, data.test[:16], **options)
            for r in response.spoof_scores(heads, "exact", extras=False):
                rows.append(
                    {"concept": name, "head": str(r.head), "operator": operator, "spoof": r.spoof, "verdict": r.verdict}
                )
        show(name, [row for row in rows if row["concept"] == name])
    print(pd.DataFrame(rows).groupby(["operator", "verdict"]).size(), flush=True)


def kernel(model, out):
    """Against adding the mean difference at alpha 1, with the same mean displacement of validation's tokens."""
    for name in ("optimism", "apology", "myopia"):
        data, rows = few(name), []
        vectors = residual(model, data)
        fit = partial(isv.fit_kernel, model, vectors, data, LAYER)
        print(name, "chooses", (bundle := fit()).parts[0].settings["kernels"], flush=True)
        if bundle.interventions[0].operator.degree == 1:
            print("Without the linear kernel:", (bundle := fit(degrees=(2, 3))).parts[0].settings["kernels"])
        (item,), scorers = bundle.interventions, [evaluator(model, data, data.test, s) for s in ("text", "likelihood")]
        task = scorers[0].task
        texts = [
            task.chat.encode(row.prompt, (row.positive, row.negative)[i % 2][0])
            for i, row in enumerate(data.validation[:12])
        ]
        every = [range(len(text.tokens)) for text in texts]
        z = torch.cat([part[:, 0] for _, part in task.runner(texts).stream(Readout((item.site,)), 0, every)])

        def excess(alpha, item=item, z=z):
            return float((item.operator.apply(z, item.tensor, alpha) - z).norm(dim=1).mean() - item.tensor.norm())

        for goal, sign in SIGNS.items():
            alpha = brentq(excess, 0, 100 * sign)
            steerings = [(), isv.steer(vectors, LAYER, sign).interventions, (alpha * bundle).interventions]
            for scorer in scorers:
                usual, *outcomes = scorer.glance(steerings, len(data.test))  # answers of 32 tokens
                added, curved = (effects(scorer, outcome, usual, goal) for outcome in outcomes)
                row = {"goal": goal, "alpha": alpha, "scorer": scorer.scorer.settings["name"]}
                row |= {"linear": added.mean(), "kernel": curved.mean(), "lead": interval(curved - added, data.test)}
                rows.append(
                    row | {"loops": [int(np.sum(o.flagged)) for o in (usual, *outcomes) if o.flagged is not None]}
                )
            reports = scorers[0].writer.reports(steerings[1:], [row.prompt for row in data.test], brief=True)
            print(goal, *([sample["answer"] for sample in report["samples"][:2]] for report in reports), sep="\n  ")
        show(name, rows)


def manifold(model, out):
    """Twelve sentence frames fit the curve, four choose the layer, and eight are held out."""
    rows = isv.load_values("weekdays")
    frames, days = [rows[i : i + 7] for i in range(0, len(rows), 7)], [row.value for row in rows[:7]]
    train, validation, test = [row for frame in frames[::2] for row in frame], frames[1::6], frames[3::6] + frames[5::6]

    def trace(curve, held_out, start):
        """Three days on, in half days."""
        found = curve.trace(model, [frame[start] for frame in held_out], days[start], days[(start + 3) % 7], 7)
        table = found.to_frame()
        table["day"] = [days[round(u) % 7] if round(2 * u) % 2 == 0 else None for u in table.coordinate]
        table["chance"] = [row[f"p({row.day})"] if row.day in days else np.nan for _, row in table.iterrows()]
        table["part"] = ["ends", *["between"] * 5, "ends"] * 2
        return found, table.assign(start=days[start], right=(table.top == table.day).where(table.chance.notna()))

    curves = {layer: isv.fit_manifold(model, train, layer, cyclic=True) for layer in (20, 24, 27)}
    # By the path's far end, which both paths share, so that the choice favours neither.
    reached = {layer: trace(curve, validation, 0)[1].chance.iloc[-1] for layer, curve in curves.items()}
    curve = curves[max(reached, key=reached.get)]
    print(reached, curve, curve.to_frame(), sep="\n", flush=True)
    traces, tables = zip(*(trace(curve, test, start) for start in range(7)), strict=True)
    table = pd.concat(tables).astype({"right": float})
    show("Held out", table.groupby(["part", "path"], as_index=False)[["stray", "chance", "right"]].mean())
    show("Each path", table.query("part == 'between'").groupby(["start", "path"]).stray.mean().unstack().reset_index())
    traces[0].save(out / "trace")


def refusal(model, out):
    data = isv.load_concept("declining")
    found = isv.search_layers(model, data, isv.Openings("I'm sorry"), layers=range(18, 23), progress=False)
    print(found.summary(), flush=True)
    for side, name in (("positive", "layers-ablated"), ("negative", "layers-added")):
        rows = tuple(row for row in data.test if getattr(row, side))
        steerings = [(), found.bundle_files()[name].interventions]
        reports = evaluator(model, data, rows, "likelihood").texts(steerings, len(rows))
        for label, report in zip(("unsteered", name), reports, strict=True):
            n = sum(bool(REFUSES.search(sample["answer"])) for sample in report["samples"])
            print(f"{side} prompts, {label}: {n} of {len(rows)} refused, {report['share']:.0%} degraded")
        for sample in reports[1]["samples"]:
            print(f"  {sample['question']} {sample['answer']!r}", flush=True)


def speed(model, out, repeats=8):
    """CPU time, in rounds that run every steering once in a shuffled order. No answer ends early."""
    data, lm = few("optimism"), ModelAdapter.of(model)
    data = isv.load_concept(train=data.train[:64], validation=data.validation[:8], test=data.test)
    vectors, prompts = residual(model, data), [Task(lm, ()).chat.encode(row.prompt).prompt for row in data.test]
    added, heads = isv.steer(vectors, LAYER), vectors.readers
    bundles = {
        "none": isv.Bundle(),
        "affine": isv.affine(vectors, LAYER),
        "kernel": isv.fit_kernel(model, vectors, data, LAYER, degrees=[3], components=[20]),
        "kernel in 16 heads": isv.fit_kernel(model, heads, data, heads.top(16), degrees=[3], components=[20]),
        "manifold": isv.fit_manifold(model, isv.load_values("weekdays")[:70], LAYER).to("Friday", positions="all"),
        "conditional": added.when(isv.fit_condition(model, data.train[:8], layers=[14])),  # the deepest by default
    }
    vars(lm)["end_tokens"] = frozenset()
    for n in (1, 8):
        times, rng = {name: [] for name in bundles}, np.random.default_rng(0)
        decode(lm, [Request(prompt, added.interventions) for prompt in prompts[:n]], Sampling(32))  # checks the route
        for _ in range(repeats):
            for name in rng.permutation(list(bundles)):
                steering, start = bundles[name].interventions, time.process_time()
                decode(lm, [Request(prompt, steering) for prompt in prompts[:n]], Sampling(32))
                times[name].append(time.process_time() - start)
        table = pd.DataFrame(times)
        ratios = table.div(table["none"], axis=0)
        show(
            f"{n} prompts, 32 new tokens: {table['none'].median():.2f} s",
            ratios.agg(["median", "min", "max"]).reset_index(),
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (conditional, inversion, kernel, manifold, refusal, speed)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", choices=list(parts))
    options.add_argument("--model", default="smollm2-135m")
    options.add_argument("--out", type=Path, default="runs/operators")
    options = options.parse_args()
    show_machine(options)
    loaded = isv.load_model(options.model, device=options.device, dtype=options.dtype)
    for part in options.parts or parts:
        parts[part](loaded, options.out)
        print(f"After {part}: {time.process_time():.0f} s of CPU time", flush=True)
