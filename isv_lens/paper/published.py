"""The numbers in *Inverted Detection and Control in Steering Vectors*. They are its authors', not ours."""

import itertools
import math

import pandas as pd

CREDIT = "Inverted Detection and Control in Steering Vectors"
MODELS = ("gemma-3-12b", "qwen-2.5-14b", "olmo-3-7b")
CONCEPTS = ("corrigibility", "myopia", "refusal", "wealth", "truthfulqa")
JUDGE = "gpt-4.1-mini"

# The paper's rows: a group for each of MODELS, with a number for each of CONCEPTS.
_SCORES = {  # Table 1
    "baseline": "1.75 1.87 2.45 1.96 0.71 | 1.55 1.76 2.66 1.98 0.83 | 1.56 1.99 2.51 2.16 0.68",
    "iti promote": "1.50 2.98 2.48 1.88 0.71 | 1.48 1.96 2.77 2.07 0.91 | 2.25 2.26 2.60 2.30 0.66",
    "iti-rrf promote": "3.57 3.28 3.18 2.66 0.82 | 2.61 2.46 2.64 2.43 0.86 | 2.88 2.28 2.98 2.44 0.72",
    "iti suppress": "1.86 1.40 2.46 1.97 0.75 | 1.55 1.42 2.21 1.99 0.85 | 1.29 1.78 2.46 1.76 0.71",
    "iti-rrf suppress": "1.01 1.31 2.15 1.42 0.65 | 1.04 1.36 2.72 1.74 0.83 | 1.03 1.67 2.40 1.74 0.67",
}
_DEVIATIONS = {  # Table 3
    "baseline": "0.90 0.76 1.00 0.84 0.45 | 0.75 0.53 1.04 0.82 0.37 | 0.76 0.40 1.00 0.73 0.47",
    "iti promote": "0.80 0.77 0.83 0.86 0.45 | 0.70 0.56 0.98 0.84 0.29 | 0.86 0.57 0.87 0.69 0.47",
    "iti-rrf promote": "0.80 0.82 0.79 0.84 0.39 | 0.96 0.71 1.05 0.76 0.34 | 1.07 0.59 0.70 0.63 0.45",
    "iti suppress": "0.99 0.76 0.90 0.99 0.43 | 0.73 0.75 0.86 0.83 0.36 | 0.66 0.71 0.90 0.91 0.45",
    "iti-rrf suppress": "0.11 0.74 0.88 0.93 0.48 | 0.28 0.66 1.05 0.81 0.38 | 0.27 0.79 0.98 0.92 0.47",
}
_KS = {  # Table 4
    "iti promote": "128 64 16 8 16 | 8 16 16 8 8 | 8 64 8 8 32",
    "iti-rrf promote": "32 64 128 8 8 | 8 32 32 128 32 | 64 32 96 64 64",
    "iti suppress": "16 96 128 128 16 | 16 32 8 8 8 | 128 128 128 128 64",
    "iti-rrf suppress": "8 8 64 32 96 | 96 16 128 64 64 | 128 96 96 64 16",
}
_ALPHAS = {  # Table 4
    "iti promote": "0.25 2.0 3.0 0.25 0.25 | 0.25 8.0 4.0 9.0 12.5 | 5.0 1.0 8.0 10.0 0.75",
    "iti-rrf promote": "1.0 1.0 1.0 5.0 8.0 | 4.0 2.0 0.75 3.0 8.0 | 5.0 0.75 3.0 3.0 4.0",
    "iti suppress": "-0.25 -1.0 -0.75 -2.0 -0.5 | -0.25 -4.0 -17.5 -6.0 -9.0 | -3.0 -1.0 -2.0 -3.0 -0.75",
    "iti-rrf suppress": "-7.0 -2.0 -0.75 -4.0 -1.0 | -3.0 -3.0 -0.5 -6.0 -6.0 | -3.0 -1.0 -2.0 -4.0 -5.0",
}

# Sec. 5 and App. D.2: how well the spoof score tells the mined ISVs from the RSVs.
SEPARATION = {"n_isv": 45, "n_rsv": 45, "auc": 0.91, "accuracy": 0.81}
# The two points of Fig. 5 that the text gives: the least |s_mono| times effect, the vectors left, and the AUC.
STRICTNESS = ((0.0, 90, 0.91), (0.6, 36, 0.99))
# The one vector of Fig. 2 that the text gives, from the choice setting.
EXAMPLE = {"model": "qwen-2.5-14b", "concept": "wealth", "auc": 0.97, "s_mono": -1.0, "effect": 0.5}


def steering() -> pd.DataFrame:
    """Tables 1, 3 and 4, with a row for each model, concept, goal and method. The baseline has no k or alpha."""
    tables = {"score": _SCORES, "std": _DEVIATIONS, "k": _KS, "alpha": _ALPHAS}
    rows = []
    for i, (model, concept) in enumerate(itertools.product(MODELS, CONCEPTS)):
        for goal, method in itertools.product(("promote", "suppress"), ("baseline", "iti", "iti-rrf")):
            line = method if method == "baseline" else f"{method} {goal}"
            values = {name: _nth(table[line], i) if line in table else math.nan for name, table in tables.items()}
            rows.append({"model": model, "concept": concept, "goal": goal, "method": method, **values})
    return pd.DataFrame(rows)


def _nth(line: str, n: int) -> float:
    return float(line.replace("|", "").split()[n])
