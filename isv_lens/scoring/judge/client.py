"""One call to the judge."""

from typing import Any, NamedTuple

from isv_lens.scoring.judge.prompt import instructions, reply_format
from isv_lens.scoring.judge.rubric import Rubric
from isv_lens.scoring.remote.client import Client
from isv_lens.scoring.remote.endpoint import Endpoint


class Grade(NamedTuple):
    """With no `score`, the `reason` says why there is none."""

    score: int | None
    degraded: bool
    reason: str
    graded_by: str | None = None  # the model, as the server names it

    @property
    def failed(self) -> bool:
        return self.score is None and not self.degraded


class JudgeClient(Client[str, Grade]):
    reply, noun, model_flag = Grade, "grade", "--judge-model"

    def __init__(self, endpoint: Endpoint, model: str, rubric: Rubric, timeout: float, retries: int) -> None:
        super().__init__(endpoint, model, timeout, retries)
        self.instructions, self._format = instructions(rubric), reply_format(rubric)
        self.scope = {"rubric": self.instructions}

    def failure(self, reason: str) -> Grade:
        return Grade(None, False, reason)

    def send(self, request: str, reply_tokens: int) -> Grade:
        messages: Any = [{"role": "system", "content": self.instructions}, {"role": "user", "content": request}]
        completion = self.sdk.chat.completions.parse(
            model=self.model, messages=messages, response_format=self._format, **self.options(0, reply_tokens)
        )
        message = completion.choices[0].message
        if message.parsed is None:
            return self.without_content(message.refusal)
        return Grade(**message.parsed.model_dump(), graded_by=completion.model)
