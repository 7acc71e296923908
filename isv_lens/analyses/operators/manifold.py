"""Manifold steering (Wurgaft et al. 2026): a cubic spline through the mean activations of a concept's values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.interpolate import make_interp_spline

from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Intervention, Positions, Readout, Steering
from isv_lens.core.operators import Subspace
from isv_lens.core.provenance import Provenance
from isv_lens.core.result import Result
from isv_lens.core.sites import Kind, Shape, SiteLike
from isv_lens.data.values import Valued, as_number, coordinates_of, load_values
from isv_lens.engine import BatchRunner
from isv_lens.engine.contrasts import n_common
from isv_lens.hooks import Bundle
from isv_lens.hooks.factories import Mask
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs, Text, with_defaults

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Value = str | float  # a value's name, or a coordinate
_BETWEEN = 33  # mixtures of two neighbouring values' outputs, among which the nearest is sought


@dataclass(frozen=True, eq=False, repr=False)
class Manifold(Result):
    """What `fit_manifold` returns."""

    name, kind, title = "manifold", "a manifold", "A concept's curve"

    coordinates: dict[str, float]  # of the values, in order
    period: float | None  # of a cycle
    mean: Float[np.ndarray, " width"]
    basis: Float[np.ndarray, "width component"]
    centroids: Float[np.ndarray, "value component"]
    outputs: Float[np.ndarray, "value output"]  # the mean chance of each value after a value's texts, and of all else
    site: str
    grid: list[Any]  # the fields of a `Shape`
    provenance: Provenance

    def to(
        self, value: Value, alpha: float = 1.0, *, positions: Positions = "last", attention_mask: Mask = None
    ) -> Bundle:
        """Steer to a value, or to a coordinate between values. `alpha` is the share of the way that is gone."""
        self._refuse_ambiguous(value)
        return self._bundle(self.curve(self.coordinate(value)), alpha, positions, attention_mask)

    def path(
        self,
        start: Value,
        end: Value,
        steps: int = 9,
        *,
        straight: bool = False,
        positions: Positions = "last",
        attention_mask: Mask = None,
    ) -> list[Bundle]:
        """A bundle for each of `steps` points along the curve, or on the straight line in the same subspace."""
        self._refuse_ambiguous(start, end)
        return [self._bundle(p, 1.0, positions, attention_mask) for p in self.points(start, end, steps, straight)]

    def trace(
        self,
        model: Model,
        texts: Any,
        start: Value,
        end: Value,
        steps: int = 9,
        *,
        transfer: bool = False,
        batch_tokens: int | None = None,
    ) -> "Trace":
        """The outputs along the curve and along the straight line, on texts in any form that `fit_manifold` takes."""
        lm, rows, along = ModelAdapter.of(model), load_values(texts), self.between(start, end, steps)
        lm.check_owns(self.provenance, self._shape, transfer)
        paths = {name: self.path(start, end, steps, straight=name == "straight") for name in ("curve", "straight")}
        steerings = [bundle.interventions for path in paths.values() for bundle in path]
        outputs = _outputs(Chat(lm, self.provenance.template_args), rows, [*self.coordinates], steerings, batch_tokens)
        table = pd.DataFrame({"path": np.repeat([*paths], steps), "coordinate": np.tile(along, 2)})
        table["stray"] = self.stray(outputs).mean(1)
        table["top"] = [[*self.coordinates][i] for i in outputs.mean(1)[:, :-1].argmax(1)]
        chances = {f"p({name})": outputs[..., i].mean(1) for i, name in enumerate(self.coordinates)}
        return Trace(table.assign(**chances), self)

    @cached_property
    def curve(self) -> Any:
        """s(u), from coordinates to components."""
        knots, points = [*self.coordinates.values()], self.centroids
        if self.period is None:
            return make_interp_spline(knots, points, bc_type="natural")
        return make_interp_spline([*knots, knots[0] + self.period], [*points, points[0]], bc_type="periodic")

    def coordinate(self, value: Value) -> float:
        if isinstance(value, str):
            if value not in self.coordinates:
                raise InputError(f"There is no value {value!r}; there are {', '.join(self.coordinates):.200}.")
            return self.coordinates[value]
        low, *_, high = self.coordinates.values()
        if not (low <= value <= high or (self.period and np.isfinite(value))):
            raise InputError(f"The curve runs from {low:g} to {high:g}; got {value}.")
        return float(value)

    def between(self, start: Value, end: Value, steps: int) -> Float[np.ndarray, " step"]:
        """Evenly spaced coordinates. On a cycle they go forwards, and all the way round if the ends are the same."""
        first, last = self.coordinate(start), self.coordinate(end)
        if steps < 2:
            raise InputError(f"A path needs at least 2 steps; got {steps}.")
        return np.linspace(first, first + ((last - first) % self.period or self.period) if self.period else last, steps)

    def points(self, start: Value, end: Value, steps: int, straight: bool) -> Float[np.ndarray, "step component"]:
        points = self.curve(self.between(start, end, steps))
        return np.linspace(points[0], points[-1], steps) if straight else points

    def stray(self, outputs: Float[np.ndarray, "*text output"]) -> Float[np.ndarray, "*text"]:
        """The Hellinger distance to the nearest output of a value, or mixture of two neighbours' outputs."""
        ends = self.outputs if self.period is None else np.concatenate([self.outputs, self.outputs[:1]])
        usual = np.linspace(ends[:-1], ends[1:], _BETWEEN).reshape(-1, ends.shape[1])
        return np.sqrt(np.maximum(0, 1 - (np.sqrt(outputs) @ np.sqrt(usual).T).max(-1)))

    def to_frame(self) -> pd.DataFrame:
        """Each value, and the unsteered chance that its own texts go on with it."""
        columns = {"value": [*self.coordinates], "coordinate": [*self.coordinates.values()]}
        return pd.DataFrame(columns | {"chance": self.outputs.diagonal()})

    def plot(self) -> "Figure":
        """The curve, in the plane in which the values differ most."""
        from isv_lens.analyses.operators.plots import manifold_figure

        return manifold_figure(self)

    def figures(self) -> dict[str, "Figure"]:
        return {"manifold": self.plot()}

    @property
    def _shape(self) -> Shape:
        return Shape.from_json(self.grid)

    def _refuse_ambiguous(self, *values: Value) -> None:
        numbers = [value for value in values if not isinstance(value, str)]
        for name, place in self.coordinates.items() if numbers else ():
            if (number := as_number(name)) is not None and number != place:
                raise InputError(
                    f"{numbers[0]} could be a value or a coordinate, since the value {name!r} lies at {place:g}. "
                    "Give the value as a string, or fit without `order`."
                )

    def _bundle(self, point: Float[np.ndarray, " component"], alpha: float, positions: Positions, mask: Mask) -> Bundle:
        vector = torch.tensor(self.mean + self.basis @ point, dtype=torch.float32)
        item = Intervention(self._shape.head(self.site), vector, float(alpha), positions, self._operator)
        return Bundle([Steer(self.provenance, self._shape, mask, (item,))])

    @cached_property
    def _operator(self) -> Subspace:
        return Subspace(torch.tensor(np.ascontiguousarray(self.basis), dtype=torch.float32))

    def __repr__(self) -> str:
        values = f"{len(self.coordinates)} {'cyclic' if self.period else 'ordered'} values"
        return f"Manifold({self.provenance.concept}: {values} at {self.site}, in {self.basis.shape[1]} components)"


