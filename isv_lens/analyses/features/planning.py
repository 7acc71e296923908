"""All that can be settled or refused without the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.features.config import FeatureKeywords, TrainingOptions
from isv_lens.analyses.features.documents import documents_of
from isv_lens.analyses.features.passages import Tokenization
from isv_lens.analyses.features.result import FeatureSettings
from isv_lens.analyses.features.saelens import ForeignSae
from isv_lens.analyses.features.texts import GivenTexts
from isv_lens.analyses.features.training import Schedule
from isv_lens.core.errors import DataError, InputError, MismatchError, ModelError
from isv_lens.core.sites import Shape
from isv_lens.models.chat import with_defaults
from isv_lens.models.devices import free_memory

MIN_TOKENS = 1000
# On a CPU, reading a token costs what a hundred passes over it do, so few tokens are read and each is used often.
_ON_CPU = {"tokens": 40_000, "widths": 2, "k": 32, "batch": 512}
_ON_GPU = {"tokens": 2_000_000, "widths": 8, "k": 64, "batch": 2048}
_LEAST_SEEN, _MOST_PASSES = 640_000, 16  # the passes make up this many tokens
_RATE, _SHORT_RUN = 0.12, 2000  # beside a decoder's entries, which are 1 / sqrt(width); in steps
_COPIES = 4  # of the weights in training: themselves, the gradient and Adam's two moments


@dataclass(frozen=True, eq=False)
class Plan:
    models: Sequence[Candidate]
    checkpoints: Sequence[Candidate]  # between the two
    tokenization: Tokenization
    given: GivenTexts | None  # or the models write their own
    sae: ForeignSae | None
    settings: FeatureSettings
    batch_tokens: int | None
    progress: bool

    def __str__(self) -> str:
        settings = self.settings
        source = "the given text" if self.given else "the models' own answers"
        work = f"{settings.tokens:,} tokens of {source}" if settings.schedule else f"given, on {source}"
        return f"Features: {settings.method} at layer {settings.layer}, {settings.size:,} features, {work}"


def plan_features(models: Sequence[Candidate], checkpoints: Sequence[Candidate], options: FeatureKeywords) -> Plan:
    method, usual = options.method_for(len(models)), _ON_CPU if models[0].device.type == "cpu" else _ON_GPU
    _check_models(method, [*models, *checkpoints])
    sae = None if options.sae is None else ForeignSae.load(options.sae, models[0].device)
    layer = options.layer if options.layer is not None else sae.layer if sae else models[0].shape.n_layers // 2
    for model in (*models, *checkpoints):
        Shape(model.shape.n_layers, 1, model.width, "resid").head(layer)
    if sae:
        sae.check(layer, models[0].width)
        if given := options.changed(TrainingOptions):
            raise InputError(f"{min(given)} is for training, and --sae gives a trained dictionary.")
    width = max(model.width for model in models)
    size = len(sae.decoders[0]) if sae else options.size or usual["widths"] * width
    tokens, needed = options.tokens or usual["tokens"], MIN_TOKENS if sae else max(MIN_TOKENS, 2 * size)
    needs = f"{size:,} features need" if needed > MIN_TOKENS else "A dictionary needs"
    why = f"{needs} at least {needed:,} tokens"
    if tokens < needed:
        raise InputError(f"{why}; --tokens is {tokens:,}.")
    _check_room(models, 0 if sae else size)
    tokenization = Tokenization(models, options.context, options.template_args)
    for model in models:
        tokenization.chat(model)  # refuses arguments that its template does not take
    texts = None
    if options.texts is not None:
        parts = [source for source in (options.texts, options.new_texts) if source is not None]
        texts = GivenTexts([documents_of(part, options.context, options.seed) for part in parts], tokenization, tokens)
        if (tokens := texts.tokens) < needed:
            held = sum(passage.n_samples for passage in texts.held_out())
            raise DataError(
                f"There is too little text: {held:,} tokens are held out, which leaves {tokens:,} to train on. {why}."
            )
    settings = FeatureSettings(
        method=method,
        n_models=len(models),
        layer=layer,
        size=size,
        tokens=tokens,
        schedule=None if sae else _schedule(options, usual, tokens, size, width),
        sae_hash=sae.digest if sae else None,
        texts_hash=texts.digest if texts else None,
        checkpoints=tuple(checkpoint.name for checkpoint in checkpoints),
        context=options.context,
        top=options.top,
        template_args=with_defaults(options.template_args),
        seed=options.seed,
    )
    return Plan(models, checkpoints, tokenization, texts, sae, settings, options.batch_tokens, options.progress)


def usual_rate(width: int, n_steps: float) -> float:
    return _RATE / width**0.5 * min(1, _SHORT_RUN / n_steps) ** 0.5


def _check_models(method: str, models: Sequence[Candidate]) -> None:
    first, *others = models
    for other in others if method != "crosscoder" else ():
        if other.width != first.width:
            raise MismatchError(
                f"{method} needs models of one width: {first.name} has {first.width}, and {other.name} {other.width}. "
                "Use --method crosscoder."
            )
        if method in ("tracking", "transcoder") and not (
            first.is_built_like(other) and Tokenization([first, other], 1).alike
        ):
            raise MismatchError(f"{method} needs one architecture and vocabulary, and {other.name} has another.")


def _check_room(models: Sequence[Candidate], size: int) -> None:
    """Each model was planned as if it were alone on its device."""
    plans = [model.plan for model in models if model.plan and model.device == models[0].device]
    training = _COPIES * 2 * size * sum(model.width for model in models) * 4
    place = "auto" if any(plan.device == "auto" for plan in plans) else models[0].device
    if (needed := sum(plan.needed_bytes for plan in plans) + training) > (free := free_memory(place)):
        raise ModelError(
            f"The models and {size:,} features need {needed / 1e9:.1f} GB together, and {free / 1e9:.1f} GB are free. "
            "Try a smaller --size, --quantize 8bit, or --device auto for several GPUs."
        )


def _schedule(options: FeatureKeywords, usual: dict[str, int], tokens: int, size: int, width: int) -> Schedule:
    if (k := options.k or max(1, min(usual["k"], size // 4))) >= size:
        raise InputError(f"--k must be less than the {size:,} features; got {k}.")
    passes = options.passes or min(max(round(_LEAST_SEEN / tokens), 2), _MOST_PASSES)
    batch = min(usual["batch"], min(tokens, options.buffer) // 16)
    rate = options.learning_rate or usual_rate(width, tokens * passes / batch)
    return Schedule(tokens, passes, options.buffer, batch, k, rate, options.seed)
