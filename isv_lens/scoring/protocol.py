"""What a scorer is: something that says, for each question, how much a steered model shows the concept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import zip_longest
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float

from isv_lens.core.interventions import Steering
from isv_lens.core.provenance import Provenance
from isv_lens.data import Prompt, Row, Setting
from isv_lens.engine import BatchRunner, Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat, Text
from isv_lens.scoring.prompting import Prompting, Treatment

MAX_DEGRADED = 0.05  # the share of answers that may be degraded (Sec. 5)


@dataclass(frozen=True, eq=False)
class Task:
    """A model, and the rows on which it is to be scored."""

    lm: ModelAdapter
    rows: tuple[Row, ...]
    provenance: Provenance | None = None  # of what is steered along, which says how its prompts were written
    batch_tokens: int | None = None
    single_heads: bool = False  # a sweep over single heads, too long to check each point on generated text

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.lm, self.provenance.template_args if self.provenance else None)

    @property
    def setting(self) -> Setting:
        return self.provenance.setting if self.provenance else "open-ended"

    def runner(self, texts: Sequence[Text], gradients: bool = False) -> BatchRunner:
        return BatchRunner(self.lm, texts, self.batch_tokens, gradients=gradients)

    def answers(
        self, prompts: Sequence[Prompt], steerings: Sequence[Treatment], max_new_tokens: int
    ) -> list[list[Text]]:
        """For each steering, the greedy answer to each prompt. The steerings share batches."""
        texts = iter(self.write([(steering, prompt) for steering in steerings for prompt in prompts], max_new_tokens))
        return [[next(texts) for _ in prompts] for _ in steerings]

    def write(
        self,
        asked: Sequence[tuple[Treatment, Prompt]],
        max_new_tokens: int,
        enough: Sequence[Callable[[Sequence[int]], bool] | None] = (),
    ) -> list[Text]:
        """Each greedy answer, after its prompt as that is without a `Prompting`. `enough` ends an answer early."""
        encode = cache(lambda prompt: self.chat.encode(prompt, room=max_new_tokens).prompt)
        requests = [
            Request(encode(treatment.before(prompt)), (), 0, is_enough)
            if isinstance(treatment, Prompting)
            else Request(encode(prompt), treatment, 0, is_enough)
            for (treatment, prompt), is_enough in zip_longest(asked, enough)
        ]
        answers = decode(self.lm, requests, Sampling(max_new_tokens), self.batch_tokens)
        return [Text(encode(prompt), answer) for (_, prompt), answer in zip(asked, answers, strict=True)]


@dataclass(frozen=True, eq=False)
class Outcome:
    """One steering's scores, one for each of the task's rows."""

    values: Float[np.ndarray, " row"]  # NaN where a score is missing
    degraded: bool = False  # by the scorer's own rule
    flagged: Bool[np.ndarray, " row"] | None = None  # the degraded answers, where the scorer reads answers
    details: dict[str, Any] = field(default_factory=dict)  # anything else, fit for JSON

    @property
    def sound(self) -> Float[np.ndarray, " row"]:
        """The values, with degraded answers left out as NaN."""
        return self.adjusted(np.nan)

    def adjusted(self, worst: float) -> Float[np.ndarray, " row"]:
        """The values, with degraded answers scored `worst` (Sec. 5), so that nonsense never helps."""
        return self.values if self.flagged is None else np.where(self.flagged, worst, self.values)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Outcome":
        """As the cache gives it back."""
        flagged = None if record["flagged"] is None else np.array(record["flagged"], dtype=bool)
        return cls(np.array(record["values"], dtype=np.float64), record["degraded"], flagged, record["details"])


Measure = Callable[[Sequence[Steering]], list[Outcome]]


@runtime_checkable
class Scorer(Protocol):
    """`likelihood`, `choice`, a `Judge`, or an object of your own. A plain function is made into one."""

    @property
    def settings(self) -> dict[str, Any]:
        """Its `name`, and all else that its scores depend on. Recorded with each result."""

    @property
    def scale(self) -> tuple[float, float]:
        """The lowest and the highest score."""

    @property
    def reads_text(self) -> bool:
        """Whether `degraded` rests on generated text. If not, what is chosen is checked on some."""

    def prepare(self, task: Task) -> Measure:
        """Do the work that all steerings share, and refuse a task that cannot be scored."""


@runtime_checkable
class Grader(Scorer, Protocol):
    """A scorer that only reads answers. They are generated for it, on workers if there are any."""

    max_new_tokens: int

    def grade(
        self, task: Task, steerings: Sequence[Treatment], answers: Sequence[Sequence[Sequence[int]]]
    ) -> list[Outcome]:
        """`answers` has, for each steering, the tokens of each row's answer."""
