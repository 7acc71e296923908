"""How long `explain` takes, and how many inverted heads a few paths account for.

python -m tests.benchmarks.explaining
python -m tests.benchmarks.explaining --survey myopia optimism refusal --out runs/explaining

The survey keeps its work in --out, and carries on when it is started again.
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import isv_lens as isv
from isv_lens.analyses.explain.compute import Explainer
from isv_lens.analyses.explain.cuts import slopes_left
from isv_lens.analyses.explain.findings import MOST
from tests.benchmarks import common

N_SAMPLED = 4


def timings(model, head):
    concept = common.concept("myopia", 64, 64)
    vectors, rows = isv.fit_vectors(model, concept, progress=False), []
    print(f"Head {head} on 64 myopia questions", flush=True)

    def timed(name, work, scale=1):
        start = time.process_time()
        seconds, _ = common.timed(work)
        rows.append({"work": name, "seconds": scale * seconds, "CPU seconds": scale * (time.process_time() - start)})
        print(f"{name}: {rows[-1]['seconds']:.1f} s, {rows[-1]['CPU seconds']:.1f} of CPU", flush=True)

    timed("explain, with the engine's first checks", lambda: isv.explain(model, vectors, concept, head, progress=False))

    # Both ways start from the head's layer, on the same questions.
    head = vectors.shape.head(head)
    tracer = Explainer(model, vectors, concept, None, False, {"behaviour": False}).tracer(head.layer)
    metric, sample = tracer.metric(head, "spoof"), tracer.samples["spoof"][0]
    splitter, runner = tracer.splitter(head, metric, sample), tracer.runner(sample.texts, head)
    readers = splitter.readers
    timed(f"split among {len(readers)} readers", splitter.parts)
    cuts = [[readers[i]] for i in np.linspace(0, len(readers) - 1, N_SAMPLED).astype(int)]
    steering = vectors.intervention(head, tracer.settings.alpha)
    name = f"cut each in turn, from {N_SAMPLED} of them"
    timed(name, lambda: slopes_left(runner, sample, metric, steering, cuts), len(readers) / N_SAMPLED)
    split, cut = pd.DataFrame(rows[-2:]).set_index("work").to_numpy()
    print("Splitting is {:.0f} times as fast as cutting, and {:.0f} by CPU time.".format(*cut / split))


def survey(model, name, out, n_heads):
    """The heads with the lowest gradient scores, as far as steering confirms that they are inverted."""
    run = isv.Run(model, common.concept(name, 64, 64), out / name, progress=False)
    vectors = run.fit()
    response = isv.RepresentationResponse(model, vectors, run.concept, memo=run.folder.store, progress=False)
    lowest = response.spoof_scores(vectors.discriminative(), "gradient", extras=False).to_frame().head(n_heads)
    scores = run.spoof(heads=lowest[["layer", "head"]].to_numpy(), stability=False, extras=False)
    explanation = run.explain(heads=[r.head for r in scores if r.verdict == "inverted"], behaviour=False)
    paths, cosines = explanation.to_frame(), explanation.writes.set_index(["layer", "head"])["cosine"]
    for total in explanation.totals.itertuples():
        rows = paths.query("layer == @total.layer and head == @total.head")
        first, leading = rows[rows["step"] == 1], rows.dropna(subset="rank")
        yield {
            "concept": name,
            "head": f"{total.layer}.{total.head}",
            "near zero": total.slope,
            "uncut": total.uncut,
            "five cut": leading["cut"].iloc[-1],
            "removed": leading["removed"].iloc[-1],
            "needed": leading.loc[leading["removed"] >= MOST, "rank"].min(),
            "by random": 1 - total.random_max / total.uncut,
            "values": first.loc[first["route"] == "v", "slope"].sum() / total.slope,
            "MLPs": first.loc[first["reader"].str.startswith("mlp"), "slope"].sum() / total.slope,
            "cosine": cosines[total.layer, total.head],
            "paths": ", ".join((leading["reader"] + leading["route"]).head(5)),
        }


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--head", default="19.2")
    parser.add_argument("--survey", nargs="+", metavar="CONCEPT")
    parser.add_argument("--heads", type=int, default=5, help="for each concept of the survey")
    parser.add_argument("--out", type=Path, default="runs/explaining")
    options = parser.parse_args()
    common.show_machine(options)
    model = isv.load_model("smollm2-135m", device=options.device, dtype=options.dtype)
    if not options.survey:
        return timings(model, options.head)
    table = pd.DataFrame(row for name in options.survey for row in survey(model, name, options.out, options.heads))
    common.show("Inverted heads, with paths cut on held-out questions", table)
    print(
        f"At most five paths remove {MOST:.0%} in {table['needed'].count()} of {len(table)}; "
        f"the best of each head's random sets does in {(table['by random'] >= MOST).sum()}."
    )


if __name__ == "__main__":
    main()
