"""Every command on one and on two pretend GPUs, and on a real one if there is one, gives what it gives on the CPU.

To add one, put it in `COMMANDS`. Give each size whose default depends on the device.
"""

from contextlib import nullcontext
from functools import cache
from unittest.mock import patch

import pandas as pd
import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.analysis import ANALYSES
from isv_lens.analyses.behaviours.hypotheses import Hypothesis
from isv_lens.models.adapter import ModelAdapter
from tests.support import tiny
from tests.support.case import MIN_AUC, small_concept
from tests.support.pretend_devices import DeviceError, pretend_devices
from tests.support.scripted import script_quiz

REAL, needs_gpu = "real", pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FEW = {"min_auc": MIN_AUC, "max_questions": 8}
HEADS = FEW | {"heads": "0.1,1.2"}
SEARCH = FEW | {"ks": [2], "alphas": [1], "goal": "promote", "max_test_questions": 8, "method": "gradient"}
SEARCH |= {"stability": False}
TRACE = [{"clean": "The old tower is in", "subject": "old tower", "answer": " the", "foil": " a"}] * 2
# A GPU would stand idle each time that one of these read a value on the host.
IN_A_PASS = {f"isv_lens.engine.{name}" for name in ("passes", "measurements", "patch_passes", "tree_attention")}
IN_A_PASS |= {"isv_lens.core.interventions", "isv_lens.core.operators"}


def letters(question, answer):
    return sum(map(ord, answer)) % 97 / 97


def generate(run):
    vectors = run.fit()
    bundle = isv.steer(vectors, (0, 1), 9, positions="last") + isv.ablate(vectors, (3, 0))
    bundle += isv.clamp(vectors, (2, 1), 5, positions="generated")
    questions = [row.prompt for row in run.concept.test]
    greedy = isv.generate(run.model, questions[:2], bundle, max_new_tokens=10)
    return greedy + isv.generate(run.model, questions, bundle, max_new_tokens=10, temperature=1)


def features(run):
    """So few steps that rounding cannot lead the training elsewhere."""
    texts, sizes = [" ".join(row.values()) for row in tiny.rows()[:60]], {"size": 64, "k": 24, "tokens": 1000}
    found = run.features(other=run.path.parents[1] / "other", texts=texts, passes=1, top=1, **sizes)
    alone = isv.features(run.model, texts=texts, passes=4, top=1, **sizes)
    assert alone.fits
    return pd.concat([found.fit, alone.fit, alone.table[:1]])


def behaviours(run):
    """A random helper names no difference, so it is given one to test."""
    with (
        patch("isv_lens.analyses.behaviours.compute.propose", lambda *_: [Hypothesis("is long", "model")]),
        patch.multiple("isv_lens.scoring.helper.local", LEAST_CHANCE=0),
        patch.multiple("isv_lens.scoring.helper.asking", SURE=0, with_examples=lambda task, examples, asked: asked),
    ):
        options = {"max_prompts": 12, "tokens": 3, "helper": run.model, "cache": run.path.with_name("calls")}
        return run.behaviours(bundle=isv.steer(run.fit(), (0, 1), 9), **options)


def export(run, format, site):
    bundle = isv.steer(run.fit(site=site), 2 if site == "resid" else [(0, 1), (3, 0)], 3)
    done = isv.export(run.model, bundle, run.path / "export", format, concept=run.concept)
    return [[done.check.effect, done.check.conclusive, done.effect.drift]]


