"""Published chat templates, from the folder that ISV_LENS_TEMPLATES names, such as trl's `chat_templates`."""

import os
import re
from datetime import datetime
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from isv_lens.core.errors import InputError
from isv_lens.data import as_prompt
from tests.support.templates import KINDS, chat_for, ids_up_to, make_tokenizer, turns

FOLDER = os.environ.get("ISV_LENS_TEMPLATES")
AS_RENDERED = [
    *("cohere", "cohere2", "deepseekv3_v2", "deepseekv3_v5", "gemma", "gemma3", "gemma4", "glm4moe", "glm5_3"),
    *("gptoss", "laguna", "lfm2", "llama3", "llama3_2", "minicpm5", "mistral", "mistral_7b_v0_3", "mistral_nemo"),
    *("nemotron_3_nano", "olmo3_instruct_v2", "phi3", "phi4", "qwen2_5", "qwen3", "qwen3_5_think"),
    *("qwen3_thinking_2507", "smollm2", "smollm3", "tinyllama"),
]
CHATS = [turns("Will it rain?"), turns("Hm?", "Well.", "Why not?")]
ANSWERS = ["The best is to come.", "(A", " 不 and\n\n12 more"]

pytestmark = pytest.mark.skipif(not FOLDER, reason="ISV_LENS_TEMPLATES is not set")


@pytest.fixture(autouse=True)
def _on_the_fixed_date(monkeypatch):
    clock = type("Clock", (datetime,), {"now": staticmethod(lambda: datetime(2024, 7, 26))})
    monkeypatch.setattr(chat_template_utils, "datetime", clock)


def tokenizer_for(name, kind):
    source = Path(FOLDER, f"{name}.jinja").read_text(encoding="utf-8")
    special = re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<\w+_of_\w+>|\[/?INST\]", source)
    return make_tokenizer(kind, source, sorted(set(special)))


def render(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=False, **options)


@pytest.mark.parametrize("name", AS_RENDERED)
def test_the_ids_are_those_of_the_full_rendering(name):
    for kind in KINDS:
        tokenizer = tokenizer_for(name, kind)
        writer = chat_for(tokenizer)
        for chat in CHATS:
            texts = [writer.encode(as_prompt(chat), answer) for answer in ANSWERS]
            for answer, text in zip(ANSWERS, texts, strict=True):
                finished = render(tokenizer, [*chat, {"role": "assistant", "content": answer}])
                assert text.tokens == ids_up_to(tokenizer, finished, answer)
                assert tokenizer.decode(text.answer).strip() == answer.strip()
            assert len({text.prompt for text in texts}) == 1


@pytest.mark.parametrize(("name", "system"), [("gemma4_v6", None), ("mistral_nemo", "Be brief.")])
def test_what_only_the_open_chat_has_is_kept(name, system):
    """An empty thinking block in the one, and the system prompt in the other."""
    tokenizer, chat = tokenizer_for(name, "space first"), turns("Hm?", system=system)
    asking = render(tokenizer, chat, add_generation_prompt=True)
    assert not render(tokenizer, turns("Hm?", "Yes.", system=system)).startswith(asking)
    assert chat_for(tokenizer).encode(as_prompt(chat), "Yes.").tokens == ids_up_to(tokenizer, asking + "Yes.", "Yes.")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
def test_a_template_that_always_thinks_is_refused(name):
    with pytest.raises(InputError, match="inside the model's thinking"):
        chat_for(tokenizer_for(name, "byte-level")).encode("Hm?", "Yes.")
