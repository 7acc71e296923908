"""What a chat template reads besides the messages: arguments, special tokens and the date."""

import inspect
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from isv_lens.core.errors import InputError

# A template that asks for the time always gets this day, which Llama 3's templates use when they have no clock.
DATE = date(2024, 7, 26)
_FIELDS = {code: DATE.strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTuUwWxXyYzZ"}
_FIELDS |= {"-d": str(DATE.day), "-m": str(DATE.month)}
# A macro, because transformers passes no function on to a template. The exported script has the same.
_FILTERS = "".join(f"|replace('%{code}', '{value}')" for code, value in _FIELDS.items())
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"


def reads(tokenizer: Any, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)))


def has_bos(tokenizer: Any) -> bool:
    """TransformerLens gives a tokenizer that has no BOS its EOS as one, which does not count."""
    genuine = tokenizer.bos_token != tokenizer.eos_token or tokenizer.init_kwargs.get("bos_token")
    return bool(tokenizer.bos_token and genuine)


def check_arguments(tokenizer: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse those that would be ignored, or that would change how the template is run."""
    taken = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents", "kwargs"}
    for name, value in arguments.items():
        if name in {*taken, "messages", "conversations", "strftime_now", "raise_exception"}:
            raise InputError(f"{name!r} cannot be a template argument: isv-lens sets it when it writes the chat.")
        if not reads(tokenizer, name) and (name, value) != ("enable_thinking", False):
            raise InputError(f"The model's chat template takes no argument {name!r}.")


def apply_template(tokenizer: Any, turns: list[dict[str, str]], arguments: Mapping[str, Any]) -> str:
    """The template's text, on the fixed date and without a BOS that only TransformerLens gave the tokenizer."""
    source = tokenizer.get_chat_template(tools=arguments.get("tools"))
    if "strftime_now" in source:
        source = _CLOCK + source
    if not has_bos(tokenizer):
        arguments = {"bos_token": "", **arguments}
    return tokenizer.apply_chat_template(turns, chat_template=source, tokenize=False, **arguments)


def template_state(tokenizer: Any) -> dict[str, Any]:
    """All that decides how a chat is written out, as JSON. TransformerLens's edits to the tokenizer change nothing."""
    if not getattr(tokenizer, "chat_template", None):
        start = None if tokenizer is None else tokenizer.bos_token or tokenizer.eos_token
        return {"template": None, "tokens": {"bos_token": start or ""}}
    tokens = dict(tokenizer.special_tokens_map)
    tokens["bos_token"] = tokenizer.bos_token if has_bos(tokenizer) else ""
    tokens["pad_token"] = tokenizer.pad_token or tokenizer.eos_token
    named = {name: str(token) for name, token in sorted(tokens.items()) if reads(tokenizer, name)}
    clock = {"date": DATE.isoformat()} if reads(tokenizer, "strftime_now") else {}
    return {"template": tokenizer.chat_template, "tokens": named, **clock}
