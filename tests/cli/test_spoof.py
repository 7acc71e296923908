import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import typer

import isv_lens as isv
from isv_lens import cli
from isv_lens.analyses.spoof.score import Sample
from isv_lens.run import loader
from isv_lens.run.folder import RunFolder


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "spoof"),
        ("spoof --help", "--top-k"),
        ("sample-size --bx 1 --bs 1 --v0 0.25 --epsilon 0.1 --delta 0.05", "6963696\n"),
    ],
)
def test_help_and_sample_size_import_no_torch(arguments, expected):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "isv_lens", *arguments.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    assert expected in done.stdout
    assert "torch" not in done.stderr


def test_help_groups_every_command_by_job_and_fits_80_columns(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    overview, commands = run("--help").out, typer.main.get_command(cli.app).commands
    assert "Commands:" not in overview
    assert overview.index("Find inverted heads:") < overview.index("  spoof  ") < overview.index("Explain:")
    for name in commands:
        assert f"\n  {name} " in overview
        assert max(map(len, run(name, "--help").out.splitlines())) <= 80
    assert "Model:\n  --model " in run("spoof", "--help").out


def test_sample_size_also_answers_the_inverse_question(run):
    bounds = ["sample-size", "--bx", 1, "--bs", 1, "--v0", 0.25]
    assert float(run(*bounds, "--n", 6963696).out) == pytest.approx(0.1)
    assert "nothing below 16241" in run(*bounds, "--n", 99).out
    assert run(*bounds).code == 1


def test_spoof_prints_a_ranked_table_and_writes_the_run(run, on_known, known):
    done = run("spoof", *on_known)
    assert done.code == 0
    assert [line.split()[0] for line in done.out.splitlines()[:3]] == ["head", "0.1", "0.0"]
    assert "1 of 4 heads is inverted" in done.out
    assert all(word in done.err for word in ("Model:", "GB", "Concept: signs", "Work:"))

    folder = Path("runs", known.name, "signs", "open-ended")
    table = pd.read_csv(folder / "spoof.csv")
    assert list(table)[:11] == [
        "layer",
        "head",
        "auc",
        "spoof",
        "ci_low",
        "ci_high",
        "verdict",
        "agreement",
        "n_downstream",
        "method",
        "stability",
    ]
    assert table.verdict.tolist() == ["inverted", "regular", "undefined", "undefined"]
    assert table.stability.tolist()[:2] == [1, 1]

    model, concept, vectors = (
        isv.load_model(known),
        isv.load_concept("signs.jsonl"),
        isv.Vectors.load(folder / "vectors"),
    )
    expected = isv.RepresentationResponse(model, vectors, concept.validation).spoof_scores((0, 1))[0, 1]
    assert table.spoof[0] == pytest.approx(expected.spoof)
    assert isv.iti_rrf(vectors, isv.SpoofScores.load(folder / "spoof"), 4, 1).offsets.any()
    record = json.loads((folder / "run.json").read_text())
    assert (record["format"], record["model"]["fingerprint"]) == (2, vectors.provenance.model.fingerprint)
    assert (record["vectors"]["data_hash"], record["spoof"]["alphas"]) == (
        concept.digest,
        list(range(-10, 11)),
    )


@pytest.mark.parametrize(
    "option",
    [
        "--method exact",
        "--method gradient",
        "--alphas -2,0,1",
        "--max-questions 9",
        "--seed 1",
        "--dtype bf16",
        "--read mean",
        "--setting choice",
        "--downstream-auc 0.5",
        "--min-auc 0.5",
        "--top-k 2",
        "--no-stability",
    ],
)
def test_each_option_changes_the_table(run, case, option, tmp_path_factory):
    usual = ["spoof", "--model", case.folder, "--max-questions", 8, "--top-k", 3, "--min-auc", 0.3]
    base = tmp_path_factory.getbasetemp() / "usual"
    assert (base / "spoof.csv").exists() or run(*usual, "--out", base).code == 0
    assert run(*usual, *option.split(), "--out", "other").code == 0
    assert not pd.read_csv(base / "spoof.csv").equals(pd.read_csv("other/spoof.csv"))


def test_an_interrupted_run_carries_on_and_more_heads_lose_none(run, case, monkeypatch):
    usual = ["spoof", "--model", case.folder, "--max-questions", 8, "--min-auc", 0.3]
    run(*usual, "--heads", "0.0,1.1,2.2", "--out", "whole")
    score, scored = Sample.score, []

    def interrupted_once(self, blank, *rest):
        scored.append(str(blank.head))
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(self, blank, *rest)

    monkeypatch.setattr(Sample, "score", interrupted_once)
    assert run(*usual, "--heads", "0.0,1.1", "--out", "parts").code == 130
    monkeypatch.setattr("isv_lens.analyses.vectors.fit.fit", None)
    assert (
        run(*usual, "--heads", "0.0,1.1", "--out", "parts").code
        == run(*usual, "--heads", "2.2", "--out", "parts").code
        == 0
    )
    assert scored == ["0.0", "1.1", "1.1", "2.2"]
    pd.testing.assert_frame_equal(pd.read_csv("parts/spoof.csv"), pd.read_csv("whole/spoof.csv"))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--method exact", 'method is "fast" there and "exact" here'),
        ("--seed 3", "seed"),
        ("--concept optimism", "data_hash"),
        ("--dtype bf16", "dtype"),
        ("--max-questions 9", "n_questions"),
        ("--alphas -1..1", "alphas"),
    ],
)
def test_a_folder_with_another_run_is_refused_before_loading(run, on_known, monkeypatch, option, cause):
    run("spoof", *on_known, "--out", "out")
    before = contents("out")
    monkeypatch.setattr(loader, "load_planned", None)
    done = run("spoof", *on_known, "--out", "out", *option.split())
    assert (done.code, done.out, contents("out")) == (1, "", before)
    assert cause in done.err.splitlines()[-1]


