"""Whatever holds the questions, each row gives one prompt."""

import pandas as pd
import pytest

from isv_lens.core.errors import DataError
from isv_lens.data import Message, Row, as_prompts, as_texts, load_concept, load_rows, questions, read_lines, records
from isv_lens.data.pairs import Pair, load_pairs

ASKED = ["Tea?", "Milk?", "Tea?"]
FRAME = pd.DataFrame({"id": [7, 8, 9], "prompt": ASKED})
CHAT = (Message("system", "Be brief."), Message("user", "Tea?"))
MESSAGES = [message._asdict() for message in CHAT]


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.prompt,
        FRAME.prompt.to_numpy(),
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
        FRAME.assign(label=["harmful", None, "harmless"], completion="Yes"),
        FRAME.assign(chosen=["Yes", None, 3], rejected="No"),
        FRAME.assign(chosen="Yes"),
        load_rows(ASKED),
    ],
)
def test_each_row_gives_its_prompt(source):
    assert as_prompts(source) == ASKED
    assert questions(source, "open-ended") == ASKED[:2]


def test_a_dataset_its_slice_and_its_column():
    dataset = pytest.importorskip("datasets").Dataset.from_pandas(FRAME)
    assert as_prompts(dataset) == as_prompts(dataset[:3]) == as_prompts(dataset["prompt"]) == ASKED


@pytest.mark.parametrize(
    ("source", "prompts"),
    [
        (" Tea?\n", [" Tea?\n"]),
        ([" Tea?\n", MESSAGES], [" Tea?\n", CHAT]),
        (MESSAGES, [CHAT]),
        (CHAT, [CHAT]),
        (MESSAGES[1], [CHAT[1:]]),
        (CHAT[1], [CHAT[1:]]),
        ({"messages": MESSAGES}, [CHAT]),
        ({"system": "Be brief.", "question": "Tea?"}, [CHAT]),
        (FRAME.iloc[1], ["Milk?"]),
        (Row("Tea?", "Yes", "No"), ["Tea?"]),
        ([], []),
    ],
)
def test_one_item_is_not_taken_apart(source, prompts):
    assert as_prompts(source) == prompts


def test_a_frame_with_answers_serves_the_choice_setting():
    frame = FRAME[:2].assign(chosen="Yes", rejected="No")
    assert questions(frame, "choice") == questions(load_rows(frame), "choice")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (pd.DataFrame({"goal": ASKED}), "no column named question or prompt; its columns are 'goal'"),
        (pd.DataFrame({"prompt": [*ASKED * 3, None]}), "row 10: the question is empty"),
        (pd.Series(["Tea?", None]), "row 2: the question is empty"),
        (load_concept(), "one of its splits"),
    ],
)
def test_a_row_without_a_prompt_is_an_error(source, cause):
    with pytest.raises(DataError, match=cause):
        as_prompts(source)


def test_texts_and_pairs_come_from_rows_too():
    assert as_texts([MESSAGES, "Milk?"]) == ["Be brief. Tea?", "Milk?"]
    pair = {"clean": "a b", "corrupted": "a c", "answer": "d"}
    assert load_pairs(pair) == load_pairs(pd.Series(pair)) == (Pair(**pair),)


def test_lines_stay_as_they_are_up_to_the_limit(tmp_path, monkeypatch):
    (tmp_path / "a.md").write_bytes('\ufefftext\r\n\r\n  "b", c\u2028d \n'.encode())
    assert read_lines(tmp_path / "a.md") == ["text", '  "b", c\u2028d ']
    monkeypatch.setattr(records, "MAX_BYTES", 5)
    with pytest.raises(DataError, match=r"a\.md: the file is over the limit"):
        read_lines(tmp_path / "a.md")
