"""What two models are compared on. A sample is a place in a text at which a token ends in both tokenisations."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.core.errors import DataError, InputError, ModelError
from isv_lens.data import Concept
from isv_lens.models.chat import Text

MOST_TOKENS = 512  # of one text
_USUAL_SAMPLES = 8192
_SPARE = 1.05  # for the samples that will be left out as massive


@dataclass(frozen=True, eq=False)
class Tokens:
    """One model's view of the samples: its texts, and the positions that are read in each."""

    texts: list[Text] = field(default_factory=list)
    positions: list[list[int]] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.positions))


def concept_texts(concept: Concept) -> Iterator[str]:
    """Each question with each answer, and then the row's next answer: a second context doubles their samples.

    There is no chat template, since two models' templates would make different texts.
    """
    for row in (row for split in concept.splits.values() for row in split):
        turns = [row.prompt] if isinstance(row.prompt, str) else [message.content for message in row.prompt]
        answers = row.positive + row.negative
        for i in range(len(answers)):
            yield " ".join([*turns, *(answers[i:] + answers[:i])[:2]]).strip()


def samples_needed(models: Sequence[Candidate]) -> int:
    """With fewer, the two centred column spaces must overlap, so some canonical correlations are 1 for any data."""
    return sum(model.width for model in models) + 1


def choose_samples(
    texts: Iterable[str], models: Sequence[Candidate], max_samples: int | None, seed: int
) -> list[Tokens]:
    """The same samples for each model, from texts in a seeded order. A beginning that texts share counts once."""
    needed = math.ceil(samples_needed(models) * _SPARE)
    why = (
        f"Widths of {' and '.join(str(model.width) for model in models)} need at least {needed:,} samples, "
        "or CCA finds perfect correlations between any two models"
    )
    if max_samples is not None and max_samples < needed:
        raise InputError(f"{why}; --max-samples is {max_samples:,}.")
    room = most = max_samples or max(_USUAL_SAMPLES, 2 * sum(model.width for model in models))
    views, seen = [Tokens() for _ in models], set[bytes]()
    for text in sorted(set(texts), key=lambda text: _digest(f"{seed}:{text}")):
        encoded = [encode(model, text) for model in models]
        shared = sorted(set.intersection(*(set(position_at) for _, position_at in encoded)))
        new = {key: end for end in shared if (key := _digest(text[:end])) not in seen}
        if ends := list(new.values())[:room]:
            for view, (ids, position_at) in zip(views, encoded, strict=True):
                view.positions.append([position_at[end] for end in ends])
                view.texts.append(Text(ids[: view.positions[-1][-1] + 1]))
        seen.update(new)
        if not (room := room - len(ends)):
            break
    if most - room < needed:
        raise DataError(
            f"{why}, and these texts give {most - room:,}: about one for each of a text's first {MOST_TOKENS} tokens. "
            "Give a larger concept, or more texts with --texts."
        )
    return views


def digest(views: Sequence[Tokens]) -> str:
    return _digest(repr([(view.texts, view.positions) for view in views])).hex()[:32]


def encode(model: Candidate, text: str) -> tuple[tuple[int, ...], dict[int, int]]:
    """A start token and the text's ids; and the position of the token that ends at each character."""
    tokenizer = model.tokenizer
    if not getattr(tokenizer, "is_fast", False):
        raise ModelError(f"The tokenizer of {model.name} does not tell where its tokens end. A fast tokenizer does.")
    found = tokenizer(
        text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
    )
    start = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None][:1]
    # Where the bytes of one character take several tokens, the last of them wins.
    ends = {end: i for i, (begin, end) in enumerate(found["offset_mapping"]) if end > begin}
    # The first token is no sample, because models park massive activations there.
    limit = min(model.context, MOST_TOKENS) - len(start)
    return (*start, *found["input_ids"]), {end: len(start) + i for end, i in ends.items() if 0 < i < limit}


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
