"""Prompts and answers as token ids, through the model's chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
import torch
from jaxtyping import Int
from torch import Tensor

from isv_lens.core.errors import DataError, InputError, ModelError, first_line
from isv_lens.data.rows import Message, Prompt, as_chat, as_prompt
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.template import apply_template, check_arguments, has_bos

TemplateArgs = Mapping[str, Any]
Messages = tuple[Message, ...]
# Characters for private use. A pair of marks encloses a special token that the user's text spells out.
_MARK, _BLANK = "\U0010fffd", "\U0010fffc"
_MARKED = re.compile(f"{_MARK}([0-9a-fA-F]+){_MARK}")


class Text(NamedTuple):
    """A chat up to the end of its answer, with no end-of-turn token.

    `prompt` includes any header that the template writes before the answer. A token that holds the start of the
    answer belongs to `answer`, even if it begins in the prompt.
    """

    prompt: tuple[int, ...]
    answer: tuple[int, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer

    @property
    def asked(self) -> tuple[int, ...]:
        """The prompt as generation reads it: without that header, and with its last token whole."""
        return self.prompt.asked if isinstance(self.prompt, _AnsweredPrompt) else self.prompt


class _AnsweredPrompt(tuple[int, ...]):
    """A prompt that its answer has changed. A third field of `Text` would change the keys of stored results."""

    asked: tuple[int, ...]


def with_defaults(template_args: TemplateArgs | None) -> dict[str, Any]:
    return {"enable_thinking": False, **(template_args or {})}


def tokenize(model: Model, prompt: Any, *, template_args: TemplateArgs | None = None) -> Int[Tensor, "1 pos"]:
    """One question, or one list of chat messages, as the model sees it just before it answers."""
    lm = ModelAdapter.of(model)
    return torch.tensor([Chat(lm, template_args).encode(as_prompt(prompt)).tokens], device=lm.device)


class _Frame(NamedTuple):
    """What surrounds any answer to one prompt."""

    head: str  # what the template writes before the answer, in a finished chat
    tail: str  # and after it
    asking: str  # the chat with its generation prompt
    header: str  # between that and the answer
    ids: tuple[int, ...]  # of `asking` and `header`, without a closing space, which goes with the next word
    asked: tuple[int, ...]  # of `asking`


@dataclass(frozen=True)
class Chat:
    """A model's way of writing a conversation."""

    lm: ModelAdapter
    template_args: TemplateArgs | None = None
    _frames: dict[Messages, _Frame] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_arguments(self.lm.tokenizer, self.template_args or {})

    def encode(self, prompt: Prompt, answer: str | None = None, room: int = 0) -> Text:
        """`prompt`, ready for an answer. An empty `answer` marks unpaired text, which ends where it ends.

        `room` more tokens must still fit into the model's context.
        """
        given = as_chat(prompt)
        messages = tuple(Message(role, self._mark(content)) for role, content in given)
        if answer:
            text = self._answered(messages, self._mark(answer))
        else:
            text = Text(self._ids(self._render(messages, asks=answer is None, unfinished=answer == "")))
        if len(text.tokens) + room > self.lm.context:
            raise DataError(
                f"The text {given[-1].content[:40]!r}... takes {len(text.tokens)} tokens"
                f"{f' and {room} more to generate' if room else ''}, beyond the model's context of "
                f"{self.lm.context}."
            )
        return text

    def raw(self, text: str) -> tuple[int, ...]:
        """`text` with no template, after the tokenizer's BOS if it has one."""
        return (self.lm.tokenizer.bos_token_id,) * has_bos(self.lm.tokenizer) + self._plain_ids(text)

    def _answered(self, messages: Messages, answer: str) -> Text:
        """Tokenised in one piece, since a tokenizer may merge across the boundary, or add a space at each start."""
        if messages not in self._frames:
            self._frames[messages] = self._frame(messages)
        frame = self._frames[messages]
        finished = self._render((*messages, Message("assistant", answer)))
        # An answer with a thinking block may take the place of the header's empty one.
        head, header = (frame.head, frame.header) if finished.startswith(frame.head) else (frame.asking, "")
        body = finished[len(head) : len(finished) - len(frame.tail)]
        prompt = frame.ids if header == frame.header else frame.asked
        ids = self._ids(frame.asking + header + body)
        start = next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
        if not (body and ids[start:]) or finished != head + body + frame.tail:
            raise DataError(
                f"The model's chat template drops the answer {_unmark(answer)[:40]!r}, or rewrites the prompt for it. "
                "Remove any thinking block from the answer, and leave out blank answers."
            )
        if ids[:start] == frame.asked:
            return Text(ids[:start], ids[start:])
        changed = _AnsweredPrompt(ids[:start])
        changed.asked = frame.asked
        return Text(changed, ids[start:])

    def _frame(self, messages: Messages) -> _Frame:
        asking, head, tail = self._around_answer(messages)
        cue, written = asking, head
        if not head.startswith(asking):
            # Some templates write earlier turns otherwise once they are answered, so compare only what follows them.
            flagged = (*messages[:-1], Message(messages[-1].role, messages[-1].content + _BLANK))
            cue, written = (text.rpartition(_BLANK)[2] for text in self._around_answer(flagged)[:2])
        # The cue may go on beyond what is written, as with an empty thinking block. The model answers after all of it.
        if not written.startswith(cue) and not cue.startswith(written.rstrip()):
            raise ModelError(
                f"The model's chat template asks for an answer with {cue[-60:]!r}, but writes one after "
                f"{written[-60:]!r}, so it is unclear where an answer goes. Correct the tokenizer's chat_template."
            )
        header = written[len(cue) :] if written.startswith(cue) else ""
        if re.search(r"<think>\s*$", asking + header):
            raise InputError(
                "The chat template opens a <think> block, so the answer would land inside the model's "
                "thinking. Turn thinking off with the template's own argument, or use its instruct model."
            )
        asked, before = self._ids(asking), (asking + header).rstrip(" ")
        return _Frame(head, tail, asking, header, asked if before == asking else self._ids(before), asked)

    def _around_answer(self, messages: Messages) -> tuple[str, str, str]:
        """The chat as it asks for an answer, and the finished chat before and after that answer."""
        head, blank, tail = self._render((*messages, Message("assistant", _BLANK * 2))).rpartition(_BLANK * 2)
        if not blank:
            raise ModelError("The model's chat template leaves out the assistant's answer, so none can be read.")
        return self._render(messages, asks=True), head, tail

    def _render(self, messages: Messages, asks: bool = False, unfinished: bool = False) -> str:
        tokenizer = self.lm.tokenizer
        if not tokenizer.chat_template:
            lines = [f"{role.capitalize()}: {content}" for role, content in messages]
            return (tokenizer.bos_token or tokenizer.eos_token or "") + "\n".join(lines + ["Assistant:"] * asks)
        options = with_defaults(self.template_args)
        options |= {"add_generation_prompt": asks, "continue_final_message": unfinished}
        try:
            return apply_template(tokenizer, [message._asdict() for message in messages], options)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            question = next((content for role, content in messages[::-1] if role == "user"), messages[-1].content)
            raise DataError(
                f"The model's chat template refuses the chat {_unmark(question)[:40]!r}: {first_line(error)}"
            ) from error

    def _ids(self, rendered: str) -> tuple[int, ...]:
        """The template's special tokens become tokens; those that a message spells out stay text."""
        tokenizer = self.lm.tokenizer
        if _MARK not in rendered:
            return tuple(tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
        parts = re.split(f"({self._special})", rendered)
        tokens = [None, *(self._special_tokens[name] for name in parts[1::2]), None]
        ids: list[int] = []
        for (before, after), piece in zip(pairwise(tokens), map(_unmark, parts[::2]), strict=True):
            text, lead = piece.rstrip() if after and after.lstrip else piece, ""
            if before:
                ids.append(tokenizer.convert_tokens_to_ids(before.content))
                text = text.lstrip() if before.rstrip else text
                # SentencePiece may put a space before a text's start and nowhere else. A stand-in then takes it.
                lead = "" if self._ids(f"{before.content}a")[1:] == self._plain_ids("a") else _BLANK
            ids += self._plain_ids(lead + text)[len(self._plain_ids(lead)) :]
        return tuple(ids)

    def _plain_ids(self, text: str) -> tuple[int, ...]:
        encode = self.lm.tokenizer.encode
        return tuple(encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def _mark(self, content: str) -> str:
        return self._reserved.sub(lambda match: f"{_MARK}{match[0].encode().hex()}{_MARK}", content)

    @cached_property
    def _special_tokens(self) -> dict[str, Any]:
        return {token.content: token for token in self.lm.tokenizer.added_tokens_decoder.values() if token.special}

    @cached_property
    def _special(self) -> str:
        return "|".join(map(re.escape, sorted(self._special_tokens, key=len, reverse=True))) or "(?!)"

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        return re.compile(f"{self._special}|{_MARK}|{_BLANK}")


def _unmark(text: str) -> str:
    return _MARKED.sub(lambda match: bytes.fromhex(match[1]).decode(), text)
