"""The settings of `behaviours`, and `behaviours` in a run."""

from typing import TYPE_CHECKING, Any

from isv_lens.analyses.analysis import Analysis
from isv_lens.analyses.diff.config import OTHER_PANEL, OtherModel
from isv_lens.analyses.helper_options import HelperOptions
from isv_lens.core.config import option
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.analyses.behaviours.result import Behaviours
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run

LEAST_PROMPTS = 12
_FIRST, _ANSWERS = "The first model", "Answers"


class FindBehaviours(Analysis, OtherModel, HelperOptions):
    """Say in words how two models' answers differ, and test each hypothesis on held-out prompts.

    Either side is a local model, a name at an endpoint, or a file of questions and answers.
    """

    name, needs_model = "behaviours", False

    model_url: str | None = option(None, "The endpoint of --model, with any key in ISV_LENS_MODEL_KEY.", _FIRST)
    bundle: Any = option(None, "Steers --model, to find a steering's side effects.", _FIRST, metavar="FILE")
    system: str | None = option(None, "A system prompt for --model.", _FIRST)
    other: Any = option(None, "As --model.", OTHER_PANEL, shown="--model, with no bundle or system prompt")
    other_url: str | None = option(None, "Its endpoint, with any key in ISV_LENS_OTHER_KEY.", OTHER_PANEL)
    other_bundle: Any = option(None, "As --bundle.", OTHER_PANEL, metavar="FILE")
    other_system: str | None = option(None, "As --system.", OTHER_PANEL)
    prompts: Any = option(None, "Your own questions.", _ANSWERS, shown="model-written, everyday ones", metavar="FILE")
    max_prompts: int = option(150, "A third make hypotheses, and the rest test them.", _ANSWERS, ge=LEAST_PROMPTS)
    tokens: int = option(64, "The longest answer.", _ANSWERS, ge=1)
    temperature: float = option(0.7, "0 is greedy. The two sides draw apart.", _ANSWERS, ge=0, allow_inf_nan=False)
    hypotheses: int = option(6, "The most to test.", ge=1)
    fdr: float = option(0.05, "The false discovery rate among those accepted.", gt=0, lt=1)
    dry_run: bool = option(False, "Count the calls, and stop.", flag="--dry-run")

    @property
    def names_other(self) -> bool:
        return any(getattr(self, name) is not None for name in OtherModel.model_fields)

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        from isv_lens.analyses.behaviours.sides import short_name

        steering = [short_name(bundle) for bundle in (self.bundle, self.other_bundle) if bundle is not None]
        models = [short_name(model) for model in (run.options.model, self.other) if model is not None]
        return "-vs-".join(models) or "models", "-".join([self.name, *steering])

    def check(self, job: "Job") -> None:
        options = job.options
        if options.workers or options.ray_address:
            raise InputError("behaviours runs in one process, and takes no --workers or --ray-address.")
        settings = self.other_url, self.bundle, self.other_bundle, self.system, self.other_system
        if not self.names_other and all(setting is None for setting in settings):
            raise InputError("There is nothing to compare: give --other, --bundle or --system.")

    def preview(self, job: "Job") -> str | None:
        from isv_lens.analyses.behaviours.compute import Study

        if not self.dry_run:
            return None
        self.check(job)
        return str(Study.plan(self, job))

    def compute(self, job: "Job") -> "Behaviours":
        from isv_lens.analyses.behaviours.compute import Study

        study = Study.plan(self, job)
        job.require(self.name, study.settings)
        job.say(str(study))
        return study.run()
