"""Prompts and answers as token ids, through the model's chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import torch
from jaxtyping import Int
from torch import Tensor

from isv_lens.core.errors import DataError, InputError, first_line
from isv_lens.data import Message, Prompt, as_prompt
from isv_lens.models.adapter import Model, ModelAdapter

TemplateArgs = Mapping[str, Any]
_MARK = "\U0010fffd"  # private use; stands in for a special token that the user's text spells out


class Text(NamedTuple):
    """A prompt and an answer, tokenised apart. No end-of-turn token follows the answer."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...] = ()

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer


def with_defaults(template_args: TemplateArgs | None) -> dict[str, Any]:
    return {"enable_thinking": False, **(template_args or {})}


def tokenize(model: Model, prompt: Any, *, template_args: TemplateArgs | None = None) -> Int[Tensor, "1 pos"]:
    """One question, or one list of chat messages, as the model sees it just before it answers."""
    lm = ModelAdapter.of(model)
    return torch.tensor([Chat(lm, template_args).encode(as_prompt(prompt)).tokens], device=lm.device)


@dataclass(frozen=True)
class Chat:
    """A model's way of writing a conversation."""

    lm: ModelAdapter
    template_args: TemplateArgs | None = None

    def __post_init__(self) -> None:
        template = str(self.lm.tokenizer.chat_template)
        for name, value in (self.template_args or {}).items():
            if not re.search(rf"\b{re.escape(name)}\b", template) and (name, value) != (
                "enable_thinking",
                False,
            ):
                raise InputError(f"The model's chat template takes no argument {name!r}.")

    def encode(self, prompt: Prompt, answer: str | None = None, room: int = 0) -> Text:
        """`prompt`, ready for an answer. An empty `answer` marks unpaired text, which ends where it ends.

        `room` more tokens must still fit into the model's context.
        """
        messages = (Message("user", prompt),) if isinstance(prompt, str) else prompt
        rendered, spelled = self._render(messages, awaits_answer=answer != "")
        if answer and re.search(r"<think>\s*$", rendered):
            raise InputError(
                "The chat template opens a <think> block, so the answer would land inside the model's "
                "thinking. Turn thinking off with the template's own argument, or use its instruct model."
            )
        space = "" if self.lm.tokenizer.chat_template else " "
        text = Text(self._ids(rendered, spelled), self._plain_ids(space + answer) if answer else ())
        if len(text.tokens) + room > self.lm.context:
            raise DataError(
                f"The text {messages[-1].content[:40]!r}... takes {len(text.tokens)} tokens"
                f"{f' and {room} more to generate' if room else ''}, beyond the model's context of "
                f"{self.lm.context}."
            )
        return text

    def raw(self, text: str) -> tuple[int, ...]:
        """`text` with no template, after the tokenizer's BOS if it has one."""
        return (self.lm.tokenizer.bos_token_id,) * self._has_bos + self._plain_ids(text)

    @property
    def _has_bos(self) -> bool:
        """TransformerLens gives a tokenizer that has no BOS its EOS as one, which does not count."""
        tokenizer = self.lm.tokenizer
        own = tokenizer.bos_token != tokenizer.eos_token or tokenizer.init_kwargs.get("bos_token")
        return bool(tokenizer.bos_token and own)

    def _render(self, messages: Sequence[Message], awaits_answer: bool) -> tuple[str, list[str]]:
        """The conversation as text, and the special tokens that its messages spell out."""
        tokenizer = self.lm.tokenizer
        spelled: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{_MARK}{len(spelled) - 1}{_MARK}"

        turns = [{"role": role, "content": self._special.sub(set_aside, content)} for role, content in messages]
        if not tokenizer.chat_template:
            lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns]
            start = tokenizer.bos_token or tokenizer.eos_token or ""
            return start + "\n".join(lines + ["Assistant:"] * awaits_answer), spelled
        arguments = with_defaults(self.template_args)
        if not self._has_bos:
            arguments["bos_token"] = ""
        try:
            rendered = tokenizer.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=awaits_answer,
                continue_final_message=not awaits_answer,
                **arguments,
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise DataError(
                f"The model's chat template refuses the chat {messages[-1].content[:40]!r}: {first_line(error)}"
            ) from error
        return rendered, spelled

    def _ids(self, rendered: str, spelled: list[str]) -> tuple[int, ...]:
        """The template's special tokens become tokens; those that a message spells out stay text."""
        tokenizer = self.lm.tokenizer
        if not spelled:
            return tuple(tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for i, piece in enumerate(re.split(f"({'|'.join(self._patterns)})", rendered)):
            if i % 2:
                ids.append(tokenizer.convert_tokens_to_ids(piece))
            else:
                ids += self._plain_ids(re.sub(rf"{_MARK}(\d+){_MARK}", lambda m: spelled[int(m[1])], piece))
        return tuple(ids)

    def _plain_ids(self, text: str) -> tuple[int, ...]:
        encode = self.lm.tokenizer.encode
        return tuple(encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    @cached_property
    def _patterns(self) -> list[str]:
        tokens = [token.content for token in self.lm.tokenizer.added_tokens_decoder.values() if token.special]
        return [re.escape(token) for token in sorted(tokens, key=len, reverse=True)] or ["(?!)"]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile("|".join([*self._patterns, _MARK]))
