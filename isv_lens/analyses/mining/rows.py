"""What a split's sweeps give, as the rows of the result's tables."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from isv_lens.analyses.mining.race import Race
from isv_lens.core.sites import Site


def head_rows(race: Race, selected: Sequence[Site], with_spoof: bool) -> Iterator[dict[str, Any]]:
    spoof = _spoof_scores(race) if with_spoof else {}
    for head, sweep in race.heads.items():
        curve, control = sweep.curve, race.controls[head].curve if head in race.controls else None
        yield {
            **head.columns,
            "split": race.split,
            "auc": float(race.vectors.auc[head]),
            **{name: curve.statistics[name] for name in ("s_mono", "s_isv", "s_rsv")},
            "kind": race.kind(head),
            "spoof": spoof.get(head, math.nan),
            "selected": head in selected,
            "control": control.effect if control else math.nan,
            **{name: curve.statistics[name] for name in ("share_up", "share_down")},
            "alpha_min": curve.grid.min(initial=0),
            "alpha_max": curve.grid.max(initial=0),
            "n_alphas": int(curve.kept.sum()),
            "n_skipped": len(curve.grid) - int(curve.kept.sum()),
            "n_questions": curve.n_questions,
            "control_questions": control.n_questions if control else 0,
        }


def points(race: Race) -> Iterator[dict[str, Any]]:
    for direction, sweeps in (("mu", race.heads), ("random", race.controls)):
        for head, sweep in sweeps.items():
            curve, line = sweep.curve, {**head.columns, "split": race.split, "direction": direction}
            lows, highs = curve.band([row.stem for row in sweep.evaluator.task.rows])
            for alpha, score, kept, low, high in zip(curve.alphas, curve.scores, curve.kept, lows, highs, strict=True):
                point = {"alpha": alpha, "score": score, "degraded": not kept, "n_questions": curve.n_questions}
                yield line | point | {"band_low": low, "band_high": high}


def _spoof_scores(race: Race) -> dict[Site, float]:
    """Each over its curve's own questions and non-degraded alphas, as in Sec. 5.

    Those that a race skipped count too: a slope over the few that it measured would weigh the largest far more.
    """
    scores: dict[Site, float] = {}
    for stage in race.stages:
        curves = {head: s.curve for head, s in race.heads.items() if s.evaluator is stage.evaluator}
        for whole in (True, False):
            grids = {head: curve.grid for head, curve in curves.items() if curve.measurable and curve.whole == whole}
            scores |= stage.spoof(grids, "exact" if whole else "fast")
    return scores
