"""What holds for every format: the check, the card, and that a failure leaves nothing."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, MismatchError, ModelError, StorageError
from isv_lens.exporting import biases, hooks_format, procedure
from tests.support import tiny

HEADS = [(0, 1), (2, 3)]


@pytest.fixture
def bundle(llama):
    return isv.steer(llama.vectors, HEADS[0], 6) + isv.steer(llama.vectors, HEADS[1], -6)


def card(done):
    return (done.path / "README.md").read_text()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_that_reloads_wrong_is_not_put_in_place(llama, bundle, dtype, monkeypatch, tmp_path):
    model, out, plan = llama.load(dtype=dtype), tmp_path / "new" / "out", procedure.plan_weights
    # The usual trick: biases that the config does not declare.
    monkeypatch.setattr(procedure, "plan_weights", lambda *args: replace(plan(*args), settings={}))
    with pytest.raises(ModelError, match="does not reload whole"):
        isv.export(model, bundle, out, "weights")
    monkeypatch.setattr(hooks_format, "_target", lambda *_: {"module": "self_attn.o_proj", "at": "output"})
    with pytest.raises(ModelError, match="does not give the steered"):
        isv.export(model, bundle, out, "hooks")
    assert not list(tmp_path.iterdir())


def test_a_fault_is_caught_also_where_the_steering_is_faint(llama, bundle, monkeypatch, tmp_path):
    monkeypatch.setattr(biases, "_add", lambda offset, bias: bias)
    with pytest.raises(ModelError, match="does not give the steered"):
        isv.export(llama.model, 5e-4 * bundle, tmp_path / "out", "weights")


def test_steering_that_rounding_hides_is_said_to_be_unchecked(llama, bundle, tmp_path):
    with pytest.warns(UserWarning, match="could not tell"):
        done = isv.export(llama.load(dtype="bfloat16"), 1e-9 * bundle, tmp_path / "out")
    assert "could not tell" in card(done)


def test_nothing_is_overwritten_or_left_behind(llama, bundle, monkeypatch, tmp_path):
    (tmp_path / "mine").write_text("mine")
    for out in (tmp_path, tmp_path / "mine", tmp_path / "mine" / "below", llama.folder):
        with pytest.raises(StorageError):
            isv.export(llama.model, bundle, out)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(StorageError, match="are free"):
            isv.export(llama.model, bundle, tmp_path / "out", "weights")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(procedure, "write_card", interrupt)
    with pytest.raises(KeyboardInterrupt):
        isv.export(llama.model, bundle, tmp_path / "new" / "out", "weights")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "mine")]

    monkeypatch.setattr(procedure, "write_card", lambda *_: (tmp_path / "raced").mkdir() or "")
    with pytest.raises(StorageError, match="overwrites nothing"):
        isv.export(llama.model, bundle, tmp_path / "raced")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "raced"]


def test_another_model_a_hooked_one_and_a_concept_without_test_rows_are_refused(llama, cases, bundle, tmp_path):
    with pytest.raises(MismatchError):
        isv.export(cases("qwen2").model, bundle, tmp_path / "out")
    with bundle.on(llama.model), pytest.raises(InputError, match="hooks attached"):
        isv.export(llama.model, bundle, tmp_path / "out")
    concept = isv.load_concept(train=tiny.rows()[:8], validation=tiny.rows()[8:16])
    with pytest.raises(DataError, match="no test rows"):
        isv.export(llama.model, bundle, tmp_path / "out", concept=concept)


def test_the_card_has_the_effect_that_plain_hugging_face_measures(llama, bundle, tmp_path):
    done = isv.export(llama.model, bundle, tmp_path / "out", concept=llama.concept)
    offsets = llama.offsets(HEADS[:1], 6) | llama.offsets(HEADS[1:], -6)
    for reading, own in ((done.effect.unsteered, None), (done.effect.steered, offsets)):
        expected = np.mean([llama.plain.likelihood(row, own) for row in llama.concept.test])
        assert reading.score == pytest.approx(expected, abs=1e-5)
        assert f"{expected:.3f} [" in card(done)
    assert all(fact in card(done) for fact in (f"`{llama.folder.name}`", "0.1 (+6)", "2.3 (-6)", "8 test questions"))
    assert not done.cautions


def test_only_the_very_concept_of_the_vectors_is_loaded_by_name(llama, tmp_path):
    named = isv.load_concept("optimism", seed=3)
    namesake = isv.load_concept(tiny.rows()[:24], name="optimism")
    for concept, measured in ((named, True), (namesake, False)):
        vectors = isv.fit_vectors(llama.model, concept, seed=3)
        done = isv.export(llama.model, isv.steer(vectors, HEADS, 5), tmp_path / str(measured))
        assert (done.effect.steered is not None, "concept was not measured" not in card(done)) == (measured, measured)
        assert done.effect.drift > 0


def test_a_searched_bundle_carries_its_test_result_only_while_it_is_unchanged(llama, monkeypatch, tmp_path):
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_EXTRA_LOSS", 100)
    scores = llama.response().spoof_scores(llama.vectors.top(2), "gradient")
    found = isv.search_iti(
        llama.model, llama.vectors, llama.concept, scores, "likelihood", ks=[2], alphas=[3], goals=["suppress"]
    )
    chosen = isv.load_bundle(found.bundle("iti-rrf", "suppress").save(tmp_path / "chosen"))
    effect, rows = isv.export(llama.model, chosen, tmp_path / "out").effect, found.table.set_index("method")
    assert (effect.unsteered.score, effect.steered.score) == (rows.score["baseline"], rows.score["iti-rrf"])
    assert (effect.steered.ci_low, effect.drift) == (rows.ci_low["iti-rrf"], rows.drift["iti-rrf"])
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"Chosen to suppress the concept, it has an effect of {rows.effect['iti-rrf']:+.3f}" in card
    assert [sample.steered for sample in effect.samples] == found.samples.query("method == 'iti-rrf'").answer[
        :3
    ].tolist()
    assert card.count("- Steered: ") == 3
    for i, changed in enumerate([2 * chosen, -chosen, chosen + chosen]):
        assert isv.export(llama.model, changed, tmp_path / str(i)).effect.steered is None
    edited = llama.load()
    with torch.no_grad():
        next(edited.parameters()).mul_(1.1)
    assert procedure.recorded_effect(chosen, procedure.ModelAdapter.of(edited)) is None


def test_template_arguments_reach_the_recipient_and_names_stay_text(cases, tmp_path):
    case = cases("qwen3")
    concept = isv.load_concept(tiny.rows()[:24], name="a`\n# <b>")
    bundle = isv.steer(isv.fit_vectors(case.model, concept), HEADS, 5)
    done = isv.export(case.model, bundle, tmp_path / "out", template_args={"enable_thinking": True})
    ids = hooks_format.read_hooks(done.path)["prompt"](case.plain.tokenizer, "Why?")
    assert case.plain.tokenizer.decode(ids[0]).endswith("<think>")
    assert "Concept `` a` # <b> ``" in card(done)


def test_the_command_finds_the_bundles_model(run, llama, bundle, tmp_path):
    bundle.save("mine")
    isv.save_rows(isv.load_rows(tiny.rows()[:24]), tmp_path / "rows.jsonl")
    options = ["--format", "weights", "--scale", 0.5, "--concept", "rows.jsonl"]
    with pytest.warns(UserWarning, match="held out"):
        done = run("export", "--bundle", "mine.safetensors", *options)
    assert (done.code, "test questions of `rows`" in done.out) == (0, True)
    assert "0.1 (+3)" in (tmp_path / "exports" / "mine-weights" / "README.md").read_text()


def test_the_command_refuses_before_it_loads_weights(run, bundle, monkeypatch, tmp_path):
    bundle.save("mine")
    hf.MistralConfig(**tiny.SIZES).save_pretrained(tmp_path / "mistral")
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    for options, reason in [
        (["--format", "gguf"], "MLP"),
        (["--format", "weights", "--model", tmp_path / "mistral"], "cannot declare"),
        (["--format", "weights", "--quantize", "8bit"], "quantised"),
        (["--out", "."], "overwrites nothing"),
        (["--columns", "question=q"], "your own data"),
    ]:
        failed = run("export", "--bundle", "mine", *options)
        assert (failed.code, reason in failed.err.splitlines()[-1]) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.safetensors", "mistral"]
