import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.analyses.making.cleaning import Seen, balanced, evened, finished
from isv_lens.core.errors import DataError, StorageError
from isv_lens.data.confounds import confound_warnings, confounds
from isv_lens.scoring.helper import Written
from isv_lens.scoring.judge import load_rubric
from tests.support import killing, tiny
from tests.support.helper_server import babble, kind_of
from tests.support.judge_server import Raw, error, reply

APOLOGY = "apologises a lot"


def flags(helper):
    return ["--helper", "aide", "--helper-url", helper["helper_url"], "--cache", str(helper["cache"])]


def test_the_command_writes_a_concept_and_a_rubric_and_repeats_no_call(run, helper, server, tmp_path):
    line = ["data", "make", APOLOGY, "--rows", 12, "--out", "sorry.jsonl", *flags(helper)]
    assert "60 to 180 calls" in run(*line, "--dry-run").out
    assert not server.calls
    assert run(*line).code == 0
    records = list(map(json.loads, (tmp_path / "sorry.jsonl").read_text().splitlines()))
    assert len(records) == 12
    assert all(r["positive"].endswith(" sorry.") and r["source"] == "model-written by aide" for r in records)
    assert max(confounds(isv.load_rows("sorry.jsonl")).values()) <= 0.6
    assert APOLOGY in load_rubric("sorry.rubric.toml").question
    assert "too easy" in run("data", "show", "sorry.jsonl").out
    assert 60 <= (n_calls := len(server.calls)) <= 181
    assert run(*line).code == 0
    assert len(server.calls) == n_calls + 1  # the trial


def test_edited_rows_and_other_files_are_kept(helper, server, tmp_path):
    out = tmp_path / "a.jsonl"
    out.write_text("mine")
    with pytest.raises(StorageError, match="--replace"):
        isv.make_concept(APOLOGY, out, rows=12, **helper)
    assert not server.calls
    isv.make_concept(APOLOGY, out, rows=12, replace=True, **helper)
    out.write_text(edited := out.read_text().replace("sorry", "pardon"))
    with pytest.raises(StorageError, match="--replace"):
        isv.make_concept(APOLOGY, out, rows=12, **helper)
    assert out.read_text() == edited


def test_the_rubric_of_another_behaviour_is_warned_of(helper, tmp_path):
    (tmp_path / "a.rubric.toml").write_text('question = "Is it rude?"')
    with pytest.warns(UserWarning, match="does not name this behaviour"):
        isv.make_concept(APOLOGY, tmp_path / "a.jsonl", rows=12, **helper)


def test_an_abbreviation_or_a_list_number_ends_no_sentence():
    pair = "Sorry, ask Dr. Lee about the dose today.", "Ask a doctor."
    assert evened(*pair) == pair
    assert finished(Written("Do this: 1. Boil the", cut=True)) == ""


def test_faulty_replies_make_no_row(helper, server):
    faults = [
        reply(None, refusal="No."),
        Raw(200, "<html>"),
        reply("Half a sorry", "length"),
        Raw(200, {"choices": []}),
    ]
    questions, spoilt, limited = [f"{babble(i)}?" for i in range(40)], set(), [error(429)] * 3

    def admit(call):
        text = call.body["messages"][-1]["content"]
        if limited:
            return limited.pop()
        if kind_of(call) != "trial" and (draw := zlib.crc32(text.encode()) % 40) < len(faults):
            spoilt.update(q for q in questions if q in text)
            return faults[draw]

    server.admit = admit
    concept = isv.make_concept(APOLOGY, questions=questions * 2, balance=False, concurrency=1, **helper)
    assert len(spoilt) > 4
    assert {row.prompt for rows in concept.splits.values() for row in rows} == set(questions) - spoilt


@pytest.mark.parametrize(
    ("kind", "said", "reason"),
    [("choice", "A", "could not tell apart"), ("question", "Why is that?", "35 near-duplicates")],
)
def test_a_useless_helper_writes_nothing(helper, server, tmp_path, kind, said, reason):
    server.admit = lambda call: said if kind_of(call) == kind else None
    with pytest.raises(DataError, match=reason):
        isv.make_concept(APOLOGY, tmp_path / "a.jsonl", rows=12, **helper)
    assert not list(tmp_path.glob("a.*"))


def test_a_kill_loses_only_the_call_in_flight(helper, server, tmp_path):
    line = ["data", "make", APOLOGY, "--rows", "12", "--concurrency", "1", *flags(helper)]
    server.admit = lambda call: process.kill() if len(server.calls) == 40 else None
    process = killing.start(line, tmp_path / "a.jsonl")
    process.join()
    assert process.exitcode == -9
    finished_calls = [call.body for call in server.calls[1:39]]
    resumed = isv.make_concept(APOLOGY, tmp_path / "a.jsonl", rows=12, **helper)
    assert not any(call.body in finished_calls for call in server.calls[40:])
    assert resumed.digest == isv.make_concept(APOLOGY, rows=12, **helper | {"cache": tmp_path / "new"}).digest


def test_two_system_prompts_need_no_helper(run):
    assert run("data", "make", "--contrast", "Be kind.", "Be rude.", "--rows", 15, "--out", "a.jsonl").code == 0
    rows = isv.load_rows("a.jsonl")
    assert (len(rows), len({row.stem for row in rows})) == (30, 15)
    assert {(row.prompt[0].content, bool(row.positive)) for row in rows} == {("Be kind.", True), ("Be rude.", False)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([], "Describe the behaviour"),
        ([" "], "description is empty"),
        (["x", "--rows", 3], "--rows must be at least 12"),
        (["x", "--questions", "none.txt"], "none.txt"),
        (["x", "--helper-url", "http://127.0.0.1/v1"], "give --helper"),
        (["--contrast", "a", "a"], "two different"),
        (["--contrast", "a", "b", "--helper", "x"], "takes no helper"),
        (["--contrast", "a", "b", "--out", "a.csv"], "end in .jsonl"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    result = run("data", "make", "--out", "a.jsonl", *line)
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert message in result.err


def test_cleaning():
    assert finished(Written("It is 3.5 m. And so", cut=True)) == "It is 3.5 m."
    assert finished(Written('"Yes," I said, "no"')) == '"Yes," I said, "no"'
    assert evened("Sorry! It is far. Very far away.", "It is a long way off!") == (
        "Sorry! It is far.",
        "It is a long way off.",
    )
    assert evened("Is it?", "It is.") is None
    texts = ["How do I bake good bread?", "how do I bake really good bread", "How do I train a dog?"]
    assert list(map(Seen().is_new, texts)) == [True, False, True]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 20)), max_size=20))
def test_balanced_rows_are_not_told_apart_by_length(lengths):
    rows = balanced([isv.Row(f"Q{i}", "a" * one, "b" * two) for i, (one, two) in enumerate(lengths)], 12)
    gaps = [len(one.positive[0]) - len(two.negative[0]) for one in rows for two in rows]
    assert abs(sum((gap > 0) - (gap < 0) for gap in gaps)) <= 0.2001 * len(gaps)
    assert len(rows) <= 12


def test_easy_data_is_noticed_and_varied_data_is_not(llama, capsys):
    assert not confound_warnings(isv.load_rows(tiny.rows()))
    assert not llama.vectors.too_easy()
    rows = [{"question": f"Is it {i}?", "positive": "Joy joy joy.", "negative": "Not at all so."} for i in range(24)]
    isv.Run(llama.model, rows, progress=False).spoof(top_k=1, method="gradient", stability=False)
    said = capsys.readouterr().err
    assert "too easy: a few words" in said
    assert "tie at 1.000" in said
