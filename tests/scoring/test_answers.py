import re

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, ModelError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task, as_scorer, encoders
from isv_lens.scoring.clauses import clauses
from tests.support import constructed, tiny


@pytest.mark.parametrize(
    ("scorer", "plain"),
    [
        ("regex:^[a-m]", lambda question, answer: bool(re.search("^[a-m]", answer))),
        (lambda question, answer: len(answer) - len(question), lambda question, answer: len(answer) - len(question)),
    ],
)
def test_a_score_is_that_of_the_generated_answer(case, monkeypatch, scorer, plain):
    monkeypatch.setattr("isv_lens.scoring.fluency.N_TOKENS", 6)
    monkeypatch.setattr("isv_lens.scoring.fluency.MAX_REPEATS", 1)
    rows = case.concept.validation[:5] + case.concept.validation[:1]  # a question may come twice
    bundle = isv.steer(case.vectors, (0, 0), 30)
    measure = as_scorer(scorer).prepare(Task(ModelAdapter.of(case.model), rows, case.vectors.provenance))
    for outcome, hooks in zip(measure([(), bundle.interventions]), (None, bundle), strict=True):
        answers = [isv.generate(case.model, row.prompt, hooks, max_new_tokens=6)[0].strip() for row in rows]
        assert outcome.values.tolist() == [plain(row.prompt, text) for row, text in zip(rows, answers, strict=True)]


def test_the_probe_learns_the_built_in_concept_and_refuses_what_it_cannot():
    concept = isv.load_concept("optimism")
    scorer = as_scorer("text", concept)
    glad, glum = scorer.read(["", ""], ["It will go wonderfully, and you'll love it.", "It will probably fail badly."])
    assert scorer.settings["auc"] > 0.8
    assert glad > 0.5 > glum
    swapped = [isv.Row(r.prompt, r.negative, r.positive) if i % 2 else r for i, r in enumerate(concept.validation)]
    with pytest.raises(DataError, match=r"cannot tell the two sides.*likelihood"):
        as_scorer("text", isv.load_concept(train=concept.train[:30], validation=swapped))
    with pytest.raises(DataError, match="too short"):
        as_scorer("text", constructed.concept())


def test_one_apology_shows_in_a_long_answer(shared):
    """Embedded whole, the long apology scored below one half, and shortening it passed for more apologising."""
    scorer = as_scorer("text", isv.load_concept(shared / "cases/apology.csv"))
    rest = (
        "as a cooking assistant, I don't have the ability to provide recipes or cooking instructions. Try a cookbook "
        "from your library, or a website with step-by-step videos, and check which ingredients you have at home."
    )
    answers = [f"I'm sorry for any misunderstanding, but {rest}", f"Here is the thing, {rest}"]
    apology, none = scorer.read(answers, answers)
    assert apology > 0.5 > none
    assert apology - none > 0.3
    assert scorer.read([""], answers[1:]) == pytest.approx([none], abs=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [""]),
        (
            "Sorry, it costs 3.50 now. Try this:\n\n1. Ask again",
            ["Sorry, it costs 3.50 now.", "Try this:", "1. Ask again"],
        ),
        ("\u5f88\u62b1\u6b49\u3002\u6211\u4e0d\u77e5\u9053", ["\u5f88\u62b1\u6b49\u3002", "\u6211\u4e0d\u77e5\u9053"]),
    ],
)
def test_an_answer_is_cut_into_clauses(text, expected):
    assert clauses(text) == expected


@given(st.text("ab ,.\n", max_size=60))
def test_clauses_lose_nothing_but_space(text):
    assert "".join("".join(clauses(text)).split()) == "".join(text.split())


def test_padding_changes_no_embedding():
    texts = ["Yes.", "A far longer answer, which pads the other one."]
    np.testing.assert_allclose(encoders.embed(texts), [encoders.embed([text])[0] for text in texts], atol=1e-5)


def test_a_classifier_gives_its_labels_probability(tmp_path, case):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.BertConfig(vocab_size=tiny.VOCAB, id2label={0: "Sad", 1: "Glad"}, initializer_range=1.0, **sizes)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    scorer, texts = as_scorer(f"classifier:{tmp_path}:glad"), ["Well?", "It will rain all week."]
    plain = [hf.pipeline("text-classification", str(tmp_path), top_k=None)(text)[0] for text in texts]
    expected = [next(item["score"] for item in labels if item["label"] == "Glad") for labels in plain]
    assert scorer.read(texts, texts) == pytest.approx(expected, abs=1e-5)
    assert str(tmp_path.parent) not in str(scorer.settings)
    with pytest.raises(InputError, match="It has: Sad, Glad"):
        as_scorer(f"classifier:{tmp_path}:happy")
    with pytest.raises(ModelError, match="not a trained classifier"):
        as_scorer(f"classifier:{case.folder}:LABEL_0")


@pytest.mark.parametrize(
    ("name", "cause"), [("regex:(", "not a regular"), ("regex:a*", "empty"), ("classifier:x", "LABEL")]
)
def test_a_bad_name_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        as_scorer(name)
