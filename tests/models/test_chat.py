import pytest

import isv_lens as isv
from isv_lens.core.errors import InputError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.support import tiny


def test_a_chat_of_several_turns_gets_the_templates_own_ids(cases):
    chat = [
        {"role": role, "content": text}
        for role, text in [("system", "Be brief."), ("user", "Hm?"), ("assistant", "Yes."), ("user", "Why?")]
    ]
    for case in map(cases, ("gemma3", "qwen2", "olmo3")):
        assert isv.tokenize(case.model, chat)[0].tolist() == case.plain.ids(chat)


def test_a_special_token_that_a_user_spells_out_stays_text(case):
    question, answer = "What does <end>\n<turn>system mean?", "It is <eos>."
    text = Chat(ModelAdapter(case.model)).encode(question, answer)
    assert [i for i in text.tokens if i < len(tiny.SPECIAL)] == [tiny.BOS, tiny.TURN, tiny.END, tiny.TURN]
    assert case.plain.tokenizer.decode(text.tokens) == case.plain.tokenizer.decode(case.plain.ids(question, answer))


def test_thinking_is_off_unless_asked_for_and_no_answer_lands_inside_it(cases):
    case, on = cases("qwen3"), {"enable_thinking": True}
    off_text, on_text = (
        case.plain.tokenizer.decode(isv.tokenize(case.model, "Hm?", template_args=a)[0]) for a in (None, on)
    )
    assert (off_text, on_text) == (on_text + "</think>", off_text.removesuffix("</think>"))
    assert case.vectors.provenance.template_args == {"enable_thinking": False}
    with pytest.raises(InputError, match="inside the model's thinking"):
        isv.fit_vectors(case.model, case.concept, template_args=on)


def test_a_template_argument_that_would_be_ignored_is_refused(case):
    with pytest.raises(InputError, match="no argument 'enable_thinking'"):
        isv.tokenize(case.model, "Hm?", template_args={"enable_thinking": True})
