from importlib.metadata import version

import pytest
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.core.errors import InputError, ModelError
from isv_lens.engine import steppers
from isv_lens.models import random_weights
from tests.support import tiny


def verdicts(check):
    return {row.job: row.verdict for row in check.rows}


@pytest.fixture
def unchecked(monkeypatch):
    """The engine's own check passes anything, as it would a fault that shows only in larger batches."""
    for module in ("checking", "decoding"):
        for name in ("agree", "agree_when_steered"):
            monkeypatch.setattr(f"isv_lens.engine.{module}.{name}", lambda *_: True)


def test_a_config_is_enough_for_a_report_that_names_no_path(run, tmp_path):
    hf.LlamaConfig(**tiny.SIZES).save_pretrained(tmp_path / "my-model")
    before = torch.get_rng_state()
    done = run("check", "--model", tmp_path / "my-model", "--random-weights", "--dtype", "bf16")
    assert done.code == 0
    assert all(fact in done.out for fact in (version("torch"), "my-model with random weights, bfloat16", "Peak mem"))
    assert done.out.count(" ok\n") == 9
    assert str(tmp_path) not in done.out
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
def test_unlike_layers_pass(cases, name):
    assert set(verdicts(isv.check(cases(name).model, progress=False)).values()) == {"ok"}


@pytest.mark.bridge
def test_a_route_that_the_engine_rejects_exits_with_1(run, case, monkeypatch):
    monkeypatch.setattr("isv_lens.engine.tree_attention._window", lambda *_: None)
    done = run("check", "--model", case.folder, "--dtype", "float32")
    assert (done.code, "FELL BACK" in done.out, "disagrees" in done.out) == (1, True, True)


@pytest.mark.bridge
def test_a_tuned_route_that_crashes_fails_the_check(llama, monkeypatch):
    monkeypatch.setattr("isv_lens.engine.tree_attention._blocks", lambda *_: 1 / 0)
    check = isv.check(llama.load(), progress=False)
    assert (check.passed, verdicts(check)["reading heads"]) == (False, "FELL BACK")


@pytest.mark.bridge
def test_a_fault_that_the_engine_misses_is_found_in_every_job(case, monkeypatch, unchecked):
    monkeypatch.setattr("isv_lens.engine.tree_attention._window", lambda *_: None)
    assert set(verdicts(isv.check(case.load(), progress=False)).values()) == {"MISMATCH"}


def test_lost_steering_in_generation_and_a_crash_are_each_reported(llama, monkeypatch, unchecked):
    step = steppers.CachedStepper.step
    monkeypatch.setattr(steppers.CachedStepper, "step", lambda self, tokens, offsets: step(self, tokens, {}))
    monkeypatch.setattr("isv_lens.engine.patching.Patcher.patch", lambda *_: 1 / 0)
    check = isv.check(llama.load(), progress=False)
    faults = {job: verdict for job, verdict in verdicts(check).items() if verdict != "ok"}
    assert faults == {"generating": "MISMATCH", "patching": "FAILED"}
    assert not check.passed
    assert "patching: ZeroDivisionError" in repr(check)


@pytest.mark.parametrize(("name", "millions"), [("gemma-3-12b", 11766), ("qwen-2.5-14b", 14770), ("olmo-3-7b", 7298)])
def test_the_built_in_configs_have_the_real_sizes(monkeypatch, name, millions):
    monkeypatch.setattr(random_weights, "free_memory", lambda device: 1e9)
    with pytest.raises(ModelError, match=f"{millions:,}M parameters.*does not fit"):
        isv.check(name, random_weights=True, device="cpu")


def test_what_cannot_be_checked_is_refused(llama):
    with pytest.raises(InputError, match="cannot be quantised"):
        isv.check(llama.folder, random_weights=True, quantize="8bit")
    with isv.steer(llama.vectors, (0, 0), 1).on(llama.model), pytest.raises(InputError, match="hooks attached"):
        isv.check(llama.model)
