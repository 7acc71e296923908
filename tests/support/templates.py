"""Tokenizers of each kind, small templates with the quirks of real ones, and the plain way to tokenise a chat."""

import json
from functools import cache
from types import SimpleNamespace

import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import tiny

KINDS = ["byte-level", "space first", "space after each special token"]  # the last two are SentencePiece's ways


def template(header="\n", cue="\n", content="m.content", start=""):
    """`header` precedes each answer in the history, and `cue` ends the generation prompt."""
    turn = f"<turn>{{{{ m.role + ({header!r} if m.role == 'assistant' else '\\n') + ({content}) }}}}<end>\n"
    asks = f"{{% if add_generation_prompt %}}<turn>assistant{{{{ {cue!r} }}}}{{% endif %}}"
    return "{{ bos_token }}" + start + "{% for m in messages %}" + turn + "{% endfor %}" + asks


@cache
def _trained(kind):
    if kind == "byte-level":
        return tiny.make_tokenizer(bos=None).backend_tokenizer.to_str()
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=tiny.VOCAB, special_tokens=tiny.SPECIAL + fallback, show_progress=False)
    tokenizer.train_from_iterator([" ".join(row.values()) for row in tiny.rows()], trainer)
    if kind == "space first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    stored = json.loads(tokenizer.to_str())
    return json.dumps(stored | {"added_tokens": stored["added_tokens"][: len(tiny.SPECIAL)]})


def make_tokenizer(kind, chat_template, special=(), **stripping):
    backend = Tokenizer.from_str(_trained(kind))
    backend.add_special_tokens([AddedToken(name, normalized=False, **stripping) for name in special])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", chat_template=chat_template
    )


def chat_for(tokenizer, **arguments):
    from isv_lens.models.chat import Chat

    return Chat(SimpleNamespace(tokenizer=tokenizer, context=10_000), arguments)


def turns(*contents, system=None):
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *chat] if system else chat


def ids_up_to(tokenizer, rendered, answer):
    """Of a finished chat, cut after the last place that spells the answer."""
    text = rendered[: rendered.rindex(answer.strip()) + len(answer.strip())]
    return tuple(tokenizer.encode(text, add_special_tokens=False))
