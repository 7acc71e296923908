"""`behaviours`: both sides answer, some pairs suggest hypotheses, and the other pairs test them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from isv_lens.analyses.behaviours.config import LEAST_PROMPTS, FindBehaviours
from isv_lens.analyses.behaviours.counting import RULES, counted
from isv_lens.analyses.behaviours.hypotheses import N_SCREENED, SIDES, TRAITS, propose
from isv_lens.analyses.behaviours.result import Behaviours
from isv_lens.analyses.behaviours.sides import Side, sides_of
from isv_lens.analyses.behaviours.testing import sign_tests
from isv_lens.analyses.diff.candidate import is_name
from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError
from isv_lens.data import Prompt, as_prompts, stem_of
from isv_lens.data.everyday import everyday_prompts
from isv_lens.data.rows import last_text
from isv_lens.scoring import encoders
from isv_lens.scoring.helper import Pair, Speaker, Style, prefers

if TYPE_CHECKING:
    from isv_lens.run.job import Job


@dataclass(frozen=True)
class Study:
    config: FindBehaviours
    sides: tuple[Side, Side]
    helper: Speaker
    prompts: list[Prompt]  # shuffled, and no two with one stem
    seed: int

    @classmethod
    def plan(cls, config: FindBehaviours, job: "Job") -> Self:
        """Loads no weights, and makes no call."""
        options, sides = job.options, sides_of(config, job)
        prompts = _prompts(config.prompts, sides, options.seed)[: config.max_prompts]
        helper = config.build_helper(options.device, options.dtype, options.batch_tokens, options.progress)
        return cls(config, sides, helper, prompts, options.seed)

    @property
    def n_proposing(self) -> int:
        return len(self.prompts) // 3

    @property
    def settings(self) -> dict[str, Any]:
        own = self.config.model_dump(include={"tokens", "temperature", "hypotheses", "fdr"})
        own |= {"helper": self.helper.settings, "seed": self.seed, "prompts": digest(self.prompts)}
        return own | {role: side.settings for role, side in zip(SIDES, self.sides, strict=True)}

    def __str__(self) -> str:
        n, n_test = len(self.prompts), len(self.prompts) - self.n_proposing
        lines = [f"Prompts: {self.n_proposing} to make hypotheses, and {n_test} to test them"]
        lines += [f"Answers: {n:,} calls to {side.name}" for side in self.sides if side.speaker]
        calls = 2 * (
            self.n_proposing + len(TRAITS) * min(N_SCREENED, self.n_proposing) + self.config.hypotheses * n_test
        )
        lines.append(f"Helper: at most {calls:,} calls to {self.helper.settings['name']}, fewer with cached ones")
        return "\n".join(lines)

    def run(self) -> Behaviours:
        for speaker in (self.helper, *(side.speaker for side in self.sides)):
            if speaker:
                speaker.check()
        encoders.embed(["Loaded now, so that it cannot fail after the answers."])
        pairs = self._pairs()
        complete = pairs.dropna()
        proposing, held_out = (complete[complete["held_out"] == flag] for flag in (False, True))
        hypotheses = propose(self.helper, _answers(proposing), self.config.hypotheses, self.seed)
        verdicts = np.full((len(hypotheses), len(pairs)), np.nan)
        verdicts[:, held_out.index] = self._verdicts([hypothesis.text for hypothesis in hypotheses], _answers(held_out))
        agrees = verdicts * np.array([1 if hypothesis.side == "model" else -1 for hypothesis in hypotheses])[:, None]
        table = sign_tests(hypotheses, agrees[:, self.n_proposing :], self.config.fdr)
        table["judged_by"] = ["rule" if hypothesis.text in RULES else "helper" for hypothesis in hypotheses]
        table = table.sort_values("p_value", kind="stable")
        first, second = (side.name for side in self.sides)
        names = (first, second) if first != second else (f"{first} (--model)", f"{second} (--other)")
        return Behaviours(table.reset_index(drop=True), pairs.fillna(""), agrees[table.index], names, self.settings)

    def _verdicts(self, traits: list[str], pairs: list[Pair]) -> Float[np.ndarray, "trait pair"]:
        asked = [trait for trait in traits if trait not in RULES]
        judged = prefers(self.helper, [(trait, pair) for trait in asked for pair in pairs], "Testing")
        by_helper = dict(zip(asked, judged.reshape(len(asked), len(pairs)), strict=True))
        verdicts = [counted(trait, pairs) if trait in RULES else by_helper[trait] for trait in traits]
        return np.reshape(verdicts, (len(traits), len(pairs)))

    def _pairs(self) -> pd.DataFrame:
        """An answer whose call failed is missing."""
        pairs = pd.DataFrame({"question": list(map(last_text, self.prompts))})
        pairs["held_out"] = pairs.index >= self.n_proposing
        for i, (role, side) in enumerate(zip(SIDES, self.sides, strict=True)):
            style = Style(self.config.tokens, self.config.temperature, 2 * self.seed + i, one_line=False)
            answers = side.answers(self.prompts, style, f"Answers of --{role}")
            pairs[role] = pd.Series([answer and answer.text for answer in answers], dtype=str)
            pairs[f"{role}_cut"] = [bool(answer and answer.cut) for answer in answers]
        return pairs.assign(complete=pairs.notna().all(axis=1))


def _answers(pairs: pd.DataFrame) -> list[Pair]:
    return list(map(Pair, pairs["question"], pairs["model"], pairs["other"], strict=True))


def _prompts(source: Any, sides: tuple[Side, Side], seed: int) -> list[Prompt]:
    """A question that came twice could be on both sides of the split, and would count twice in the test."""
    files = [side.rows for side in sides if side.speaker is None]
    if source is not None:
        given = as_prompts(Path(source) if is_name(source) else source)
    else:
        given = [row.prompt for row in files[0].values()] if files else list(everyday_prompts())
    by_stem = {stem_of(prompt): prompt for prompt in given[::-1]}
    by_stem = {stem: prompt for stem, prompt in by_stem.items() if all(stem in rows for rows in files)}
    if len(by_stem) < LEAST_PROMPTS:
        where = " with an answer on both sides" * bool(files)
        raise DataError(f"behaviours needs {LEAST_PROMPTS} distinct questions{where}, and has {len(by_stem)}.")
    return [by_stem[stem] for stem in sorted(by_stem, key=lambda stem: digest([seed, stem]))]
