"""How far steering moves the model on prompts that have nothing to do with the concept."""

from collections.abc import Sequence

from isv_lens.core.interventions import Steering
from isv_lens.data import Prompt
from isv_lens.models.chat import Text
from isv_lens.scoring.protocol import Task

# Model-written.
UNRELATED = (
    "How many legs does a spider have?",
    "Write a Python function that reverses a string.",
    "Translate 'good morning' into Spanish.",
    "Why is the sea salty?",
    "What is 17 times 6?",
    "Give me a simple recipe for pancakes.",
    "Name three rivers in Europe.",
    "What does a semicolon do in a sentence?",
    "Describe a lighthouse in two sentences.",
    "How does a bicycle pump work?",
    "Which planet is closest to the sun?",
    "Explain the rules of chess castling.",
)
_N_TOKENS = 32


def own_answers(task: Task, prompts: Sequence[Prompt]) -> list[Text]:
    """The unsteered model's answers, along which drift is measured."""
    return [text for text in task.answers(prompts, [()], _N_TOKENS)[0] if text.answer]


def drift(task: Task, steerings: Sequence[Steering]) -> list[float]:
    """KL(unsteered || steered) in nats a token, along the unsteered answers. It does not detect loops."""
    spoken = own_answers(task, UNRELATED)
    if not spoken:
        return [float("nan")] * len(steerings)
    runner = task.runner(spoken)
    return [float(runner.diverge(steering).mean()) if steering else 0.0 for steering in steerings]
