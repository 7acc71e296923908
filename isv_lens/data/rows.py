"""Prompts, and the rows that a concept is made of."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_CHARACTERS, check_limit

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# What the choice setting puts between a question and its first option.
OPTIONS_START = "\n\nChoices:\n (A) "
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Message(NamedTuple):
    role: str
    content: str


Prompt = str | tuple[Message, ...]


class Options(NamedTuple):
    """The two answers that the choice setting shows."""

    positive: str
    negative: str
    # The positive answer's letter, where the text refers to it and so the two must not swap places.
    letter: Literal["A", "B"] | None = None


@dataclass(frozen=True, slots=True)
class Row:
    """A prompt with the answers that show the concept and those that do not.

    A bare question has no answers. A labelled text has the one answer ``""``, on its label's side.
    """

    prompt: Prompt
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    options: Options | None = None
    stem: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        prompt = as_prompt(self.prompt)
        object.__setattr__(self, "prompt", prompt.strip() if isinstance(prompt, str) else prompt)
        object.__setattr__(self, "stem", stem_of(prompt))
        for side in ("positive", "negative"):
            given = getattr(self, side)
            answers = tuple(given) if isinstance(given, list | tuple) else (given,)
            if answers != ("",):
                answers = tuple(as_text(answer, f"the {side} answer").strip() for answer in answers)
            object.__setattr__(self, side, answers)
        if self.is_text and len(self.positive + self.negative) > 1:
            raise DataError("an answer is empty")
        if not set(self.positive).isdisjoint(self.negative):
            raise DataError("the same answer is both positive and negative")
        if self.options is not None:
            object.__setattr__(self, "options", Options(*self.options))
            positive, negative = (as_text(text, "an option") for text in self.options[:2])
            if positive == negative or self.options.letter not in ("A", "B", None):
                raise DataError("the options must be two different texts, and their letter A or B")

    @property
    def is_bare(self) -> bool:
        return not (self.positive or self.negative)

    @property
    def is_text(self) -> bool:
        """Whether this is a labelled text, which is read at its own last token."""
        return "" in self.positive + self.negative


def as_text(value: Any, what: str) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise DataError(f"{what} is empty")
    if not isinstance(value, str):
        raise DataError(f"{what} must be text, not {type(value).__name__}")
    check_limit(len(value), MAX_CHARACTERS, what, "characters")
    if _NOT_TEXT.search(value):
        raise DataError(f"{what} holds a NUL or half of a surrogate pair")
    return value


def is_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, Mapping) else set()
    return isinstance(value, Message) or keys >= {"role", "content"} or keys >= {"from", "value"}


def as_messages(value: list[Any] | tuple[Any, ...]) -> tuple[Message, ...]:
    messages = []
    for item in value:
        fields = item._asdict() if isinstance(item, Message) else item
        if is_message(fields) and "role" not in fields:
            fields = {"role": _SHAREGPT_ROLES.get(str(fields["from"]), fields["from"]), "content": fields["value"]}
        if not isinstance(fields, Mapping) or fields.get("role") not in ROLES:
            raise DataError(f"each chat message needs a content and a role ({', '.join(ROLES)})")
        messages.append(Message(fields["role"], as_text(fields.get("content"), "a message's content")))
    check_limit(sum(len(message.content) for message in messages), MAX_CHARACTERS, "a chat", "characters")
    return tuple(messages)


def as_prompt(value: Any) -> Prompt:
    """Check a string, or a chat given as ``{"role", "content"}`` dicts or Messages. No text is changed."""
    if not isinstance(value, list | tuple):
        return as_text(value, "the question")
    messages = as_messages(value)
    if not messages or messages[-1].role != "user":
        raise DataError("a chat must end with a user message, since the answer comes next")
    return messages


def as_chat(prompt: Prompt) -> tuple[Message, ...]:
    return (Message("user", prompt),) if isinstance(prompt, str) else prompt


def last_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1].content


def with_last_text(prompt: Prompt, text: str) -> Prompt:
    return text if isinstance(prompt, str) else (*prompt[:-1], Message("user", text))


def stem_of(prompt: Prompt) -> str:
    """What the user asks, apart from options, letter case, spacing and closing punctuation.

    System and assistant messages do not count: a question under two personas is one question.
    """
    asked = " ".join(text.partition(OPTIONS_START)[0] for role, text in as_chat(prompt) if role == "user")
    folded = unicodedata.normalize("NFKC", asked).casefold().replace("\u2019", "'")
    return " ".join(folded.split()).rstrip(" .?!。")
