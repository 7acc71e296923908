"""Where a selected head's range must end for its generated text to be sound."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm

from isv_lens.analyses.mining.sweep import next_probe
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site
from isv_lens.data import Row, questions
from isv_lens.scoring.damage import MOST_CHECKED, Damage, Harm, settle
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator
from isv_lens.scoring.protocol import MAX_DEGRADED


class RangeCheck:
    def __init__(self, evaluator: Evaluator, rows: Sequence[Row], vectors: Vectors) -> None:
        self.evaluator, self.vectors = evaluator, vectors
        self.samples: list[dict[str, Any]] = []
        asked = [Row(prompt) for prompt in questions(rows, "open-ended")[:MOST_CHECKED]]
        # Every probe answers the first block, so its samples cost nothing more.
        self._damage, self._first = Damage(evaluator, asked, ()), Damage(evaluator, asked[:CHECK_QUESTIONS], ())
        self._n_blocks = math.ceil(len(asked) / CHECK_QUESTIONS)

    def cuts(self, sides: Sequence[tuple[Site, Sequence[float]]], progress: bool) -> list[tuple[Site, float]]:
        """The first alpha that fails, for each side that has one.

        The search starts at a side's end, since a clear failure is cheap and a sound alpha needs many questions.
        """
        searches: list[tuple[Site, Sequence[float], dict[float, bool]]] = [(*side, {}) for side in sides]
        with progress_bar(f"Generating at {len(sides)} ends of ranges", 1, progress) as bar:
            while now := [
                (head, alpha, failed)
                for head, side, failed in searches
                if (alpha := next_probe(side, failed, math.inf)) is not None
            ]:
                bar.total = bar.n + len(now) * self._n_blocks
                for head, alpha, failed in now:
                    failed[alpha] = self._fails(head, alpha, bar)
            bar.total = bar.n
        failures = [(head, [alpha for alpha in failed if failed[alpha]]) for head, _, failed in searches]
        return [(head, min(alphas, key=abs)) for head, alphas in failures if alphas]

    def _fails(self, head: Site, alpha: float, bar: tqdm) -> bool:
        steering = [self.vectors.intervention(head, alpha)]
        added = settle(_counted(self._damage.added(steering), bar), MAX_DEGRADED)
        self.samples += [{**head.columns, "alpha": alpha, **sample} for sample in self._first.text(steering)["samples"]]
        return added.standing(MAX_DEGRADED) != "kept"


def _counted(blocks: Iterable[Harm], bar: tqdm) -> Iterator[Harm]:
    for harm in blocks:
        bar.update()
        yield harm
