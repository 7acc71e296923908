"""Documents as tokens. A sample is a place at which both models have read the same characters."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from isv_lens.analyses.diff import samples
from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.features.documents import Document
from isv_lens.core.errors import DataError
from isv_lens.data import as_texts
from isv_lens.engine.contrasts import n_common
from isv_lens.models.chat import Chat, TemplateArgs


class Passage(NamedTuple):
    group: str
    tokens: Sequence[tuple[int, ...]]  # for each model
    positions: Sequence[Sequence[int]]  # of the samples, in each model's tokens

    @property
    def n_samples(self) -> int:
        return len(self.positions[0])


@dataclass(frozen=True, eq=False)
class Tokenization:
    """Models with one vocabulary read the very same tokens, in the chat template of the last that has one."""

    models: Sequence[Candidate]
    context: int  # the most samples in a passage
    template_args: TemplateArgs | None = None

    @cached_property
    def alike(self) -> bool:
        return all(model.tokenizer.get_vocab() == self.models[0].tokenizer.get_vocab() for model in self.models[1:])

    def chat(self, model: Candidate) -> Chat:
        """It needs no weights. A text that is too long is cut here, and not refused there."""
        lm: Any = SimpleNamespace(tokenizer=model.tokenizer, context=1 << 30)
        return Chat(lm, self.template_args if model.tokenizer.chat_template else None)

    def passages(self, documents: Iterable[Document]) -> list[Passage]:
        return [passage for passage in map(self._passage, documents) if passage.n_samples]

    @cached_property
    def _shared_chat(self) -> tuple[Chat, int] | None:
        """With the length of the opening that every chat has, which would teach a dictionary nothing."""
        templated = [model for model in self.models if model.tokenizer.chat_template]
        if not (self.alike and templated):
            return None
        chat = self.chat(templated[-1])
        return chat, max(1, n_common(*(chat.encode(prompt).tokens for prompt in "AB")))

    def _passage(self, document: Document) -> Passage:
        text, n = document.text, len(self.models)
        if document.prompt is not None and self._shared_chat:
            chat, opening = self._shared_chat
            with suppress(DataError):  # an answer that the template would rewrite is read as plain text
                encoded = chat.encode(document.prompt, text or None)
                # A long question must leave room for its answer.
                ids, first = encoded.tokens, max(opening, len(encoded.prompt) - self.context // 2)
                return self._cut(document.group, [ids] * n, [[i] * n for i in range(first, len(ids))])
        if document.prompt is not None:
            text = f"{as_texts([document.prompt])[0]} {text}".strip()
        views = [samples.encode(model, text) for model in self.models[: 1 if self.alike else n]] * n
        ends = sorted(set.intersection(*(set(position_at) for _, position_at in views)))
        places = [[position_at[end] for _, position_at in views[:n]] for end in ends]
        return self._cut(document.group, [ids for ids, _ in views[:n]], places)

    def _cut(self, group: str, tokens: list[tuple[int, ...]], places: list[list[int]]) -> Passage:
        limit = min(model.context for model in self.models)
        places = [place for place in places[: self.context] if max(place) < limit]
        positions = [[place[side] for place in places] for side in range(len(tokens))]
        cut = [ids[: max(own, default=0) + 1] for ids, own in zip(tokens, positions, strict=True)]
        return Passage(group, cut, positions)
