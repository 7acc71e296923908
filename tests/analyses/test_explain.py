"""Explanations of models whose paths are known, in the library, a run and the command."""

from dataclasses import replace

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.explain import tracer
from isv_lens.core.errors import DataError, InputError, MismatchError, StorageError
from tests.cli.conftest import on_known, run
from tests.run.test_run import interrupt_at
from tests.support import constructed, relays

__all__ = ["on_known", "run"]
QUICK = {"held_out": 4, "max_questions": 8}


def explain_relay(through, folder):
    model, concept = isv.load_model(relays.save(folder, through)), constructed.concept()
    return isv.explain(model, isv.fit_vectors(model, concept), concept, "0.0", alpha=1, paths=1, **QUICK)


@pytest.fixture(scope="module")
def through_value(tmp_path_factory):
    return explain_relay("value", tmp_path_factory.mktemp("relay"))


@pytest.fixture(scope="module")
def fitted(known):
    model, concept = isv.load_model(known), constructed.concept()
    return model, isv.fit_vectors(model, concept), concept


def assert_path(explanation, reader, route):
    for metric, onward in (("spoof", ["2.0", "v"]), ("behaviour", ["logits", ""])):
        rows = explanation.to_frame().query(f"metric == {metric!r}")
        first, second = rows.iloc[0], rows[rows["step"] == 2].iloc[0]
        assert [first["reader"], first["route"]] == [second["via"], second["via_route"]] == [reader, route]
        assert [second["reader"], second["route"]] == onward
        assert first["ci_low"] <= first["slope"] <= first["ci_high"] < 0
        assert first["removed"] > 0.95


def prose(explanation):
    return " ".join(map(" ".join, explanation.findings()))


def test_it_names_the_value_through_which_a_head_inverts(through_value):
    assert_path(through_value, "1.3", "v")
    assert through_value.paths.query("step == 1 and reader == '1.2' and route == 'v'")["slope"].min() > 0
    headline = through_value.findings()[0][0]
    assert headline.endswith("against the concept, and cutting 1 path removes most or all of that: head 1.3's value.")


def test_it_names_the_mlp_through_which_a_head_inverts(tmp_path):
    explanation = explain_relay("mlp", tmp_path)
    assert_path(explanation, "mlp.1", "")
    assert "cutting 1 path removes most or all of that: mlp.1." in explanation.findings()[0][0]


@pytest.mark.parametrize(
    ("frame", "changes", "expected"),
    [
        ("paths", {"removed": 0.7}, "the cuts do not confirm"),
        ("paths", {"removed_low": 0.2}, "the cuts do not confirm"),
        ("totals", {"random_max": 0.0}, "the cuts do not confirm"),
        ("totals", {"uncut_high": 1.0}, "interval includes 0, so the cuts cannot confirm"),
        ("totals", {"uncut": 2.0, "uncut_low": 1.0, "uncut_high": 3.0}, "the linear split fails"),
        ("totals", {"ci_high": 1.0}, "no clear slope near alpha 0"),
        ("writes", {"verdict": "reverses"}, "does not explain strong steering"),
    ],
)
def test_the_finding_names_no_cause_that_the_cuts_did_not_confirm(through_value, frame, changes, expected):
    text = prose(replace(through_value, **{frame: getattr(through_value, frame).assign(**changes)}))
    assert expected in text
    assert "removes most" not in text


def test_the_finding_says_when_the_response_is_far_from_linear(through_value):
    weaker = replace(through_value, totals=through_value.totals.eval("slope = slope / 3"))
    assert "far from linear" in prose(weaker)
    assert "far from linear" not in prose(through_value)


def test_it_is_stored_whole_and_drawn(through_value, tmp_path):
    loaded = isv.Explanation.load(through_value.save(tmp_path / "explanation"))
    pd.testing.assert_frame_equal(loaded.to_frame(), through_value.to_frame())
    assert loaded.summary() == through_value.summary()
    assert list(loaded.figures()) == [f"explain-0.0-{name}" for name in ("spoof", "behaviour", "attention")]
    assert any(note.text.startswith("1.3 value") for note in loaded.plot().layout.annotations)
    with pytest.raises(InputError, match=r"Head 1\.1 was not explained"):
        loaded.plot("1.1")


