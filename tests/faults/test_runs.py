"""A stored result is never used for something else, no file is lost, and nothing private is shared."""

import io
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import isv_lens as isv
from tests.support import constructed, tiny
from tests.support.case import MIN_AUC

ITI = ["iti", "--scorer", "likelihood", "--ks", 4, "--alphas", 1, "--max-questions", 8, "--max-test-questions", 8]
MINING = {"alphas": [-2, -1, 1, 2], "min_auc": 0, "downstream_auc": MIN_AUC, "min_effect": 9, "progress": False}


pytestmark = pytest.mark.usefixtures("quick")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def add_yarn(folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", lambda config: config["rope_parameters"].update(yarn))


def edit_weights(change):
    def edit(folder):
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(weights, folder / "edited", {"format": "pt"})
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


@edit_weights
def swap_layers(weights):
    first, second = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))
    weights[first], weights[second] = weights[second], weights[first]


@edit_weights
def swap_heads(weights):
    name = "model.layers.1.self_attn.o_proj.weight"
    weights[name] = weights[name].unflatten(1, (4, -1))[:, [1, 0, 2, 3]].flatten(1)


def end_earlier(folder):
    edit_json(folder / "generation_config.json", lambda config: config["eos_token_id"].append(40))


def drop_merges(folder):
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].__delitem__(slice(20, None)))


@pytest.mark.parametrize(
    ("command", "edit", "cause"),
    [
        (["spoof", "--heads", "0.0"], add_yarn, "rope_parameters"),
        (["spoof", "--heads", "0.0"], swap_layers, "the weights"),
        (["spoof", "--heads", "0.0"], swap_heads, "the weights"),
        (
            ["iti", "--rule", "paper", "--ks", 1, "--alphas", 1, "--max-test-questions", 8],
            end_earlier,
            "the end tokens",
        ),
        (["mine", "--heads", "0.0", "--alphas", "-2,-1,1,2"], drop_merges, "the tokenizer"),
    ],
)
def test_an_edited_model_is_refused_and_the_change_is_named(run, cases, command, edit, cause):
    model = Path(shutil.copytree(cases("llama").folder, "model"))
    isv.save_rows(isv.load_rows(tiny.rows()[:30]), "few.jsonl")
    line = [*command, "--model", "./model", "--concept", "few.jsonl", "--min-auc", 0.3, "--out", "out"]
    assert run(*line).code == 0
    before = contents("out")
    edit(model)
    done = run(*line)
    assert (done.code, contents("out")) == (1, before)
    assert cause in done.err.splitlines()[-1]


@pytest.mark.filterwarnings("ignore::isv_lens.SlowRouteWarning")
def test_a_memo_gives_a_hooked_model_its_own_result(case):
    def curves(memo):
        return isv.mine(case.model, case.vectors, case.concept, (1, 2), memo=memo, **MINING).curves.score

    unhooked = curves(memo := {})
    for alpha in (3, -3):
        with isv.steer(case.vectors, (0, 0), alpha).on(case.model):
            assert curves(memo).tolist() == curves({}).tolist() != unhooked.tolist()
    assert curves(memo).equals(unhooked)


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_changed_digit_in_a_unit_is_noticed_and_measured_again(run, on_known):
    assert run(*ITI, *on_known, "--out", "out").code == 0
    table = Path("out/iti.csv").read_text()
    for file in Path("out/units").iterdir():
        file.write_text(file.read_text().replace('"values": [0.', '"values": [9.'))
    assert any('"values": [9.' in file.read_text() for file in Path("out/units").iterdir())
    assert run(*ITI, *on_known, "--out", "out").code == 0
    assert Path("out/iti.csv").read_text() == table


def test_a_search_with_a_memo_repeats_no_pass(case, monkeypatch):
    options = {"ks": [2], "alphas": [1], "goals": ["promote"], "scorer": "likelihood", "memo": {}, "progress": False}
    source = case.vectors.provenance.model_copy(update={"downstream_auc": MIN_AUC})
    vectors = replace(case.vectors, provenance=source)
    first = isv.search_iti(case.model, vectors, case.concept, **options)
    monkeypatch.setattr(torch.nn.Embedding, "forward", None)
    assert isv.search_iti(case.model, vectors, case.concept, **options).table.equals(first.table)


