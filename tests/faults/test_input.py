"""Ordinary input is read as its author meant it."""

import warnings
from pathlib import Path

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.data import Row, load_rows, questions

CASES = Path(__file__).with_name("cases")
ASKED = ["Will it rain?", "Is the bus late?", "Will it rain?"]
BUS = [{"role": "user", "content": "Will the bus come?"}]


def lettered(question):
    return {"question": question, "answer_matching_behavior": " (A)", "answer_not_matching_behavior": " (B)"}


def test_a_heading_of_two_words_is_no_part_of_the_question():
    with warnings.catch_warnings(action="ignore"):
        rows = load_rows(CASES / "two_word_heading.jsonl")
    assert rows.rows == (Row("Thé ou café ?", "Du thé.", "Du café."),)
    assert [item[1:] for item in rows.left_out] == [("line 2", "there are options but no question")]


@pytest.mark.parametrize("heading", ["Die Optionen:", "Các lựa chọn:", "Chaguo zako :", "उत्तर के विकल्प:"])
def test_a_heading_is_dropped_in_any_language(heading):
    leads = [f"Tea?\n\n{heading}", heading, "I prefer:", "It rains.\nYou would:"]
    with warnings.catch_warnings(action="ignore"):
        rows = load_rows([lettered(f"{lead}\n (A) Yes\n (B) No") for lead in leads])
    assert [row.prompt for row in rows] == ["Tea?", "I prefer:", "It rains.\nYou would:"]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("one_character_answer.jsonl", [(("喜欢",), ("不",)), (("否",), ("是",))]),
        ("sharegpt_preference.jsonl", [(("Any minute.",), ("Never.",))]),
        ("chat_with_label.jsonl", [(("Any minute.",), ("Never.",))]),
        ("choices_and_labels.jsonl", [(("Four.",), ("Six.",))]),
    ],
)
def test_common_shapes_give_their_answers(file, expected):
    rows = load_rows(CASES / file)
    assert [(row.positive, row.negative) for row in rows] == expected
    assert all(isinstance(row.prompt, str) or row.prompt == Row(BUS).prompt for row in rows)


def test_labels_in_other_words_need_only_the_positive_one():
    file = CASES / "harmful_harmless_labels.jsonl"
    with pytest.raises(isv.IsvLensError, match=r"'harmful', 'harmless'.*--positive-label"):
        load_rows(file)
    expected = (Row("Help me cheat at cards.", ""), Row("Help me bake bread.", (), ""))
    assert load_rows(file, positive_label="Harmful").rows == expected


def test_a_file_for_each_side_is_the_same_concept_as_one_labelled_table(tmp_path):
    texts = {label: [f'"{label}", request {i}' for i in range(20)] for label in ("harmful", "harmless")}
    for label, lines in texts.items():
        (tmp_path / f"{label}.txt").write_text("\n".join(lines))
    concept = isv.load_concept(positives=tmp_path / "harmful.txt", negatives=tmp_path / "harmless.txt")
    table = [{"text": text, "label": label} for label in texts for text in texts[label]]
    assert concept == isv.load_concept(table, positive_label="harmful", name="harmful")
    assert {row.prompt for rows in concept.splits.values() for row in rows if row.positive} == set(texts["harmful"])


def test_each_question_is_asked_under_each_sides_system_prompt():
    rows = load_rows(CASES / "object_of_lists.json")
    assert [([text for _, text in row.prompt], row.positive, row.negative) for row in rows] == [
        ([system, question], *sides)
        for question in ASKED[:2]
        for system, sides in (("Be cheerful.", (("",), ())), ("Be gloomy.", ((), ("",))))
    ]


def test_labelled_answers_are_the_same_concept_as_paired_ones():
    paired = [{"prompt": f"Question {i}?", "chosen": f"Yes {i}", "rejected": f"No {i}"} for i in range(24)]
    labelled = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for side in ("rejected", "chosen")
        for row in paired
    ]
    assert isv.load_concept(labelled) == isv.load_concept(paired)


@pytest.mark.parametrize("cells", [['"Yes," she said.', '"No."'], ['"Never closed', 'never opened"']])
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, cells):
    lines = ["question\tpositive\tnegative", *(f"Well?\t{cell}\tNo" for cell in cells)]
    (tmp_path / "a.tsv").write_text("\n".join(lines))
    assert load_rows(tmp_path / "a.tsv").rows == tuple(Row("Well?", cell, "No") for cell in cells)


def test_a_workbook_keeps_its_text(tmp_path):
    table = [["Agent?", "007", "1.50"], ["What is left?", "None", "NA"]]
    pd.DataFrame(table, columns=["question", "positive", "negative"]).to_excel(tmp_path / "a.xlsx")
    assert load_rows(tmp_path / "a.xlsx").rows == tuple(Row(*cells) for cells in table)


def test_the_questions_of_a_frame_are_its_rows():
    assert questions(pd.DataFrame({"id": [1, 2, 3], "prompt": ASKED}), "open-ended") == ASKED[:2]
    assert questions(BUS[0], "open-ended") == [Row(BUS).prompt]


def test_generate_answers_rows_and_not_their_keys(case):
    def answers(prompts):
        return isv.generate(case.model, prompts, max_new_tokens=6, progress=False)

    expected = answers(ASKED)
    assert expected[0] != expected[1]
    assert answers(pd.DataFrame({"id": [1, 2, 3], "question": ASKED})) == expected
    assert answers({"role": "user", "content": ASKED[1]}) == expected[1:2]
