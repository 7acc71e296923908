"""The judge as a scorer: generate, grade, log, and apply the rule on degraded answers (Sec. 5)."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pooch

from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Steering
from isv_lens.core.storage import PathLike
from isv_lens.data import Row
from isv_lens.data.rows import last_text
from isv_lens.scoring.judge.client import Grade, JudgeClient
from isv_lens.scoring.judge.prompt import chat_of, exhibit
from isv_lens.scoring.judge.rubric import Rubric, load_rubric
from isv_lens.scoring.prompting import Prompting, Treatment
from isv_lens.scoring.protocol import MAX_DEGRADED, Measure, Outcome, Task
from isv_lens.scoring.remote.caller import Caller
from isv_lens.scoring.remote.endpoint import Endpoint
from isv_lens.scoring.remote.errors import EndpointError
from isv_lens.scoring.remote.journal import Journal, digest
from isv_lens.scoring.thinking import Answer, split_thinking

DEFAULT_MODEL = "gpt-5.4-mini"
DEFAULT_MAX_CALLS = 10_000
DEFAULT_CACHE = Path(pooch.os_cache("isv-lens")) / "judge"
_TRIAL = Row("What is two and two?", ("Four.",), ("Five.",)), Answer("It is four.")


class Judge:
    """Scores generated answers with a language model behind an OpenAI-compatible endpoint."""

    reads_text = True

    def __init__(
        self,
        rubric: Rubric | PathLike,  # or a named concept
        *,
        model: str = DEFAULT_MODEL,
        base_url: str | None = None,
        api_key: str | None = None,  # by default OPENAI_API_KEY for OpenAI, and ISV_LENS_JUDGE_KEY elsewhere
        cache: PathLike | None = DEFAULT_CACHE,  # a folder; None keeps grades in memory
        log: PathLike | None = None,  # a JSON Lines file for every answer and its grade
        max_calls: int = DEFAULT_MAX_CALLS,
        concurrency: int = 8,
        max_new_tokens: int = 128,
        max_failed: float = 0.1,  # the share of one steering's answers that may go without a grade
        timeout: float = 120,  # in seconds, for each attempt
        retries: int = 4,
    ) -> None:
        _check_counts(1, max_calls=max_calls, concurrency=concurrency, max_new_tokens=max_new_tokens)
        _check_counts(0, retries=retries)
        if not 0 <= max_failed < 1 or not 0 < timeout < math.inf:
            raise InputError(f"max_failed must be in [0, 1) and timeout above 0; got {max_failed} and {timeout}.")
        if not isinstance(model, str) or not model.strip():
            raise InputError(f"The judge's model must be a name; got {model!r}.")
        self.rubric, self.max_new_tokens, self.max_failed = load_rubric(rubric), max_new_tokens, max_failed
        self._client = JudgeClient(Endpoint.find(base_url, api_key), model, self.rubric, timeout, retries)
        self._grader = Caller(self._client, exhibit(self.rubric, *_TRIAL), _path(cache), max_calls, concurrency)
        self._log = None if log is None else Journal(_path(log))

    def __repr__(self) -> str:
        return f"Judge({self._client}, {self.calls:,} of {self.max_calls:,} calls made)"

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "name": "judge",
            "model": self._client.model,
            "endpoint": self._client.endpoint.url,
            "rubric": digest(instructions=self._client.instructions),
            "max_new_tokens": self.max_new_tokens,
        }

    @property
    def scale(self) -> tuple[float, float]:
        return self.rubric.scale

    @property
    def calls(self) -> int:
        """The calls made so far, the one of `check` among them. Further attempts at a call do not count."""
        return self._grader.calls

    @property
    def max_calls(self) -> int:
        return self._grader.max_calls

    def check(self) -> None:
        """Grade one short answer, once, so that a wrong key, model or endpoint shows before any work is done."""
        _ = self._grader.served

    def prepare(self, task: Task) -> Measure:
        if any(row.is_text for row in task.rows):
            raise DataError("The judge needs questions for the model to answer, and these rows are labelled texts.")
        if self.rubric.references and not all(row.positive or row.negative for row in task.rows):
            raise DataError("This rubric shows the judge each question's known answers, and some rows have none.")
        self.check()

        def measure(steerings: Sequence[Steering]) -> list[Outcome]:
            texts = task.answers([row.prompt for row in task.rows], steerings, self.max_new_tokens) if steerings else []
            return self.grade(task, steerings, [[text.answer for text in own] for own in texts])

        return measure

    def grade(
        self, task: Task, steerings: Sequence[Treatment], answers: Sequence[Sequence[Sequence[int]]]
    ) -> list[Outcome]:
        decode = task.lm.tokenizer.decode
        prompts = [decode(list(task.chat.encode(row.prompt).prompt)) for row in task.rows]

        def read(tokens: Sequence[int], prompt: str) -> Answer:
            return split_thinking(decode(list(tokens)), prompt, len(tokens) >= self.max_new_tokens)

        return [
            self._score(s, task.rows, list(map(read, own, prompts, strict=True)))
            for s, own in zip(steerings, answers, strict=True)
        ]

    def _score(self, steering: Treatment, rows: Sequence[Row], answers: Sequence[Answer]) -> Outcome:
        allowed = self.max_failed * len(rows)
        exhibits = [exhibit(self.rubric, row, answer) for row, answer in zip(rows, answers, strict=True)]
        found = self._grader.call([e for e, a in zip(exhibits, answers, strict=True) if not _unfit(a)], allowed)
        grades = [_unfit(answer) or found.get(shown) for shown, answer in zip(exhibits, answers, strict=True)]
        done = [(row, answer, grade) for row, answer, grade in zip(rows, answers, grades, strict=True) if grade]
        if self._log:
            records = [_record(steering, *item) | {"rubric": self.settings["rubric"]} for item in done]
            self._log.add({digest(**record): record for record in records})
        if len(failures := [grade for *_, grade in done if grade.failed]) > allowed:
            raise EndpointError(
                f"The judge {self._client} failed to grade {len(failures)} of {len(rows)} answers, which is over "
                f"{self.max_failed:.0%}: {failures[0].reason}. The other grades are kept."
            )
        if len(done) < len(rows):
            raise self._grader.limit_reached()
        if not steering and (cut_off := sum(answer.cut_off for answer in answers)) > len(rows) / 2:
            raise InputError(
                f"Even unsteered, {cut_off} of {len(rows)} answers are still thinking after {self.max_new_tokens} "
                "tokens. Raise --judge-tokens (max_new_tokens), or turn thinking off."
            )
        return _outcome(done)


def _unfit(answer: Answer) -> Grade | None:
    """An answer that says nothing is degraded without a call, and has no score."""
    if answer.cut_off or not answer.text:
        return Grade(None, True, "the thinking was cut off" if answer.cut_off else "the answer is empty")
    return None


def _outcome(graded: Sequence[tuple[Row, Answer, Grade]]) -> Outcome:
    _, answers, grades = zip(*graded, strict=True)
    flagged, failed = np.array([grade.degraded for grade in grades]), sum(grade.failed for grade in grades)
    share = float(flagged.sum() / (len(grades) - failed))  # a failed grade says nothing either way
    details = {
        "share": share,
        "failed": failed,
        "cut_off": sum(answer.cut_off for answer in answers),
        "truncated": sum(answer.truncated for answer in answers),
        "samples": [
            {"question": last_text(row.prompt), "answer": answer.text, "degraded": grade.degraded, "score": grade.score}
            for row, answer, grade in graded
        ],
    }
    return Outcome(np.array([grade.score for grade in grades], np.float64), share > MAX_DEGRADED, flagged, details)


def _describe(steering: Treatment) -> str:
    if isinstance(steering, Prompting):
        return "prompt " + " ".join(f"{role}: {content}" for role, content in steering.messages)
    return " ".join(f"{item.site}:{item.coefficient:+g}" for item in steering) or "none"


def _record(steering: Treatment, row: Row, answer: Answer, grade: Grade) -> dict[str, Any]:
    return {
        "steering": _describe(steering),
        "chat": chat_of(row),
        "thinking": answer.thinking,
        "answer": answer.text,
        "truncated": answer.truncated,
        "failed": grade.failed,
    } | grade._asdict()


def _check_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < least:
            raise InputError(f"{name} must be a whole number, at least {least}; got {count!r}.")


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
