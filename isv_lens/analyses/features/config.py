"""The settings of `features`, and `features` in a run."""

from typing import TYPE_CHECKING, Any, Literal

from isv_lens.analyses.analysis import Analysis
from isv_lens.analyses.diff.config import OTHER_PANEL, OtherModel
from isv_lens.core.config import Config, UserPath, option
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.analyses.features.result import Features
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run

Method = Literal["crosscoder", "sae", "diff-sae", "stagewise", "tracking", "transcoder"]
_METHODS = (
    "crosscoder: one dictionary for both models, of any widths. sae: the first model's SAE, applied to both. "
    "diff-sae: an SAE of their difference. stagewise: an SAE tuned to the new data and the new model in turn. "
    "tracking: an SAE tuned along checkpoints. transcoder: an adapter that turns one MLP into the other's."
)
_TEXT, _TRAINING = "Text", "Training"


class TrainingOptions(Config):
    size: int | None = option(None, "Features.", _TRAINING, shown="2 times the width on a CPU, 8 on a GPU", ge=2)
    k: int | None = option(None, "Active on a token, on average.", _TRAINING, shown="32 on a CPU, 64 on a GPU", ge=1)
    passes: int | None = option(None, "How often each token is trained on.", _TRAINING, shown="2 to 16", ge=1)
    buffer: int = option(65_536, "The most tokens whose activations are held and shuffled.", _TRAINING, ge=256)
    learning_rate: float | None = option(
        None, "Adam's.", _TRAINING, shown="by width and length", gt=0, allow_inf_nan=False
    )


class FeatureOptions(TrainingOptions):
    layer: int | None = option(None, "Read the residual stream after this layer.", shown="the middle one")
    method: Method | None = option(None, _METHODS, shown="crosscoder; sae for one model")
    top: int = option(8, "Test and show this many leading features, and as many exclusive ones.", ge=0)
    sae: Any = option(None, "Use this SAELens folder or RELEASE:ID, and train nothing.", metavar="SAE")
    checkpoints: tuple[Any, ...] = option(
        (),
        "For tracking: a model between the two. Repeat it, in order.",
        OTHER_PANEL,
        flag="--checkpoint",
        metavar="MODEL",
        repeated=True,
    )
    texts: Any = option(
        None,
        "A file, a Hugging Face data set, or `concept`.",
        _TEXT,
        shown="a named concept, or own answers",
        metavar="TEXTS",
    )
    new_texts: Any = option(None, "For stagewise, beside --texts: the fine-tuning data.", _TEXT, metavar="TEXTS")
    tokens: int | None = option(None, "The most to train on.", _TEXT, shown="40,000 on a CPU, 2 million on a GPU", ge=1)
    context: int = option(
        128,
        "The most tokens of one text. A plain text is first cut into pieces of about this size.",
        _TEXT,
        ge=8,
        le=500,
    )

    def method_for(self, n_models: int) -> Method:
        """An option that belongs to one method chooses it."""
        owners: dict[str, Method] = {"sae": "sae", "checkpoints": "tracking", "new_texts": "stagewise"}
        implied = {name: owners[name] for name in self.changed(FeatureOptions) if name in owners}
        method = self.method or next(iter(implied.values()), "crosscoder" if n_models > 1 else "sae")
        for name, owner in implied.items():
            if owner != method:
                raise InputError(f"{name} is for the method {owner}, and this is {method}.")
        if n_models == 1 and method != "sae":
            raise InputError(f"{method} compares two models: give the second with --other.")
        if method == "stagewise" and (self.texts is None) != (self.new_texts is None):
            raise InputError("stagewise takes both --texts and --new-texts, or neither for each model's own answers.")
        return method


class FeatureKeywords(FeatureOptions):
    """What `features` takes as keywords."""

    template_args: dict[str, Any] | None = option(None, "For the chat templates.")
    seed: int = option(0, "For the texts, the training and the random directions.", ge=0)
    batch_tokens: int | None = option(None, "The most tokens in one pass.", ge=1)
    progress: bool = option(True, "Show the time left.")


class FindFeatures(Analysis, FeatureOptions, OtherModel):
    """Learn a sparse dictionary of one layer, and find and test the features in which two models differ."""

    name = "features"

    other: Any = option(None, "As --model, such as a fine-tune of it.", OTHER_PANEL)
    save_sae: UserPath | None = option(None, "Also write the first model's SAE here, for SAELens.", metavar="DIR")

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        loaders = self._loaders(run.loader)
        layer = "" if self.layer is None else f"-{self.layer}"
        return "-vs-".join(loader.short_name for loader in loaders), f"{self.method_for(len(loaders))}{layer}"

    def check(self, job: "Job") -> None:
        options, method = job.options, self.method_for(1 + (self.other is not None))
        if options.transfer or options.workers or options.ray_address:
            raise InputError("features trains in one process, and takes no --transfer, --workers or --ray-address.")
        if self.other is None and (given := self.changed(OtherModel).keys() - {"other"}):
            raise InputError(f"{min(given)} needs --other.")
        if method == "stagewise" and self.texts is None and options.names_concept:
            raise InputError("stagewise reads a concept only as --texts concept or --new-texts concept.")
        if self.save_sae:
            from isv_lens.analyses.features.saelens import check_target

            if self.sae is not None or method not in ("sae", "stagewise", "tracking"):
                raise InputError("--save-sae needs an SAE that is trained here: by sae, stagewise or tracking.")
            check_target(self.save_sae)

    def compute(self, job: "Job") -> "Features":
        from isv_lens.analyses.diff.candidate import Candidate
        from isv_lens.analyses.features.compute import run_plan
        from isv_lens.analyses.features.planning import plan_features
        from isv_lens.models.adapter import ModelAdapter

        shared = {name: getattr(job.options, name) for name in ("template_args", "seed", "batch_tokens", "progress")}
        if self.texts is None and job.options.names_concept:
            shared["texts"] = job.concept
        for name in ("texts", "new_texts"):
            if isinstance(source := getattr(self, name), str) and source == "concept":
                shared[name] = job.concept
        models = [Candidate.of_loader(loader) for loader in self._loaders(job.loader)]
        alone = {"revision": None, "adapter": None, "quantize": None}
        between = [Candidate.of_loader(job.loader.beside(model=one, **alone)) for one in self.checkpoints]
        plan = plan_features(models, between, FeatureKeywords.of(self, **shared))
        job.require("features", plan.settings.model_dump(exclude={"versions"}))
        job.say(str(plan))
        loaded = [job.model, *(other.load() for other in models[1:])]
        for other in loaded[1:]:
            job.require_model("features other", ModelAdapter.of(other).info)
        job.folder.write_sections({})  # which makes the folder a run's, before training is saved there
        found = run_plan(plan, loaded, job.folder.store, job.folder.path and job.folder.path / "units")
        if self.save_sae:
            job.say(f"Wrote {found.save_sae(self.save_sae)}")
        return found

    def _loaders(self, loader: Any) -> list[Any]:
        return [loader] if self.other is None else [loader, self.other_loader(loader)]
