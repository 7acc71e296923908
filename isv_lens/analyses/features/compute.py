"""`features`: plan without the weights, look at the mean difference, train, and then test what was found."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from isv_lens.analyses.diff.candidate import Candidate, check_placement
from isv_lens.analyses.features.config import FeatureKeywords
from isv_lens.analyses.features.judging import Judging
from isv_lens.analyses.features.methods import Methods
from isv_lens.analyses.features.patching import N_RANDOM
from isv_lens.analyses.features.planning import Plan, plan_features
from isv_lens.analyses.features.result import Features, MeanDifference
from isv_lens.analyses.features.statistics import share_coordinates
from isv_lens.analyses.features.study import Study
from isv_lens.core.cache import Store
from isv_lens.core.config import takes
from isv_lens.core.display import printable
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.progress import say
from isv_lens.engine import full_precision
from isv_lens.models.adapter import Model, ModelAdapter

_ROUNDING = 1e-5  # of the activations' size


@takes(FeatureKeywords)
def features(
    model: Any,
    other: Any = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memo: Store | None = None,
    **options: Any,
) -> Features:
    """Learn a sparse dictionary of one layer, and find the features in which two models differ.

    Args:
        model: a name, a folder or a model in memory.
        other: the same, such as a fine-tune of it. Without one, an SAE describes `model` alone.
        device: for a model that is given by name, like `dtype`.
        memo: a dict that keeps the answers, the training and the tests, so that an interrupted call carries on.
    """
    chosen, sources = FeatureKeywords(**options), [model] if other is None else [model, other]
    check_placement([*sources, *chosen.checkpoints], device, dtype)
    models, between = ([Candidate.of(one, device, dtype) for one in some] for some in (sources, chosen.checkpoints))
    plan = plan_features(models, between, chosen)
    return run_plan(plan, [candidate.load() for candidate in models], memo)


@full_precision()
@torch.no_grad()
def run_plan(plan: Plan, models: Sequence[Model], memo: Store | None, folder: Path | None = None) -> Features:
    study, settings = Study(plan, [ModelAdapter.of(model) for model in models], memo, folder), plan.settings
    mean = None
    if len(models) > 1:
        ((varies, fields),) = study.on_texts.within(step="first look", random=N_RANDOM).map(study, _first_look, [None])
        mean = MeanDifference(**fields) if fields else None
        _check_difference(settings.method, mean is not None, varies)
    if mean and plan.progress:
        say(printable(next(mean.sentences())))
    aligned = mean is not None
    basis, dictionaries = getattr(Methods(study, aligned), settings.method.replace("-", "_"))()
    cache = study.on_texts.within(basis=(settings.method, settings.sae_hash, dictionaries))
    judging = Judging(basis, study.patching, aligned, settings.top, cache, plan.progress)
    directions = [direction.numpy() for direction in judging.found.directions]
    return Features(
        model=study.lms[0].info,
        other=study.lms[1].info if len(models) > 1 else None,
        table=judging.table(),
        fit=judging.fit,
        n_held_out=sum(study.held_out.sizes),
        mean_difference=mean,
        examples=judging.examples(),
        directions=directions[0],
        other_directions=directions[1] if len(models) > 1 else None,
        dictionaries=dictionaries,
        settings=settings,
    )


def _first_look(study: Study, _: None) -> tuple[bool, dict[str, Any] | None]:
    """Whether the models' difference varies, and its mean. That needs no training, and can name a narrow fine-tune."""
    first, second, *_inputs = study.held_out.activations
    if not share_coordinates([study.first_activations, second]):
        return True, None
    shift = (second - first).mean(0)
    promotes, suppresses = study.patching.promoted(1, torch.stack([shift, -shift]))
    test = study.patching.test(0, 1, shift.expand_as(first), 0, anywhere=True)
    varies = bool((second - first - shift).norm() > _ROUNDING * first.norm())
    return varies, {"vector": shift, "promotes": promotes, "suppresses": suppresses, "test": test}


def _check_difference(method: str, aligned: bool, varies: bool) -> None:
    if method != "crosscoder" and not aligned:
        raise MismatchError(
            f"{method} needs a direction to mean the same in both models, as after fine-tuning, and at this layer "
            "their activations are unlike. Use --method crosscoder."
        )
    if method in ("diff-sae", "transcoder") and not varies:
        what = "models" if method == "diff-sae" else "two MLPs"
        advice = " For other changes, use --method crosscoder." * (method == "transcoder")
        raise InputError(
            f"The {what} differ by no more than a constant at this layer, so {method} has nothing to fit.{advice}"
        )
