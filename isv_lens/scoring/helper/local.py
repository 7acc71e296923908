"""A Hugging Face model through our own engine. Its choices are read from its probabilities, and never parsed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from isv_lens.core.cache import digest
from isv_lens.core.errors import ModelError
from isv_lens.core.progress import progress_bar
from isv_lens.data import Prompt
from isv_lens.engine import BatchRunner, Request, Sampling, decode
from isv_lens.hooks.bundle import Bundle
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs
from isv_lens.scoring.helper.asking import Style, Written, cut_to_line
from isv_lens.scoring.remote.journal import Journal
from isv_lens.scoring.thinking import split_thinking

LEAST_CHANCE = 0.05  # of the three replies together, below which the model is not making a choice
_REPLIES = ("A", "B", "Neither")
_AT_ONCE = {True: 64, False: 512}  # calls between two saves, on a CPU and on a GPU
Advance = Callable[[float], object]  # is told how many calls are done


@dataclass(frozen=True, eq=False)
class LocalSpeaker:
    """The model is loaded for its first call."""

    settings: dict[str, Any]
    load: Callable[[], Model]
    cache: Path | None
    bundle: Bundle = field(default_factory=Bundle)
    template_args: TemplateArgs | None = None
    transfer: bool = False
    batch_tokens: int | None = None
    progress: bool = True

    def check(self) -> None:
        """The model's name was checked when it was planned."""

    def write(self, prompts: Sequence[Prompt], style: Style, label: str) -> list[Written | None]:
        chat, sampling = self._chat, Sampling(style.tokens, style.temperature, style.seed)

        def text(tokens: Sequence[int]) -> str:
            return chat.lm.tokenizer.decode(list(tokens))

        def ends_line(tokens: Sequence[int]) -> bool:
            said = text(tokens).lstrip()
            return style.one_line and ("\n" in said or bool(style.opening and '"' in said))

        def work(some: Sequence[Prompt], advance: Advance) -> list[Written | None]:
            # A sample depends on its prompt and the seed alone, so that a resumed run gives the same.
            encoded = [chat.encode(prompt, style.opening or None, style.tokens).tokens for prompt in some]
            steering = self.bundle.interventions
            requests = [Request(tokens, steering, int(digest(tokens), 16), ends_line) for tokens in encoded]
            answers = decode(chat.lm, requests, sampling, self.batch_tokens, advance)
            said = [
                split_thinking(text(answer), text(prompt), len(answer) == style.tokens and not ends_line(answer))
                for prompt, answer in zip(encoded, answers, strict=True)
            ]
            texts = [answer.text.partition('"')[0] if style.opening else answer.text for answer in said]
            # A quotation mark after a space opens a quotation, and so has cut the reply short.
            cuts = [a.truncated or (t != a.text and t.endswith(" ")) for a, t in zip(said, texts, strict=True)]
            return [None if a.cut_off else Written(t, cut) for a, t, cut in zip(said, texts, cuts, strict=True)]

        found = [value and Written(*value) for value in self._cached(work, prompts, style, label)]
        return [cut_to_line(written) if written and style.one_line else written for written in found]

    def choose(self, prompts: Sequence[Prompt], label: str) -> Float[np.ndarray, " prompt"]:
        def work(some: Sequence[Prompt], advance: Advance) -> list[list[float]]:
            texts = [self._chat.encode(prompt, letter) for prompt in some for letter in _REPLIES]
            mean = BatchRunner(self._chat.lm, texts, self.batch_tokens).predict().log_prob[0]
            advance(len(some))
            return (mean * [len(text.answer) for text in texts]).reshape(len(some), -1).tolist()

        a, b, neither = logs = np.reshape(self._cached(work, prompts, _REPLIES, label), (-1, len(_REPLIES))).T
        chooses = np.exp(logs).sum(0) >= LEAST_CHANCE
        if len(prompts) and not chooses.any():
            raise ModelError(f"{self.settings['name']} will not choose between A and B. Give another --helper.")
        return np.where(chooses, (a - b) * (neither < np.maximum(a, b)), np.nan)

    def _cached(
        self,
        work: Callable[[Sequence[Prompt], Advance], Sequence[Any]],
        prompts: Sequence[Prompt],
        how: Any,
        label: str,
    ) -> list[Any]:
        keys, kept = {prompt: digest([how, prompt]) for prompt in prompts}, self._journal.read()
        missing = sorted((prompt for prompt, key in keys.items() if key not in kept), key=str)  # to share their starts
        n_groups = max(1, round(len(missing) / _AT_ONCE[self._chat.lm.device.type == "cpu"]))
        with progress_bar(label, len(missing), self.progress) as bar:
            for some in batched(missing, len(missing) // n_groups + 1, strict=False):
                values = work(some, bar.update)
                self._journal.add({keys[p]: {"value": value} for p, value in zip(some, values, strict=True)})
        return [kept[keys[prompt]]["value"] for prompt in prompts]

    @cached_property
    def _chat(self) -> Chat:
        lm = ModelAdapter.of(self.load())
        self.bundle.check_model(lm, self.transfer)
        return Chat(lm, self.template_args)

    @cached_property
    def _journal(self) -> Journal:
        name = digest([self._chat.lm.cache_key, self.template_args or {}, self.bundle.interventions])
        return Journal(self.cache and self.cache / f"{name}.jsonl")
