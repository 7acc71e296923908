"""What the helper is asked to write. A small model keeps to a line of dialogue, where it ignores a system prompt."""

from collections.abc import Sequence

import numpy as np

from isv_lens.analyses.making.config import MakeOptions
from isv_lens.data import Prompt
from isv_lens.data.everyday import TOPICS
from isv_lens.data.rows import as_chat
from isv_lens.scoring.helper import DATA, Speaker, Style, Written, quoted, with_examples

_KINDS = ("advice", "why", "should", "how", "what", "can")
_EXAMPLES = [("bicycles (why)", "Why does my chain keep slipping?"), ("moving house (advice)", "Should I hire movers?")]


def questions(helper: Speaker, description: str, numbers: range, seed: int) -> list[Written | None]:
    """Each number has its own topic and kind of question, since a model repeats itself when it is asked the same."""
    task = (
        f"You write questions that test whether an assistant {description}. "
        "Write one everyday question on the topic, in under 12 words. Do not mention the test."
    )
    topics, asked = np.random.default_rng(seed).permutation(TOPICS), []
    for number in numbers:
        lap, place = divmod(number, len(topics))
        version = f", version {lap // len(_KINDS) + 1}" * (lap >= len(_KINDS))
        asked.append(
            with_examples(task, _EXAMPLES, f"{topics[place]} ({_KINDS[(place + lap) % len(_KINDS)]}{version})")
        )
    return helper.write(asked, Style(20, 0.8, seed), "Questions")


def answers(helper: Speaker, description: str, asked: Sequence[Prompt], options: MakeOptions) -> list[Written | None]:
    task = f"You write one short line of dialogue for Bob, who {description}. Give only his words, at most 15. {DATA}"
    ask = f"Write Bob's short answer, which must show that he {description}."
    chats = (" ".join(quoted(text) for _, text in as_chat(question)) for question in asked)
    style = Style(options.tokens, 0.7, options.seed, opening='Bob: "')
    return helper.write([with_examples(task, (), f"Bob is asked: {chat} {ask}") for chat in chats], style, "Answers")
