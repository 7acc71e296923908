"""Generated answers through the cache. They are kept by question, so a scorer and the checks on damage share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from isv_lens.core.cache import Cache
from isv_lens.data import Prompt
from isv_lens.data.quiz import Fact
from isv_lens.scoring import fluency
from isv_lens.scoring.prompting import Treatment
from isv_lens.scoring.protocol import Task

BLOCK = 8  # questions whose answers are kept together
_BLOCKS_AT_ONCE = {True: 32, False: 128}  # on a CPU, and on a GPU
Advance = Callable[[float, bool], object]  # is told about how many tokens are done, and whether an earlier run did them


def untold(tokens: float, earlier: bool) -> None:
    """Where no progress is shown."""


@dataclass(frozen=True, eq=False)
class Writer:
    task: Task
    cache: Cache = field(default_factory=Cache)
    advance: Advance = untold
    _met: set[str] = field(default_factory=set, init=False)  # blocks are read many times, and count once

    def reports(
        self, treatments: Sequence[Treatment], prompts: Sequence[Prompt], brief: bool = False
    ) -> list[dict[str, Any]]:
        """Each treatment's `share` of degraded answers, its `excess` over unsteered, and its `samples`.

        `brief` answers are half as long, and are checked only for loops. They cost a third as much.
        """
        n_tokens = fluency.N_TOKENS // 2 if brief else fluency.N_TOKENS
        work = partial(fluency.write, n_tokens=n_tokens, with_loss=not brief)
        usual, *written = self._each(work, {"loss": not brief}, n_tokens, [(), *treatments], prompts)
        return [fluency.report(prompts, answers, usual) for answers in written]

    def knows(self, treatments: Sequence[Treatment], facts: Sequence[Fact], n_tokens: int) -> list[list[bool]]:
        return self._each(partial(_ask, n_tokens=n_tokens), {"quiz": True}, n_tokens, treatments, facts)

    def _each[T](
        self,
        work: Callable[[Task, list[tuple[Treatment, T]]], list[Any]],
        what: dict[str, Any],
        n_tokens: int,
        treatments: Sequence[Treatment],
        items: Sequence[T],
    ) -> list[list[Any]]:
        """`work`'s value for each treatment and item. All that are missing share batches."""
        blocks = [items[i : i + BLOCK] for i in range(0, len(items), BLOCK)]

        def by_block(task: Task, units: Sequence[tuple[Treatment, Sequence[T]]]) -> list[list[Any]]:
            values = iter(work(task, [(treatment, item) for treatment, block in units for item in block]))
            return [list(islice(values, len(block))) for _, block in units]

        def tell(keys: list[str], stored: bool) -> None:
            if new := set(keys) - self._met:
                self._met.update(new)
                self.advance(len(new) * BLOCK * n_tokens * (2 if what.get("loss") else 1), stored)

        values = self._cache.within(**what, tokens=n_tokens).map_together(
            self.task,
            by_block,
            [(treatment, block) for treatment in treatments for block in blocks],
            _BLOCKS_AT_ONCE[self.task.lm.device.type == "cpu"],
            tell,
        )
        return [list(chain(*values[i * len(blocks) : (i + 1) * len(blocks)])) for i in range(len(treatments))]

    @cached_property
    def _cache(self) -> Cache:
        return self.cache.within(model=self.task.lm.cache_key, template=self.task.chat.template_args)


def _ask(task: Task, asked: Sequence[tuple[Treatment, Fact]], n_tokens: int) -> list[bool]:
    """An answer ends as soon as it is right."""

    def is_right(fact: Fact, answer: Sequence[int], ended: bool = False) -> bool:
        # The next token could still lengthen the last word, so that counts only at the answer's end.
        return fact.is_in(task.lm.tokenizer.decode(list(answer)) + ("" if ended else "x"))

    enough = [partial(is_right, fact) for _, fact in asked]
    texts = task.write([(treatment, fact.question) for treatment, fact in asked], n_tokens, enough)
    return [is_right(fact, text.answer, ended=True) for (_, fact), text in zip(asked, texts, strict=True)]