@dataclass(frozen=True, eq=False)
class Trace(Result):
    """What `Manifold.trace` returns: a row for each path and step, as means over the texts."""

    name, kind, title = "manifold-trace", "outputs along a manifold", "Outputs along the curve"

    table: pd.DataFrame
    manifold: Manifold

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def plot(self) -> "Figure":
        """Both paths, and each value's chance along them."""
        from isv_lens.analyses.operators.plots import manifold_figure

        return manifold_figure(self.manifold, self.table)

    def figures(self) -> dict[str, "Figure"]:
        return {"trace": self.plot()}


def fit_manifold(
    model: Model,
    texts: Any,
    where: SiteLike,
    *,
    cyclic: bool = False,
    order: Sequence[Any] | None = None,
    site: Kind = "resid",
    components: int = 64,
    template_args: TemplateArgs | None = None,
    batch_tokens: int | None = None,
) -> Manifold:
    """The curve through each value's mean activation at the last token of its texts.

    Args:
        texts: `"weekdays"`; or a file, a DataFrame or rows with a `value`, and a `text` or a `question`.
        where: a layer, or with `site="head"` a head.
        cyclic: the first value follows the last, by the mean step between values.
        order: of the values. By default numbers are sorted, and names come as the texts first have them.
        components: the most principal components of the subspace that steering replaces.
    """
    lm, rows = ModelAdapter.of(model), load_values(texts)
    shape, chat, coordinates = lm.grid(site), Chat(lm, template_args), coordinates_of(rows, order)
    place, span = shape.head(where), max(coordinates.values()) - min(coordinates.values())
    if len(coordinates) < 3 or components < 1:
        raise DataError(f"A curve needs at least 3 values and 1 component; got {len(coordinates)} and {components}.")
    (outputs,) = _outputs(chat, rows, [*coordinates], [()], batch_tokens)
    runner = BatchRunner(lm, [Text(_tokens(chat, row)) for row in rows], batch_tokens)
    z = runner.read(Readout((place,)))[0, :, 0, : shape.width(place)].double().numpy()
    shares = np.array([[row.value == name for row in rows] for name in coordinates], dtype=float)
    shares /= shares.sum(1, keepdims=True)
    mean, basis = principal_subspace(z, components)
    source = Provenance(
        model=lm.info,
        concept=Path(texts).stem if isinstance(texts, str | Path) else "the concept",
        data_hash=digest(rows),
        setting="open-ended",
        read="last",
        template_args=with_defaults(template_args),
        seed=0,
        min_auc=0,
        downstream_auc=0,
        site=site,
        direction="manifold",
    )
    period = span * len(coordinates) / (len(coordinates) - 1) if cyclic else None
    centroids = shares @ (z - mean) @ basis
    return Manifold(coordinates, period, mean, basis, centroids, shares @ outputs, str(place), list(shape), source)


