"""`diff`: plan without the weights, read one model after the other, then compare."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from isv_lens.analyses.diff import samples
from isv_lens.analyses.diff.candidate import Candidate, is_name
from isv_lens.analyses.diff.heads import Heads, check_heads, head_changes, measure_heads
from isv_lens.analyses.diff.residuals import Residuals, scratch_folder, stored_dtype, write_residuals
from isv_lens.analyses.diff.result import Diff, DiffSettings, HeadSettings
from isv_lens.analyses.diff.similarity import similarities
from isv_lens.analyses.spoof.head_response import Method
from isv_lens.core.errors import DataError, InputError, MismatchError, check_option
from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import ModelInfo
from isv_lens.core.sites import SiteLike
from isv_lens.data import Concept, Setting, load_concept
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import TemplateArgs, with_defaults


@dataclass(frozen=True)
class DiffOptions:
    """What `diff` takes as keywords.

    Attributes:
        texts: compare the layers on these, and not on the concept's.
        max_samples: by default 8,192, or twice the sum of the two widths if that is more.
        compare_heads: by default, if the two models have one architecture.
        method: of the spoof scores. `"gradient"` scores every head at once, in the limit of small alpha.
        heads: score only these.
        top_k: score only the first model's most discriminative heads. Except with the gradient, the
            default is 16 on a CPU and 128 on a GPU.
        max_questions: the validation rows that are steered on; by default 64 on a CPU, and all on a GPU.
        min_auc: of a discriminative head; by default the concept's.
        downstream_auc: the same for downstream heads; by default `min_auc`.
        setting: as in `fit_vectors`, like the rest.
    """

    texts: Iterable[str] | None = None
    max_samples: int | None = None
    compare_heads: bool | None = None
    method: Method = "gradient"
    heads: SiteLike | Iterable[SiteLike] | None = None
    top_k: int | None = None
    max_questions: int | None = None
    min_auc: float | None = None
    downstream_auc: float | None = None
    setting: Setting = "open-ended"
    read: Literal["last", "mean"] = "last"
    template_args: TemplateArgs | None = None
    seed: int = 0
    batch_tokens: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name, least in (("max_samples", 1), ("top_k", 1), ("max_questions", 1), ("batch_tokens", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name} must be an integer, at least {least}; got {value!r}.")
        for name, known in (("method", Method), ("setting", Setting), ("read", Literal["last", "mean"])):
            check_option(name, getattr(self, name), known)
        for auc in (self.min_auc, self.downstream_auc):
            if auc is not None and not 0 <= auc <= 1:
                raise InputError(f"An AUC threshold must lie between 0 and 1; got {auc}.")
        if self.heads is not None and self.top_k is not None:
            raise InputError("Give either heads or top_k.")


def diff(
    model: Any,
    other: Any,
    concept: Concept | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> Diff:
    """Linear CKA, SVCCA and PWCCA by layer. For two checkpoints of one architecture, also each head's change.

    Args:
        model: a name or folder, which is loaded and let go again, or a model in memory.
        other: the same. Its depth, width and tokenizer may differ.
        concept: gives the texts, and what the heads detect; by default the built-in one.
        device: for a model that is given by name, like `dtype`.
        options: the fields of `DiffOptions`.
    """
    chosen = DiffOptions(**options)
    if (device is not None or dtype is not None) and not (is_name(model) or is_name(other)):
        raise InputError("Models in memory are taken as they are: device and dtype apply to those given by name.")
    concept = load_concept() if concept is None else concept
    if not isinstance(concept, Concept):
        raise InputError(
            f"Expected a concept, as load_concept gives; got {type(concept).__name__}. Texts go in texts=."
        )
    return plan_diff([Candidate.of(one, device, dtype) for one in (model, other)], concept, chosen).run()


def matched_layers(n_layers: int, n_other: int) -> list[int]:
    """For each layer, the other model's whose output is nearest in relative depth."""
    return [max(0, (2 * (layer + 1) * n_other + n_layers) // (2 * n_layers) - 1) for layer in range(n_layers)]


@dataclass(frozen=True, eq=False)
class Comparison:
    """A diff whose input has been checked."""

    models: Sequence[Candidate]
    tokens: Sequence[samples.Tokens]
    concept: Concept
    settings: DiffSettings
    options: DiffOptions

    @property
    def layers(self) -> tuple[list[int], list[int]]:
        depth, other_depth = (model.shape.n_layers for model in self.models)
        return list(range(depth)), matched_layers(depth, other_depth)

    @property
    def disk_bytes(self) -> int:
        return self.settings.n_samples * sum(
            len(set(layers)) * model.width * stored_dtype(model.dtype).itemsize
            for model, layers in zip(self.models, self.layers, strict=True)
        )

    def run(self) -> Diff:
        with scratch_folder(self.disk_bytes) as folder:
            info, residuals, heads = self._read(0, folder, None)
            self._let_go()
            other_info, other_residuals, other_heads = self._read(1, folder, heads)
            self._let_go()
            layers, n_massive = self._compare(residuals, other_residuals)
        rule = self.settings.heads
        changes = head_changes(heads, other_heads, rule.min_auc) if rule and heads and other_heads else None
        return Diff(info, other_info, layers, changes, n_massive, self.settings)

    def _read(self, side: int, folder: Path, before: Heads | None) -> tuple[ModelInfo, Residuals, Heads | None]:
        """Nothing that is returned refers to the model."""
        lm = ModelAdapter.of(self.models[side].load())
        how: dict[str, Any] = {"batch_tokens": self.options.batch_tokens, "progress": self.options.progress}
        residuals = write_residuals(lm, self.tokens[side], sorted(set(self.layers[side])), folder / str(side), **how)
        if self.settings.heads is None:
            return lm.info, residuals, None
        chosen = before.chosen if before else None
        heads = measure_heads(lm.model, self.concept, self.settings.heads, chosen, seed=self.settings.seed, **how)
        return lm.info, residuals, heads

    @staticmethod
    def _let_go() -> None:
        gc.collect()  # a model's modules and hooks refer to one another
        torch.cuda.empty_cache()

    def _compare(self, first: Residuals, second: Residuals) -> tuple[pd.DataFrame, int]:
        kept = ~(first.massive | second.massive)
        n_massive, needed = int((~kept).sum()), samples.samples_needed(self.models)
        if len(kept) - n_massive < needed:
            raise DataError(
                f"{n_massive:,} of the {len(kept):,} samples have massive activations, which leaves fewer than the "
                f"{needed:,} that these widths need. Give more texts, or raise --max-samples."
            )
        device = self.models[0].device if self.models[0].device.type == "cuda" else "cpu"  # MPS has no float64
        rows = []
        with progress_bar("Comparing layers", len(self.layers[0]), self.options.progress) as bar:
            for layer, other in zip(*self.layers, strict=True):
                x, y = first.layer(layer, kept).to(device), second.layer(other, kept).to(device)
                found, chance = similarities(x, y, self.settings.seed)
                floors = {f"{name}_chance": value for name, value in chance._asdict().items()}
                rows.append({"layer": layer, "other_layer": other, **found._asdict(), **floors})
                bar.update()
        return pd.DataFrame(rows), n_massive


def plan_diff(models: Sequence[Candidate], concept: Concept, options: DiffOptions) -> Comparison:
    """Refuse all that can be refused without the weights."""
    heads = _head_settings(models, concept, options)
    if heads:
        check_heads(models, concept, heads)
    texts = samples.concept_texts(concept) if options.texts is None else options.texts
    tokens = samples.choose_samples(texts, models, options.max_samples, options.seed)
    settings = DiffSettings(
        concept=concept.name,
        data_hash=concept.digest,
        own_texts=options.texts is not None,
        samples_hash=samples.digest(tokens),
        n_samples=len(tokens[0]),
        seed=options.seed,
        heads=heads,
    )
    return Comparison(models, tokens, concept, settings, options)


def _head_settings(models: Sequence[Candidate], concept: Concept, options: DiffOptions) -> HeadSettings | None:
    first, second = models
    usual = DiffOptions()
    names = ("method", "top_k", "max_questions", "min_auc", "downstream_auc", "setting", "read")
    asked = [name for name in names if getattr(options, name) != getattr(usual, name)]
    asked += ["heads"] * (options.heads is not None) + ["template_args"] * bool(options.template_args)
    if options.compare_heads is False:
        if asked:
            raise InputError(f"{asked[0]} applies to the comparison of heads, which is turned off.")
        return None
    if not first.is_built_like(second):
        if asked or options.compare_heads:
            kinds = (f"{model.name} is a {model.architecture} with {model.shape}" for model in models)
            leave = asked[0] if asked else "compare_heads"
            raise MismatchError(f"Heads are compared within one architecture: {'; '.join(kinds)}. Leave {leave} out.")
        return None
    on_cpu = first.device.type == "cpu"
    ranks = options.heads is None and options.method != "gradient"
    downstream = (options.downstream_auc, options.min_auc, concept.downstream_auc(options.setting, first.name))
    return HeadSettings(
        method=options.method,
        heads=None if options.heads is None else tuple(map(str, first.shape.heads(options.heads))),
        top_k=options.top_k or ((16 if on_cpu else 128) if ranks else None),
        max_questions=options.max_questions or (64 if on_cpu else None),
        min_auc=concept.min_auc(options.setting) if options.min_auc is None else options.min_auc,
        downstream_auc=next(auc for auc in downstream if auc is not None),
        setting=options.setting,
        read=options.read,
        template_args=with_defaults(options.template_args),
    )
