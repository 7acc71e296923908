"""Each trial runs on the route that the engine chooses, and again on the model's own forward pass."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from isv_lens.core.config import takes
from isv_lens.core.display import aligned
from isv_lens.core.errors import InputError, SlowRouteWarning, first_line
from isv_lens.core.progress import progress_bar, say
from isv_lens.core.provenance import without_paths
from isv_lens.data import examples, load_concept
from isv_lens.data.rows import last_text
from isv_lens.diagnostics import machine
from isv_lens.diagnostics.config import CheckOptions
from isv_lens.diagnostics.trials import TRIALS, Generation, Inputs, Trial
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.agreement import tolerance
from isv_lens.models.chat import Chat
from isv_lens.models.loading import load_model
from isv_lens.models.random_weights import plan_random, random_model
from isv_lens.run.loader import Loader
from isv_lens.run.options import RunOptions

_TEXTS = {True: 8, False: 64}  # on a CPU, and on a GPU
_REGRET_SHARE = 0.25  # of the tolerance. A token is wrong only at a near tie, so the mean gap is far below the error
_FAILED = "The check failed; please report this. A job that fell back is still right, but slow."


class Row(NamedTuple):
    job: str
    verdict: Literal["ok", "skipped", "MISMATCH", "FELL BACK", "FAILED"]
    error: float = math.nan
    limit: float = math.nan
    seconds: float = math.nan
    plain_seconds: float = math.nan
    note: str = ""


@dataclass(frozen=True, repr=False)
class Check:
    """Print it for a bug report. `passed` is false unless every job that the model allows ran tuned, and agreed."""

    facts: dict[str, str]
    rows: list[Row]

    @property
    def passed(self) -> bool:
        return all(row.verdict in ("ok", "skipped") for row in self.rows)

    def __repr__(self) -> str:
        def cells(row: Row) -> list[str]:
            numbers = [f"{row.error:.1e}", f"{row.limit:.2g}", f"{row.seconds:.2f}", f"{row.plain_seconds:.2f}"]
            return [row.job, *([""] * 4 if math.isnan(row.limit) else numbers), row.verdict]

        table = aligned(["job", "error", "limit", "tuned s", "plain s", "verdict"], list(map(cells, self.rows)))
        notes = dict.fromkeys(row.note for row in self.rows if row.note)
        end = "No tuned route differs from the plain one." if self.passed else _FAILED
        return "\n".join([*(f"{name}: {fact}" for name, fact in self.facts.items()), "", table, "", *notes, end])


@takes(CheckOptions)
def check(model: Any = None, *, progress: bool = True, **options: Any) -> Check:
    """Compare each tuned route with the model's own forward pass, on this machine.

    Args:
        model: a name, a folder or a model in memory.
    """
    given = CheckOptions(model=model, **options)
    pairs = examples(load_concept("optimism").train, "open-ended")
    lm = ModelAdapter.of(_load(given, [f"{last_text(pair.prompt)} {pair.answer}" for pair in pairs], progress))
    if lm.has_hooks():
        raise InputError("This model has hooks attached, so it takes the plain route and there is nothing to compare.")
    chat = Chat(lm, given.template_args)
    inputs = Inputs(lm, [chat.encode(pair.prompt, pair.answer) for pair in pairs[: _TEXTS[lm.device.type == "cpu"]]])
    jobs = {trial.name: partial(_compare, trial) for trial in TRIALS} | {"generating": _compare_generation}
    absent, rows = {trial.name for trial in TRIALS if not inputs.has(trial.kind)}, []
    with progress_bar("Checking", len(jobs), progress) as bar:
        for name, job in jobs.items():
            rows.append(Row(name, "skipped") if name in absent else _row(name, partial(job, inputs)))
            bar.update()
    devices = sorted({weight.device for weight in lm.model.parameters()}, key=str)
    facts = {
        "Versions": machine.versions(),
        "Device": machine.describe(devices),
        "Model": f"{without_paths(lm.info.name)}, {lm.info.quantize or lm.info.dtype}, {lm.shape}",
        "Peak memory": f"{machine.peak_memory(devices) / 1e9:.1f} GB, with the plain route",
    }
    return Check(facts, rows)


def _load(options: CheckOptions, texts: list[str], progress: bool) -> Any:
    loader = Loader(RunOptions.of(options, progress=progress))
    if not options.random_weights:
        return loader.model
    if not loader.is_named or options.quantize or options.adapter:
        raise InputError("Random weights need a model's name or folder, and cannot be quantised or adapted.")
    plan = plan_random(loader.source, options.device, options.dtype, options.revision)
    if progress:
        say(f"Model: {plan}, with random weights")
    model, tokenizer = random_model(plan, texts)
    return load_model(model, tokenizer=tokenizer)


def _row(name: str, job: Callable[[], tuple[float, float, float, float]]) -> Row:
    """One job's crash must not hide what the others would show."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowRouteWarning)
        try:
            error, limit, *seconds = job()
        except Exception as fault:
            note = f"{name}: {type(fault).__name__}: {without_paths(first_line(fault))}"
            return Row(name, "FAILED", note=note)
    note = next((str(warning.message) for warning in caught if warning.category is SlowRouteWarning), "")
    verdict: Any = "FELL BACK" if note else "ok" if error <= limit else "MISMATCH"
    return Row(name, verdict, error, limit, seconds[0], seconds[1], without_paths(note))


def _compare(trial: Trial, inputs: Inputs) -> tuple[float, float, float, float]:
    job = trial.prepare(inputs)
    job()  # the first call also checks the short cut, and warms the device up
    found, seconds = machine.timed(job)
    with _plain(inputs.lm):
        expected, plain_seconds = machine.timed(job)
    error = float((found - expected).norm() / expected.norm())
    return error, tolerance(inputs.lm.dtype, trial.is_effect), seconds, plain_seconds


def _compare_generation(inputs: Inputs) -> tuple[float, float, float, float]:
    generation = Generation.of(inputs)
    generation.write()
    answers, seconds = machine.timed(generation.write)
    with _plain(inputs.lm):
        regret, plain_seconds = generation.regret(answers), machine.timed(generation.write)[1]
    return regret, _REGRET_SHARE * tolerance(inputs.lm.dtype), seconds, plain_seconds


@contextmanager
def _plain(lm: ModelAdapter) -> Iterator[None]:
    """A user's hook must see whole passes, so any hook turns every short cut off."""
    with (
        warnings.catch_warnings(action="ignore", category=SlowRouteWarning),
        lm.model.hooks(fwd_hooks=[(lm.shape.all_heads()[0].point.name, lambda z, hook: None)]),
    ):
        yield