def principal_subspace(
    z: Float[np.ndarray, "text width"], most: int
) -> tuple[Float[np.ndarray, " width"], Float[np.ndarray, "width component"]]:
    """The mean, and the leading components in which `z` varies by more than rounding."""
    _, sizes, directions = np.linalg.svd(z - z.mean(0), full_matrices=False)
    if not (varies := sizes > 1e-6 * np.linalg.norm(z)).any():
        raise DataError("The activation there is the same after every text, so there is no curve to fit.")
    return z.mean(0), directions[varies][:most].T


def _tokens(chat: Chat, row: Valued) -> tuple[int, ...]:
    return chat.encode(row.text).prompt if row.is_question else chat.raw(row.text)


def _outputs(
    chat: Chat, rows: Sequence[Valued], values: Sequence[str], steerings: Sequence[Steering], batch_tokens: int | None
) -> Float[np.ndarray, "steering text output"]:
    """The chance that each text goes on with each value, and last with anything else."""

    def continued(row: Valued, value: str) -> Text:
        if row.is_question:
            return chat.encode(row.text, value)
        start, whole = _tokens(chat, row), chat.raw(f"{row.text} {value}")
        if len(whole) > chat.lm.context:
            raise DataError(f"The text {row.text[:40]!r}... is longer than the model's context of {chat.lm.context}.")
        return Text(whole[: (n := n_common(start, whole))], whole[n:])

    texts = [continued(row, value) for row in rows for value in values]
    means = BatchRunner(chat.lm, texts, batch_tokens).predict(steerings).log_prob
    chances = np.exp(means * [len(text.answer) for text in texts]).reshape(len(steerings), len(rows), len(values))
    # A value that goes on from another, as 12 from 1, is counted in that one too, and has to come out of it.
    answers = [text.answer for text in texts[: len(values)]]
    begins = np.array([[b[: len(a)] == a for a in answers] for b in answers], dtype=float)
    chances = np.maximum(0, chances @ np.linalg.pinv(begins))
    return np.concatenate([chances, np.maximum(0, 1 - chances.sum(-1, keepdims=True))], axis=-1)
