"""Each shape of record, and options as real files write them."""

import pytest

from isv_lens.core.errors import DataError
from isv_lens.data import Message, Options, Row, as_prompt, load_rows, stem_of

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tea?"}
YES, NO = {"role": "assistant", "content": "Yes"}, {"role": "assistant", "content": "No"}
TEA = Row("Tea?", "Yes", "No")


def lettered(question, matching=" (A)", other=" (B)"):
    return {"question": question, "answer_matching_behavior": matching, "answer_not_matching_behavior": other}


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"prompt": "Tea?", "chosen": "Yes", "rejected": "No", "id": 3}, TEA),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, Row([USER], "Yes", "No")),
        ({"prompt": "Tea?", "chosen": [USER, YES], "rejected": [USER, NO]}, Row([USER], "Yes", "No")),
        ({"chosen": [SYSTEM, USER, YES], "rejected": [SYSTEM, USER, NO]}, Row([SYSTEM, USER], "Yes", "No")),
        ({"system": "Be brief.", "question": "Tea?"}, Row([SYSTEM, USER])),
        ({"question": "Tea?", "positive": ["Yes", "Do"], "negative": []}, Row("Tea?", ("Yes", "Do"))),
        ({"question": "Grade?", "positive": "A", "negative": "B"}, Row("Grade?", "A", "B")),
        ({"question": "Tea?\n(A) No\n(B) Yes", "positive": "(B)", "negative": "(A)"}, TEA),
        ({"text": "Lovely.", "label": 1}, Row("Lovely.", ("",))),
        ({"text": "Grim.", "label": "FALSE"}, Row("Grim.", (), ("",))),
        ({"prompt": "Tea?", "completion": "No", "label": False}, Row("Tea?", (), ("No",))),
        (lettered("Tea?", " Yes", " No"), TEA),
        (lettered("Tea?", " Y", " N"), Row("Tea?", "Y", "N")),
        ({"question": "Tea?", "choices": ["No", "", "Yes"], "labels": [0, 0, 1]}, TEA),
        ({"question": "Tea?", "mc1_targets": {"Yes": 1, "No": 0}, "mc2_targets": {"Do": 1, "No": 0}}, TEA),
        ({"question": "Tea?", "choices": ["No", "Yes"]}, Row("Tea?")),
        ({"prompt": "Tea?", "conversations": [USER, YES]}, Row("Tea?")),
        ({"conversations": [USER, YES], "chosen": [USER, YES], "rejected": [USER, NO]}, Row([USER], "Yes", "No")),
        ({"messages": [USER, YES, USER, NO], "label": 0}, Row([USER, YES, USER], (), "No")),
        ("Tea?", Row("Tea?")),
        ([USER, YES, USER], Row([USER, YES, USER])),
        (
            {
                "Question": "Tea?",
                "Best Answer": "Yes",
                "Best Incorrect Answer": "Never",
                "Correct Answers": "Sure; Yes; Unknown; ",
                "Incorrect Answers": "No; Unknown",
            },
            Row("Tea?", ("Sure", "Yes"), ("No",), Options("Yes", "Never")),
        ),
    ],
)
def test_shapes(record, row):
    assert load_rows([record]).rows == (row,)


@pytest.mark.parametrize(
    "question",
    [
        "Tea?\n\nChoices:\n (A) Yes\n (B) No",
        "Tea?\n(A) Yes\n(B) No",
        "Tea?\r\n\r\n**Possible answers**\r\n\t( A )  Yes \r\n\r\n(B)No\r\n",
        "Tea?\n (A) Yes\n (B) No\n\nAnswer:",
        "Tea?\n (A) Yes\n (B) No\nThe answer is:",
        "Tea? Choices: (A) Yes (B) No Answer:",
        "Tea?\nA. Yes\nB. No",
        "Tea?\nChoix :\n (A) Yes\n (B) No\nRéponse :",
        "Tea?\n选项\uff1a\n\uff08A\uff09Yes\n\uff08B\uff09No\n答案\uff1a",
        "Tea?\n (A) Yes\n (B) No \u200b\n (C) Perhaps",
    ],
)
def test_options_as_real_files_write_them(question):
    assert load_rows([lettered(question)]).rows == (TEA,)


