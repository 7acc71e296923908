"""Labels, a source for each side, and labelled answers grouped by prompt."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isv_lens.core.errors import DataError
from isv_lens.data import Row, load_concept, load_rows
from isv_lens.data.concept import read_source

TEXTS = [{"text": "Glad.", "label": "joy"}, {"text": "Cross.", "label": "anger"}, {"text": "Low.", "label": "grief"}]


def answer(prompt, completion, label):
    return {"prompt": prompt, "completion": completion, "label": label}


def pairs(count):
    return [answer(f"Q{i}", text, label) for i in range(count) for text, label in (("Yes", 1), ("No", 0))]


def test_every_other_label_is_negative_and_a_missing_one_is_neither():
    rows = read_source([*TEXTS, {"text": "Hm."}], positive_label="joy")
    assert rows.rows == (Row("Glad.", ""), Row("Cross.", (), ""), Row("Low.", (), ""))
    assert [item.reason for item in rows.left_out] == ["the label is empty"]


def test_a_rare_label_beside_two_clear_ones_is_a_slip():
    labels = ["harmful", "harmless"] * 4 + ["harmfull"]
    rows = read_source([{"text": f"T{i}", "label": label} for i, label in enumerate(labels)], positive_label="harmful")
    assert [bool(row.positive) for row in rows] == [True, False] * 4
    assert [item.reason for item in rows.left_out] == ["the label 'harmfull' is not 'harmful' or 'harmless'"]


@pytest.mark.parametrize("label", [0, "0", 0.0])
def test_zero_can_be_the_positive_label(label):
    rows = load_rows([{"text": "a", "label": 0.0}, {"text": "b", "label": 1.0}], positive_label=label)
    assert rows.rows == (Row("a", ""), Row("b", (), ""))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": TEXTS, "positive_label": "glee"}, "'glee', but its labels are 'joy', 'anger', 'grief'"),
        ({"source": [{"text": "a"}], "positive_label": "joy"}, "no label column"),
        ({"source": ["a"], "positive_label": "joy"}, "no named columns for --positive-label"),
        ({"positive_label": "joy"}, "your own data"),
        ({"positives": ["a"]}, "give both"),
        ({"source": TEXTS, "positives": ["a"], "negatives": ["b"]}, "whole concept"),
        ({"train": TEXTS, "positives": ["a"], "negatives": ["b"]}, "or your own splits"),
        ({"positives": [Row("Q", "a", "b")], "negatives": ["b"]}, "already gives the sides"),
        ({"positives": ["a", Row("Q", "a", "b")], "negatives": ["b"]}, "already gives the sides"),
        ({"positives": [{"text": "a"}, Row("Q", "a", "b")], "negatives": ["b"]}, "already gives the sides"),
        ({"source": [answer("Q", "Yes", 1), answer("Q", "Yes", 0)]}, "both positive and negative"),
    ],
)
def test_unclear_sides_are_refused(arguments, cause):
    with pytest.raises(DataError, match=cause):
        load_concept(**arguments)


def test_answers_are_grouped_across_two_sources():
    good, bad = ([{"ask": "Q", "response": text, "label": "ignored"}] for text in ("Yes", "No"))
    assert read_source(columns={"question": "ask"}, positives=good, negatives=bad).rows == (Row("Q", "Yes", "No"),)


def test_a_few_prompts_with_one_side_are_left_out_and_many_stay():
    lone = [answer("Alone", "Yes", 1), answer("Alone", "Sure", 1)]
    few = read_source(pairs(4) + lone)
    assert few.rows == tuple(Row(f"Q{i}", "Yes", "No") for i in range(4))
    assert [item[1:] for item in few.left_out] == [(f"row {i}", "its prompt has no negative answer") for i in (9, 10)]
    assert load_rows(pairs(1) + lone).rows == (Row("Q0", "Yes", "No"), Row("Alone", "Yes"), Row("Alone", "Sure"))


def test_labelled_letters_stand_for_their_options():
    question = "Tea?\n(A) No\n(B) Yes"
    assert load_rows([answer(question, "(A)", 0), answer(question, "(B)", 1)]).rows == (Row("Tea?", "Yes", "No"),)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from("PQRST"), st.booleans()), min_size=1, max_size=20))
def test_grouping_loses_no_answer_unlisted_and_moves_none(drawn):
    records = [answer(prompt, f"row {i}", label) for i, (prompt, label) in enumerate(drawn, 1)]
    rows = read_source(records)
    kept = [(r.prompt, text, text in r.positive) for r in rows for text in r.positive + r.negative]
    listed = {item.place for item in rows.left_out}
    assert Counter(kept) == Counter(tuple(r.values()) for r in records if r["completion"] not in listed)
    two_sided = {prompt for prompt, label in drawn if (prompt, not label) in drawn}
    assert sorted(row.prompt for row in rows if row.prompt in two_sided) == sorted(two_sided)


@pytest.mark.parametrize("column", ["choices", "Options"])
@pytest.mark.parametrize(("labels", "positive_label"), [((0, 1), None), ((1, 2), 1), ("AB", "A")])
def test_a_label_that_picks_a_choice_is_not_taken_for_a_side(column, labels, positive_label):
    records = [{"question": f"Q{label}", column: ["No", "Yes"], "label": label} for label in labels]
    with pytest.raises(DataError, match=f"may pick an answer from '{column}'"):
        read_source(records, positive_label=positive_label)


def test_a_label_that_names_a_side_is_read_beside_choices():
    records = [{"text": "A", "choices": ["No", "Yes"], "label": "true"}, {"text": "B", "choices": [], "label": 0}]
    assert read_source(records).rows == (Row("A", ("",)), Row("B", (), ("",)))
