"""Pairs, and a concept's sides, as tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data import Prompt
from isv_lens.data.pairs import Pair, Sides
from isv_lens.data.reading import naming
from isv_lens.engine.contrasts import Contrast, Noise, Tokens
from isv_lens.models.chat import Chat


class Encoded(NamedTuple):
    """One pair or question. With noise, it has a contrast for each draw."""

    draws: tuple[Contrast, ...]
    group: str  # those of one group are resampled together


def encode_sides(chat: Chat, sides: Sequence[Sides]) -> list[Encoded]:
    def encode(one: Sides) -> Contrast:
        answers = [(text, sign / len(own)) for sign, own in ((1, one.positive), (-1, one.negative)) for text in own]
        return _contrast(chat, one.clean, one.corrupted, answers, raw=False)

    return [Encoded((encode(one),), one.stem) for one in sides]


def encode_pairs(
    writer: Chat, pairs: Sequence[Pair], seed: int, chat: bool, noise: float = 0, draws: int = 0
) -> list[Encoded]:
    found = []
    for number, pair in enumerate(pairs, 1):
        with naming(f"Pair {number}"):
            answers = [(pair.answer, 1.0)] + ([(pair.foil, -1.0)] if pair.foil else [])
            raw = isinstance(pair.clean, str) and not chat
            one = _contrast(writer, pair.clean, pair.corrupted, answers, raw)
            contrasts = [one]
            if pair.subject is not None:
                start, stop = _find(writer, one.clean, pair.subject)
                # Seeded by the prompt itself, so that a pair's noise does not depend on the others.
                noises = [Noise(start, stop, noise, (seed, draw, *one.clean)) for draw in range(draws)]
                contrasts = [Contrast(one.clean, one.clean, one.answers, own) for own in noises]
        found.append(Encoded(tuple(contrasts), ascii(pair.clean)))
    return found


def _contrast(
    chat: Chat, clean: Prompt, corrupted: Prompt | None, answers: Sequence[tuple[str, float]], raw: bool
) -> Contrast:
    def encode(prompt: Prompt, answer: str) -> tuple[Tokens, Tokens]:
        return _continue(chat, str(prompt), answer) if raw else chat.encode(prompt, answer)

    (first, tokens), (second, again) = (
        zip(*(encode(prompt, answer) for answer, _ in answers), strict=True) for prompt in (clean, corrupted or clean)
    )
    if corrupted is not None and first[0] == second[0]:
        raise DataError("the clean and the corrupted prompt are the same tokens, so there is nothing to patch")
    if len(set(first)) > 1 or len(set(second)) > 1:
        raise DataError("an answer merges with the prompt's end into one token, so the answers follow other prompts")
    if tokens != again:
        raise DataError("the answers are other tokens after the clean prompt than after the corrupted one")
    if len(set(tokens)) == 1 < len(tokens):
        raise DataError("the answer and its foil are the same tokens")
    return Contrast(first[0], second[0], tuple(zip(tokens, (weight for _, weight in answers), strict=True)))


def _continue(chat: Chat, prompt: str, answer: str) -> tuple[Tokens, Tokens]:
    """Raw text and its continuation. A word gets its leading space, which a spreadsheet cannot hold."""
    if _is_cased(answer[0]) and (_is_cased(prompt[-1]) or prompt[-1] in "0123456789.,:;!?"):
        answer = f" {answer}"
    own, whole = chat.raw(prompt), chat.raw(prompt + answer)
    if whole[: len(own)] != own or whole == own:
        raise DataError(
            f"the prompt's end {prompt[-12:]!r} merges with the answer {answer[:12]!r} into one token. "
            "End the prompt where a token ends, and put any space at the start of the answer"
        )
    if len(whole) > chat.lm.context:
        raise DataError(f"it takes {len(whole)} tokens, beyond the model's context of {chat.lm.context}")
    return own, whole[len(own) :]


def _is_cased(character: str) -> bool:
    """Scripts without letter case mostly put no space between words."""
    return character.lower() != character.upper()


def _find(chat: Chat, tokens: Tokens, subject: str) -> tuple[int, int]:
    """The shortest stretch of `tokens` that spells `subject`."""

    def spelled(start: int, stop: int) -> str:
        return chat.lm.tokenizer.decode(tokens[start:stop], clean_up_tokenization_spaces=False)

    subject, n = subject.strip(), len(tokens)
    if (count := spelled(0, n).count(subject)) != 1:
        raise DataError(f"the subject {subject[:40]!r} must be in the prompt once, and is there {count} times")
    stop = bisect_left(range(n + 1), True, key=lambda stop: subject in spelled(0, stop))
    return bisect_left(range(stop), True, key=lambda start: subject not in spelled(start, stop)) - 1, stop
