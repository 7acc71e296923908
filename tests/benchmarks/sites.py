"""The other sites and operators beside plain loops."""

from dataclasses import replace
from functools import partial

import isv_lens as isv
from isv_lens.analyses.steering import optimise
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from tests.benchmarks.common import concept, parser, show, show_machine, timed
from tests.benchmarks.steering import scoring

if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    show_machine(options)
    model, data = isv.load_model("smollm2-135m", device=options.device, dtype=options.dtype), concept("myopia", 32, 32)
    VECTORS = isv.fit_vectors(model, data, site="resid")
    task = Task(ModelAdapter(model), data.validation, VECTORS.provenance)
    sweep = [[isv.steer(VECTORS, layer, alpha) for alpha in (-1, -0.5, 0.5, 1)] for layer in (4, 14, 24)]
    rows = [scoring("residual sweep of 3 layers x 4 alphas", task, sweep)]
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