def test_a_tilde_that_the_shell_left_means_the_same_folder(run, on_known, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run(*ITI, *on_known, "--out", tmp_path / "home/runs/x").code == 0
    before = contents("home/runs")
    assert "holds another run" in run(*ITI, *on_known, "--seed", 1, "--out=~/runs/x").err
    assert (contents("home/runs"), Path("~").exists()) == (before, False)


@pytest.mark.filterwarnings("ignore:.*a file of yours")
@pytest.mark.parametrize("name", ["iti-suppress", "iti-promote"])
def test_a_users_own_bundle_is_kept(run, on_known, name):
    assert run("spoof", *on_known, "--max-questions", 8, "--out", "out").code == 0
    file = isv.steer(isv.Vectors.load("out/vectors"), (0, 0), 7).save(f"out/bundles/{name}")
    before = file.read_bytes()
    for _ in range(2):
        assert run(*ITI, *on_known, "--goal", "promote", "--out", "out").code == 0
    assert (file.exists() and file.read_bytes(), len(list(file.parent.iterdir()))) == (before, 3)


def test_a_failed_run_deletes_nothing(run, on_known):
    assert run(*ITI, *on_known, "--out", "out").code == 0
    Path("out/iti.safetensors").write_bytes(b"damaged")
    before = contents("out/bundles")
    assert (run(*ITI, *on_known, "--out", "out").code, contents("out/bundles")) == (1, before)
    Path("out/iti.safetensors").unlink()
    assert (run(*ITI, *on_known, "--out", "out").code, contents("out/bundles").keys()) == (0, before.keys())


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_refusal_claims_nothing(run, known, split):
    def attempt(words):
        rows = {name: constructed.rows()[16 * i :][:16] for i, name in enumerate(("train", "validation", "test"))}
        rows[split][0] = rows[split][0] | {"question": rows[split][0]["question"] + " long" * words}
        for name, part in rows.items():
            isv.save_rows(isv.load_rows(part), f"{name}.jsonl")
        return run(*ITI, "--model", known, *(f"--{name}={name}.jsonl" for name in rows), "--out", "out")

    assert "beyond the model's context" in attempt(5000).err
    assert attempt(0).code == 0


def test_nothing_made_to_be_shared_names_a_folder(run, cases, tmp_path):
    model = shutil.copytree(cases("llama").folder, tmp_path / "ottoline" / "secret-project" / "m")
    isv.save_rows(isv.load_rows(tiny.rows()[:30]), concept := model.parent / "few.jsonl")
    line = ["--model", model, "--concept", concept, "--min-auc", 0.3, f"--out={model.parent}/out"]
    assert run(*ITI, *line, "--figures", "html").code == 0
    assert run("export", "--bundle", model.parent / "out/bundles/iti-promote", "--out", "shared").code == 0
    files = contents("shared") | contents(model.parent / "out")
    assert len(files) > 10
    assert [file.name for file, content in files.items() if re.search(b"secret-project|ottoline", content)] == []


def test_generate_takes_a_bundle_that_ablates_or_clamps(run, known):
    model = isv.load_model(known)
    vectors = isv.fit_vectors(model, constructed.concept())
    for bundle in (isv.ablate(vectors, (0, 0)), isv.clamp(vectors, (0, 0), 50)):
        done = run("generate", "--bundle", bundle.save("bundle"), "--max-new-tokens", 3, "Well?")
        assert done.code == 0
        assert done.out.splitlines()[2] == f"  steered: {isv.generate(model, 'Well?', bundle, max_new_tokens=3)[0]}"


def test_thousands_of_alphas_are_refused_at_once(run, on_known, monkeypatch):
    monkeypatch.setattr(isv.RepresentationResponse, "sweep", None)
    done = run("spoof", *on_known, "--alphas=-5000..5000")
    assert (done.code, "at most" in done.err) == (1, True)


def test_text_that_the_terminal_lacks_is_shown_as_escapes(run, monkeypatch):
    isv.save_rows(isv.load_rows([{"question": "你好吗", "positive": "很好", "negative": "不好"}]), "chinese.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        assert run("data", "show", "chinese.jsonl").code == 0
    assert rb"\u4f60\u597d" in terminal.buffer.getvalue()


def test_a_diff_has_a_report(run, on_known, known):
    constructed.save_negated(known, "negated", constructed.INVERTED)
    assert run("diff", *on_known, "--other", "negated", "--max-samples", 100, "--out", "out").code == 0
    assert run("report", "out").code == 0
    assert "Flipped: 1 of the 2" in Path("out/report.html").read_text()
    assert pd.read_csv("out/diff-heads.csv").flipped.sum() == 1
