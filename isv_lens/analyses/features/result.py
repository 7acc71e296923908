"""The features of one layer, in one model or two."""

import json
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from pydantic import Field, field_validator
from torch import Tensor

from isv_lens.analyses.diff.result import short_names
from isv_lens.analyses.features import saelens
from isv_lens.analyses.features.config import Method
from isv_lens.analyses.features.dictionary import Dictionary
from isv_lens.analyses.features.training import Schedule
from isv_lens.core import storage
from isv_lens.core.display import Column, Excerpts, Table, estimate
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.provenance import ModelInfo, Record, library_versions, without_paths
from isv_lens.core.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

SIDES = ("model", "other")
MIN_VARIANCE, MIN_RECOVERED = 0.5, 0.7
_FEW_TOKENS = 10_000_000
_TERMS = {
    "feature": "one direction in a layer's activations that is active on only some tokens, learnt without labels",
    "confirmed": "patched into the model on held-out text, the feature does more than 19 random directions of its size",
    "mean difference": "the second model's activations minus the first's, averaged over all tokens",
    "promotes": "makes these tokens more likely, if the direction is read straight off as the model's output",
    "loss recovered": "how much of its skill at predicting text the model keeps on the rebuilt activations",
}

Example = list[tuple[str, float]]  # tokens, each with its activation as a share of the feature's largest
Part = Literal["model", "other", "change"]


def fits(fit: pd.DataFrame) -> bool:
    """Whether conclusions may be drawn. A loss that could not be measured, since nothing changes it, does not count."""
    return bool((fit["variance_explained"] >= MIN_VARIANCE).all() and not (fit["loss_recovered"] < MIN_RECOVERED).any())


def listed(tokens: Iterable[str]) -> str:
    """In quotes, so that spaces and line breaks show."""
    return " ".join(json.dumps(token, ensure_ascii=False) for token in tokens)


class FeatureSettings(Record):
    """All that the features depend on, beside the models."""

    method: Method
    n_models: int
    layer: int
    size: int
    tokens: int
    schedule: Schedule | None  # unless the SAE was given
    sae_hash: str | None
    texts_hash: str | None  # unless the models wrote the texts
    checkpoints: tuple[str, ...]
    context: int
    top: int
    template_args: dict[str, Any]
    seed: int
    versions: dict[str, str] = Field(default_factory=library_versions)

    @field_validator("checkpoints")
    @classmethod
    def _without_paths(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(without_paths, names))


