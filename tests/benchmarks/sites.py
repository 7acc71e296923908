"""Residual-stream vectors beside the steering-vectors package; the other sites and operators beside plain loops.

That package pins an older transformers, so install it with `pip install --no-deps steering-vectors`.
"""

from dataclasses import replace
from functools import partial

import torch
from steering_vectors import train_steering_vector

import isv_lens as isv
from isv_lens.analyses.steering import optimise
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from tests.benchmarks import baselines
from tests.benchmarks.common import concept, parser, show, show_machine, timed
from tests.benchmarks.steering import scoring


def fitting(model, data, options):
    plain, chat = (
        baselines.hugging_face(ModelAdapter(model).info.name, options),
        Task(ModelAdapter(model), (), VECTORS.provenance).chat,
    )
    tokenizer = ModelAdapter(model).tokenizer

    def text(prompt, answer):
        ids = list(chat.encode(prompt, answer).tokens)
        assert tokenizer(tokenizer.decode(ids), add_special_tokens=False)["input_ids"] == ids
        return tokenizer.decode(ids)

    pairs = [(text(row.prompt, row.positive[0]), text(row.prompt, row.negative[0])) for row in data.train]
    own = type(tokenizer).from_pretrained(ModelAdapter(model).info.name)
    theirs, found = timed(partial(train_steering_vector, plain, own, pairs, batch_size=16))
    ours, vectors = timed(partial(isv.fit_vectors, model, data, site="resid", progress=False))
    expected = torch.stack([found.layer_activations[layer] for layer in range(len(vectors.mu))]).cpu()
    gap = ((vectors.mu[:, 0] - expected).norm(dim=1) / expected.norm(dim=1)).max()
    assert gap < 1e-3, gap
    label = f"residual vectors, with AUCs and readers, against steering-vectors' alone; gap {gap:.0e}"
    return {"job": label, "s": ours, "baseline s": theirs, "ratio": theirs / ours}


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    show_machine(options)
    model, data = isv.load_model("smollm2-135m", device=options.device, dtype=options.dtype), concept("myopia", 32, 32)
    VECTORS = isv.fit_vectors(model, data, site="resid")
    task = Task(ModelAdapter(model), data.validation, VECTORS.provenance)
    rows = [fitting(model, data, options)]
    sweep = [[isv.steer(VECTORS, layer, alpha) for alpha in (-1, -0.5, 0.5, 1)] for layer in (4, 14, 24)]
    rows.append(scoring("residual sweep of 3 layers x 4 alphas", task, sweep))
    ablations = [[isv.ablate(VECTORS, layer, every_layer=True) for layer in range(12, 18)]]
    rows.append(scoring("6 directions ablated in every layer, as in search_layers", task, ablations))
    for name in ("logistic", "pca"):
        rows.append(
            {"job": f"fitting {name} heads", "s": timed(partial(isv.fit_vectors, model, data, direction=name))[0]}
        )
    start = isv.iti(VECTORS.readers, 32, 1).interventions
    took = timed(partial(optimise.learn, replace(task, rows=data.train), start, 1, "coefficients", 0))[0]
    rows.append({"job": "optimising 32 heads", "s": took})
    show("SmolLM2-135M, myopia, 32 + 32 rows", rows)
