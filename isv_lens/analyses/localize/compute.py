"""`localize`: from a concept or pairs to the table of effects."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.localize.config import TOP_K, Corruption, Method, PatchOptions
from isv_lens.analyses.localize.effects import Effects
from isv_lens.analyses.localize.encoding import encode_pairs, encode_sides
from isv_lens.analyses.localize.positions import align
from isv_lens.analyses.localize.result import Localization, LocalizeSettings
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.vectors.fit import fit_vectors
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import storage
from isv_lens.core.config import takes
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.sites import Kind, grid_index
from isv_lens.data import Concept, Setting
from isv_lens.data.pairs import concept_sides, load_pairs, pairs_name
from isv_lens.engine.contrasts import Contrast, Patch, Span
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs, with_defaults


@takes(PatchOptions, EngineOptions)
def localize(
    model: Model,
    data: Any,
    *,
    site: Kind = "head",
    setting: Setting | None = None,
    vectors: Vectors | None = None,
    template_args: TemplateArgs | None = None,
    **options: Any,
) -> Localization:
    """How much of the clean run's behaviour each site restores, when its activation is put into the corrupted run.

    Args:
        data: a concept; or pairs, as a file, a DataFrame or rows with the fields of `Pair`. A concept's validation
            questions are asked after train questions that were answered on the positive side (clean) or the negative.
        site: every `"head"`, every `"mlp"` output, or the `"resid"` stream after every layer.
        setting: how a concept is shown; by default as `vectors` were fitted, or open-ended.
        vectors: the concept's vectors at this kind of site, for the AUC. By default they are fitted.
    """
    lm, engine = ModelAdapter.of(model), EngineOptions.take(options)
    given, seed, batch_tokens, progress = PatchOptions(**options), engine.seed, engine.batch_tokens, engine.progress
    grid, pairs = lm.grid(site), () if isinstance(data, Concept) else load_pairs(data)
    corruption: Corruption = "sides" if not pairs else "noise" if pairs[0].subject else "prompts"
    options, method, heads = given.for_input(corruption), given.chosen_method(corruption), given.heads
    if pairs and (setting or vectors):
        raise InputError(f"{'setting' if setting else 'vectors'} does not apply to pairs.")
    asked = given.positions or _usual_positions(corruption, site).split(",")
    sites = grid.all_heads() if heads is None else grid.heads(heads)

    if pairs:
        if template_args and not given.chat and all(isinstance(pair.clean, str) for pair in pairs):
            raise InputError("Raw text goes through no chat template, so it takes no template arguments.")
        encoded = encode_pairs(Chat(lm, template_args), pairs, seed, **options)
    else:
        setting = setting or (vectors.provenance.setting if vectors else "open-ended")
        if vectors:
            template_args = vectors.provenance.template_args if template_args is None else template_args
            _check_vectors(lm, vectors, data, site, setting)
        options = {"setting": setting, "shots": options["shots"]}
        sides = concept_sides(data, setting, options["shots"], given.max_questions, seed)
        encoded = encode_sides(Chat(lm, template_args), sides)
    spans = align(asked, [one.draws[0] for one in encoded])

    effects = Effects(lm, encoded, list(spans.values()), site, engine.cache, batch_tokens, progress)
    patches = [Patch(one, span) for one in sites for span in range(len(spans))]
    labels = [(name, _token(lm, [one.draws[0] for one in encoded], own)) for name, own in spans.items()]
    places = pd.DataFrame(
        [(site, *patch.site, *labels[patch.span]) for patch in patches],
        columns=["site", "layer", "head", "position", "token"],
    )
    table = places.join(_measure(effects, patches, method, given.top_k or TOP_K))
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
