"""How close `fast`, `sign`, `gradient`, bf16 and quantised weights come to `exact` in fp32, and `stability` to refits.

The rules of `fast` were set on SmolLM2-135M with myopia and refusal, so neither concept is used here.
Each other precision fits its own vectors, as a user's run would, and scores the same heads with `fast`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

import isv_lens as isv
from tests.benchmarks.common import concept, distinct_rows, parser, show

CASES = [
    ("smollm2-135m", "optimism", 32),
    ("smollm2-135m", "wealth", 32),
    ("smollm2-360m", "optimism", 20),
    ("smollm2-360m", "wealth", 20),
]


def compare(name, concept_name, k, n, device, precisions):
    data, questions = concept(concept_name, 52, 64), [row.prompt for row in distinct_rows(concept_name, n)]

    def response(**options):
        model = isv.load_model(name, device=device, **options)
        return isv.RepresentationResponse(model, isv.fit_vectors(model, data), questions, progress=False)

    full = response(dtype="float32")
    heads = [head for head in full.vectors.top(999, 0.85) if full.vectors.downstream_of(head)][:k]
    exact = full.spoof_scores(heads, "exact").to_frame()
    routes = {method: full.spoof_scores(heads, method) for method in ("fast", "sign", "gradient")}
    for precision in precisions:
        quantize = None if precision == "bf16" else precision
        routes[precision] = response(dtype="bfloat16", quantize=quantize).spoof_scores(heads)
    frames = [scores.to_frame().assign(route=route) for route, scores in routes.items()]
    return pd.concat(frames).merge(exact, on=["layer", "head"], suffixes=("", "_exact"))


def summary(frame):
    for route, rows in frame.groupby("route", sort=False):
        error, exact = (rows.spoof - rows.spoof_exact).abs(), rows.spoof_exact
        same = np.sign(rows.spoof) == np.sign(exact)
        yield {
            "route": route,
            "heads": len(rows),
            "same sign": same.sum(),
            "other sign, and confident": (~same & rows.verdict.isin(["inverted", "regular"])).sum(),
            "error < 5% or width/10": (
                (error < 0.05 * exact.abs()) | (error < 0.1 * (rows.ci_high_exact - rows.ci_low_exact))
            ).sum(),
            "interval covers": ((rows.ci_low <= exact) & (exact <= rows.ci_high)).sum(),
            "median error": (error / exact.abs()).median(),
            "passes": rows.n_passes.mean(),
            "questions": rows.n_steered.mean(),
        }


def stability(name, concept_name, k, n, device):
    """Beside the share of refits whose own spoof score, with their own AUCs, has the fit's sign."""
    model, data = isv.load_model(name, device=device, dtype="float32"), concept(concept_name, 64, 64)
    vectors, questions = isv.fit_vectors(model, data), [row.prompt for row in distinct_rows(concept_name, n)]
    heads = [head for head in vectors.top(999, 0.85) if vectors.downstream_of(head)][:k]

    def scores(fit, method, **options):
        response = isv.RepresentationResponse(model, fit, questions, progress=False)
        return response.spoof_scores(heads, method, extras=False, **options)

    estimated, refitted = scores(vectors, "fast", stability=True), []
    for mu, auc in zip(vectors.refit_mu, vectors.refit_auc, strict=True):
        refit = replace(vectors, mu=mu)
        vars(refit)["auc"] = auc  # a refit's projections are not kept
        refitted.append([result.spoof for result in scores(refit, "sign")])
    for result, spoofs in zip(estimated, np.transpose(refitted), strict=True):
        true = np.mean(spoofs[np.isfinite(spoofs)] * result.spoof > 0)
        yield {"head": str(result.head), "spoof": result.spoof, "stability": result.stability, "refitted": true}


if __name__ == "__main__":
    options, frames = parser(__doc__), []
    options.add_argument("--cases", type=int, help="run only this many")
    options.add_argument("--heads", type=int, help="the most in a case")
    options.add_argument("--questions", type=int, default=48)
    options.add_argument("--precisions", action="store_true", help="also bf16, and in the first case 8 and 4 bits")
    options.add_argument("--stability", action="store_true", help="instead, check stability on the first case")
    given = options.parse_args()
    cases = [(name, data, given.heads or k, given.questions, given.device) for name, data, k in CASES[: given.cases]]
    if given.stability:
        show("Stability", stability(*cases[0]))
    else:
        for i, case in enumerate(cases):
            precisions = ["bf16", "8bit", "4bit"] if i == 0 else ["bf16"]
            frames.append(compare(*case, precisions * given.precisions))
            show(f"{case[0]}, {case[1]}", summary(frames[-1]))
        show("All", summary(pd.concat(frames)))
