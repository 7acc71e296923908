import random
from datetime import datetime

import pytest

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError, ModelError
from isv_lens.exporting import steering
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from isv_lens.models.template import template_state
from tests.support import tiny
from tests.support.templates import KINDS, chat_for, ids_up_to, make_tokenizer, template, turns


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


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_that_merges_across_the_boundary_belongs_to_the_answer(kind):
    tokenizer = make_tokenizer(kind, template(" th", " th"))
    text, whole = chat_for(tokenizer).encode("Hm?", "e end"), "<bos><turn>user\nHm?<end>\n<turn>assistant the end"
    assert text.tokens == ids_up_to(tokenizer, whole, "end")
    assert tokenizer.decode(text.answer) == " the end"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_without_a_template_gets_one_space_before_the_answer(kind):
    tokenizer = make_tokenizer(kind, None)
    text = chat_for(tokenizer).encode("Hm?", "Yes.")
    assert text.tokens == ids_up_to(tokenizer, "<bos>User: Hm?\nAssistant: Yes.", "Yes.")
    assert tokenizer.decode(text.answer) == " Yes."


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stripping", [{}, {"lstrip": True, "rstrip": True}])
def test_a_spelled_token_is_tokenised_as_if_it_were_not_special(kind, stripping):
    source = template(" <go> ", " <go> ", start=" <go>\n")
    knows, ignorant = (make_tokenizer(kind, source, names, **stripping) for names in (["<go>", "<x>"], ["<go>"]))
    chat, draw = chat_for(knows), random.Random(0)
    parts = ["<x>", " ", "the", "\n", "3c", "\U0010fffd", "\U0010fffc"]
    for _ in range(20):
        question, answer = ("".join(draw.choices(parts, k=5)) + "<x>" for _ in "qa")
        finished = ignorant.apply_chat_template(turns(question, answer), tokenize=False)
        assert chat.encode(question, answer).tokens == ids_up_to(ignorant, finished, answer)


def written(source, answer):
    tokenizer = make_tokenizer("byte-level", source)
    return tuple(map(tokenizer.decode, chat_for(tokenizer).encode("Hm?", answer)))


def test_an_answer_follows_the_empty_thinking_block_that_the_history_drops():
    prompt, answer = written(template("\n", "\n<think></think>"), "Yes.")
    assert (prompt.partition("assistant")[2], answer) == ("\n<think></think>", "Yes.")


def test_a_system_prompt_that_only_an_open_chat_shows_is_kept():
    source = template("\n", "", start="{% if messages[-1].role == 'user' %}Be brief.{% endif %}")
    assert written(source, "Yes.") == ("<bos>Be brief.<turn>user\nHm?<end>\n<turn>assistant\n", "Yes.")


def test_an_answer_is_what_the_template_makes_of_it():
    assert written(template(content="m.content.split('</think>')[-1]"), "<think>Well.</think>Yes.")[1] == "Yes."
    content = "m.content if m.role == 'user' or '</think>' in m.content else '<think></think>' + m.content"
    assert written(template(content=content), "Yes.")[1] == "Yes."
    assert written(template(content=content), "<think>Well.</think>Yes.")[1] == "<think>Well.</think>Yes."


@pytest.mark.parametrize(
    ("source", "answer", "error", "message"),
    [
        (template(" says:", " thinks:"), "Yes.", ModelError, "unclear where an answer goes"),
        (template(content="m.content if m.role == 'user' else ''"), "Yes.", ModelError, "leaves out"),
        (template(content="m.content | trim"), " ", DataError, "drops the answer"),
        (template(start="{{ messages[-1].content == 'Yes.' }}"), "Yes.", DataError, "rewrites the prompt"),
        (template(content="m.content + 1"), "Yes.", DataError, "refuses the chat 'Hm"),
    ],
)
def test_an_answer_that_has_no_clear_place_is_refused(source, answer, error, message):
    with pytest.raises(error, match=message):
        written(source, answer)


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%A, %B %d, %y", "%a %b %j %I %p"])
def test_the_fixed_date_is_written_in_any_format(form):
    tokenizer = make_tokenizer("byte-level", f"\n{{% set form = {form!r} %}}{{{{ strftime_now(form) }}}}")
    ids = chat_for(tokenizer).encode("Hm?").prompt
    assert tokenizer.decode(ids) == "\n" + datetime(2024, 7, 26).strftime(form)
    assert steering.encode(tokenizer, "Hm?", {})[0].tolist() == list(ids)
    assert template_state(tokenizer)["date"] == "2024-07-26"


@pytest.mark.parametrize("name", ["llama", "qwen2", "olmo3", "gpt2"])
def test_the_templates_state_is_the_same_before_and_after_loading(cases, name):
    _, source, bos = tiny.ARCHITECTURES[name]
    state = template_state(cases(name).model.tokenizer)
    assert state == template_state(tiny.make_tokenizer(source, bos))
    assert state == {"template": tiny.TEMPLATES.get(source), "tokens": {"bos_token": bos or ""}}
