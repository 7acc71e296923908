"""`localize`: from a concept or pairs to the table of effects."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from isv_lens.analyses.localize.effects import Effects
from isv_lens.analyses.localize.encoding import encode_pairs, encode_sides
from isv_lens.analyses.localize.positions import Positions, align, parse_positions
from isv_lens.analyses.localize.result import Corruption, Localization, LocalizeSettings
from isv_lens.analyses.vectors.fit import fit_vectors
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import storage
from isv_lens.core.cache import Store
from isv_lens.core.errors import InputError, MismatchError, check_option
from isv_lens.core.sites import Kind, SiteLike, grid_index
from isv_lens.data import Concept, Setting
from isv_lens.data.pairs import concept_sides, load_pairs, pairs_name
from isv_lens.engine.contrasts import Contrast, Patch, Span
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs, with_defaults

Method = Literal["patching", "attribution", "screen"]
TOP_K = 16
# The options that only some kinds of input take, with their defaults.
_OWN: dict[Corruption, dict[str, Any]] = {
    "sides": {"setting": None, "shots": 1, "max_questions": None, "vectors": None},
    "prompts": {"chat": False},
    "noise": {"chat": False, "noise": 3.0, "draws": 10},
}
_INPUTS = {"sides": "a concept", "prompts": "pairs with a corrupted prompt", "noise": "pairs with a subject"}


def localize(
    model: Model,
    data: Any,
    *,
    site: Kind = "head",
    positions: Positions | None = None,
    method: Method | None = None,
    top_k: int | None = None,
    heads: SiteLike | Iterable[SiteLike] | None = None,
    setting: Setting | None = None,
    shots: int | None = None,
    max_questions: int | None = None,
    vectors: Vectors | None = None,
    chat: bool = False,
    noise: float | None = None,
    draws: int | None = None,
    template_args: TemplateArgs | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
    memo: Store | None = None,
    progress: bool = True,
) -> Localization:
    """How much of the clean run's behaviour each site restores, when its activation is put into the corrupted run.

    Args:
        data: a concept; or pairs, as a file, a DataFrame or rows with the fields of `Pair`. A concept's validation
            questions are asked after train questions that were answered on the positive side (clean) or the negative.
        site: every `"head"`, every `"mlp"` output, or the `"resid"` stream after every layer.
        positions: one or several of `"all"`, `"ending"`, `"changed"`, `"last"`, `"each"` and negative indices from
            the prompt's end, each patched apart. By default `"ending"` for a concept, `"changed,last"` for a
            subject, and otherwise `"all"`, or `"each"` in the residual stream.
        method: `"patching"` is exact, and the default for pairs. `"attribution"` is its first-order approximation.
            `"screen"`, the default for a concept, estimates all and then patches the `top_k` largest (16).
        heads: only these heads, or layers.
        setting: how a concept is shown; by default as `vectors` were fitted, or open-ended.
        shots: how many answered train questions come before each question (1).
        max_questions: the first so many validation questions.
        vectors: the concept's vectors at this kind of site, for the AUC. By default they are fitted.
        chat: put a pair's strings through the chat template. Otherwise they are raw text.
        noise: on a subject's embeddings, in their standard deviations (3).
        draws: of that noise, for each pair (10).
        seed: for the train questions, the noise and the intervals.
        memo: where finished layers are kept, so that an interrupted call carries on.
    """
    lm = ModelAdapter.of(model)
    grid, pairs = lm.grid(site), () if isinstance(data, Concept) else load_pairs(data)
    corruption: Corruption = "sides" if not pairs else "noise" if pairs[0].subject else "prompts"
    given = {"setting": setting, "shots": shots, "max_questions": max_questions, "vectors": vectors}
    options = corruption_options(corruption, **given, chat=chat or None, noise=noise, draws=draws)
    if seed < 0:
        raise InputError(f"seed must not be negative; got {seed}.")
    method = choose_method(method, top_k, corruption == "sides" and heads is None)
    asked = parse_positions(_usual_positions(corruption, site) if positions is None else positions)
    sites = grid.all_heads() if heads is None else grid.heads(heads)

    if pairs:
        if template_args and not chat and all(isinstance(pair.clean, str) for pair in pairs):
            raise InputError("Raw text goes through no chat template, so it takes no template arguments.")
        encoded = encode_pairs(Chat(lm, template_args), pairs, seed, **options)
    else:
        setting = setting or (vectors.provenance.setting if vectors else "open-ended")
        if vectors:
            template_args = vectors.provenance.template_args if template_args is None else template_args
            _check_vectors(lm, vectors, data, site, setting)
        options = {"setting": setting, "shots": options["shots"]}
        sides = concept_sides(data, setting, options["shots"], max_questions, seed)
        encoded = encode_sides(Chat(lm, template_args), sides)
    spans = align(asked, [one.draws[0] for one in encoded])

    effects = Effects(
        lm, encoded, list(spans.values()), site, seed, {} if memo is None else memo, batch_tokens, progress
    )
    patches = [Patch(one, span) for one in sites for span in range(len(spans))]
    labels = [(name, _token(lm, [one.draws[0] for one in encoded], own)) for name, own in spans.items()]
    places = pd.DataFrame(
        [(site, *patch.site, *labels[patch.span]) for patch in patches],
        columns=["site", "layer", "head", "position", "token"],
    )
    table = places.join(_measure(effects, patches, method, top_k or TOP_K))
    table["auc"] = np.nan
    if not pairs:
        fit: dict[str, Any] = {"template_args": template_args, "seed": seed, "batch_tokens": batch_tokens}
        vectors = vectors or fit_vectors(model, data, options["setting"], site=site, progress=progress, **fit)
        table["auc"] = vectors.auc[grid_index(patch.site for patch in patches)].numpy()
    settings = LocalizeSettings(
        model=lm.info,
        name=pairs_name(data) if pairs else data.name,
        data_hash=storage.checksum({"tokens": ascii(encoded)}, {}),
        corruption=corruption,
        n_pairs=len(encoded),
        options=options,
        template_args=with_defaults(template_args),
        seed=seed,
    )
    return Localization(table, effects.gap, lm.shape, settings)


def corruption_options(corruption: Corruption, **options: Any) -> dict[str, Any]:
    """The options of this kind of input. One that is out of range, or that it would ignore, is refused."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in _OWN[corruption]:
            raise InputError(f"{name} does not apply to {_INPUTS[corruption]}.")
        if isinstance(value, int | float) and not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number; got {value}.")
    return _OWN[corruption] | given


