"""The model sees the chat template's own text."""

import runpy
from datetime import datetime

import pytest
import transformers as hf
from transformers.utils import chat_template_utils

import isv_lens as isv
from tests.support import tiny
from tests.support.templates import KINDS, chat_for, ids_up_to, make_tokenizer, template, turns

# For each: the template, and the header that it writes between the generation prompt and the answer.
QUIRKS = {
    "plain": (template(), ""),
    "channel": (template("<pad>final<pad>", ""), "<pad>final<pad>"),
    "newline": (template("\n", ""), "\n"),
    "space": (template(": ", ":"), ""),
    "cue with a space": (template(": ", ": "), ""),
    "trims": (template(content="m.content | trim"), ""),
    "closes the thinking": (template("\n<think></think>\n", "\n<think>"), "</think>\n"),
}
DATED = template(
    start="{% if day is not defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}Today is {{ day }}.\n"
)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("source", "header"), QUIRKS.values(), ids=QUIRKS)
def test_an_answer_gets_the_ids_of_the_templates_rendering(kind, source, header):
    tokenizer = make_tokenizer(kind, source)
    asking = tokenizer.apply_chat_template(turns("Will it?"), tokenize=False, add_generation_prompt=True)
    prompt = tuple(tokenizer.encode((asking + header).rstrip(" "), add_special_tokens=False))
    for answer in ("The best is to come.", "(A", "  the end", "不"):
        text = chat_for(tokenizer).encode("Will it?", answer)
        finished = tokenizer.apply_chat_template(turns("Will it?", answer), tokenize=False)
        assert text.tokens == ids_up_to(tokenizer, finished, answer)
        assert text.prompt == prompt


def model_with(source, folder):
    tiny.save_architecture("llama", folder)
    make_tokenizer("byte-level", source).save_pretrained(folder)
    return isv.load_model(folder)


def test_a_template_gets_one_date_and_so_does_its_export(tmp_path, monkeypatch):
    model = model_with(DATED, tmp_path / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = isv.tokenize(model, "Hm?")
    later = type("Later", (datetime,), {"now": staticmethod(lambda: datetime(2040, 2, 3))})
    monkeypatch.setattr(chat_template_utils, "datetime", later)
    assert "03 Feb 2040" in tokenizer.apply_chat_template(turns("Hm?"), tokenize=False)
    assert isv.tokenize(model, "Hm?").tolist() == ids.tolist()
    assert "Today is 26 Jul 2024." in tokenizer.decode(ids[0])
    assert "Today is Monday." in tokenizer.decode(isv.tokenize(model, "Hm?", template_args={"day": "Monday"})[0])
    from isv_lens.exporting import steering

    assert runpy.run_path(steering.__file__)["encode"](tokenizer, "Hm?", {}).tolist() == ids.tolist()


@pytest.mark.parametrize(
    "name",
    ["add_generation_prompt", "tokenize", "continue_final_message", "messages", "chat_template", "return_tensors"],
)
def test_an_argument_that_runs_the_template_is_refused(name):
    tokenizer = make_tokenizer("byte-level", template() + f"{{# {name} #}}")
    with pytest.raises(isv.IsvLensError, match=f"'{name}' cannot be a template argument"):
        chat_for(tokenizer, **{name: False}).encode("Hm?")
