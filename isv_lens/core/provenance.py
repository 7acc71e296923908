"""Where a result came from. Every stored file and run folder carries this record."""

from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from isv_lens.core.errors import MismatchError
from isv_lens.core.sites import Kind


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("isv-lens", "transformer-lens", "transformers", "torch")}


class Record(BaseModel):
    """Frozen settings that are stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelInfo(Record):
    """A model. Only the fingerprint identifies it: a fine-tune reports its base's name."""

    name: str
    revision: str | None
    dtype: str
    fingerprint: str
    adapter: str | None = None
    quantize: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:8]})"


class Provenance(Record):
    """How a set of vectors was fitted."""

    model: ModelInfo
    concept: str
    data_hash: str
    setting: Literal["open-ended", "choice"]
    read: Literal["last", "mean"] | int
    template_args: dict[str, Any]
    seed: int
    min_auc: float  # the concept's threshold for a discriminative head
    downstream_auc: float  # and for a downstream one
    site: Kind = "head"
    direction: str = "mean"  # the estimator's name, or "given"
    versions: dict[str, str] = Field(default_factory=library_versions)

    def check_model(self, model: ModelInfo) -> None:
        if model.fingerprint != self.model.fingerprint:
            raise MismatchError(
                f"These vectors were fitted on {self.model}, but the weights or chat template of {model} "
                "differ. Fit vectors on this model, or ask for a transfer (transfer=True, --transfer)."
            )
