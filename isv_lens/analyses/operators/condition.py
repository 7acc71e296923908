"""Fitting a condition: a linear probe on the prompt, with its layer and threshold chosen on validation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float

from isv_lens import data
from isv_lens.analyses.vectors.directions import logistic_direction
from isv_lens.core import stats
from isv_lens.core.conditions import Condition
from isv_lens.core.errors import DataError
from isv_lens.core.interventions import Readout
from isv_lens.core.sites import SiteLike
from isv_lens.data import Concept, Prompt, Row, Setting, as_prompts, questions, stem_of
from isv_lens.data.splits import split_rows
from isv_lens.engine import BatchRunner
from isv_lens.engine.runner import conditions_met
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs
from isv_lens.models.user_hooks import without_hooks

# Model-written. None is in the quiz or among the prompts for drift, on which a conditional bundle is judged.
UNRELATED = Path(data.__file__).with_name("unrelated.txt")
_MOST_FALSE = 0.05  # of the other prompts that may meet a condition, which is there to spare them
_LEAST = 6  # prompts on a side, a third of which are for validation


def fit_condition(
    model: Model,
    prompts: Any,
    others: Any = None,
    *,
    name: str | None = None,
    layers: SiteLike | Iterable[SiteLike] | None = None,
    setting: Setting = "open-ended",
    template_args: TemplateArgs | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
) -> Condition:
    """A condition for `bundle.when` that `prompts` meet and `others` do not.

    Args:
        prompts: a concept, for its train and validation questions; or prompts as `generate` takes them, a third of
            which are kept for validation.
        others: the same. By default, 96 built-in prompts on unrelated subjects.
        layers: to choose among; by default the first half, since each prompt is run twice up to the chosen one.
        setting: under `"choice"`, a concept's questions meet it both with lettered options and without.
    """
    lm = ModelAdapter.of(model)
    stream, chat = lm.grid("resid"), Chat(lm, template_args)
    sites = tuple(sorted(stream.heads(list(range((stream.n_layers + 1) // 2)) if layers is None else layers)))
    sides = [_split(source, setting, seed) for source in (prompts, UNRELATED if others is None else others)]
    stems = [{stem_of(prompt) for split in side for prompt in split} for side in sides]
    if others is None:
        sides[1] = [[prompt for prompt in split if stem_of(prompt) not in stems[0]] for split in sides[1]]
    elif shared := stems[0] & stems[1]:
        raise DataError(f"A prompt cannot both meet the condition and fail it, as {min(shared)[:60]!r} would.")
    groups = [split for side in sides for split in side]
    if not all(groups):
        raise DataError("These prompts are the built-in unrelated ones. Give `others` to tell them from.")
    with without_hooks(lm.model):
        runner = BatchRunner(lm, [chat.encode(prompt) for group in groups for prompt in group], batch_tokens)
        read = runner.read(Readout(sites))[0].split(list(map(len, groups)))
    train_yes, yes, train_no, no = (part.double().numpy() for part in read)
    validation, meets = np.concatenate([yes, no]), np.arange(len(yes) + len(no)) < len(yes)
    name = name or (f"a question of {prompts.name}" if isinstance(prompts, Concept) else "like the examples")

    def fitted(i: int) -> tuple[float, float, Condition]:
        direction = logistic_direction(train_yes[:, i], train_no[:, i])
        scores = validation[:, i] @ (direction := direction / np.linalg.norm(direction))
        accuracy, threshold = best_threshold(scores, meets)
        probe = sites[i].layer, torch.tensor(direction).float(), threshold
        condition = Condition(name, lm.info, *probe, accuracy, dict(template_args or {}))
        return accuracy, float(stats.d_prime(scores, meets)), condition

    return max(map(fitted, range(len(sites))), key=lambda candidate: candidate[:2])[2]


def meets(
    model: Model,
    prompts: Any,
    condition: Condition,
    *,
    template_args: TemplateArgs | None = None,
    transfer: bool = False,
    batch_tokens: int | None = None,
) -> list[bool]:
    """Whether each prompt meets a condition, and so would be steered. Prompts are as `generate` takes them.

    Args:
        template_args: by default those that the condition was fitted with.
    """
    lm = ModelAdapter.of(model)
    lm.check_condition(condition, transfer)
    chat = Chat(lm, condition.template_args if template_args is None else template_args)
    encoded = [chat.encode(prompt).prompt for prompt in as_prompts(prompts)]
    return [bool(met) for met in conditions_met(lm, encoded, [condition], batch_tokens)] if encoded else []


def best_threshold(scores: Float[np.ndarray, " n"], positive: Bool[np.ndarray, " n"]) -> tuple[float, float]:
    """The best mean of the two sides' accuracies that lets few negatives pass, and the middle of its widest gap."""
    values = np.unique(scores)
    if len(values) < 2:
        raise DataError("The model reads all these prompts alike, so no condition can tell them apart.")
    middles = (values[1:] + values[:-1]) / 2
    above = scores[:, None] > middles
    false = above[~positive].mean(0)
    accuracies = (above[positive].mean(0) + 1 - false) / 2
    best = np.lexsort([np.diff(values), accuracies.round(9), -np.maximum(false, _MOST_FALSE)])[-1]
    return float(accuracies[best]), float(middles[best])


def _split(source: Any, setting: Setting, seed: int) -> Sequence[Sequence[Prompt]]:
    """Train and validation."""
    if isinstance(source, Concept):
        # Text is checked for damage on open-ended questions. A probe that had learned the letters would leave those be.
        splits = source.train, source.validation
        return [list(dict.fromkeys(questions(rows, setting) + questions(rows, "open-ended"))) for rows in splits]
    rows = [Row(prompt) for prompt in dict.fromkeys(as_prompts(source))]
    if (n := len({row.stem for row in rows})) < _LEAST:
        raise DataError(f"A condition needs {_LEAST} distinct prompts on each side; got {n}. Give a file as a Path.")
    train, validation, rest = split_rows(rows, (2, 1, 0), seed)
    return [[row.prompt for row in split] for split in (train, validation + rest)]
