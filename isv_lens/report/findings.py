"""What a run found, in words. Each finding is a headline, and the numbers and caveats behind it."""

import math
from collections.abc import Iterator
from typing import Any

from isv_lens.analyses.mining.result import Mining
from isv_lens.analyses.spoof.head_response import STABLE
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.steering.result import ItiSearch
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.sites import noun_of, site_of
from isv_lens.report.run import Run


def findings(run: Run) -> list[list[str]]:
    """Paragraphs, as lists of sentences of which the first is the headline."""
    found = [_spoof(run.scores)] if run.scores else []
    found += [_mining(run.mining)] if run.mining else []
    found += [_iti(run.search, goal) for goal in run.search.table["goal"].unique()] if run.search else []
    return [list(sentences) for sentences in (*found, _detection(run.vectors))]


def _spoof(scores: SpoofScores) -> Iterator[str]:
    frame = scores.to_frame()
    inverted, verdicts = frame[frame["verdict"] == "inverted"], frame["verdict"].value_counts()
    yield f"{_share(len(inverted), len(frame), f'scored {scores.shape.noun}', 'is', 'are')} inverted."
    yield "Steering along an inverted vector makes later heads read less of the concept, not more."
    if rest := [f"{verdicts[name]} {name}" for name in ("regular", "uncertain", "undefined") if name in verdicts]:
        yield f"The rest: {', '.join(rest)}."
    for row in inverted.head(1).itertuples():
        yield (
            f"The most inverted is {site_of(row).title.lower()}, with AUC {row.auc:.2f} and a spoof score of "
            f"{estimate(row.spoof, row.ci_low, row.ci_high, '+.3g')} on {scores.settings.n_questions} questions."
        )
    if unstable := int((inverted["stability"] < STABLE).sum()):
        yield f"For {unstable} of the inverted, under {STABLE:.0%} of refits on resampled train rows gave this sign."
    if scores.settings.method == "gradient":
        yield "These are gradient scores: the small-alpha limit, which can differ in sign from the paper's slope."


def _mining(mining: Mining) -> Iterator[str]:
    heads, noun = mining.validation, noun_of(mining.provenance.site)
    isv, rsv = (int((heads["kind"] == kind).sum()) for kind in ("isv", "rsv"))
    if heads["s_mono"].isna().all():
        yield f"Mining could measure no {noun}."
        yield mining.unmeasured
        return
    yield f"By the model's behaviour, {_share(isv, len(heads), f'mined {noun}', 'steers', 'steer')} backwards."
    yield (
        f"With the {mining.settings.scorer['name']} scorer on validation: {_count(isv, 'ISV')}, "
        f"{_count(rsv, 'RSV')} and {len(heads) - isv - rsv} neither."
    )
    if mining.unmeasured:
        yield mining.unmeasured
    if math.isnan(mining.min_effect):
        yield "No random direction could be measured, so there was no effect threshold and nothing was classified."
    retested = heads.merge(mining.heads.query("split == 'test'"), on=["layer", "head"])
    if len(retested):
        kept = (retested["kind_x"] == retested["kind_y"]).sum()
        yield f"On test, {kept} of the {len(retested)} selected had the same kind again."
    check = next(mining.check().itertuples())
    if not math.isnan(check.auc):
        yield (
            f"The spoof score tells {_count(check.n_isv, 'ISV')} from {_count(check.n_rsv, 'RSV')} with an AUC of "
            f"{estimate(check.auc, check.auc_low, check.auc_high, '.2f')}, and its sign is right for "
            f"{estimate(check.accuracy, check.accuracy_low, check.accuracy_high, '.0%')}."
        )
        if mining.settings.extremes:
            yield "Only heads with extreme spoof scores were swept, which flatters these figures."


def _iti(search: ItiSearch, goal: str) -> Iterator[str]:
    rows: dict[str, Any] = {row.method: row for row in search.table[search.table["goal"] == goal].itertuples()}
    base, plain, rrf = rows["baseline"], rows["iti"], rows["iti-rrf"]
    if not (plain.k or rrf.k):
        yield f"No setting of ITI or ITI-RRF could {goal} the concept without degrading the text."
        yield "Try smaller alphas."
        return
    verdict = "better than" if rrf.gain_low > 0 else "worse than" if rrf.gain_high < 0 else "not clearly different from"
    yield f"To {goal} the concept, ITI-RRF is {verdict} ITI."
    yield (
        f"On {search.settings.n_test} test questions the {search.settings.scorer['name']} score is {base.score:.3f} "
        f"unsteered, {plain.score:.3f} with ITI and {rrf.score:.3f} with ITI-RRF: a gain towards the goal of "
        f"{estimate(rrf.gain, rrf.gain_low, rrf.gain_high, '+.3f')}."
    )
    if rrf.k and not rrf.flipped:
        yield "ITI-RRF flips none of its heads."
    elif rrf.k:
        yield (
            f"ITI-RRF flips {rrf.flipped} of its {_count(rrf.k, noun_of(search.provenance.site))}; as many flips "
            f"at random give {rows['random-flip'].score:.3f}."
        )
    if (learned := rows.get("optimised")) and learned.k:
        yield f"Optimising its {search.settings.optimise} on train gives {learned.score:.3f}."
    for name in (name for name, row in (("ITI", plain), ("ITI-RRF", rrf)) if not row.k):
        yield f"Every setting of {name} degraded the text, so its score is the unsteered one."
    if missing := sum(row.missing for row in rows.values()):
        yield f"{_count(missing, 'missing score')} had to be left out of the means."
    if search.by_gradient:
        yield "The flips come from gradient scores, the small-alpha limit."


def _detection(vectors: Vectors) -> Iterator[str]:
    (best,), n = vectors.top(1), len(vectors.discriminative())
    yield (
        f"{_share(n, vectors.auc.numel(), vectors.shape.noun, 'detects', 'detect')} the concept with an AUC of "
        f"at least {vectors.provenance.min_auc:g}."
    )
    examples = f"{len(vectors.positive)} validation examples"
    if (tied := int((vectors.auc == vectors.auc[best]).sum())) > 1:
        yield f"{tied} tie for the highest AUC, and are ranked by d'."
    yield f"The best is {best.title.lower()}, with {vectors.auc[best]:.3f} on {examples}."


def _count(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"


def _share(n: int, total: int, noun: str, singular: str, plural: str) -> str:
    return f"{n} of {_count(total, noun)} {singular if 1 in (n, total) else plural}"


def estimate(value: float, low: float, high: float, layout: str) -> str:
    return format(value, layout) + ("" if math.isnan(low) else f" (95% interval {low:{layout}} to {high:{layout}})")
