"""What a run is made of: a model, a concept, and perhaps workers and a folder."""

import json
import warnings
from contextlib import suppress
from typing import Any, Literal

from pydantic import field_validator

from isv_lens.core.config import Config, Pairs, UserPath, option
from isv_lens.core.errors import InputError
from isv_lens.core.progress import say
from isv_lens.data import Concept, LeftOutWarning, load_concept

DEFAULT_MODEL = "smollm2-135m"
_MOST_LISTED = 10


class DeviceOptions(Config):
    """How any model is run."""

    device: Any = option(None, "cpu, cuda, cuda:1, mps, or auto for all GPUs.", "Model", shown="a GPU")
    dtype: Any = option(None, "float32, bfloat16 or float16.", "Model", shown="bfloat16 on a GPU")
    quantize: Literal["8bit", "4bit"] | None = option(None, "Quantise the weights on load.", "Model")
    template_args: Pairs = option(
        {},
        "For the chat template, as in enable_thinking=true.",
        "Model",
        flag="--template-arg",
        metavar="NAME=VALUE",
        repeated=True,
    )
    batch_tokens: int | None = option(None, "The most tokens in one pass.", "Model", shown="by device", ge=1)

    @field_validator("template_args", mode="wrap")
    @classmethod
    def _typed(cls, given: Any, parse: Any) -> dict[str, Any]:
        """On a command line, true and 3 are not text."""
        arguments = parse(given)
        for name, text in arguments.items() if isinstance(given, list) else ():
            with suppress(ValueError):
                arguments[name] = json.loads(text.lower() if text in ("True", "False") else text)
        return arguments


class LoadOptions(DeviceOptions):
    model: Any = option(
        None,
        "gemma-3-12b, qwen-2.5-14b, olmo-3-7b, smollm2-135m, -360m or -1.7b; a hub id; or a folder.",
        "Model",
        shown=DEFAULT_MODEL,
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub.", "Model")
    adapter: Any = option(None, "A PEFT adapter's folder or hub id, merged on load.", "Model")


class ModelOptions(LoadOptions):
    transfer: bool = option(False, "Accept vectors that were fitted on another model.", "Model", flag="--transfer")


class SourceOptions(Config):
    """How a file of rows is read."""

    columns: Pairs = option({}, "Your column names, as in question=ask,positive=good.", "Concept", metavar="FIELD=NAME")
    positive_label: Any = option(None, "Of two labels, the one that shows the concept.", "Concept")
    positives: Any = option(None, "Instead of labels: the texts that show the concept.", "Concept", metavar="FILE")
    negatives: Any = option(None, "And those that do not.", "Concept", metavar="FILE")


class ConceptOptions(SourceOptions):
    concept: Any = option(
        None,
        "A name from `isv-lens data list`, or a file to split.",
        "Concept",
        shown="optimism",
        metavar="NAME_OR_FILE",
    )
    train: Any = option(None, "Your own rows to fit vectors on.", "Concept", metavar="FILE")
    validation: Any = option(None, "Your own rows to rank heads on.", "Concept", metavar="FILE")
    test: Any = option(None, "Your own held-out rows.", "Concept", metavar="FILE")

    @property
    def names_concept(self) -> bool:
        return bool(self.changed(ConceptOptions))

    def load_concept(self, seed: int = 0, announce: bool = True) -> Concept:
        """With `announce`, its credit and the rows left out go to stderr."""
        options = self.changed(ConceptOptions)
        source = options.pop("concept", None)
        if isinstance(source, Concept):
            if options:
                raise InputError(f"{min(options)} is for loading a concept, and this one is loaded already.")
            return source
        with warnings.catch_warnings(action="ignore" if announce else None, category=LeftOutWarning):
            concept = load_concept(source, seed=seed, **options)
        lines = [f"Left out {row}" for row in concept.left_out[:_MOST_LISTED]]
        if len(concept.left_out) > _MOST_LISTED:
            lines.append(f"Left out {len(concept.left_out)} rows in all; `isv-lens data show` lists them.")
        if announce:
            say(*lines, *[f"Data: {concept.name} ({concept.credit})"] * bool(concept.credit))
        return concept


class WorkerOptions(Config):
    workers: int | None = option(
        None, "Share the work among this many, with Ray.", "Workers", shown="none; on a cluster, one a GPU", ge=1
    )
    ray_address: str | None = option(None, "A running Ray cluster, as host:port or auto.", "Workers")


class RunOptions(ModelOptions, ConceptOptions, WorkerOptions):
    seed: int = option(0, "Seeds the split and all resampling.", "Output", ge=0)
    out: UserPath | None = option(None, "The run's folder.", "Output", shown="runs/<model>/<concept>/<setting>")
    progress: bool = option(True, "Say what is about to run, and show the time left.", "Output")
