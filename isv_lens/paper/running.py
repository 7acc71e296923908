"""Running the experiments: first all that can fail early, then one model at a time."""

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from isv_lens.analyses.options import JudgeOptions
from isv_lens.core.config import takes
from isv_lens.core.errors import IsvLensError, StorageError, first_line
from isv_lens.core.progress import say
from isv_lens.data import Concept
from isv_lens.paper.config import ReproduceOptions
from isv_lens.paper.departures import with_departures
from isv_lens.paper.estimate import describe_calls, sizes_of, work_of
from isv_lens.paper.experiments import Experiment, record_experiments
from isv_lens.paper.pooled import Reproduction
from isv_lens.paper.protocol import Protocol
from isv_lens.run.folder import RunFolder
from isv_lens.run.loader import Loader
from isv_lens.run.options import ConceptOptions, RunOptions
from isv_lens.run.run import Run
from isv_lens.scoring.judge import CallLimitError, JudgeError
from isv_lens.scoring.judge.scorer import DEFAULT_MAX_CALLS


@takes(ReproduceOptions)
def reproduce(*, command: str | None = None, **options: Any) -> Reproduction:
    """Run the paper's experiments. An experiment that fails stops no other, and is listed in the result's `failed`.

    `write_report` on the result's `path` writes our tables and figures beside the published numbers.

    Args:
        command: a line for the report, which says how to repeat this.
    """
    protocol = Protocol(ReproduceOptions(**options).with_preset())
    folder = RunFolder(protocol.options.out or Path("runs", f"reproduce-{protocol.options.preset}"))
    with folder.locked(), closing(Loader(RunOptions.of(protocol.options))) as connection:
        if "vectors" in folder.record():
            raise StorageError(f"{folder} holds a single run, and not a reproduction. Choose another --out.")
        for kind in protocol.kinds:
            section, settings = f"reproduce {kind}", protocol.settings(kind)
            if folder.record().get(section, {}).get("rubric") == str(protocol.options.rubric):
                del settings["rubric"]  # format 1 kept its path, as typed
            folder.check(section, settings)
        runner = _Runner(protocol, folder, protocol.experiments())
        runner.read_concepts()
        runner.try_judge()
        loaders = runner.plan_models(connection)
        say(f"Output: {folder}")
        folder.log("commands", *filter(None, [command]))
        record_experiments(folder.path, runner.experiments)
        for model in list(loaders):
            with closing(loaders.pop(model)) as loader:
                runner.run_model(model, loader)
            del loader
            # A model's hooks and modules refer to each other, so only the collector frees its weights.
            gc.collect()
            torch.cuda.empty_cache()
    failed = [experiment for experiment in runner.experiments if experiment.state == "failed"]
    return replace(Reproduction.load(folder.path), failed=failed)


@dataclass(eq=False)
class _Runner:
    protocol: Protocol
    folder: RunFolder
    experiments: list[Experiment]
    concepts: dict[str, Concept] = field(default_factory=dict)
    calls: int = 0  # of all judges, since --max-calls is for the whole command

    def read_concepts(self) -> None:
        for name, given in self.protocol.concepts.items():
            with self._failing(name, self._waiting(concept=name)):
                self.concepts[name] = ConceptOptions(concept=given).load_concept(self.protocol.options.seed)

    def try_judge(self) -> None:
        """Every concept's rubric is read, and one answer is graded."""
        if not (self.protocol.judged and self.concepts):
            return
        try:
            judges = [self.protocol.options.judge(concept) for concept in self.concepts.values()]
            judges[0].check()
        except JudgeError as error:
            raise JudgeError(f"{error} To run without a judge: --iti-scorer likelihood, or --preset small.") from None
        self.calls += judges[0].calls

    def plan_models(self, connection: Loader) -> dict[str, Loader]:
        """A model that is gated, or does not fit, is told of now and not when its turn comes."""
        protocol, loaders, most_calls = self.protocol, {}, 0
        for name, given in protocol.models.items():
            loaders[name] = connection.beside(model=given)  # one Ray for all models; each gets its own workers
            with self._failing(name, self._waiting(model=name)):
                _ = loaders[name].plan
            for experiment in self._waiting(model=name):
                with self._failing(str(experiment), [experiment]):
                    sizes = sizes_of(self.concepts[experiment.concept])
                    most_calls += work_of(experiment, protocol, sizes, loaders[name].plan.shape).calls
        if most_calls:
            say(describe_calls(most_calls, protocol))
        return loaders

    def run_model(self, name: str, loader: Loader) -> None:
        if waiting := self._waiting(model=name):
            with self._failing(name, waiting):
                _ = loader.model, loader.workers
        for experiment in self._waiting(model=name):
            say(f"\nExperiment {self.experiments.index(experiment) + 1} of {len(self.experiments)}: {experiment}")
            with self._failing(str(experiment), [experiment]):
                self._run(experiment, loader)
            record_experiments(self.folder.path, self.experiments)
        record_experiments(self.folder.path, self.experiments)

    def _run(self, experiment: Experiment, loader: Loader) -> None:
        protocol, concept = self.protocol, self.concepts[experiment.concept]
        config = protocol.analysis(experiment, concept, loader.plan.source, loader.plan.shape)
        shared = {name: getattr(protocol.options, name) for name in ("seed", "template_args", "batch_tokens")}
        run = Run(loader, concept, self.folder.path / experiment.folder, **shared)
        if experiment.kind in protocol.judged:
            self._judged(run, config)
        else:
            run.analyse(config)
        run.report()
        self.folder.write_sections({f"reproduce {experiment.kind}": protocol.settings(experiment.kind)})
        done = with_departures(experiment, protocol, sizes_of(concept)).model_copy(update={"state": "done"})
        self.experiments[self.experiments.index(experiment)] = done

    def _judged(self, run: Run, config: Any) -> None:
        limit = self.protocol.options.max_calls or DEFAULT_MAX_CALLS
        spent = CallLimitError(
            f"The judge has made its {limit:,} calls. All grades are kept: run again to go on, or raise --max-calls."
        )
        if self.calls >= limit:
            raise spent
        options = JudgeOptions.of(self.protocol.options, max_calls=limit - self.calls)
        judge = options.judge(run.concept, run.folder.path / "grades.jsonl")
        try:
            run.analyse(type(config).of(config, scorer=judge))
        except CallLimitError:
            raise spent from None
        finally:
            self.calls += judge.calls

    def _waiting(self, **wanted: str) -> list[Experiment]:
        wanted |= {"state": "unfinished"}
        return [experiment for experiment in self.experiments if wanted.items() <= dict(experiment).items()]

    @contextmanager
    def _failing(self, what: str, affected: Sequence[Experiment]) -> Iterator[None]:
        """Whatever goes wrong in the block fails these experiments, and no others."""
        try:
            yield
        except Exception as error:
            reason = str(error)
            if not isinstance(error, IsvLensError):
                traceback.print_exc()
                reason = f"{type(error).__name__}: {first_line(error)}"
            say(f"Failed: {what}: {reason}")
            self.experiments = [entry.failed(reason) if entry in affected else entry for entry in self.experiments]
