"""The options that commands share, each declared once as a field of a dataclass."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from isv_lens.cli.concept_options import (
    ColumnsOption,
    ConceptOption,
    SeedOption,
    TestOption,
    TrainOption,
    ValidationOption,
)
from isv_lens.core.errors import InputError
from isv_lens.core.sites import Kind
from isv_lens.data import Setting

if TYPE_CHECKING:
    from isv_lens.core.provenance import ModelInfo

DEFAULT_MODEL = "smollm2-135m"


def panel_option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


_model, _heads = functools.partial(panel_option, "Model"), functools.partial(panel_option, "Heads")
_concept = functools.partial(panel_option, "Concept")
FiguresOption = Annotated[
    Literal["png", "svg", "pdf", "html"] | None, typer.Option(help="Also write each figure as a file, in figures/.")
]


@dataclass(frozen=True)
class ModelOptions:
    given_model: Annotated[
        str | None,
        _model(
            "gemma-3-12b, qwen-2.5-14b, olmo-3-7b, smollm2-135m, -360m or -1.7b; a hub id; or a folder.",
            "--model",
            show_default=DEFAULT_MODEL,
        ),
    ] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None
    adapter: Annotated[str | None, _model("A PEFT adapter's folder or hub id, merged on load.")] = None
    device: Annotated[str | None, _model("cpu, cuda, cuda:1, mps, or auto for all GPUs.", show_default="a GPU")] = None
    dtype: Annotated[str | None, _model("float32, bfloat16 or float16.", show_default="bfloat16 on a GPU")] = None
    quantize: Annotated[Literal["8bit", "4bit"] | None, _model("Quantise the weights on load.")] = None
    template_arg: Annotated[
        list[str] | None, _model("For the chat template, as in enable_thinking=true.", metavar="NAME=VALUE")
    ] = None
    transfer: Annotated[bool, _model("Accept vectors that were fitted on another model.", "--transfer")] = False
    batch_tokens: Annotated[int | None, _model("The most tokens in one pass.", min=1, show_default="by device")] = None

    @property
    def model(self) -> str:
        return DEFAULT_MODEL if self.given_model is None else self.given_model

    def defaulting_to(self, own: "ModelInfo") -> "ModelOptions":
        """With no --model, the model that a stored result came from."""
        if self.given_model is not None:
            return self
        unset = {name: getattr(own, name) for name in ("revision", "adapter", "quantize") if not getattr(self, name)}
        return dataclasses.replace(self, given_model=own.name, **unset)

    @property
    def short_name(self) -> str:
        """For a run's folder."""
        return "+".join(Path(name).resolve().name for name in (self.model, self.adapter) if name).lower()

    @property
    def template_args(self) -> dict[str, Any]:
        arguments = {}
        for item in self.template_arg or ():
            name, equals, value = item.partition("=")
            if not equals:
                raise InputError(f"--template-arg takes NAME=VALUE; got {item!r}.")
            try:
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except ValueError:
                arguments[name] = value
        return arguments


@dataclass(frozen=True)
class RunOptions:
    concept: ConceptOption = None
    train: TrainOption = None
    validation: ValidationOption = None
    test: TestOption = None
    columns: ColumnsOption = None
    given_setting: Annotated[
        Setting | None,
        _concept("Read each answer's text, or show both and read the letter.", "--setting", show_default="open-ended"),
    ] = None
    given_read: Annotated[
        str, _concept("Read an answer's last token, the mean of all, or a negative index from the end.", "--read")
    ] = "last"
    site: Annotated[Kind, _heads("What is steered: heads, MLP outputs or the residual stream.")] = "head"
    direction: Annotated[Literal["mean", "logistic", "pca", "random"], _heads("How each vector is found.")] = "mean"
    vectors: Annotated[Path | None, _concept("Use these saved vectors instead of fitting.")] = None
    max_questions: Annotated[
        int | None,
        _concept("Steer on this many validation questions.", min=1, show_default="all on a GPU, 64 on a CPU"),
    ] = None
    heads: Annotated[
        str | None, _heads("As layer.head, counting from 0; for other sites, layers.", metavar="12.3,14.0")
    ] = None
    top_k: Annotated[
        int | None, _heads("The most discriminative heads.", min=1, show_default="128 on a GPU, 16 on a CPU")
    ] = None
    min_auc: Annotated[
        float | None, _heads("The AUC of a discriminative head.", min=0, max=1, show_default="usually 0.85")
    ] = None
    downstream_auc: Annotated[
        float | None, _heads("The same, for downstream heads.", min=0, max=1, show_default="--min-auc")
    ] = None
    seed: SeedOption = 0
    out: Annotated[
        Path | None, typer.Option(help="The run's folder.", show_default="runs/<model>/<concept>/<setting>")
    ] = None
    figures: FiguresOption = None

    @property
    def setting(self) -> Setting:
        return self.given_setting or "open-ended"

    @property
    def read(self) -> Any:
        if not re.fullmatch(r"last|mean|-[1-9][0-9]{0,5}", self.given_read):
            raise InputError(f"--read takes last, mean or a negative index; got {self.given_read!r}.")
        return self.given_read if self.given_read.isalpha() else int(self.given_read)


@dataclass(frozen=True)
class WorkerOptions:
    workers: Annotated[
        int | None,
        panel_option(
            "Workers", "Share the work among this many, with Ray.", min=1, show_default="none; on a cluster, one a GPU"
        ),
    ] = None
    ray_address: Annotated[str | None, panel_option("Workers", "A running Ray cluster, as host:port or auto.")] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as options, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    flat = [p for p in parameters if p.name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]  # type: ignore[arg-type]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})  # type: ignore[operator]
        command(**given)

    call.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in flat}
    return call


def without(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Take options away from a `grouped` command, which then gets their defaults."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = dict(inspect.signature(command).parameters)
        fixed = {name: parameters.pop(name).default for name in names}
        call = functools.wraps(command)(lambda **given: command(**fixed, **given))
        call.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        return call

    return decorate


def parse_numbers(option: str, text: str) -> list[float]:
    """Numbers between commas, where `a..b` stands for the integers from a to b."""
    numbers: list[float] = []
    try:
        for item in text.split(","):
            low, dots, high = item.partition("..")
            if dots and not 0 < int(high) - int(low) <= 10_000:
                raise ValueError(item)
            numbers += map(float, range(int(low), int(high) + 1) if dots else [item])
    except ValueError:
        raise InputError(f"{option} takes numbers between commas, or a range such as -10..10; got {text!r}.") from None
    return numbers
