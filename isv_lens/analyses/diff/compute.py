"""`diff`: plan without the weights, read one model after the other, then compare."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch

from isv_lens.analyses.diff import samples
from isv_lens.analyses.diff.candidate import Candidate, check_placement
from isv_lens.analyses.diff.config import DiffOptions, HeadOptions
from isv_lens.analyses.diff.heads import Heads, check_heads, head_changes, measure_heads
from isv_lens.analyses.diff.residuals import Residuals, check_room, stored_dtype, write_residuals
from isv_lens.analyses.diff.result import Diff, DiffSettings, HeadSettings
from isv_lens.analyses.diff.similarity import similarities
from isv_lens.core.cache import HERE, Cache, Store, Workers
from isv_lens.core.config import takes
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import ModelInfo
from isv_lens.core.sites import Head, Site
from isv_lens.data import Concept, as_texts, load_concept
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import with_defaults


@takes(DiffOptions)
def diff(
    model: Any,
    other: Any,
    concept: Concept | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memo: Store | None = None,
    workers: Workers = HERE,
    **options: Any,
) -> Diff:
    """Linear CKA, SVCCA and PWCCA by layer. For two checkpoints of one architecture, also each head's change.

    Args:
        model: a name or folder, which is loaded and let go again, or a model in memory.
        other: the same. Its depth, width and tokenizer may differ.
        concept: gives the texts, and what the heads detect; by default the built-in one.
        device: for a model that is given by name, like `dtype`.
        memo: keeps each model's heads and each pair of layers, so that an interrupted call carries on.
        workers: from `ray_workers`. Each loads both models in turn, so they must be given by name.
    """
    chosen = DiffOptions(**options)
    check_placement([model, other], device, dtype)
    concept = load_concept() if concept is None else concept
    if not isinstance(concept, Concept):
        raise InputError(
            f"Expected a concept, as load_concept gives; got {type(concept).__name__}. Texts go in texts=."
        )
    return plan_diff([Candidate.of(one, device, dtype) for one in (model, other)], concept, chosen).run(memo, workers)


def matched_layers(n_layers: int, n_other: int) -> list[int]:
    """For each layer, the other model's whose output is nearest in relative depth."""
    return [max(0, (2 * (layer + 1) * n_other + n_layers) // (2 * n_layers) - 1) for layer in range(n_layers)]


@dataclass(frozen=True, eq=False)
class Comparison:
    """A diff whose input has been checked. Here or on a worker, it holds at most one of the models at a time."""

    models: Sequence[Candidate]
    tokens: Sequence[samples.Tokens]
    concept: Concept
    settings: DiffSettings
    batch_tokens: int | None
    progress: bool
    _loaded: dict[int, ModelAdapter] = field(default_factory=dict)  # by side
    _residuals: dict[int, Residuals] = field(default_factory=dict)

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

    def run(
        self, memo: Store | None, workers: Workers, accept: Callable[[int, ModelInfo], None] = lambda side, info: None
    ) -> Diff:
        """`accept` may refuse each model once it is loaded."""
        if workers is not HERE and not all(model.plan for model in self.models):
            raise InputError("Workers load both models for themselves, so give them by name.")
        check_room(self.disk_bytes)
        cache = Cache.of(memo, workers).within(diff=self.settings.model_dump(exclude={"versions"}))
        infos, keys, heads = [], [], list[Heads]()
        for side in (0, 1):
            ((_, (info, key)),) = workers.map(self, Comparison._identify, [side])
            accept(side, info)
            infos.append(info)
            keys.append(key)
            if self.settings.heads:
                unit = side, key, heads[0].chosen if heads else None
                ((mu, chosen, frame),) = cache.within(rows=self.concept.validation).map(self, Comparison._heads, [unit])
                heads.append(Heads(torch.tensor(mu), [Head(*pair) for pair in chosen], pd.DataFrame(frame)))
            if workers is HERE:  # while the model is still loaded
                self._read(side, key)
        pairs = [(keys, *pair) for pair in zip(*self.layers, strict=True)]
        with progress_bar("Comparing layers", len(pairs), self.progress) as bar:
            layers = pd.DataFrame(cache.map(self, Comparison._compare, pairs, lambda _: bar.update()))
        changes = head_changes(heads[0], heads[1], self.settings.heads.min_auc) if self.settings.heads else None
        n_massive = int(layers.pop("n_massive")[0])
        return Diff(infos[0], infos[1], layers, changes, n_massive, self.settings)

    def _model(self, side: int, key: str | None = None) -> ModelAdapter:
        if side not in self._loaded:
            self._let_go()
            self._loaded[side] = ModelAdapter.of(self.models[side].load())
        if key not in (None, self._loaded[side].cache_key):
            raise MismatchError(f"Two workers loaded {self.models[side].name}, and their copies differ.")
        return self._loaded[side]

    def _let_go(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()  # a model's modules and hooks refer to one another
            torch.cuda.empty_cache()

    def _identify(self, side: int) -> tuple[ModelInfo, str]:
        return self._model(side).info, self._model(side).cache_key

    def _heads(self, unit: tuple[int, str, Sequence[Site] | None]) -> tuple[Any, ...]:
        (side, key, chosen), settings = unit, self.settings
        assert settings.heads
        how: dict[str, Any] = {"seed": settings.seed, "batch_tokens": self.batch_tokens, "progress": self.progress}
        heads = measure_heads(self._model(side, key).model, self.concept, settings.heads, chosen, **how)
        return heads.mu, heads.chosen, heads.frame.to_dict("list")

    def _read(self, side: int, key: str) -> Residuals:
        if side not in self._residuals:
            lm, layers = self._model(side, key), sorted(set(self.layers[side]))
            self._residuals[side] = write_residuals(lm, self.tokens[side], layers, self.batch_tokens, self.progress)
        return self._residuals[side]

    def _compare(self, unit: tuple[Sequence[str], int, int]) -> dict[str, float]:
        keys, layer, other = unit
        first, second = map(self._read, (0, 1), keys, strict=True)
        self._let_go()
        kept = ~(first.massive | second.massive)
        n_massive, needed = int((~kept).sum()), samples.samples_needed(self.models)
        if len(kept) - n_massive < needed:
            raise DataError(
                f"{n_massive:,} of the {len(kept):,} samples have massive activations, which leaves fewer than the "
                f"{needed:,} that these widths need. Give more texts, or raise --max-samples."
            )
        device = self.models[0].device if self.models[0].device.type == "cuda" else "cpu"  # MPS has no float64
        x, y = first.layer(layer, kept).to(device), second.layer(other, kept).to(device)
        alike, chance = similarities(x, y, self.settings.seed)
        floors = {f"{name}_chance": value for name, value in chance._asdict().items()}
        return {"layer": layer, "other_layer": other, **alike._asdict(), **floors, "n_massive": n_massive}


def plan_diff(models: Sequence[Candidate], concept: Concept, options: DiffOptions) -> Comparison:
    """Refuse all that can be refused without the weights."""
    heads = _head_settings(models, concept, options)
    if heads:
        check_heads(models, concept, heads)
    if isinstance(options.texts, str):
        raise InputError("texts must be a list, not one string.")
    texts = samples.concept_texts(concept) if options.texts is None else as_texts(options.texts)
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
    return Comparison(models, tokens, concept, settings, options.batch_tokens, options.progress)


def _head_settings(models: Sequence[Candidate], concept: Concept, options: DiffOptions) -> HeadSettings | None:
    first, second = models
    asked = [*options.changed(HeadOptions), *["template_args"] * bool(options.template_args)]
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
    return HeadSettings(
        method=options.method,
        heads=None if options.heads is None else tuple(map(str, first.shape.heads(options.heads))),
        top_k=options.most_heads(on_cpu) if ranks else options.top_k,
        max_questions=options.most_questions(on_cpu),
        **options.aucs(concept, options.setting, first.name),
        setting=options.setting,
        read=options.read,
        template_args=with_defaults(options.template_args),
    )
