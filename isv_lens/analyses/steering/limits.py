"""The limits on damage: which steerings a search may choose, and whether a choice kept to them on test."""

import math
from dataclasses import dataclass
from typing import Any

from isv_lens.analyses.steering.config import LimitOptions
from isv_lens.analyses.steering.grid import Cell
from isv_lens.core.interventions import Steering
from isv_lens.scoring.damage import Damage, Harm, added_share, settle


@dataclass(frozen=True, eq=False)
class Limits:
    options: LimitOptions
    damage: Damage

    def allow(self, cell: Cell) -> bool:
        """Notes in the cell what it measures. The quiz, being shorter, is first. A judge has its own rule."""
        options, damage, steering = self.options, self.damage, cell.bundle.interventions
        if options.rule == "damage" and options.min_capability:
            lost = settle(damage.lost(steering), 1 - options.min_capability)
            cell.capability = 1 - lost.share
            if lost.standing(1 - options.min_capability) != "kept":
                return False
        if damage.evaluator.scorer.reads_text:
            return True
        if options.rule == "paper":
            (report,) = damage.evaluator.texts([steering])
            cell.degraded_share = report["share"]
            return report["excess"] <= options.max_degraded
        added = settle(damage.added(steering), options.max_degraded)
        cell.added_degraded = added.share
        return added.standing(options.max_degraded) == "kept"

    def columns(self, steering: Steering, degraded: float, usual: float, n: int) -> dict[str, Any]:
        """From the whole quiz, and from the shares of `n` answers that are degraded with and without the steering."""
        *_, lost = Harm(), *self.damage.lost(steering)
        added = added_share(degraded, usual, n) if steering and math.isfinite(degraded + usual) else Harm()
        standings = lost.standing(1 - self.options.min_capability), added.standing(self.options.max_degraded)
        return {
            **dict(zip(("capability", "capability_high", "capability_low"), (1 - x for x in lost), strict=True)),
            **dict(zip(("added_degraded", "added_degraded_low", "added_degraded_high"), added, strict=True)),
            "limits": min(standings, key=("failed", "in doubt", "kept").index),
        }
