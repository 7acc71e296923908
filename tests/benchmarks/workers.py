"""Two one-thread workers beside one, on a sweep of some minutes. Run it on two cores."""

import torch

import isv_lens as isv
from isv_lens.run.cluster import Cluster
from tests.benchmarks.common import concept, show, timed

if __name__ == "__main__":
    model, data = isv.load_model("smollm2-135m", device="cpu"), concept("myopia", 64, 64)
    vectors = isv.fit_vectors(model, data)
    torch.set_num_threads(1)
    Cluster.share = lambda self, resource: 1  # or a lone worker would get both cores
    rows, frames = [], []
    for n in (1, 2):
        context = isv.ray_workers(model, n)
        start, workers = timed(context.__enter__)
        response = isv.RepresentationResponse(model, vectors, data.validation[:32], workers=workers, progress=False)
        took, scores = timed(lambda response=response: response.spoof_scores(vectors.top(24), extras=False))
        context.__exit__(None, None, None)
        frames.append(scores.to_frame())
        rows.append({"workers": n, "start s": start, "sweep s": took})
    assert frames[0].equals(frames[1])
    one = rows[0]
    for row in rows:
        row["x one"] = one["sweep s"] / row["sweep s"]
        row["with start"] = (one["sweep s"] + one["start s"]) / (row["sweep s"] + row["start s"])
    show("fast scores of 24 heads on 32 myopia questions", rows)
