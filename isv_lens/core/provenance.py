"""Where a result came from. Every stored file and run folder carries this record."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import PureWindowsPath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from isv_lens.core.errors import MismatchError
from isv_lens.core.sites import Kind
from isv_lens.core.storage import checksum

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PATH_START = r"(?:file://|~[\w.-]*|[A-Za-z]:|\\|(?:[\w.-]+[/\\])*\.\.)?[/\\]"
_URL_OR_PATH = re.compile(
    rf"""(?P<url>\b(?!file:)[a-z][\w+.-]+://\S+)
    | (?<=['"`]) {_PATH_START} \w[^'"`\n]* (?=['"`])  # in quotes, where it may hold spaces
    | (?<![^\s=,;:'"`(\[{{]) (?:[A-Za-z]:|\\)\\  # on Windows, a folder's name often does
      (?:\.\.?\\|[^\n\\/:=,"]*(?<![ .])\\)* [^\s,;'"`]*
    | (?<![^\s=,;:'"`(\[{{]) (?!\\) {_PATH_START} [^\s,;:'"`]+""",
    re.VERBOSE,
)
_HOME = re.compile(r"(.*[/\\](home|Users)[/\\]+[^/\\]+|/root)[/\\.]*")


def without_paths(text: str) -> str:
    """`text` with each path that leads out of the working folder cut to its last name. URLs and hub ids stay."""
    return _URL_OR_PATH.sub(lambda match: match["url"] or _last_name(match[0]), text)


def name_to_share(name: str) -> str:
    """One name or path. It is quoted first, since it may hold spaces."""
    return without_paths(f'"{name}"')[1:-1]


def without_paths_in_command(words: Sequence[str]) -> str:
    """A command line to share."""
    parts = (re.split(r"([=,])", word) for word in words)
    return shlex.join("".join(map(name_to_share, word)) for word in parts)


def _last_name(path: str) -> str:
    """A home folder's is the user's name."""
    is_home = _HOME.fullmatch(path) or path.rstrip("/\\.") == os.path.expanduser("~")  # noqa: PTH111 (never raises)
    return "~" if is_home else PureWindowsPath(path).name or "."  # that class knows both separators


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("isv-lens", "transformer-lens", "transformers", "torch")}


def digest(value: Any) -> str:
    """Of JSON data. Stored identities hold these, so unlike a cache's key it must never change."""
    return checksum(value, {})[:16]


class Record(BaseModel):
    """Frozen settings that are stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Identity(Record):
    """All that decides a model's output, as digests. The same in fp32 and bf16, and on any device."""

    weights: str
    config: dict[str, str]  # by setting; a nested one is named as in `rope_parameters.factor`
    tokenizer: str
    template: str
    end_tokens: tuple[int, ...]
    hooks: tuple[str, ...]  # the modules that the user has hooked
    libraries: str  # their versions, which decide what settings a config has and how the internals are laid out
    internals: dict[str, str]  # what those libraries build from the files, by its name in a message

    def differences(self, other: "Identity") -> list[str]:
        """Between library versions, only what both spell alike is compared. Hooks leave a model the same model."""
        comparable = self.libraries == other.libraries
        settings = self.config.keys() | other.config if comparable else self.config.keys() & other.config
        changed = {name.partition(".")[0] for name in settings if self.config.get(name) != other.config.get(name)}
        parts = {
            "the weights": self.weights != other.weights,
            **{f"the config's {name}": True for name in sorted(changed)},
            "the tokenizer": self.tokenizer != other.tokenizer,
            "the chat template": self.template != other.template,
            "the end tokens": self.end_tokens != other.end_tokens,
        }
        named = [part for part, differs in parts.items() if differs]
        if named or not comparable:  # the internals follow from the parts above, so they would only repeat them
            return named
        return [name for name, value in self.internals.items() if value != other.internals.get(name, value)]


class ModelInfo(Record):
    """A model. Its name does not identify it: a fine-tune reports its base's name."""

    name: str  # a hub id, or a folder's last name
    revision: str | None
    dtype: str
    fingerprint: str  # of the weights in any order and the chat template; all that format 1 stored
    adapter: str | None = None
    quantize: str | None = None
    identity: Identity | None = None
    _folders: dict[str, str] = {}  # the paths that `name` and `adapter` were given as, which are never written out

    @model_validator(mode="wrap")
    @classmethod
    def _hide_folders(cls, fields: Any, build: Callable[[Any], "ModelInfo"]) -> "ModelInfo":
        """Records are shared, and a path tells who made them. Format 1 stored paths as they were typed."""
        if not isinstance(fields, dict):
            return build(fields)
        folders = {}
        for key in ("name", "adapter"):
            if not isinstance(source := fields.get(key), str):
                continue
            may_be_relative = not fields.get("identity") and not (key == "name" and fields.get("revision"))
            is_path = re.search(r"[/\\]", source) and not HUB_ID.fullmatch(source)
            if is_path or (may_be_relative and os.path.isdir(source)):  # noqa: PTH112 (never raises)
                folders[key] = source
        info = build(fields | {key: _last_name(folder) for key, folder in folders.items()})
        info._folders = folders
        return info

    def __eq__(self, other: object) -> bool:
        """Whatever folders they came from."""
        return isinstance(other, ModelInfo) and dict(self) == dict(other)

    def differences(self, other: "ModelInfo") -> list[str]:
        """What makes `other` another model, in plain phrases. Hooks, dtype, device and name do not."""
        if self.identity and other.identity:
            return self.identity.differences(other.identity)
        return [] if self.fingerprint == other.fingerprint else ["the weights or the chat template"]

    @property
    def short_id(self) -> str:
        """Tells models apart for a reader."""
        if self.identity is None:
            return self.fingerprint[:8]
        return digest(self.identity.model_dump(exclude={"hooks", "libraries"}))[:8]

    def __str__(self) -> str:
        return f"{self.name} ({self.short_id})"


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
        if differences := self.model.differences(model):
            raise MismatchError(
                f"These vectors were fitted on {self.model}, and {model} differs in {', '.join(differences)}. "
                "Fit vectors on this model, or ask for a transfer (transfer=True, --transfer)."
            )
