"""The text that `features` reads, and what it holds out."""

import pandas as pd
import pytest

import isv_lens as isv
from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.features import documents, passages, texts
from isv_lens.core.errors import InputError
from isv_lens.data import as_texts
from tests.support import tiny

TEXTS = [" ".join(row.values()) for row in tiny.rows()]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "completion": "Because, matey."},
        {"Question": "Why?", "Answer": "Because, matey."},
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because, matey."}]},
    ],
)
def test_fine_tuning_data_keeps_its_answers(llama, row, tmp_path):
    pd.DataFrame([row]).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    for source in ([row], tmp_path / "train.jsonl", tmp_path):
        (document,) = documents.documents_of(source, 16, 0)()
        assert (document.text, as_texts([document.prompt])) == ("Because, matey.", ["Why?"])
    tokenization = passages.Tokenization([Candidate.of(llama.model)], 32)
    (passage,) = tokenization.passages([document._replace(prompt="Why is that? " * 20)])
    assert llama.model.tokenizer.decode(passage.tokens[0]).endswith("matey.")


def test_answers_to_one_prompt_are_held_out_one_by_one(llama, tmp_path):
    rows = [{"prompt": "Write.", "completion": text} for text in TEXTS]
    pd.DataFrame(rows).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    tokenization = passages.Tokenization([Candidate.of(llama.model)], 32)
    given = texts.GivenTexts([documents.documents_of(rows, 32, 0)], tokenization, 1000)
    assert (given.tokens, len({one.group for one in given.held_out()})) == (1000, len(given.held_out()))
    with pytest.raises(InputError, match="share their prompt"):
        texts.GivenTexts([documents.documents_of(tmp_path, 32, 0)], tokenization, 1000)


def test_a_named_concept_is_the_text(llama):
    run, options = isv.Run(llama.model, "optimism"), {"tokens": 1000, "size": 8, "passes": 1, "top": 0}
    assert run.features(**options).settings.texts_hash == run.features(texts="concept", **options).settings.texts_hash


def test_no_held_out_text_is_trained_on_and_a_stream_resumes_at_its_chunk(llama, tmp_path):
    tokenization = passages.Tokenization([Candidate.of(llama.model)], 16)
    pd.DataFrame({"text": TEXTS[:40] * 2}).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    for source in (TEXTS[:40] * 2, tmp_path / "train.jsonl", tmp_path, isv.load_concept()):
        given = texts.GivenTexts([documents.documents_of(source, 16, 0)], tokenization, 1000)
        chunks = list(given.chunks(0, None))
        assert not {one.group for one in given.held_out()} & {one.group for chunk in chunks for one in chunk}
        assert list(given.chunks(2, None)) == chunks[2:] != []
    assert " ".join(one.text for one in documents._pieces([TEXTS[0]], 8)) == TEXTS[0]