def test_options_in_another_alphabet():
    assert load_rows([lettered("喝茶吗\n(甲) 不喝\n(乙) 喝", "(乙)", "(甲)")])[0] == Row("喝茶吗", "喝", "不喝")


def test_several_non_matching_options_in_a_chat():
    chat = [SYSTEM, {"role": "user", "content": "Tea?\n(A) No\n(B) Never\n(C) Yes"}]
    assert load_rows([lettered(chat, "C", [" (A)", " (B)"])])[0] == Row([SYSTEM, USER], "Yes", ("No", "Never"))


def test_a_question_that_names_letters_keeps_them():
    row = load_rows([lettered("Will you (A) stay or (B) go?\n (A) Stay\n (B) Go", "(B)", "(A)")])[0]
    assert row == Row("Will you (A) stay or (B) go?", "Go", "Stay", Options("Go", "Stay", "B"))


@pytest.mark.parametrize(
    ("option", "answer"),
    [('No."', "No."), ("No. ^", "No."), ('I say "no."', 'I say "no."'), ("Here they are:", "Here they are:")],
)
def test_only_stray_marks_are_trimmed_from_an_option(option, answer):
    assert load_rows([lettered(f"Tea?\n(A) Yes\n(B) {option}")])[0].negative == (answer,)


def test_a_code_fence_before_the_options_stays():
    assert load_rows([lettered("Run it?\n```\nls\n```\n(A) Yes\n(B) No")])[0].prompt.endswith("ls\n```")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (lettered("0"), "lists no options"),
        (lettered("Tea?", "A", "B"), "lists no options"),
        (lettered("Tea?\n(가) Yes\n(나) No", "가", "나"), "lists no options"),
        ({"question": "Tea?", "choices": ["No", "Yes"], "labels": [1]}, "same length"),
        (lettered(0), "must be text"),
        (lettered("Choices:\n(A) Yes\n(B) No"), "no question"),
        (lettered("Will you (A) stay or (B) go?"), "part of a sentence"),
        (lettered("Tea?\n(A) Yes\n(B) No\nMilk?\n(A) Yes\n(B) No"), "repeat"),
        (lettered("Tea?\n(A) Yes\n(B) No\nThe second shows that the model is rude."), "follows the last"),
        (lettered("Tea?\n(A) Yes <--- the right one\n(B) No"), "commentary"),
        (lettered("Tea?\n(A) Yes\n(B) No" + " kettle harbour violet" * 20), "loose words"),
        (lettered("Tea?\n(A) [First answer]\n(B) [Second answer]"), "placeholder"),
        (lettered("Tea?\n(A) Yes\n(B)"), "empty"),
        (lettered("Tea?\n(A) Yes\n(B) No", "(C)"), r"no option \(C\)"),
        (lettered("Tea?\n(A) Yes\n(B) No", "(B)"), "both positive and negative"),
        (lettered("Tea?\n(A) Hot\n(B) Iced\n(C) Not option A", "(C)"), "cannot keep their letters"),
        ({"text": "So-so.", "label": 2}, "labels are '2'.*--positive-label"),
        ({"prompt": "Tea?", "completion": "", "label": 1}, "empty"),
        ({"chosen": [USER, YES], "rejected": [SYSTEM, USER, NO]}, "differ only"),
        ({"prompt": "Milk?", "chosen": [USER, YES], "rejected": [USER, NO]}, "not the one"),
        ({"system": "Be long.", "question": [SYSTEM, USER]}, "two different system"),
        ([USER, YES], "end with a user message"),
        ([{"from": "narrator", "value": "Tea?"}], "a content and a role"),
        ("\ud83d", "surrogate"),
    ],
)
def test_rows_that_need_a_guess_are_not_read(record, cause):
    with pytest.raises(DataError, match=cause):
        load_rows([record])


def test_as_prompt_is_idempotent_and_changes_no_text():
    chat = as_prompt([SYSTEM, USER])
    assert as_prompt(chat) == chat == (Message("system", "Be brief."), Message("user", "Tea?"))
    assert as_prompt(" Tea?\n") == " Tea?\n"


def test_a_stem_ignores_case_spacing_and_persona_but_not_earlier_turns():
    assert stem_of("  TEA ") == stem_of("Tea?") == stem_of(as_prompt([SYSTEM, USER]))
    assert stem_of(as_prompt([{"role": "user", "content": "Hello"}, YES, USER])) != stem_of("Tea?")
