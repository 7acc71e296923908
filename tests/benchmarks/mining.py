"""Mining's race beside mining every point, on myopia at the paper's 42 alphas.

The race is always run whole. Every point takes several times as long, so without `--whole` that side is timed on one
alpha of each head and multiplied by its count of points, and is given the race's own time for the check on text.
Only `--whole` can tell whether the race selected the right heads.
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
    """Its seconds without the check on text."""
    raced, n_alphas = by_head(mined.validation), len(PAPER_ALPHAS)
    task = Task(ModelAdapter.of(model), questions, vectors.provenance, single_heads=True)
    measure, heads = as_scorer("likelihood").prepare(task), [isv.Head(*head) for head in raced.index]
    sound, seconds = (raced["n_alphas"] + raced["n_skipped"] - 1).to_numpy(), 0.0
    for head, n_sound, selected in zip(heads, sound, raced["selected"], strict=True):
        measure([[vectors.intervention(head, -1)]])  # this also runs the layers below, as a whole curve does only once
        took, _ = common.timed(partial(measure, [[vectors.intervention(head, 1)]]))
        seconds += took * (n_alphas + n_sound + n_alphas * selected)  # the curve, its control, and test

    def spoof(*alphas):
        response = isv.RepresentationResponse(model, vectors, questions, alphas=alphas, progress=False)
        return common.timed(partial(response.spoof_scores, heads, "exact", extras=False))[0]

    each_alpha = spoof(-1, 0, 1) - spoof(0, 1)  # without the unsteered passes, which run once
    return seconds + each_alpha * np.mean(sound * (1 + raced["selected"]))


def rows(options, n_heads=16, n_questions=128, whole=False):
    """Yields (job, beside, ratio, target), and with `whole` the share of the effect in the place of a ratio."""
    model, concept = common.models(options)[0], common.concept("myopia", 64, n_questions)
    vectors = isv.fit_vectors(model, concept, progress=False)
    mine = partial(isv.mine, model, vectors, concept, spread(vectors, n_heads), max_questions=n_questions)
    with timing_the_text_check() as checks:
        ours, mined = common.timed(partial(mine, progress=False))
    if whole:
        theirs, every = common.timed(partial(mine, race=False, progress=False))
    else:
        theirs = every_point_sampled(model, vectors, concept.validation, mined) + sum(checks)
    raced = by_head(mined.validation)
    common.show("Raced", raced[["kind", "selected", "s_mono", "effect", "n_alphas", "n_questions"]].reset_index())
    print(f"The race took {ours:.0f} s, of which {sum(checks):.0f} s checked text; every point {theirs:.0f} s.")
    job = f"Mining, {n_heads} heads, the paper's 42 alphas, {n_questions} questions"
    yield job, "mining every point" + " (timed on a sample of its points)" * (not whole), float(theirs / ours), TARGET
    share = share_of_effect(raced, by_head(every.validation), mined.settings.n_selected) if whole else np.nan
    yield (
        "The effect of the heads that it selects",
        "the best" if whole else "not run: needs --whole",
        share,
        LEAST_SHARE,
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
