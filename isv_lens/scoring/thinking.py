"""Parting a reasoning model's thinking from what it says."""

import re
from typing import NamedTuple

_OPEN, _CLOSE = r"(?:<think>|\[THINK\])", r"(?:</think>|\[/THINK\])"
_BLOCK = re.compile(rf"{_OPEN}(.*?)({_CLOSE}|\Z)", re.DOTALL)


class Answer(NamedTuple):
    text: str  # without the thinking
    thinking: str = ""
    cut_off: bool = False  # the thinking left no finished answer to judge
    truncated: bool = False  # generation stopped at the token limit


def split_thinking(generated: str, prompt: str = "", truncated: bool = False) -> Answer:
    """`prompt` is the chat as the model saw it, since some templates open the thinking block themselves."""
    opened = re.search(rf"{_OPEN}\s*\Z", prompt)
    whole = (opened[0] if opened else "") + generated
    blocks, text = _BLOCK.findall(whole), _BLOCK.sub("", whole).strip()
    cut_off = bool(blocks) and (not blocks[-1][1] or (truncated and not text))
    return Answer(text, "\n".join(thought.strip() for thought, _ in blocks), cut_off, truncated)
