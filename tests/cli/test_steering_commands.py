import json
from pathlib import Path

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.spoof.score import Sample
from isv_lens.core.display import printable
from isv_lens.engine import BatchRunner
from tests.support.judge_server import JudgeServer
from tests.support.scripted import script_texts

MINE = ["mine", "--alphas", "-0.2,-0.1,0.1,0.2", "--out", "out"]
ITI = ["iti", "--ks", "2,4", "--alphas", "1,2", "--rule", "paper", "--out", "out"]


@pytest.fixture(autouse=True)
def sound_text(monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)


def test_mine_writes_its_table(run, on_known):
    done = run(*MINE, *on_known, "--min-effect", 0)
    table = pd.read_csv("out/mine.csv")
    assert list(table)[:9] == ["layer", "head", "split", "auc", "s_mono", "s_isv", "s_rsv", "kind", "spoof"]
    assert table.query("split == 'test'").kind.tolist() == ["rsv", "isv"]
    assert "isv*" in done.out
    assert isv.Mining.load("out/mine").check().auc.tolist() == [1, 1]


def test_iti_writes_its_table_and_bundles_that_generate(run, on_known, known):
    assert run(*ITI, *on_known).code == 0
    table = pd.read_csv("out/iti.csv")
    assert list(table)[:9] == ["method", "goal", "k", "alpha", "score", "std", "ci_low", "ci_high", "degraded"]
    assert len(list(Path("out/bundles").iterdir())) == 4

    model, bundle = isv.load_model(known), isv.load_bundle("out/bundles/iti-rrf-suppress")
    done = run("generate", "--bundle", "out/bundles/iti-rrf-suppress", "--scale", 9, "--max-new-tokens", 3, "Well?")
    free, steered = (isv.generate(model, "Well?", hooks, max_new_tokens=3)[0] for hooks in (None, 9 * bundle))
    assert done.out.splitlines()[:3] == ["   prompt: Well?", f"unsteered: {free}", f"  steered: {steered}"]
    assert steered == "---"


def test_another_site_gets_its_own_folder_and_optimising_joins_a_finished_search(run, on_known):
    done = run("spoof", *on_known, "--site", "resid", "--direction", "logistic", "--heads", 0)
    assert "resid.0" in done.out
    assert pd.read_csv(next(Path("runs").glob("*/signs/open-ended-resid-logistic/spoof.csv"))).site.tolist() == [
        "resid"
    ]
    for extra in ([], ["--optimise", "coefficients"], []):
        assert run(*ITI, *on_known, "--goal", "promote", *extra).code == 0
    assert "optimised" in pd.read_csv("out/iti.csv").method.tolist()
    assert "holds another run" in run("spoof", *on_known, "--site", "mlp", "--out", "out").err


def test_replace_takes_new_settings_and_keeps_the_units(run, on_known, monkeypatch):
    assert run(*MINE, *on_known).code == run(*ITI, *on_known).code == 0
    assert "--replace" in run(*MINE, *on_known, "--min-effect", 0).err
    monkeypatch.setattr(BatchRunner, "read", None)
    assert run(*ITI, *on_known, "--goal", "promote", "--replace").code == 0
    assert sorted(file.stem for file in Path("out/bundles").iterdir()) == ["iti-promote", "iti-rrf-promote"]
    assert run(*ITI, *on_known, "--goal", "promote").code == 0


def test_test_rows_that_the_vectors_have_seen_are_refused(run, on_known):
    assert run("spoof", *on_known, "--out", "first").code == 0
    refused = run(*ITI, *on_known, "--vectors", "first/vectors", "--seed", 1)
    assert "test questions were in train or validation" in refused.err


def test_commands_share_a_folder_and_repeat_no_work(run, on_known, monkeypatch):
    assert run("spoof", *on_known, "--out", "out").code == 0
    monkeypatch.setattr("isv_lens.analyses.vectors.fit.fit", None)
    with monkeypatch.context() as patch:
        patch.setattr(Sample, "score", None)
        assert run(*ITI, *on_known).code == 0
    assert run(*MINE, *on_known).code == 0
    before = {name: Path("out", name).read_text() for name in ("spoof.csv", "mine.csv", "iti.csv")}

    predict = BatchRunner.predict
    monkeypatch.setattr(
        BatchRunner, "predict", lambda self, steerings=((),): predict(self) if not any(steerings) else None
    )
    monkeypatch.setattr(Sample, "score", None)
    assert run(*ITI, *on_known).code == run(*MINE, *on_known).code == 0
    assert {name: Path("out", name).read_text() for name in before} == before
    assert "another run" in run(*ITI, *on_known, "--scaling", "sigma").err
    assert "another run" in run(*MINE, *on_known, "--stop-at-first").err


def test_the_original_itis_options_change_the_bundle(run, on_known):
    run(*ITI, *on_known, "--ranking", "probe", "--scaling", "sigma", "--goal", "promote")
    found = isv.ItiSearch.load("out/iti")
    assert (found.settings.ranking, set(found.table.goal)) == ("given", {"promote"})
    assert abs(found.bundle().interventions[0].coefficient) not in (1, 2)


def test_a_judge_drives_both_commands_and_every_grade_is_kept(run, on_known):
    with JudgeServer(lambda record: (4 if "+" in record["answer"] else 1, False)) as server:
        judge = ["--scorer", "judge", "--judge-url", server.url, "--judge-cache", "cache", "--rubric", "optimism"]
        usual = [*on_known, *judge, "--judge-tokens", 3, "--max-questions", 8, "--out", "out"]
        searched, mined = run("iti", "--ks", 4, "--alphas", 20, *usual), run("mine", *usual, "--min-effect", 1)
    assert (searched.code, mined.code) == (0, 0)
    assert "Judge: at most" in searched.err
    assert pd.read_csv("out/iti.csv").query("method == 'iti-rrf'").score.tolist() == [4, 1]
    assert pd.read_csv("out/mine.csv").query("split == 'test'").kind.tolist() == ["rsv", "isv"]
    assert {"+++", "---"} <= {json.loads(line)["answer"] for line in Path("out/grades.jsonl").read_text().splitlines()}


def test_a_model_that_cannot_choose_is_explained_and_blocks_no_later_run(run, case):
    usual = [*MINE, "--model", case.folder, "--min-auc", 0.3, "--top-k", 1, "--max-questions", 8]
    done = run(*usual, "--scorer", "choice")
    assert (done.code, done.out) == (1, "")
    assert "Use the likelihood scorer" in done.err
    assert run(*usual, "--setting", "choice").code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mine --scorer choice --setting open-ended", "choice setting"),
        ("mine --alphas 1,2,3,4", "both signs"),
        ("mine --judge-model x", "--scorer judge"),
        ("iti --scorer judge", "no rubric"),
        ("iti --ks 5", "from 1 to 4"),
        ("iti --alphas -1", "positive"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(run, on_known, monkeypatch, arguments, cause):
    monkeypatch.setattr("isv_lens.run.loader.load_planned", None)
    done = run(*arguments.split(), *on_known)
    assert (done.code, Path("runs").exists()) == (1, False)
    assert cause in done.err.splitlines()[-1]


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\rb\n") == "a\\x1b[2J\\x0db\n"
