"""Where a selected head's range must end for its generated text to be sound."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from isv_lens.analyses.mining.sweep import next_probe
from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site
from isv_lens.data import Row
from isv_lens.scoring.damage import Damage, settle
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator
from isv_lens.scoring.fluency import N_TOKENS
from isv_lens.scoring.protocol import MAX_DEGRADED


class RangeCheck:
    def __init__(self, evaluator: Evaluator, rows: Sequence[Row], vectors: Vectors | Through) -> None:
        self.evaluator, self.vectors, self._rows = evaluator, vectors, rows
        self.samples: list[dict[str, Any]] = []

    def cuts(self, sides: Sequence[tuple[Site, Sequence[float]]], progress: bool) -> list[tuple[Site, float]]:
        """The first alpha that fails, for each side that has one.

        The search starts at a side's end, since a clear failure is cheap and a sound alpha needs many questions.
        """
        searches: list[tuple[Site, Sequence[float], dict[float, bool]]] = [(*side, {}) for side in sides]
        with progress_bar(f"Generating at {len(sides)} ends of ranges", 1, progress) as bar:
            damage = Damage(replace(self.evaluator, written=bar.advance), self._rows, ())
            while now := [
                (head, alpha, failed)
                for head, side, failed in searches
                if (alpha := next_probe(side, failed, math.inf)) is not None
            ]:
                steerings = [[self.vectors.intervention(head, alpha)] for head, alpha, _ in now]
                bar.total = bar.n + (len(now) + 1) * len(damage.prompts) * 2 * N_TOKENS
                shares = settle(damage.added, steerings, len(damage.prompts), MAX_DEGRADED)
                # Every probe answers the first block, so its samples cost nothing more.
                reports = damage.texts(steerings, CHECK_QUESTIONS)
                for (head, alpha, failed), added, report in zip(now, shares, reports, strict=True):
                    failed[alpha] = added.standing(MAX_DEGRADED) != "kept"
                    self.samples += [{**head.columns, "alpha": alpha, **sample} for sample in report["samples"]]
            bar.total = bar.n
        failures = [(head, [alpha for alpha in failed if failed[alpha]]) for head, _, failed in searches]
        return [(head, min(alphas, key=abs)) for head, alphas in failures if alphas]
