"""How well `spoof`, `near_zero` and `behaviour` each predict the kinds that mining finds.

`behaviour` is the slope of the very margin that mining's likelihood scorer measures, so it starts with an advantage.
All three are therefore measured on mining's questions and again on others. `spoof` is over the default alphas;
"mining's spoof" is over each head's undegraded range, as in the paper.
"""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import isv_lens as isv
from tests.benchmarks import common

ALPHAS = [sign * size for size in (1, 2, 5, 10, 20) for sign in (-1, 1)]


def separation(kinds, values):
    known = values.notna() & kinds.isin(["isv", "rsv"])
    regular, values = kinds[known] == "rsv", values[known]
    return {
        "isv": int((~regular).sum()),
        "rsv": int(regular.sum()),
        "auc": roc_auc_score(regular, values) if regular.nunique() == 2 else np.nan,
        "accuracy at 0": ((values >= 0) == regular).mean(),
    }


def compare(model, concept, n_heads, n_questions, min_auc=None, first_layer=0):
    vectors = isv.fit_vectors(model, concept)
    min_auc = vectors.provenance.min_auc if min_auc is None else min_auc
    ranked = [head for head in vectors.top(9999, min_auc) if head.layer >= first_layer]
    heads = [head for head in ranked if vectors.downstream_of(head, min_auc)][:n_heads]
    options = {"max_questions": n_questions, "min_auc": min_auc, "downstream_auc": min_auc, "n_selected": 1}
    options["race"] = False  # the kinds are the ground truth here
    mined = isv.mine(model, vectors, concept, heads, alphas=ALPHAS, **options).validation.set_index(["layer", "head"])
    common.show("Mined", mined[["auc", "s_mono", "s_rsv", "kind", "spoof", "control", "n_alphas"]].reset_index())
    rows = [{"questions": "mining's", "predictor": "mining's spoof", **separation(mined["kind"], mined["spoof"])}]
    for name, split in (("mining's", concept.validation), ("others", concept.test)):
        scores = isv.RepresentationResponse(model, vectors, split[:n_questions], min_auc).spoof_scores(heads)
        frame = scores.to_frame().set_index(["layer", "head"]).loc[mined.index]
        rows += [
            {"questions": name, "predictor": column, **separation(mined["kind"], frame[column])}
            for column in ("spoof", "near_zero", "behaviour")
        ]
    return pd.DataFrame(rows), mined["kind"].value_counts().to_dict()


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("concepts", nargs="*", default=["myopia", "refusal"])
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--heads", type=int, default=30)
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--first-layer", type=int, default=15, help="earlier heads cost more")
    parser.add_argument("--min-auc", type=float)
    given = parser.parse_args()
    common.show_machine(given)
    loaded = isv.load_model(given.model, device=given.device, dtype=given.dtype)
    for concept_name in given.concepts:
        table, counts = compare(
            loaded,
            common.concept(concept_name, 100, 64),
            given.heads,
            given.questions,
            given.min_auc,
            given.first_layer,
        )
        common.show(f"{concept_name}: {counts}", table)