def test_the_command_takes_the_runs_heads_and_settings(run, on_known, tmp_path):
    assert not run("spoof", *on_known, "--max-questions=8", "--alphas=-2,2", "--no-stability", "--out=o").code
    done = run("explain", *on_known, "--held-out=4", "--paths=2", "--out=o")
    assert not done.code
    assert "Work: for spoof, 2 to 4 backward passes" in done.err
    paths, scores = pd.read_csv(tmp_path / "o/explain.csv"), pd.read_csv(tmp_path / "o/spoof.csv")
    assert {"layer", "head", "metric", "step", "reader", "route", "slope", "cut"} <= set(paths)
    sums = paths.query("metric == 'spoof' and step == 1").groupby(["layer", "head"], sort=False)["slope"].sum()
    assert sums.index.tolist() == [constructed.INVERTED, constructed.REGULAR]
    assert sums.tolist() == pytest.approx(scores.set_index(["layer", "head"])["near_zero"][sums.index].tolist(), 1e-4)
    page = (tmp_path / "o/report.html").read_text()
    for part in ("Head 0.1 moves later heads against", "Head 0.0 moves later heads along", "At alpha ±2,"):
        assert part in done.out.replace("\n", " ")
        assert part in page
    assert 'id="explain-0.1-spoof"' in page


def test_a_run_without_scores_measures_them_first(fitted):
    run = isv.Run(fitted[0], fitted[2])
    assert run.explain(paths=1, behaviour=False, **QUICK).writes["verdict"].tolist() == ["inverted", "regular"]
    assert run.results["spoof"][constructed.INVERTED].verdict == "inverted"


def test_heads_never_scored_or_with_nothing_downstream_join_a_run_that_resumes(fitted, tmp_path, monkeypatch):
    run, options = isv.Run(fitted[0], fitted[2], tmp_path), QUICK | {"paths": 1}
    calls = interrupt_at(monkeypatch, tracer.Tracer, "measure", 2)
    with pytest.raises(KeyboardInterrupt):
        run.explain(heads="0.1", **options)
    assert run.explain(heads="0.1", **options).heads == ((0, 1),)
    last = run.explain(heads="1.0", **options)
    assert [name for _, (_, name) in calls[:4]] == ["spoof", "behaviour", "behaviour", "profile"]
    assert {head for _, (head, _) in calls[4:]} == {(1, 0)}
    assert "has no spoof score to explain" in last.findings()[0][0]
    assert "It writes nothing" in prose(last)
    assert isv.Run.open(tmp_path).results["explain"].heads == ((0, 1), (1, 0))
    assert 'id="explain-1.0-behaviour"' in run.report().read_text()
    with pytest.raises(StorageError, match="paths is 1 there and 2 here"):
        run.explain(heads="0.1", **options | {"paths": 2})


def test_a_head_with_no_paths_at_all_still_has_a_result(fitted, tmp_path):
    saved = isv.explain(*fitted, "1.1", behaviour=False, **QUICK).save(tmp_path / "empty")
    explanation = isv.Explanation.load(saved)
    assert explanation.to_frame().empty
    assert explanation.summary().startswith("Head 1.1 has no spoof score to explain")
    assert explanation.csv_files()["explain-heads"][["layer", "head"]].values.tolist() == [[1, 1]]
    with pytest.raises(InputError, match="no paths for the metric"):
        explanation.plot()


def test_a_wrong_guess_at_the_leading_readers_changes_nothing(through_value, tmp_path, monkeypatch):
    followed, guesses = tracer._followed, iter([[], None] * 2)
    monkeypatch.setattr(tracer, "_followed", lambda *args: followed(*args) if next(guesses) is None else [])
    pd.testing.assert_frame_equal(explain_relay("value", tmp_path).paths, through_value.paths, atol=1e-6)


def test_labelled_prompts_have_no_behaviour(fitted):
    asked = enumerate(row["question"] for row in constructed.rows())
    rows = [{"prompt": f"{question} {'-+'[i % 2]}", "label": i % 2} for i, question in asked]
    concept = isv.load_concept(train=rows[:16], validation=rows[16:32], test=rows[32:])
    explanation = isv.explain(fitted[0], isv.fit_vectors(fitted[0], concept), concept, "0.1", paths=1, **QUICK)
    assert explanation.totals["metric"].tolist() == ["spoof"]
    assert "Behaviour was not measured" in prose(explanation)


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        (None, {}, "Name the heads to explain"),
        ("2.0", {}, "out of range"),
        ("0.0", {"top_k": 2}, "either heads or top_k"),
        ("0.0", {"alpha": float("inf")}, "alpha must be a finite"),
        ("0.0", {"paths": 0}, "paths must be at least 1"),
        ("0.0", {"max_questions": 7}, "at least 8 distinct questions"),
    ],
)
def test_bad_options_are_refused(fitted, heads, options, message):
    with pytest.raises(InputError, match=message):
        isv.explain(*fitted, heads, **options)


def test_paths_are_cut_only_on_questions_that_did_not_choose_them(fitted):
    model, vectors, concept = fitted
    with pytest.raises(DataError, match="no test rows"):
        isv.explain(model, vectors, replace(concept, test=()), "0.1")
    with pytest.raises(MismatchError, match="were in train or validation"):
        isv.explain(model, vectors, replace(concept, train=concept.test, test=concept.train), "0.1")
