"""Spoof scores for a set of heads."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isv_lens.analyses.operators.through import operator_note
from isv_lens.analyses.spoof.head_response import (
    BEHAVIOUR,
    CAVEATS,
    NEAR_ZERO,
    STABLE,
    Curves,
    HeadResponse,
    Method,
    sure_sign,
)
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import storage
from isv_lens.core.display import Column, Table, estimate, named, share, site_column
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.provenance import ModelInfo, Provenance, Record
from isv_lens.core.result import Result
from isv_lens.core.sites import SITES, Shape, Site, SiteLike, as_head, site_of
from isv_lens.core.theme import SMALL_ALPHA

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_NUMBERS = ("auc", "spoof", "ci_low", "ci_high", "stability", *NEAR_ZERO, *BEHAVIOUR)
_FACTS = ("head", "method", "n_left_out", "n_steered", "n_passes")
_TERMS = {
    "behaviour": "whether weak steering makes the model prefer the given answers with the concept, or those without",
    "uncertain": "the score's 95% interval includes 0, so its sign is not known",
    "undefined": "no later head detects the concept, so there is nothing to score",
}


class ScoreSettings(Record):
    """All that a score depends on, beside its head."""

    model: ModelInfo  # that was steered; it differs from the vectors' own only in a transfer
    vectors: str  # their digest
    method: Method
    alphas: tuple[float, ...]  # empty for the gradient, which is the limit of small alpha
    downstream_auc: float
    n_questions: int
    questions_hash: str
    seed: int
    operator: str = "add"


@dataclass(frozen=True, eq=False, repr=False)
class SpoofScores(Result):
    """What `spoof_scores` returns. `scores[12, 3]` is one head's response."""

    name, kind, title = "spoof", "spoof scores", "Spoof scores"
    about = (
        "A vector's spoof score says whether adding it makes later attention heads read more or less of the concept."
    )
    terms = _TERMS

    responses: tuple[HeadResponse, ...]
    shape: Shape
    settings: ScoreSettings
    provenance: Provenance

    def __len__(self) -> int:
        return len(self.responses)

    def __iter__(self) -> Iterator[HeadResponse]:
        return iter(self.responses)

    def __contains__(self, head: SiteLike) -> bool:
        return as_head(head, self.shape.kind) in self.heads

    def __getitem__(self, head: SiteLike) -> HeadResponse:
        if head not in self:
            raise InputError(f"{as_head(head, self.shape.kind).title} was not scored.")
        return self.responses[self.heads.index(as_head(head, self.shape.kind))]

    @property
    def heads(self) -> tuple[Site, ...]:
        return tuple(response.head for response in self.responses)

    def check_vectors(self, vectors: Vectors) -> None:
        """That these scores say what adding `vectors` does."""
        if vectors.digest != self.settings.vectors:
            raise MismatchError("These scores were measured with other vectors. Score the heads again with these.")
        if (operator := self.settings.operator) != "add":
            raise InputError(f"This needs the slopes of plain addition, and these spoof scores are of {operator}.")

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, the most inverted first."""
        rows = [
            {
                **r.head.columns,
                **{name: getattr(r, name) for name in ("auc", "spoof", "ci_low", "ci_high", "verdict", "agreement")},
                "n_downstream": len(r.downstream),
                "method": r.method,
                "stability": r.stability,
                "n_left_out": r.n_left_out,
                "n_passes": r.n_passes,
                **{name: getattr(r, name) for name in (*NEAR_ZERO, *BEHAVIOUR)},
                "n_steered": math.nan if r.n_steered is None else r.n_steered,
            }
            for r in self.responses
        ]
        return pd.DataFrame(rows).sort_values(["spoof", "layer", "head"], ignore_index=True)

    def plot(self, head: SiteLike | None = None) -> "Figure":
        """The layer by head map of spoof scores, or one head's response curves (Fig. 3)."""
        from isv_lens.analyses.spoof.plots import spoof_map

        return spoof_map(self.to_frame(), self.shape, self.provenance.concept) if head is None else self[head].plot()

    def figures(self) -> dict[str, "Figure"]:
        return {"spoof-map": self.plot()}

    def site_details(self, site: Site) -> dict[str, "Figure | str"]:
        if site not in self:
            return {}
        response = self[site]
        if response.curves:
            note = f"{response.agreement:.0%} of these {len(response.downstream)} later heads have the score's sign."
            if (counts := response.curves.n_questions).min() < self.settings.n_questions:
                counts = counts[response.curves.alphas != 0]
                span = " to ".join(map(str, dict.fromkeys((counts.min(), counts.max()))))
                note += f" Each point is estimated from {span} of the {self.settings.n_questions} questions."
            return {"response": response.plot(), "note": note}
        why = "This method gives no response curves." if response.downstream else "No later head detects the concept."
        return {"note": f"{response.summary}. {why}"}

    def tables(self) -> list[Table]:
        frame, by_gradient = self.to_frame(), self.settings.method == "gradient"
        rough = self.settings.method == "sign"
        near_zero = Column("near_zero", "near zero", "{near_zero:+.3f}", "the spoof score under very weak steering")
        behaviour = [
            Column(
                "behaviour",
                "behaviour",
                "{behaviour:+.3f}",
                "how fast the model's preference for answers with the concept grows with alpha",
            ),
            Column("behaviour_high", "its interval", "[{behaviour_low:+.3f}, {behaviour_high:+.3f}]"),
        ]
        columns = [
            site_column(self.shape.noun),
            Column("auc", "auc", "{auc:.3f}"),
            Column("spoof", "gradient" if by_gradient else "rough spoof" if rough else "spoof", "{spoof:+.3f}"),
            Column("ci_high", "95% interval", "[{ci_low:+.3f}, {ci_high:+.3f}]"),
            *[near_zero] * bool(frame["near_zero"].notna().any() and not by_gradient),
            Column("verdict", "verdict", meaning="the score's sign, or uncertain if its interval includes 0"),
            *behaviour * bool(frame["behaviour"].notna().any()),
            Column(
                "stability",
                "stability",
                "{stability:.2f}",
                "how often the sign survives fitting the vector again on resampled training rows",
            ),
        ]
        notes = ["undefined: no later head detects the concept."] * bool((frame["verdict"] == "undefined").any())
        notes += [f"{SMALL_ALPHA}, not the paper's slope over a range of alphas."] * by_gradient
        notes += [f"{CAVEATS['sign']}. The fast method settles it."] * rough
        if left_out := frame["n_left_out"].max():
            notes.append(f"Later heads that vary only by rounding were left out: at most {left_out} for a score.")
        return [Table(frame, columns, note="\n".join(notes), per_site=True)]

    def findings(self) -> list[list[str]]:
        frame = self.to_frame()
        return [sentences for part in (self._inversion, self._reversal) if (sentences := list(part(frame)))]

    def _inversion(self, frame: pd.DataFrame) -> Iterator[str]:
        inverted, verdicts = frame[frame["verdict"] == "inverted"], frame["verdict"].value_counts()
        if set(verdicts.index) == {"undefined"}:
            yield f"No {self.shape.noun} could be scored: no later head detects the concept."
            return
        yield f"{share(len(inverted), len(frame), self.shape.noun, 'is', 'are')} inverted{named(inverted, ': ')}."
        yield "Steering along an inverted vector makes later heads read less of the concept, not more."
        yield from operator_note(self.settings.operator) or _behaviour(inverted)
        for row in inverted.head(int(self.settings.method != "sign")).itertuples():  # rough sizes give no ranking
            yield (
                f"The most inverted is {site_of(row).title.lower()}, with AUC {row.auc:.2f} and a spoof score of "
                f"{estimate(row.spoof, row.ci_low, row.ci_high, '+.3g')} on {self.settings.n_questions} questions"
                + f", estimated by steering {row.n_steered:.0f} of them"
                * (0 < row.n_steered < self.settings.n_questions)
                + "."
            )
        if len(unstable := inverted[inverted["stability"] < STABLE]):
            yield (
                f"The sign is in doubt for {named(unstable)}: with the vector fitted again on resampled training "
                f"rows, it came back under {STABLE:.0%} of the time."
            )
        others = ("regular", "reverses", "uncertain", "undefined")
        if rest := [f"{verdicts[name]} {name.replace('reverses', 'reversing')}" for name in others if name in verdicts]:
            yield f"{'The rest' if len(inverted) else 'Verdicts'}: {', '.join(rest)}."
        if self.settings.method == "gradient":
            yield "These are gradient scores: the small-alpha limit, which can differ in sign from the paper's slope."
        if self.settings.method == "sign":
            yield f"Only the signs are settled: each {self.shape.noun} was steered on just enough questions for that."

    def _reversal(self, frame: pd.DataFrame) -> Iterator[str]:
        if not len(rows := frame[frame["verdict"] == "reverses"]):
            return
        yield f"{share(len(rows), len(frame), self.shape.noun, 'reverses', 'reverse')}: {named(rows)}."
        yield (
            "Weak steering moves later heads one way and strong steering the other, so neither inverted nor regular "
            "holds at every strength."
        )
        about = "roughly " * (self.settings.method == "sign")
        for row in rows.loc[[rows["spoof"].abs().idxmax()]].itertuples():
            yield (
                f"{site_of(row).title} scores {row.near_zero:+.3g} near alpha 0, but {about}{row.spoof:+.3g} "
                f"over alphas {self.settings.alphas[0]:g} to {self.settings.alphas[-1]:g}."
            )

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        heads: list[dict[str, Any]] = []
        arrays: dict[str, np.ndarray] = {}
        for r in self.responses:
            numbers = {name: None if math.isnan(value := getattr(r, name)) else value for name in _NUMBERS}
            heads.append({name: getattr(r, name) for name in _FACTS} | numbers)
            arrays[f"{r.head}/downstream"] = np.array(r.downstream, dtype=np.int32).reshape(-1, 2)
            arrays |= {f"{r.head}/{name}": array for name, array in (asdict(r.curves) if r.curves else {}).items()}
        record = {"settings": self.settings.model_dump(), "provenance": self.provenance.model_dump()}
        return record | {"shape": self.shape, "heads": heads}, arrays

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> "SpoofScores":
        settings, provenance = ScoreSettings(**record["settings"]), Provenance(**record["provenance"])
        shape, responses = Shape.from_json(record["shape"]), []
        for item in record["heads"]:
            head = SITES[shape.kind](*item.pop("head"))
            item |= {name: math.nan for name in _NUMBERS if item.get(name) is None}
            curves = {f.name: arrays[key] for f in fields(Curves) if (key := f"{head}/{f.name}") in arrays}
            if curves:  # the first release steered on every question, and stored no counts
                curves.setdefault("n_questions", np.full(len(curves["alphas"]), settings.n_questions))
                item.setdefault("n_passes", int(np.count_nonzero(curves["alphas"])))
            item |= {"downstream": arrays[f"{head}/downstream"].tolist(), "curves": curves or None}
            responses.append(HeadResponse.from_plain(head, item))
        return cls(tuple(responses), shape, settings, provenance)

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {verdict}" for verdict, n in self.to_frame().verdict.value_counts().items())
        method = CAVEATS.get(self.settings.method, self.settings.method)
        return f"SpoofScores({self.provenance.concept}, {method}, {self.settings.n_questions} questions: {counts})"


def _behaviour(inverted: pd.DataFrame) -> Iterator[str]:
    if inverted["behaviour"].notna().any():
        signs = np.array([sure_sign(row.behaviour_low, row.behaviour_high) for row in inverted.itertuples()])
        for sign, sentence in (
            (-1, "Behaviour confirms {}: weak steering favours the answers without the concept."),
            (1, "Behaviour contradicts {}: weak steering favours the answers with the concept."),
            (0, "Behaviour does not confirm {}: its interval includes 0."),
        ):
            if (signs == sign).any():
                yield sentence.format(named(inverted[signs == sign]))
    elif len(inverted):
        yield "Behaviour was not measured: that takes questions with a positive and a negative answer."