# Each takes a run in a new folder, and returns a result, or anything that makes a DataFrame.
COMMANDS = {
    "fit": lambda run: run.fit(site="mlp", direction="pca", read="mean").to_frame(),
    "spoof": lambda run: run.spoof(**HEADS, alphas=[-2, 0, 2]),
    "spoof exact": lambda run: run.spoof(**HEADS, alphas=[-2, 0, 2], method="exact", stability=False, extras=False),
    "explain": lambda run: run.explain(**FEW, heads="0.1", paths=1, held_out=4),
    "mine": lambda run: run.mine(**HEADS, alphas=[-2, -1, 1, 2], min_effect=0, n_selected=1),
    "iti": lambda run: run.iti(**SEARCH, scorer="likelihood", ranking="probe", scaling="sigma", rule="paper"),
    "compare": lambda run: run.compare(**SEARCH, scorer=letters, layers=[1], steps=1),
    "localize": lambda run: run.localize(top_k=2, max_questions=4),
    "localize pairs": lambda run: isv.localize(run.model, TRACE, site="resid", draws=2),
    "layers": lambda run: run.layers(layers=[0, 1, 2], max_questions=4, max_drift=100),
    "diff": lambda run: run.diff(other=run.path.parents[1] / "other", **HEADS, max_samples=100),
    "features": features,
    "behaviours": behaviours,
    "generate": generate,
    "check": lambda run: [(row.job, row.verdict) for row in isv.check(run.model, progress=False).rows],
    "export hooks": lambda run: export(run, "hooks", "head"),
    "export weights": lambda run: export(run, "weights", "head"),
    "export gguf": lambda run: export(run, "gguf", "resid"),
}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    """Few tokens, and limits on damage that a random model meets, so that the searches go on to the end."""
    monkeypatch.setattr("isv_lens.scoring.fluency.N_TOKENS", 3)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_EXTRA_LOSS", 100)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_REPEATS", 1)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 2)
    script_quiz(monkeypatch, lambda i, steering: True)


@pytest.fixture(scope="module")
def outcome(llama, tmp_path_factory):
    """A command's tables on `n` GPUs, and those GPUs. Each model is loaded once, and stays on its devices."""
    root = tmp_path_factory.mktemp("devices")
    tiny.save_architecture("llama", root / "other", seed=1)

    @cache
    def loader(n):
        return isv.Run(
            llama.folder, device={0: "cpu", REAL: "cuda"}.get(n, "auto"), dtype="float32", progress=False
        ).loader

    @cache
    def call(command, n):
        with pretend_devices(n) if n in (1, 2) else nullcontext() as gpus:
            run = isv.Run(loader(n), small_concept(), root / str(n) / command, progress=False)
            assert {str(weight.device) for weight in run.model.parameters()} == (
                {f"cuda:{i}" for i in range(1 if n == REAL else n)} or {"cpu"}
            )
            found = COMMANDS[command](run)
            return found.csv_files() if isinstance(found, isv.Result) else {command: pd.DataFrame(found)}, gpus

    return call


@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.bridge), pytest.param(REAL, marks=needs_gpu)])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_gives_the_cpus_values(outcome, command, n):
    (expected, _), (found, gpus) = outcome(command, 0), outcome(command, n)
    assert n == REAL or not gpus.readers & IN_A_PASS
    assert found.keys() == expected.keys()
    assert any(len(table) for table in expected.values())
    for name, table in expected.items():
        pd.testing.assert_frame_equal(found[name], table, rtol=2e-3, atol=2e-4, obj=name)


def test_no_built_in_analysis_is_left_out():
    built_in = {name for name, kind in ANALYSES.items() if kind.__module__.startswith("isv_lens")}
    assert built_in <= COMMANDS.keys()


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["gemma3-multimodal", "olmo3", "gpt2"])
def test_other_architectures_run_in_bf16_on_two_gpus(cases, name):
    case = cases(name)

    def scores(model):
        return case.response(model).spoof_scores([(0, 1)], "gradient").to_frame()

    expected, bundle = scores(case.load(dtype="bfloat16")), isv.steer(case.vectors, (3, 0), 2)
    with pretend_devices(2) as gpus:
        model = case.load(device="auto", dtype="bfloat16")
        pd.testing.assert_frame_equal(scores(model), expected, rtol=0.1, atol=0.02)
        assert "isv_lens.engine.runner" in gpus.readers
        assert not gpus.readers & {*IN_A_PASS, "isv_lens.engine.model_copy"}
        isv.generate(model, "Why?", bundle, max_new_tokens=2)


@pytest.mark.bridge
def test_a_tensor_that_the_engine_left_on_the_cpu_is_caught(llama, monkeypatch):
    monkeypatch.setattr(ModelAdapter, "device", torch.device("cpu"))
    with pretend_devices(1), pytest.raises(DeviceError, match="cpu and cuda:0"):
        isv.fit_vectors(llama.load(device="cuda"), llama.concept)
