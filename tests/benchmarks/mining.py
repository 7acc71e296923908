"""Mining's race beside mining every point, on myopia at the paper's 42 alphas.

The race is always run whole. Every point takes several times as long, so without `--whole` that side is timed on one
alpha of each head and multiplied by its count of points, and is given the race's own time for the check on text.
The share of the effect then trusts the race's ranges and directions, and only puts every head on all the questions.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np

import isv_lens as isv
from isv_lens.analyses.mining.config import PAPER_ALPHAS
from isv_lens.analyses.mining.range_check import RangeCheck
from isv_lens.analyses.mining.result import with_effect
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task, as_scorer
from tests.benchmarks import common

TARGET, LEAST_SHARE = 5, 0.95


def spread(vectors, n_heads):
    """Discriminative heads, evenly over the layers."""
    heads = sorted(vectors.discriminative(vectors.provenance.min_auc))
    return [heads[i] for i in np.linspace(0, len(heads) - 1, n_heads).round().astype(int)]


def by_head(rows):
    return with_effect(rows).set_index(["layer", "head"])


def share_of_effect(raced, truth, n_selected):
    """The true effects of the heads that the race selected, over those of the best. A wrong kind counts as 0."""
    best = truth.query("kind != 'neither'").groupby("kind")["effect"].nlargest(n_selected).sum()
    return truth["effect"][raced["selected"] & (raced["kind"] == truth["kind"])].sum() / best


@contextmanager
def timing_the_text_check():
    seconds, cuts = [], RangeCheck.cuts

    def timed_cuts(*arguments):
        took, found = common.timed(partial(cuts, *arguments))
        seconds.append(took)
        return found

    with patch.object(RangeCheck, "cuts", timed_cuts):
        yield seconds


def every_point_sampled(model, vectors, questions, mined):
    """Its seconds without the check on text, and the heads' effects on all the questions."""
    truth, n_alphas = by_head(mined.validation), len(PAPER_ALPHAS)
    task = Task(ModelAdapter.of(model), questions, vectors.provenance, single_heads=True)
    measure, heads = as_scorer("likelihood").prepare(task), [isv.Head(*head) for head in truth.index]
    sound = (truth["n_alphas"] + truth["n_skipped"] - 1).to_numpy()

    def score(head, alpha):
        return measure([[vectors.intervention(head, alpha)]])[0].values.mean()

    seconds = 0.0
    for head, n_sound, row in zip(heads, sound, truth.itertuples(), strict=True):
        curve = mined.curves.query("split == 'validation' and direction == 'mu' and not degraded")
        curve = curve[(curve["layer"] == head.layer) & (curve["head"] == head.head)].set_index("alpha")["score"]
        sign = -1 if row.s_mono < 0 else 1
        high, low = curve[curve.index * sign >= 0].idxmax(), curve[curve.index * sign <= 0].idxmin()
        bottom = score(head, low)  # untimed, since it also runs the layers below, as a whole curve does only once
        took, top = common.timed(partial(score, head, high))
        seconds += took * (n_alphas + n_sound + n_alphas * row.selected)  # the curve, its control, and test
        if row.n_questions < len(questions) and abs(row.s_mono) >= mined.settings.min_mono:
            effect = top - bottom
            kind = "neither" if effect < mined.min_effect else "isv" if sign < 0 else "rsv"
            truth.loc[row.Index, ["effect", "kind"]] = effect, kind
    response = isv.RepresentationResponse(model, vectors, questions, alphas=(-1, 1), progress=False)
    took, _ = common.timed(partial(response.spoof_scores, heads, "exact", extras=False))
    return seconds + took / 2 * np.mean(sound * (1 + truth["selected"])), truth


def rows(options, n_heads=16, n_questions=128, whole=False):
    """Yields (job, beside, ratio, target), and prints the share of the effect."""
    model, concept = common.models(options)[0], common.concept("myopia", 64, n_questions)
    vectors = isv.fit_vectors(model, concept, progress=False)
    mine = partial(isv.mine, model, vectors, concept, spread(vectors, n_heads), max_questions=n_questions)
    with timing_the_text_check() as checks:
        ours, mined = common.timed(partial(mine, progress=False))
    if whole:
        theirs, every = common.timed(partial(mine, race=False, progress=False))
        truth = by_head(every.validation)
    else:
        theirs, truth = every_point_sampled(model, vectors, concept.validation, mined)
        theirs += sum(checks)
    raced = by_head(mined.validation)
    common.show("Raced", raced[["kind", "selected", "s_mono", "effect", "n_alphas", "n_questions"]].reset_index())
    print(
        f"The race took {ours:.0f} s, of which {sum(checks):.0f} s checked text; every point {theirs:.0f} s. "
        f"Its heads have {share_of_effect(raced, truth, mined.settings.n_selected):.1%} of the effect "
        f"(target {LEAST_SHARE:.0%}){'' if whole else ', within its own ranges'}.",
        flush=True,
    )
    beside = "mining every point" + ("" if whole else " (timed on a sample of its points)")
    yield (
        f"Mining, {n_heads} heads, the paper's 42 alphas, {n_questions} questions",
        beside,
        float(theirs / ours),
        TARGET,
    )


if __name__ == "__main__":
    parser = common.model_parser(__doc__)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--questions", type=int, default=128)
    parser.add_argument("--whole", action="store_true", help="also mine every point")
    given = parser.parse_args()
    common.show_machine(given)
    table = rows(given, given.heads, given.questions, given.whole)
    common.show("Mining", [dict(zip(("job", "beside", "ratio", "target"), row, strict=True)) for row in table])
