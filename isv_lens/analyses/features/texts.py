"""What is read: held-out passages, and a stream of others to train on. No group of documents is in both."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, count, islice
from typing import Protocol

import numpy as np

from isv_lens.analyses.features.documents import Document, Documents
from isv_lens.analyses.features.passages import Passage, Tokenization
from isv_lens.analyses.features.patching import MIN_TEXTS
from isv_lens.core.cache import Cache, digest
from isv_lens.core.errors import DataError
from isv_lens.core.progress import progress_bar
from isv_lens.data.everyday import everyday_prompts
from isv_lens.engine import Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter

MOST_HELD_OUT = 32_768  # tokens, which stay in memory
ANSWER_TOKENS, _TEMPERATURE = 64, 0.8
_MOST_HELD_PROMPTS, _LARGEST_CHUNK = 256, 512


class Texts(Protocol):
    def held_out(self) -> list[Passage]: ...

    def chunks(self, first: int, part: int | None, /) -> Iterator[list[Passage]]:
        """From the chunk of this number on. Part 0 is the old data alone, and part 1 the new."""


def _chunk_size(tokens: int) -> int:
    """In texts. Small enough that an interruption loses little, and large enough to generate in one batch."""
    return min(max(tokens // 512, 16), _LARGEST_CHUNK)


def _until(passages: Iterable[Passage], tokens: int) -> Iterator[Passage]:
    for passage in passages:
        yield passage
        if (tokens := tokens - passage.n_samples) <= 0:
            return


class GivenTexts:
    """The user's: the old data, and perhaps the new. Each is counted here, as far as it will be read."""

    def __init__(self, parts: Sequence[Documents], tokenization: Tokenization, tokens: int) -> None:
        self._parts, self._tokenization, self._size = parts, tokenization, _chunk_size(tokens // 2)
        self._held_out: list[Passage] = []
        most = min(max(tokens // 4, 1024), MOST_HELD_OUT) // len(parts)
        for documents in parts:
            n = sum(passage.n_samples for passage in _until(self._each(documents()), 5 * most))
            self._held_out += _until(self._each(documents()), min(most, n // 5))
        self._groups = {passage.group for passage in self._held_out}
        if len(self._groups) < MIN_TEXTS <= len(self._held_out) / 4:
            raise DataError(
                f"The first {len(self._held_out)} texts are to be held out, but they repeat or share their prompt. "
                f"The tests need {MIN_TEXTS} that differ, so shuffle the data set."
            )
        self.digest, self.tokens = digest([self._held_out, self._size]), tokens  # of training, in the shorter part
        for part in range(len(parts)):
            n = 0
            for passage in _until(chain.from_iterable(self.chunks(0, part)), tokens):
                self.digest, n = digest([self.digest, str(passage)]), n + passage.n_samples
            self.tokens = min(self.tokens, n)

    def held_out(self) -> list[Passage]:
        return self._held_out

    def chunks(self, first: int, part: int | None) -> Iterator[list[Passage]]:
        documents = (document for document in self._parts[part or 0]() if document.group not in self._groups)
        return map(self._tokenization.passages, islice(batched(documents, self._size, strict=False), first, None))

    def _each(self, documents: Iterable[Document]) -> Iterator[Passage]:
        return (passage for document in documents for passage in self._tokenization.passages([document]))


@dataclass(frozen=True, eq=False)
class OwnAnswers:
    """Each model answers half of the prompts, in its own template. The answers are units of the cache."""

    lms: Sequence[ModelAdapter]
    tokenization: Tokenization
    cache: Cache
    tokens: int
    seed: int
    batch_tokens: int | None
    progress: bool

    def held_out(self) -> list[Passage]:
        return self._answered(self._prompts[0], 0, None, self.progress)

    def chunks(self, first: int, part: int | None) -> Iterator[list[Passage]]:
        prompts, size = self._prompts[1], _chunk_size(self.tokens)
        for chunk in count(first):
            yield self._answered([prompts[(chunk * size + i) % len(prompts)] for i in range(size)], chunk + 1, part)

    @property
    def _prompts(self) -> tuple[list[str], list[str]]:
        """Held out, and for training."""
        prompts = np.random.default_rng(self.seed).permutation(everyday_prompts()).tolist()
        n = min(_chunk_size(self.tokens * 3 // 2), _MOST_HELD_PROMPTS)
        return prompts[:n], prompts[n:]

    def _answered(self, prompts: list[str], chunk: int, part: int | None, progress: bool = False) -> list[Passage]:
        sides = range(len(self.lms)) if part is None else [part]
        units = [(side, prompts[i :: len(sides)], chunk) for i, side in enumerate(sides)]
        with progress_bar("Generating", len(units), progress) as bar:
            answers = self.cache.within(step="answers").map(self, OwnAnswers._answer, units, lambda _: bar.update())
        in_turn = (answers[i % len(sides)][i // len(sides)] for i in range(len(prompts)))
        return self.tokenization.passages(map(Document, prompts, in_turn, prompts, strict=True))

    def _answer(self, unit: tuple[int, list[str], int]) -> list[str]:
        side, prompts, chunk = unit
        lm, chat = self.lms[side], self.tokenization.chat(self.tokenization.models[side])
        first = (2 * chunk + side) * _LARGEST_CHUNK  # each answer has random numbers of its own
        requests = [Request(chat.encode(prompt).prompt, (), first + i) for i, prompt in enumerate(prompts)]
        room = lm.context - max(len(request.prompt) for request in requests)
        answers = decode(lm, requests, Sampling(min(ANSWER_TOKENS, room), _TEMPERATURE, self.seed), self.batch_tokens)
        return [lm.tokenizer.decode(list(answer)).strip() for answer in answers]
