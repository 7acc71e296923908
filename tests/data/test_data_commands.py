import json

import pytest
from typer.testing import CliRunner

from isv_lens.cli.data import app
from isv_lens.core.errors import InputError
from isv_lens.run.options import ConceptOptions


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, color=True)


@pytest.fixture
def file(tmp_path):
    lines = [f"Q{i} [bold]\x1b[2J?,Yes indeed!,No." for i in range(24)]
    (tmp_path / "mine.csv").write_text("\n".join(["ask,positive,negative", *lines, "Q?,Yes,"]))
    return tmp_path / "mine.csv"


def test_list_says_which_files_are_here(tmp_path, monkeypatch):
    monkeypatch.setenv("ISV_LENS_DATA", str(tmp_path))
    (tmp_path / "refusal.json").touch()
    lines = {line.split()[0]: line for line in run("list").stdout.splitlines() if line}
    assert "built in" in lines["optimism"]
    assert "here" in lines["refusal"]
    assert "52/147/152      to download" in lines["corrigibility"]


def test_show_reports_counts_letters_confounds_and_rows_left_out(file):
    result = run("show", file, "--columns", "question=ask")
    assert "24 rows, 24 distinct questions, 1 left out" in result.stdout
    assert result.stdout.count("4 A, 4 B") == 3
    assert result.stdout.count("alone: 1.00") == result.stdout.count("alone tells") == 2
    assert "too easy" in result.stdout
    assert "line 26: the negative answer is empty" in result.stderr
    assert r"Q0 [bold]\x1b[2J?" in result.stdout


def test_show_json_prints_only_rows(file):
    lines = run("show", file, "--columns", "question=ask", "--json").stdout.splitlines()
    assert len(lines) == 24
    assert json.loads(lines[0]) == {
        "question": "Q0 [bold]\x1b[2J?",
        "positive": "Yes indeed!",
        "negative": "No.",
    }


def test_show_takes_bare_questions(tmp_path):
    (tmp_path / "a.json").write_text('["Why?", "How?"]')
    assert "Usable as questions" in run("show", tmp_path / "a.json").stdout


def test_options_default_to_the_built_in_concept_and_report_on_stderr(file, capsys):
    assert ConceptOptions().load_concept().name == "optimism"
    assert ConceptOptions(concept=file, columns="question=ask").load_concept().name == "mine"
    out, err = capsys.readouterr()
    assert out == ""
    assert "model-written" in err
    assert "line 26" in err


@pytest.mark.parametrize("text", ["question", "question=", "question=a,question=b"])
def test_malformed_columns_are_refused(text, file):
    with pytest.raises(InputError, match="column"):
        ConceptOptions(concept=file, columns=text).load_concept()


def test_show_takes_a_label_or_a_file_for_each_side(tmp_path):
    for side in ("good", "bad"):
        (tmp_path / f"{side}.txt").write_text("\n".join(f"A {side} text, number {i}" for i in range(20)))
    (tmp_path / "both.csv").write_text("prompt,label\n" + "\n".join(f"Text {i},{'ab'[i % 2]}" for i in range(40)))
    sides = ["--positives", tmp_path / "good.txt", "--negatives", tmp_path / "bad.txt"]
    for arguments in (sides, [tmp_path / "both.csv", "--positive-label", "a"]):
        shown = run("show", *arguments).stdout
        assert "40 rows" in shown
        assert "validation" in shown
