"""`data make`: the helper writes questions and both answers, and the rows that pass the checks are kept."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isv_lens.analyses.making import files, prompts
from isv_lens.analyses.making.cleaning import Seen, balanced, evened, finished
from isv_lens.analyses.making.config import DEFAULT_ROWS, LEAST_ROWS, MakeOptions
from isv_lens.core.config import takes
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.progress import say
from isv_lens.core.storage import PathLike
from isv_lens.data import Concept, Message, Prompt, Row, as_prompts, load_concept, stem_of
from isv_lens.data.confounds import confound_warnings
from isv_lens.data.everyday import everyday_prompts
from isv_lens.data.rows import as_text, last_text
from isv_lens.scoring.helper import LocalSpeaker, Pair, Speaker, prefers
from isv_lens.scoring.helper.asking import SURE
from isv_lens.scoring.prompting import Prompting

MOST_TRIES = 3  # questions for each row that is wanted
_LEAST_ROUND = 24
_LEAST_LOCAL_ODDS = 0.25  # a small helper gives a plain difference log-odds of only about 0.5


@takes(MakeOptions)
def make_concept(
    description: str | None = None,
    out: PathLike | None = None,
    *,
    contrast: Sequence[str] | None = None,
    **options: Any,
) -> Concept:
    """Have a helper model write a concept. Its calls are cached, so an interrupted call carries on.

    Args:
        description: completes "The speaker ...", as "apologises a lot" does.
        out: a `.jsonl` file for the rows. A rubric for the judge goes beside it.
        contrast: instead of a helper, a positive and a negative system prompt, to put before each question.
    """
    return Recipe.of(description, out, contrast, MakeOptions(**options)).make()


@dataclass(frozen=True)
class Recipe:
    """All that is checked before the first call."""

    description: str
    out: Path | None
    contrast: Sequence[str] | None
    options: MakeOptions
    questions: list[Prompt] | None
    helper: Speaker | None
    dropped: Counter[str]  # how many questions, by reason

    @classmethod
    def of(
        cls, description: str | None, out: PathLike | None, contrast: Sequence[str] | None, options: MakeOptions
    ) -> "Recipe":
        if description is None and contrast is None:
            raise InputError('Describe the behaviour, as in "apologises a lot", or give --contrast.')
        description = "" if description is None else " ".join(as_text(description, "the description").split())
        as_text(options.opposite, "--opposite")
        helper, dropped = None, Counter[str]()
        questions = _read_questions(options.questions, dropped)
        if contrast is None:
            helper = options.build_helper(options.device, options.dtype, None, options.progress)
        elif unused := options.changed(MakeOptions).keys() - {"rows", "questions", "seed", "replace", "progress"}:
            raise InputError(f"--contrast uses no helper, and so takes no {min(unused)}.")
        elif (
            isinstance(contrast, str)
            or len(contrast) != 2
            or len({as_text(text, "a system prompt") for text in contrast}) < 2
        ):
            raise InputError("--contrast takes two different system prompts: the positive, and then the negative.")
        recipe = cls(
            description, None if out is None else Path(out).expanduser(), contrast, options, questions, helper, dropped
        )
        if recipe.out:
            files.check_target(recipe.out, recipe.stamp, options.replace)
        return recipe

    @property
    def wanted(self) -> int:
        return self.options.rows or (DEFAULT_ROWS if self.questions is None else len(self.questions))

    @property
    def stamp(self) -> dict[str, str]:
        """What each row says of its origin."""
        if self.helper is None:
            source = "two system prompts" + ", before model-written questions" * (self.questions is None)
        else:
            source = f"{'answers ' * (self.questions is not None)}model-written by {self.helper.settings['name']}"
        return {"behaviour": self.description, "source": source}

    def __str__(self) -> str:
        if self.helper is None:
            return f"No calls: two system prompts before at most {self.wanted} questions"
        each = 4 + (self.questions is None)  # the question, two answers, and the check in both orders
        least = min(self.wanted, self._most_tries)
        return (
            f"Helper: {each * least:,} to {each * self._most_tries:,} calls to {self.helper.settings['name']} for "
            f"{least} rows, fewer with cached ones"
        )

    def make(self) -> Concept:
        self._say(str(self))
        rows = self._contrasted() if self.helper is None else self._written(self.helper)
        dropped = "; ".join(f"{n} {reason}" for reason, n in self.dropped.most_common()) or "none"
        if (kept := len({row.stem for row in rows})) < LEAST_ROWS:
            raise DataError(
                f"Only {kept} rows are usable, and a concept needs {LEAST_ROWS}. Dropped: {dropped}. Describe the "
                "behaviour more plainly, or give a stronger --helper."
            )
        self._say(f"Kept {kept} questions. Dropped: {dropped}")
        warnings = [f"It kept only {kept} of the {self.wanted} questions."] * (
            kept < (self.options.rows or DEFAULT_ROWS) <= self.wanted
        )
        say(*(f"Warning: {line}" for line in warnings + confound_warnings(rows)))
        if self.out:
            self._say(*(f"Wrote {file}" for file in files.save(self.out, rows, self.stamp, self.options.replace)))
        concept = load_concept(rows, name=self.out.stem if self.out else self.description or "contrast")
        return dataclasses.replace(concept, credit=self.stamp["source"])

    def _contrasted(self) -> list[Row]:
        """Labelled texts, which are read at their own last token."""
        assert self.contrast
        questions = self.questions or np.random.default_rng(self.options.seed).permutation(everyday_prompts()).tolist()
        positive, negative = (Prompting((Message("system", text),)).before for text in self.contrast)
        return [row for q in questions[: self.wanted] for row in (Row(positive(q), ("",)), Row(negative(q), (), ("",)))]

    def _written(self, helper: Speaker) -> list[Row]:
        """In rounds. Each depends only on the replies before it, so a second run makes the same calls."""
        helper.check()
        tried, passed, rows, seen = 0, list[Row](), list[Row](), (Seen(), Seen(), Seen())
        while len(rows) < self.wanted and tried < self._most_tries:
            tries_each = tried / max(1, len(rows)) if tried else 1.25
            size = max(_LEAST_ROUND, math.ceil(1.2 * tries_each * (self.wanted - len(rows))))
            numbers = range(tried, tried := min(tried + size, self._most_tries))
            passed += self._checked(helper, self._questions(helper, numbers, seen[0]), *seen[1:])
            rows = balanced(passed) if self.options.balance else passed
            self._say(f"{len(rows)} usable rows from {tried} questions")
        self._drop("to balance the lengths", len(passed) - len(rows))
        return balanced(rows, self.wanted) if self.options.balance else rows[: self.wanted]

    def _questions(self, helper: Speaker, numbers: range, seen: Seen) -> list[Prompt]:
        if self.questions is not None:
            return self.questions[numbers.start : numbers.stop]
        written = prompts.questions(helper, self.description, numbers, self.options.seed)
        texts = [text for text in map(finished, written) if text.endswith(("?", "\uff1f"))]
        self._drop("with no whole question", len(numbers) - len(texts))
        new: list[Prompt] = [text for text in texts if seen.is_new(text)]
        self._drop("near-duplicates", len(texts) - len(new))
        return new

    def _checked(self, helper: Speaker, questions: Sequence[Prompt], *seen: Seen) -> list[Row]:
        options, candidates = self.options, []
        sides = [prompts.answers(helper, text, questions, options) for text in (self.description, options.opposite)]
        for question, positive, negative in zip(questions, *(map(finished, side) for side in sides), strict=True):
            if not (positive and negative):
                self._drop("with no whole answer")
            elif not (pair := evened(positive, negative) if options.balance else (positive, negative)):
                self._drop("to balance the last character")
            elif not all(map(Seen.is_new, seen, pair, strict=True)):
                self._drop("near-duplicates")
            else:
                candidates.append((question, *pair))
        least = _LEAST_LOCAL_ODDS if isinstance(helper, LocalSpeaker) else SURE
        verdicts = prefers(
            helper, [(self.description, Pair(last_text(q), *pair)) for q, *pair in candidates], "Checking", least
        )
        self._drop("whose sides the helper could not tell apart", int((verdicts <= 0).sum()))
        self._drop("whose check failed", int(np.isnan(verdicts).sum()))
        return [Row(q, (one,), (two,)) for (q, one, two), fits in zip(candidates, verdicts, strict=True) if fits > 0]

    @property
    def _most_tries(self) -> int:
        return MOST_TRIES * self.wanted if self.questions is None else len(self.questions)

    def _drop(self, reason: str, n: int = 1) -> None:
        self.dropped.update([reason] * n)

    def _say(self, *lines: str) -> None:
        say(*lines * self.options.progress)


def _read_questions(source: Any, dropped: Counter[str]) -> list[Prompt] | None:
    if source is None:
        return None
    seen = Seen()
    given = as_prompts(Path(source) if isinstance(source, str) else source)
    questions = [question for question in given if seen.is_new(stem_of(question))]
    dropped.update(["near-duplicates"] * (len(given) - len(questions)))
    if len(questions) < LEAST_ROWS:
        raise DataError(f"A concept needs {LEAST_ROWS} questions that are not near-duplicates; got {len(questions)}.")
    return questions
