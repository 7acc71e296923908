"""Mining on one split: every head starts on few questions, and gets more only while the result could change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from isv_lens.analyses.mining.config import MIN_ALPHAS
from isv_lens.analyses.mining.doubt import Outlook, Range, chance_effect, doubts, may_hide, outlook
from isv_lens.analyses.mining.result import MiningSettings
from isv_lens.analyses.mining.sweep import Sweep, measure
from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.spoof.head_response import Method
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.vectors.directions import random_direction
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.display import count
from isv_lens.core.interventions import Intervention
from isv_lens.core.operators import Add
from isv_lens.core.sites import Site
from isv_lens.scoring.evaluator import Evaluator

_FIRST_GUESS = 10.0  # of where a head degrades; on the paper's grid, the last of the dense alphas


class Stage(NamedTuple):
    """One set of questions."""

    evaluator: Evaluator
    response: RepresentationResponse

    def spoof(self, alphas_of: Mapping[Site, np.ndarray], method: Method) -> dict[Site, float]:
        responses = self.response.sweep(list(alphas_of), method, extras=False, alphas_of=alphas_of) if alphas_of else ()
        return {response.head: response.spoof for response in responses if response.downstream}


@dataclass(eq=False)
class Race:
    """With `settings.race` off, there is one stage and every alpha is measured, so nothing is in doubt."""

    split: str
    stages: Sequence[Stage]  # on ever more questions, and the last on all
    vectors: Vectors
    settings: MiningSettings
    progress: bool
    through: Through | None = None
    heads: dict[Site, Sweep] = field(default_factory=dict)
    controls: dict[Site, Sweep] = field(default_factory=dict)
    threshold: float = math.nan  # the least effect

    def start(self, alphas_of: Mapping[Site, Sequence[float]], guess: float = _FIRST_GUESS) -> None:
        """Measure the heads and their controls until the threshold is settled. No later cut moves it."""
        for head in sorted(alphas_of):
            self.heads[head] = self._sweep((self.through or self.vectors).intervention(head, 1), alphas_of[head], guess)
        self._measure()
        if self.settings.min_effect is not None:
            self.threshold = self.settings.min_effect
            return
        while self.settings.race and self._add_questions(self._due_with_controls()):
            self._measure()
        self.threshold = chance_effect(np.nan_to_num(sweep.curve.effect) for sweep in self._counted_controls())

    def leaders(self) -> list[Site]:
        """The strongest of each kind, once no more questions or alphas are likely to change them."""
        self._measure()
        while self.settings.race and self._refine():
            self._measure()
        ranked = sorted(self.heads, key=lambda head: -np.nan_to_num(self.heads[head].curve.effect))
        best = [[head for head in ranked if self.kind(head) == kind] for kind in ("isv", "rsv")]
        return [head for of_kind in best for head in of_kind[: self.settings.n_selected]]

    def retest(self, heads: Sequence[Site], stage: Stage) -> "Race":
        """These heads on the test questions. A race stays within the ranges that it found here."""
        settings = self.settings
        stop_at_first = settings.stop_at_first or bool(settings.test_alphas)
        changes = {"min_effect": self.threshold, "extras": False, "n_selected": len(heads)}
        changed = settings.model_copy(update=changes | {"stop_at_first": stop_at_first})
        test = replace(self, split="test", stages=[stage], settings=changed, heads={}, controls={})
        usual = settings.test_alphas or settings.alphas

        def alphas(sweep: Sweep) -> list[float]:
            """The text check found where it breaks, and the scorer's own rule would not see that on test either."""
            return sweep.curve.grid.tolist() if settings.race else sweep.uncut(usual)

        test.start({head: alphas(self.heads[head]) for head in heads}, math.inf)
        test.leaders()
        return test

    def kind(self, head: Site) -> str:
        curve = self.heads[head].curve
        return curve.kind(self.settings.min_mono, self.threshold) if self._discriminative(head) else "neither"

    def cut(self, head: Site, alpha: float) -> None:
        for sweeps in (self.heads, self.controls):  # so that the two effects are over one range
            if head in sweeps:
                sweeps[head].cut_from(alpha)

    def _refine(self) -> bool:
        """More questions come first, since they narrow most doubts. False if there is nothing left to add."""
        threshold, outlooks = Range(self.threshold, self.threshold), self._outlooks()
        if self._add_questions(self._due(outlooks, threshold)):
            return True
        unsure = doubts(outlooks, self.settings.min_mono, threshold, self.settings.n_selected).unsure
        sweeps = [sweep for head, sweep in self.heads.items() if head in unsure and not sweep.whole]
        partial = [sweep for sweep in sweeps if may_hide(sweep.curve, self.settings.min_mono)]
        for sweep in partial:
            sweep.whole = True
        return bool(partial)

    def _due(self, outlooks: Mapping[Site, Outlook], threshold: Range) -> list[Sweep]:
        """Those in doubt, those that may be selected, and those that few questions gave no curve at all."""
        unsure, contenders = doubts(outlooks, self.settings.min_mono, threshold, self.settings.n_selected)
        return [s for head, s in self.heads.items() if head in unsure or head in contenders or not s.curve.measurable]

    def _due_with_controls(self) -> list[Sweep]:
        """Only the strongest controls bear on the threshold, and they matter only while some head's kind does."""
        outlooks = self._outlooks()
        effects = {sweep: self._outlook(sweep).effect for sweep in self._counted_controls()}
        threshold = Range(*(chance_effect(effect[end] for effect in effects.values()) for end in (0, 1)))
        matters = any(head.hangs_on(threshold, self.settings.min_mono) for head in outlooks.values())
        controls = [sweep for sweep, effect in effects.items() if matters and effect.high >= threshold.low]
        too_short = [sweep for sweep in self.controls.values() if sweep not in effects]
        return [*self._due(outlooks, threshold), *controls, *too_short]

    def _add_questions(self, due: Sequence[Sweep]) -> bool:
        """Those that are furthest behind go first: what they show may spare the others."""
        for stage, following in zip(self.stages, self.stages[1:], strict=False):
            if behind := [sweep for sweep in due if sweep.evaluator is stage.evaluator]:
                for sweep in behind:
                    sweep.move_to(following.evaluator, look_further=following is self.stages[-1])
                return True
        return False

    def _measure(self) -> None:
        """A control follows its head's range, which may move as the head gets more questions."""
        self._finish(self.heads, self.vectors.shape.noun)
        for head, sweep in self.heads.items():
            if sweep.cuts or not self.settings.has_controls:
                continue
            if not sweep.curve.measurable:
                self.controls.pop(head, None)
            elif head in self.controls:
                self.controls[head].keep_to(sweep.curve.grid.tolist())
            else:
                direction = random_direction(head, self.vectors.vector(head), self.settings.seed)
                added = replace(sweep.along, tensor=direction, operator=Add())  # to the same prompts and positions
                self.controls[head] = self._sweep(added, sweep.curve.grid.tolist())
        self._finish(self.controls, "random direction")

    def _finish(self, sweeps: Mapping[Site, Sweep], noun: str) -> None:
        """In layer order, so that each round runs the lower layers once."""
        for evaluator, _ in self.stages:
            if due := [s for _, s in sorted(sweeps.items()) if s.evaluator is evaluator and s.next_units()]:
                questions = f"{len(evaluator.task.rows)} {self.split} questions"
                measure(due, f"Steering {count(len(due), noun)} on {questions}", self.progress)

    def _sweep(self, along: Intervention, alphas: Sequence[float], guess: float = math.inf) -> Sweep:
        return Sweep(along, alphas, self.stages[0].evaluator, self.settings.stop_at_first, self.settings.race, guess)

    def _counted_controls(self) -> list[Sweep]:
        """A flat one counts, with an effect of 0."""
        return [sweep for sweep in self.controls.values() if len(sweep.curve.grid) >= MIN_ALPHAS]

    def _outlooks(self) -> dict[Site, Outlook]:
        return {head: self._outlook(sweep) for head, sweep in self.heads.items() if self._discriminative(head)}

    def _outlook(self, sweep: Sweep) -> Outlook:
        return outlook(sweep.curve, len(self.stages[-1].evaluator.task.rows), self.settings.seed)

    def _discriminative(self, head: Site) -> bool:
        return bool(self.vectors.auc[head] >= self.settings.min_auc)