class MeanDifference(Record):
    """The mean of h_other - h_model on held-out text, and what adding it to the first model does."""

    vector: list[float]
    promotes: list[str]
    suppresses: list[str]
    test: dict[str, float]  # as a feature's columns

    def sentences(self) -> Iterator[str]:
        if not self.promotes:
            yield "The mean difference is zero."
            return
        yield f"The mean difference promotes {listed(self.promotes)}."
        yield f"It suppresses {listed(self.suppresses)}."
        if "effect" in (test := self.test):
            effect = estimate(test["effect"], test["effect_low"], test["effect_high"], ".3f")
            yield (
                f"The models' predictions differ by {test['gap']:.3f} nats a token. Adding it to the first closes "
                f"{effect} of that, and the best random direction closes {test['random']:.3f}."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Features(Result):
    """What `features` returns."""

    name, kind, title = "features", "features", "Features"
    about = (
        "A sparse dictionary splits a layer's activations into features. Below the tables are the texts on which the "
        "leading ones fire most. A darker token is a stronger firing."
    )
    terms = _TERMS

    model: ModelInfo
    other: ModelInfo | None
    table: pd.DataFrame
    fit: pd.DataFrame  # a row for each model that the dictionary rebuilds
    n_held_out: int
    mean_difference: MeanDifference | None  # only where a direction means the same in both models
    examples: dict[int, list[Example]]  # of the leading features
    directions: np.ndarray  # [feature, width]: what each adds to the first model, on average where it fires
    other_directions: np.ndarray | None
    dictionaries: dict[str, Dictionary]
    settings: FeatureSettings

    @property
    def fits(self) -> bool:
        """Whether the dictionary is good enough to draw conclusions from."""
        return fits(self.fit)

    def to_frame(self) -> pd.DataFrame:
        """A row for each feature, the leading ones first."""
        return self.table.copy()

    def direction(self, feature: int, part: Part | None = None) -> Float[Tensor, " width"]:
        """A feature as a direction in the residual stream, as long as it is where it fires.

        Args:
            part: what it adds to the `"model"` or to the `"other"`, or the `"change"` from the first to the second.
                By default the first; or the second, if that is longer and means the same in both models.
        """
        if not 0 <= (feature := operator.index(feature)) < len(self.table):
            raise InputError(f"There are features 0 to {len(self.table) - 1}; got {feature}.")
        own = [torch.tensor(side[feature]) for side in (self.directions, self.other_directions) if side is not None]
        parts = dict(zip(SIDES, own, strict=False))
        if self.mean_difference:
            parts["change"] = own[1] - own[0]
        part = part or ("other" if "change" in parts and own[1].norm() > own[0].norm() else "model")
        check_option("part", part, Part)
        if part not in parts:
            raise InputError(f"These features have no {part!r}: that needs two models with the same coordinates.")
        if not any(direction.any() for direction in own):
            raise InputError(f"Feature {feature} never fires on the held-out text, so it has no length.")
        return parts[part]

    def save_sae(self, folder: storage.PathLike, side: Literal["model", "other"] = "model") -> Path:
        """Write an SAE that was trained here, so that `sae_lens.SAE.load_from_disk` reads it."""
        info = self.model if side == "model" else self.other
        if side not in SIDES or side not in self.dictionaries or info is None:
            raise InputError(f"These features hold no SAE of the {side}, and SAELens has no form for the others.")
        return saelens.save(self.dictionaries[side], folder, info.name, self.settings.layer)

    def plot(self) -> "Figure":
        """How often each feature fires, against whose it is."""
        from isv_lens.analyses.features import plots

        return plots.features_figure(self.table, self._names, self.settings.layer, self.fits)

    def csv_files(self) -> dict[str, pd.DataFrame]:
        return {"features": self.to_frame(), "features-fit": self.fit.copy()}

    def figures(self) -> dict[str, "Figure"]:
        return {"features": self.plot()}

    def tables(self) -> list[Table]:
        shares = [
            Column(c, c.replace("_", " "), f"{{{c}:.1%}}") for c in ("variance_explained", "loss_recovered", "dead")
        ]
        names = dict(zip(SIDES, self._names, strict=False))
        fit = [
            Column("side", "in", lambda row: names.get(row.side, row.side)),
            *shares,
            Column("active", "active", "{active:.1f}"),
        ]
        note = f"On {self.n_held_out:,} held-out tokens. dead: features that never fire. active: features on a token."
        tables = [Table(self.fit, fit, "How well the dictionary rebuilds the layer", note)]
        if len(leading := self.table[self.table["feature"].isin(list(self.examples))]):
            tokens = "change_promotes" if self.mean_difference else "promotes"
            columns = [
                Column("feature", "feature"),
                Column("kind", "kind", self._kind),
                Column("frequency", "frequency", "{frequency:.2%}"),
                Column("share", "share", "{share:.2%}"),
                *(Column(name, name, f"{{{name}:+.3f}}") for name in ("effect", "random")),
                Column("confirmed", "confirmed", _confirmed),
                Column(tokens, tokens.replace("_", " "), lambda row: _first_tokens(getattr(row, tokens))),
            ]
            of = "the difference between the models" if self.mean_difference else "its model's variance"
            note = (
                f"frequency: the tokens on which it fires. share: its part of {of}.\n"
                "effect: what patching it does, in nats a token. random: the same for the best random direction."
            )
            tables.append(Table(leading, columns, "Leading features", note, excerpts=self._excerpts(leading)))
        return tables

    def findings(self) -> list[Iterator[str]]:
        mean = [self.mean_difference.sentences()] if self.mean_difference else []
        return [self._verdict(), *mean]

    def _verdict(self) -> Iterator[str]:
        settings, table = self.settings, self.table
        where = f"layer {settings.layer} of {' and '.join(self._names)}"
        if not self.fits:
            yield f"The dictionary fits {where} too badly to draw conclusions from."
            for name, least in (("variance_explained", MIN_VARIANCE), ("loss_recovered", MIN_RECOVERED)):
                if (worst := self.fit[name].min()) < least:
                    yield f"The {name.replace('_', ' ')} is {worst:.1%}, and {least:.0%} is needed."
            yield "Give it more --tokens, or a larger --size and --k." if settings.schedule else "Is it this model's?"
            return
        confirmed, n_tested = table[table["confirmed"]], table["effect"].notna().sum()
        yield f"Confirmed: {len(confirmed)} of the {n_tested} tested features in {where}."
        if settings.method == "transcoder":
            yield "All its figures are of the difference that this layer's two MLPs make, and not of the whole models."
        if self.other:
            kinds, sure = table["kind"].value_counts(), confirmed["kind"].value_counts()
            if settings.method in ("diff-sae", "transcoder"):
                yield "This method cannot tell whether a feature is in one model alone."
            else:
                for side, name in zip(SIDES, self._names, strict=True):
                    yield f"In {name} alone: {kinds.get(side, 0):,}, with {sure.get(side, 0)} confirmed."
            yield f"Shared: {kinds.get('shared', 0):,}. Unclear or too rare to judge: {kinds.get('unclear', 0):,}."
        if settings.schedule and settings.tokens < _FEW_TOKENS:
            yield f"On {settings.tokens:,} tokens only common features are learnt, and another --seed may give others."

    def _kind(self, row: Any) -> str:
        return f"only in {self._names[SIDES.index(row.kind)]}" if self.other and row.kind in SIDES else row.kind

    def _excerpts(self, leading: pd.DataFrame) -> list[Excerpts]:
        def of(row: Any) -> Excerpts:
            notes = [f"It promotes {row.promotes}." * bool(row.promotes)]
            if getattr(row, "change_promotes", "") not in ("", row.promotes):
                notes.append(f"Its change promotes {row.change_promotes}.")
            title = f"Feature {row.feature}: {self._kind(row)}{', confirmed' * row.confirmed}"
            return Excerpts(title, " ".join(notes), self.examples[row.feature])

        return list(map(of, leading.itertuples()))

    @property
    def _names(self) -> tuple[str, ...]:
        return short_names(self.model, self.other) if self.other else (Path(self.model.name).name,)

    def __repr__(self) -> str:
        state = f"{self.table['confirmed'].sum()} confirmed" if self.fits else "a bad fit"
        models, settings = " against ".join(self._names), self.settings
        return f"Features({models}, layer {settings.layer}, {settings.method}: {settings.size:,} features, {state})"


def _confirmed(row: Any) -> str:
    return "yes" if row.confirmed else "not tested" if np.isnan(row.effect) else "no"


def _first_tokens(tokens: str) -> str:
    """As many as a table has room for."""
    return " ".join(re.findall(r'"(?:[^"\\]|\\.)*"', tokens)[:4])