def choose_method(method: Method | None, top_k: int | None, screen_by_default: bool) -> Method:
    method = method or ("screen" if screen_by_default or top_k is not None else "patching")
    check_option("method", method, Method)
    if top_k is not None and (method != "screen" or top_k < 1):
        raise InputError(f"top_k is how many the method screen patches, at least 1; got {top_k} with {method}.")
    return method


def _usual_positions(corruption: Corruption, site: Kind) -> str:
    """The residual stream at all positions would restore the whole clean run, in every layer."""
    return {"sides": "ending", "noise": "changed,last", "prompts": "each" if site == "resid" else "all"}[corruption]


def _measure(effects: Effects, patches: Sequence[Patch], method: Method, top_k: int) -> pd.DataFrame:
    shape, exact = (len(patches), len(effects.pairs)), np.full(len(patches), method == "patching")
    values = np.full(shape, np.nan) if method == "patching" else effects.attributed(patches)
    estimates = values.mean(1)
    if method == "screen":
        exact[np.argsort(-abs(estimates), kind="stable")[:top_k]] = True
    if exact.any():
        values[exact] = effects.patched(list(compress(patches, exact)))
    methods = pd.DataFrame({"method": np.where(exact, "patching", "attribution")})
    return methods.join(effects.summarise(values)).assign(attribution=estimates)


def _check_vectors(lm: ModelAdapter, vectors: Vectors, concept: Concept, site: Kind, setting: Setting) -> None:
    source = vectors.provenance
    if (source.data_hash, source.site, source.setting) != (concept.digest, site, setting):
        raise MismatchError(
            f"These vectors were fitted on {source.concept} ({source.setting}, {source.site} sites), so their AUC "
            f"does not belong beside patching on this {concept.name} ({setting}, {site} sites)."
        )
    lm.check_owns(source, vectors.shape, transfer=False)


def _token(lm: ModelAdapter, contrasts: Sequence[Contrast], spans: Sequence[Span]) -> str:
    """The token at a position, if all the clean prompts have the same one there."""
    tokens = {None if onward else one.clean[start] for one, (start, onward) in zip(contrasts, spans, strict=True)}
    return lm.tokenizer.decode(list(tokens)) if len(tokens) == 1 and None not in tokens else ""
