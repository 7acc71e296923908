"""A feature as a concept's steering vector, for the analyses that take vectors."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.features.result import SIDES, Features
from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.fit import describe_fit, fit_vectors
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.cache import digest
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.data import Concept
from isv_lens.models.adapter import Model, ModelAdapter


class Placed(NamedTuple):
    layer: int
    direction: Float[Tensor, " width"]

    def fit(self, model: Model, concept: Concept, **options: Any) -> Vectors:
        """A vector points towards its concept, so a feature of the negative side is turned round, by the train rows."""
        lm, how = ModelAdapter.of(model), [options[name] for name in ("read", "template_args", "seed")]
        source = describe_fit(lm, concept, options["setting"], "resid", "mean", *how)
        train = Activations.of(lm, concept.train, source, options["batch_tokens"])
        along = torch.empty(len(train.texts))
        for members, z in train.stream():
            along[members] = (z[:, self.layer].cpu() * self.direction).sum(1)
        sign = -1 if along[train.positive].mean() < along[~train.positive].mean() else 1
        options["direction"] = {self.layer: sign * self.direction}
        return fit_vectors(model, concept, **options)


@dataclass(frozen=True, eq=False)
class GivenFeature:
    features: Features
    number: int
    part: Any = None

    @classmethod
    def of(cls, given: Any) -> Self:
        """From DIR:N or DIR:N:PART, or from the same as a tuple, which may hold the features themselves."""
        if isinstance(given, str) and (match := re.fullmatch(r"(.+):(\d+)(?::(\w+))?", given)):
            given = match[1], int(match[2]), match[3]
        if not (isinstance(given, tuple) and len(given) in (2, 3) and hasattr(given[1], "__index__")):
            raise InputError(f"feature takes a features run and a number, as in runs/tuned:12; got {given!r:.80}.")
        features, number, *part = given
        if not isinstance(features, Features):
            path = Path(str(features)).expanduser()
            features = Features.load(path / Features.name if path.is_dir() else path)
        features.direction(number, *part)  # refuses one that does not exist
        return cls(features, int(number), *part)

    @property
    def digest(self) -> str:
        sides = [
            own[self.number] for own in (self.features.directions, self.features.other_directions) if own is not None
        ]
        return digest([self.features.settings.layer, sides, self.part])

    def on(self, lm: ModelAdapter) -> Placed:
        """In either of the models that the features came from."""
        features, infos = self.features, (self.features.model, self.features.other)
        sides = [side for side, info in zip(SIDES, infos, strict=True) if info and not info.differences(lm.info)]
        if not sides:
            names = " and ".join(str(info) for info in infos if info)
            raise MismatchError(f"These features are of {names}, and this model is {lm.info}.")
        part: Any = self.part or (None if features.mean_difference else sides[0])
        if not features.mean_difference and part not in sides:
            raise MismatchError(f"The {part}'s direction means nothing in {lm.info}, which has other coordinates.")
        if not (direction := features.direction(self.number, part)).any():
            raise InputError(f"Feature {self.number} has no {part} direction: it is zero.")
        return Placed(features.settings.layer, direction)
