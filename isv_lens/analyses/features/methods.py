"""The methods. Each says what the one trainer is given, and how its dictionaries split the two models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.features import basis
from isv_lens.analyses.features.checkpoints import Checkpoint
from isv_lens.analyses.features.dictionary import Dictionary, Rows
from isv_lens.analyses.features.passages import Passage
from isv_lens.analyses.features.passes import ordinary
from isv_lens.analyses.features.training import Training
from isv_lens.core.errors import ModelError
from isv_lens.engine.guards import running
from isv_lens.models.adapter import ModelAdapter

if TYPE_CHECKING:
    from isv_lens.analyses.features.study import Study

_TUNING = 0.25  # of the learning rate, for a dictionary that goes on from another. More would turn every decoder

Read = Callable[[Sequence[Passage]], Rows]


class Trained(NamedTuple):
    basis: basis.Basis
    dictionaries: dict[str, Dictionary]  # an SAE goes by the model that it is for


@dataclass(frozen=True, eq=False)
class Methods:
    study: "Study"
    aligned: bool

    def crosscoder(self) -> Trained:
        widths = tuple(model.width for model in self.study.plan.models)
        dictionary = self._train("crosscoder", self._both(lambda some: torch.cat(list(some), 1)), widths)
        return Trained(basis.joint(dictionary.to(self.study.device)), {"crosscoder": dictionary})

    def sae(self) -> Trained:
        """The mean difference is taken off the other model, or every feature would seem to have changed."""
        means = [h.mean(0).to(self.study.device) for h in self.study.held_out.activations]
        n, shifts = len(means), [mean - means[0] for mean in means]
        if foreign := self.study.plan.sae:
            return Trained(basis.separate(*[foreign] * n, shifts=shifts), {})
        dictionary = self._train("SAE", self._one(self.study.lms[0]))
        return Trained(basis.separate(*[dictionary.to(self.study.device)] * n, shifts=shifts), {"model": dictionary})

    def diff_sae(self) -> Trained:
        return self._of_difference("difference")

    def transcoder(self) -> Trained:
        """An adapter: what must be added to the first model's MLP, as a function of its input, to get the other's."""
        return self._of_difference("transcoder")

    def stagewise(self) -> Trained:
        """A feature of the fine-tune needs the new model and the new data, so it turns when the second is added."""
        old, new = map(self._one, self.study.lms)
        first = self._train("old model, old data", old, part=0)
        by_data = self._train("old model, new data", old, part=1, after=first)
        by_model = self._train("new model, old data", new, part=0, after=first)
        last = self._train("then the new model", new, part=1, after=by_data)
        also_last = self._train("then the new data", new, part=1, after=by_model)
        # Decoders drift in any further training, so each turn is set against that of the same change made first.
        turns = {
            "turn_model": _cosines(first, by_model) - _cosines(by_data, last),
            "turn_data": _cosines(first, by_data) - _cosines(by_model, also_last),
        }
        return self._ends(first, last, turn=np.minimum(*turns.values()), **turns)

    def tracking(self) -> Trained:
        """Each model's SAE starts from the one before, so that a feature keeps its number."""
        study = self.study
        cosines: dict[str, Any] = {}
        last = first = self._train("SAE", self._one(study.lms[0]))
        for i, checkpoint in enumerate([*study.plan.checkpoints, None], 1):
            last = self._follow(f"checkpoint {i}", checkpoint, last)
            cosines[f"cosine_{i}"] = _cosines(first, last)
        return self._ends(first, last, **cosines)

    def _follow(self, name: str, checkpoint: Candidate | None, after: Dictionary) -> Dictionary:
        """A checkpoint on the way is in memory only for this call."""
        lm = ModelAdapter.of(checkpoint.load()) if checkpoint else self.study.lms[1]
        return self._train(name, self._one(lm), after=after, model=lm.cache_key)

    def _ends(self, first: Dictionary, last: Dictionary, **columns: Any) -> Trained:
        coders = (dictionary.to(self.study.device) for dictionary in (first, last))
        return Trained(basis.separate(*coders, **columns), {"model": first, "other": last})

    def _of_difference(self, name: str) -> Trained:
        dictionary = self._train(name, self._both(basis.difference_rows))
        return Trained(basis.added(dictionary.to(self.study.device)), {name: dictionary})

    def _both(self, join: Callable[[basis.Activations], Rows]) -> Read:
        return lambda passages: join(activations := self.study.read(passages))[ordinary(activations)]

    def _one(self, lm: ModelAdapter) -> Read:
        def read(passages: Sequence[Passage]) -> Rows:
            (h,) = self.study.passes(lm, passages, int(lm is not self.study.lms[0])).read(["resid"])
            return h[ordinary([h])]

        return read

    def _train(
        self,
        name: str,
        read: Read,
        widths: tuple[int, ...] = (),
        part: int | None = None,
        after: Dictionary | None = None,
        model: str = "",
    ) -> Dictionary:
        study, settings = self.study, self.study.plan.settings
        schedule, widths = settings.schedule, widths or (study.plan.models[0].width,)
        assert schedule
        if after:
            schedule = replace(schedule, learning_rate=schedule.learning_rate * _TUNING)

        def start(rows: Rows) -> Dictionary:
            if after:  # with the new mean, which no feature should have to carry
                return replace(after, centre=rows.mean(0))
            return Dictionary.start(rows, widths, settings.size, schedule.k, schedule.seed, tied=self.aligned)

        def chunks(first: int) -> Iterator[Rows]:
            return (read(some) if some else torch.empty(0, 0) for some in study.texts.chunks(first, part))

        cache = study.on_texts.within(training=(name, model, schedule, settings.size), after=after)
        training = Training(schedule, Checkpoint(cache, study.folder), study.device, study.plan.progress)
        try:
            with running():
                return training.run(chunks, start, f"Training ({name})")
        except MemoryError:
            advice = "Give a smaller --size or --buffer, or load the models smaller (--dtype bfloat16, --quantize 8bit)"
            raise ModelError(f"There is no memory left to train {settings.size:,} features. {advice}.") from None


def _cosines(first: Dictionary, second: Dictionary) -> np.ndarray:
    return F.cosine_similarity(first.decoder, second.decoder).numpy()