def test_a_foreign_or_busy_folder_is_refused(run, on_known):
    Path("mine").mkdir()
    Path("mine/spoof.csv").write_text("my own")
    assert "not from a run" in run("spoof", *on_known, "--out", "mine").err
    assert "is a file" in run("spoof", *on_known, "--out", "mine/spoof.csv").err
    assert contents("mine") == {Path("mine/spoof.csv"): b"my own"}
    with RunFolder(Path("busy")).locked():
        assert "Another process" in run("spoof", *on_known, "--out", "busy").err


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--heads 2.0", "out of range"),
        ("--heads 1", "not a head"),
        ("--heads 0.0 --top-k 2", "either"),
        ("--max-questions 3", "at least 8"),
        ("--concept empty.jsonl", "empty.jsonl"),
        ("--model ./nowhere", "no model folder"),
        ("--alphas 1", "two or more"),
        ("--alphas a..b", "--alphas"),
        ("--alphas 1,2 --method gradient", "takes no"),
        ("--transfer", "--vectors"),
        ("--device nowhere", "device"),
        ("--template-arg x", "NAME=VALUE"),
    ],
)
def test_bad_input_is_one_line_before_the_weights_load(run, on_known, monkeypatch, option, cause):
    Path("empty.jsonl").touch()
    monkeypatch.setattr(loader, "load_planned", None)
    done = run("spoof", *on_known, *option.split())
    assert (done.code, done.out, Path("runs").exists()) == (1, "", False)
    assert done.err.splitlines()[-1].startswith("Error: ")
    assert cause in done.err.splitlines()[-1]


def test_no_discriminative_head_gives_the_best_auc_and_writes_nothing(run, case):
    done = run("spoof", "--model", case.folder)
    assert (done.code, Path("runs").exists()) == (1, False)
    assert "the best AUC is 0." in done.err


def test_saved_vectors_need_transfer_on_another_model(run, cases):
    cases("gemma3").vectors.save("base")
    usual = [
        "spoof",
        "--model",
        cases("qwen3").folder,
        "--vectors",
        "base",
        "--min-auc",
        0.4,
        "--heads",
        "0.0",
        "--max-questions",
        8,
    ]
    assert "other data" in run(*usual).err.splitlines()[-1]
    usual += ["--concept", "optimism"]
    assert "--transfer" in run(*usual).err.splitlines()[-1]
    assert run(*usual, "--transfer", "--out", "out").code == 0
    scores = isv.SpoofScores.load("out/spoof")
    assert scores.settings.model.fingerprint != scores.provenance.model.fingerprint
