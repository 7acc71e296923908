"""A row of the comparison for any bundle or prompt, with no search."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from isv_lens.analyses.compare.operators import with_steered_shares
from isv_lens.analyses.compare.result import table_of
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.steering.cells import Cell
from isv_lens.analyses.steering.config import Goal, HeldOutOptions
from isv_lens.analyses.steering.held_out import Entry
from isv_lens.analyses.steering.search import Search
from isv_lens.analyses.vectors.fit import describe_fit
from isv_lens.core.config import takes
from isv_lens.core.errors import InputError, check_option
from isv_lens.data import Concept, Setting
from isv_lens.data.rows import Message, as_messages, as_text
from isv_lens.hooks import Bundle
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs
from isv_lens.scoring import ScorerLike, as_scorer
from isv_lens.scoring.prompting import Prompting


@takes(HeldOutOptions, EngineOptions)
def evaluate(
    model: Model,
    concept: Concept,
    steerings: Mapping[str, Any],
    scorer: ScorerLike = "text",
    *,
    goal: Goal = "promote",
    template_args: TemplateArgs | None = None,
    transfer: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Each steering's effect and damage on the concept's test rows, as a row of `compare.csv`.

    Nothing is chosen, so none is `best`. To choose among steerings, give them to `compare`: it uses validation.

    Args:
        steerings: by name, a bundle, a system prompt, chat messages to put before each question, or None for none.
        scorer: as in `mine`.
        goal: what counts as an effect. A degraded answer gets the score that is worst for it.
        template_args: by default those that the first bundle's vectors were fitted with.
        transfer: accept vectors from another model.
    """
    check_option("goal", goal, Goal)
    if not (isinstance(steerings, Mapping) and steerings):
        raise InputError('evaluate takes steerings by name, as in {"mine": bundle, "prompted": "Be cheerful."}.')
    lm, engine, given = ModelAdapter.of(model), EngineOptions.take(options), HeldOutOptions(**options)
    made = {str(name): _as_made(name, steering) for name, steering in steerings.items()}
    bundles = {name: bundle for name, bundle in made.items() if isinstance(bundle, Bundle) and bundle.parts}
    for bundle in bundles.values():
        bundle.check_model(lm, transfer)
    if template_args is None and bundles:
        template_args = next(iter(bundles.values())).provenance.template_args
    setting: Setting = "choice" if scorer == "choice" else "open-ended"
    source = describe_fit(lm, concept, setting, "head", "mean", "last", template_args, engine.seed)
    search = Search(lm, concept, source, as_scorer(scorer, concept), given, engine)
    for name, bundle in bundles.items():
        search.caution_if_seen(name, bundle)
    entries = [Entry(name, goal, Cell(goal, "as given", 1.0, each)) for name, each in made.items()]
    with search.progress([], len(made) + 1):
        held_out = search.on_test(entries)
    if not search.n_known:
        warnings.warn(
            "Capability was not measured: the model knows too few answers. Give an easier quiz.", stacklevel=2
        )
    return table_of(with_steered_shares(held_out.table.join(held_out.leads("vs_best", {})), entries, search), {})


def _as_made(name: str, steering: Any) -> Bundle | Prompting:
    if isinstance(steering, Bundle | None):
        return Bundle(steering.only_steering("be evaluated") if steering else ())
    if isinstance(steering, str):
        return Prompting((Message("system", as_text(steering, f"the prompt {name}")),))
    if isinstance(steering, list | tuple) and steering and all(isinstance(m, Mapping | Message) for m in steering):
        return Prompting(as_messages(steering))
    raise InputError(
        f"{name} must be a bundle, a system prompt or chat messages; got {type(steering).__name__}. "
        "A saved bundle opens with load_bundle."
    )
