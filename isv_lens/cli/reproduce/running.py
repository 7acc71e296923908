"""Running the experiments: first all that can fail early, then one model at a time."""

import gc
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from isv_lens.cli import iti, mine
from isv_lens.cli.concept_options import concept_from_options
from isv_lens.cli.job import Job, start_job
from isv_lens.cli.loader import Loader
from isv_lens.cli.options import WorkerOptions
from isv_lens.cli.output import say
from isv_lens.cli.reproduce.departures import with_departures
from isv_lens.cli.reproduce.estimate import describe_calls, sizes_of, work_of
from isv_lens.cli.reproduce.protocol import Protocol
from isv_lens.cli.scorer_options import build_scorer
from isv_lens.core.errors import IsvLensError, StorageError, first_line
from isv_lens.data import Concept
from isv_lens.paper.experiments import Experiment, record_experiments
from isv_lens.run.folder import RunFolder
from isv_lens.scoring import Scorer
from isv_lens.scoring.judge import Judge
from isv_lens.scoring.judge.errors import CallLimitError, JudgeError
from isv_lens.scoring.judge.scorer import DEFAULT_MAX_CALLS


def run_all(protocol: Protocol, path: Path, spread: WorkerOptions) -> list[Experiment]:
    """Returns the experiments that failed."""
    folder = RunFolder(path)
    with folder.locked(), closing(Loader(protocol.model_options, spread)) as connection:
        if "vectors" in folder.record():
            raise StorageError(f"{path} holds a single run, and not a reproduction. Choose another --out.")
        for kind in protocol.kinds:
            folder.check(f"reproduce {kind}", protocol.settings(kind))
        runner = _Runner(protocol, folder)
        runner.read_concepts()
        runner.try_judge()
        _ = connection.cluster  # one Ray for all models; each gets its own workers
        loaders = runner.plan_models(spread)
        say(f"Output: {path}")
        folder.extend("repeat", "commands", [shlex.join(["isv-lens", *sys.argv[1:]])])
        record_experiments(path, runner.experiments)
        for model in list(loaders):
            with closing(loaders.pop(model)) as loader:
                runner.run_model(model, loader)
            del loader
            # A model's hooks and modules refer to each other, so only the collector frees its weights.
            gc.collect()
            torch.cuda.empty_cache()
    return [one for one in runner.experiments if one.state == "failed"]


@dataclass(eq=False)
class _Runner:
    protocol: Protocol
    folder: RunFolder
    experiments: list[Experiment] = field(init=False)
    concepts: dict[str, Concept] = field(default_factory=dict)
    calls: int = 0  # of all judges, since --max-calls is for the whole command

    def __post_init__(self) -> None:
        self.experiments = [one for model in self.protocol.models for one in self.protocol.experiments(model)]

    def read_concepts(self) -> None:
        for name, given in self.protocol.concepts.items():
            with self._failing(name, self._waiting(concept=name)):
                concept = concept_from_options(given, None, None, None, None, self.protocol.options.seed)
                self.concepts[name] = concept

    def try_judge(self) -> None:
        """Every concept's rubric is read, and one answer is graded."""
        if not (self.protocol.judged and self.concepts):
            return
        try:
            judges = [self.protocol.judge.build(concept, None) for concept in self.concepts.values()]
            judges[0].check()
        except JudgeError as error:
            raise JudgeError(f"{error} To run without a judge: --iti-scorer likelihood, or --preset small.") from None
        self.calls += judges[0].calls

    def plan_models(self, spread: WorkerOptions) -> dict[str, Loader]:
        """A model that is gated, or does not fit, is told of now and not when its turn comes."""
        protocol, loaders, most_calls = self.protocol, {}, 0
        for name, given in protocol.models.items():
            loaders[name] = Loader(replace(protocol.model_options, given_model=given), spread)
            with self._failing(name, self._waiting(model=name)):
                _ = loaders[name].plan
            for one in self._waiting(model=name):
                with self._failing(str(one), [one]):
                    sizes = sizes_of(self.concepts[one.concept])
                    most_calls += work_of(one, protocol, sizes, loaders[name].plan.shape).calls
        if most_calls:
            say(describe_calls(most_calls, protocol))
        return loaders

    def run_model(self, name: str, loader: Loader) -> None:
        if waiting := self._waiting(model=name):
            with self._failing(name, waiting):
                _ = loader.model, loader.workers
        for one in self._waiting(model=name):
            say(f"\nExperiment {self.experiments.index(one) + 1} of {len(self.experiments)}: {one}")
            with self._failing(str(one), [one]):
                self._run(one, loader)
            record_experiments(self.folder.path, self.experiments)
        record_experiments(self.folder.path, self.experiments)

    def _run(self, one: Experiment, loader: Loader) -> None:
        protocol, concept = self.protocol, self.concepts[one.concept]
        options = protocol.run_options(one, concept, loader.plan.source, loader.plan.shape, self.folder.path)
        with start_job(loader, options, concept) as job:
            if one.kind == "iti":
                search = protocol.search(protocol.n_questions("iti", one.concept, *sizes_of(concept)[1:])[1])
                with self._scorer(one, job, iti.most_calls(job, search)) as scorer:
                    iti.run(job, search, scorer, stability=False)
            else:
                mining = protocol.mining(one.kind)
                with self._scorer(one, job, mine.most_calls(job, mining)) as scorer:
                    mine.run(job, mining, scorer)
        job.finish("iti.csv" if one.kind == "iti" else "mine.csv")
        self.folder.claim(f"reproduce {one.kind}", protocol.settings(one.kind))
        done = with_departures(one, protocol, sizes_of(concept)).model_copy(update={"state": "done"})
        self.experiments[self.experiments.index(one)] = done

    @contextmanager
    def _scorer(self, one: Experiment, job: Job, most_calls: int) -> Iterator[Scorer]:
        name, options = self.protocol.scorer(one.kind), self.protocol.judge
        limit = options.max_calls or DEFAULT_MAX_CALLS
        spent = CallLimitError(
            f"The judge has made its {limit:,} calls. All grades are kept: run again to go on, or raise --max-calls."
        )
        if name == "judge" and self.calls >= limit:
            raise spent
        scorer = build_scorer(job, name, replace(options, max_calls=limit - self.calls), most_calls)
        try:
            yield scorer
        except CallLimitError:
            raise spent from None
        finally:
            self.calls += scorer.calls if isinstance(scorer, Judge) else 0

    def _waiting(self, **wanted: str) -> list[Experiment]:
        wanted |= {"state": "unfinished"}
        return [one for one in self.experiments if wanted.items() <= dict(one).items()]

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
            self.experiments = [one.failed(reason) if one in affected else one for one in self.experiments]
