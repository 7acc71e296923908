"""How far steering moves the model on prompts that have nothing to do with the concept."""

from collections.abc import Sequence
from statistics import fmean

from jaxtyping import Float
from torch import Tensor

from isv_lens.data import Prompt
from isv_lens.engine import Pass
from isv_lens.engine.measurements import Targets, divergence
from isv_lens.models.chat import Text
from isv_lens.scoring.prompting import Prompting, Treatment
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
    return [text for text in _answers(task, prompts) if text.answer]


def drift(task: Task, treatments: Sequence[Treatment]) -> list[float]:
    """KL(unsteered || steered) in nats a token, along the unsteered answers. It does not detect loops."""
    spoken = {prompt: text for prompt, text in zip(UNRELATED, _answers(task, UNRELATED), strict=True) if text.answer}
    if not spoken:
        return [float("nan")] * len(treatments)
    runner = task.runner(list(spoken.values()))

    def of(treatment: Treatment) -> float:
        if isinstance(treatment, Prompting):
            return fmean(_prompted_drift(task, treatment.before(prompt), text) for prompt, text in spoken.items())
        return float(runner.diverge(treatment).mean()) if treatment else 0.0

    return list(map(of, treatments))


def _answers(task: Task, prompts: Sequence[Prompt]) -> list[Text]:
    return task.answers(prompts, [()], _N_TOKENS)[0]


def _prompted_drift(task: Task, longer: Prompt, text: Text) -> float:
    def logits(step: Pass) -> Float[Tensor, "1 1 token vocab"]:
        return step.run(logits_at=Targets.answers(step.batch).at).logits[None]

    texts = text, Text(task.chat.encode(longer, room=len(text.answer)).prompt, text.answer)
    return float(divergence(*(task.runner([side]).gather(0, logits) for side in texts)).mean())
