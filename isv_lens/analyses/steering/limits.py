"""The limits on damage. Each check notes in its cells what it measures, and marks those that are over a limit."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isv_lens.analyses.steering.cells import Cell, treatments
from isv_lens.analyses.steering.config import LimitOptions
from isv_lens.scoring.damage import Damage, Harm, settle
from isv_lens.scoring.evaluator import CHECK_QUESTIONS
from isv_lens.scoring.fluency import CLEARLY_DEGRADED

_SCREEN_QUESTIONS = 8


@dataclass(frozen=True, eq=False)
class Limits:
    options: LimitOptions
    damage: Damage

    @property
    def has_quiz(self) -> bool:
        return bool(self.options.min_capability and self.damage.known)

    def seem_sound(self, cells: Sequence[Cell]) -> list[bool]:
        """From a few answers. This only guides a search, so it marks only a wreck."""
        if not self.has_quiz:
            self.screen(cells)
            return [not cell.degraded for cell in cells]
        losses = settle(self.damage.lost, treatments(cells), CHECK_QUESTIONS, self._most_lost, _SCREEN_QUESTIONS)
        for cell, lost in zip(cells, losses, strict=True):
            cell.capability = 1 - lost.share
            cell.degraded |= lost.low > self._most_lost + CLEARLY_DEGRADED
        return [lost.standing(self._most_lost) == "kept" for lost in losses]

    def screen(self, cells: Sequence[Cell]) -> None:
        """For text that is clearly degraded."""
        for cell, report in zip(cells, self.damage.texts(treatments(cells), _SCREEN_QUESTIONS), strict=True):
            cell.degraded |= report["excess"] > CLEARLY_DEGRADED
            cell.degraded_share = report["share"]
            cell.note_added(report["excess"], _SCREEN_QUESTIONS)

    def check_capability(self, cells: Sequence[Cell]) -> None:
        """The strongest setting that passes was often lucky. So a loss passes only with an answer to spare."""
        if self.has_quiz:
            n = len(self.damage.known)
            limit = max(0.0, self._most_lost - 1 / n)
            for cell, lost in zip(cells, settle(self.damage.lost, treatments(cells), n, limit), strict=True):
                cell.capability = 1 - lost.share
                cell.degraded |= lost.standing(limit) != "kept"

    def check_text(self, cells: Sequence[Cell]) -> None:
        """A judge has its own rule."""
        if not self.damage.evaluator.scorer.reads_text:
            limit = self.options.max_degraded
            shares = settle(self.damage.added, treatments(cells), len(self.damage.prompts), limit)
            for cell, added in zip(cells, shares, strict=True):
                cell.note_added(added.share, sys.maxsize)  # this one decides, so no other replaces it
                cell.degraded |= added.standing(limit) != "kept"

    def check_as_the_paper(self, cell: Cell) -> None:
        (report,) = self.damage.evaluator.texts([cell.treatment])
        cell.degraded, cell.degraded_share = report["excess"] > self.options.max_degraded, report["share"]

    def columns(self, lost: Harm, added: Harm) -> dict[str, Any]:
        """Of a table on test."""
        added = added if math.isfinite(added.share) else Harm()
        standings = lost.standing(self._most_lost), added.standing(self.options.max_degraded)
        worst: str = min(standings, key=("failed", "in doubt", "kept").index)
        if worst == "kept" and math.isnan(lost.share) and self.options.rule == "damage" and self._most_lost < 1:
            worst = "unmeasured"
        return {
            **dict(zip(("capability", "capability_high", "capability_low"), (1 - x for x in lost), strict=True)),
            **dict(zip(("added_degraded", "added_degraded_low", "added_degraded_high"), added, strict=True)),
            "limits": worst,
        }

    @property
    def _most_lost(self) -> float:
        return 1 - self.options.min_capability
