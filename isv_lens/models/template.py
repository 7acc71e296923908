"""What a chat template reads besides the messages and the user's arguments."""

import re
from datetime import date
from typing import Any

# A template that asks for the time always gets this day, which Llama 3's templates use when they have no clock.
DATE = date(2024, 7, 26)


def reads(tokenizer: Any, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)))


def has_bos(tokenizer: Any) -> bool:
    """TransformerLens gives a tokenizer that has no BOS its EOS as one, which does not count."""
    genuine = tokenizer.bos_token != tokenizer.eos_token or tokenizer.init_kwargs.get("bos_token")
    return bool(tokenizer.bos_token and genuine)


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
