"""A prompt in place of steering. What is measured on generated text takes either."""

from dataclasses import dataclass

from isv_lens.core.interventions import Steering
from isv_lens.data import Prompt
from isv_lens.data.rows import Message, as_chat


@dataclass(frozen=True)
class Prompting:
    """Messages that come before every question: a system prompt, example turns, or both."""

    messages: tuple[Message, ...]

    def before(self, prompt: Prompt) -> Prompt:
        """Templates take one system message, so ours joins the question's own."""
        joined = (*self.messages, *as_chat(prompt))
        system = "\n\n".join(content for role, content in joined if role == "system")
        return (*[Message("system", system)] * bool(system), *(turn for turn in joined if turn.role != "system"))


Treatment = Steering | Prompting  # an empty steering leaves the model as it is
