"""Scorers and text checks with known answers, for testing what is built on them."""

import numpy as np

from isv_lens.data.quiz import load_quiz
from isv_lens.scoring import Outcome


class Scripted:
    """Scores a steering by `rule(steering)`: an Outcome, or one value for every row."""

    settings = {"name": "scripted"}  # noqa: RUF012
    scale = (1.0, 4.0)

    def __init__(self, rule, reads_text=True):
        self.rule, self.reads_text, self.seen = rule, reads_text, []

    def prepare(self, task):
        def outcome(steering):
            self.seen.append((task.rows, steering))
            found = self.rule(steering)
            return found if isinstance(found, Outcome) else Outcome(np.full(len(task.rows), float(found)))

        return lambda steerings: [outcome(steering) for steering in steerings]


def script_texts(monkeypatch, excess, usual=0):
    """Make the check on generated text report `excess(steering, n_questions)`."""

    def reports(self, steerings, prompts, brief=False):
        excesses = [excess(steering, len(prompts)) for steering in steerings]
        return [{"share": usual + share, "excess": share, "samples": []} for share in excesses]

    monkeypatch.setattr("isv_lens.scoring.writer.Writer.reports", reports)


def script_quiz(monkeypatch, knows):
    """Make the model answer the built-in quiz's question `i` rightly if `knows(i, steering)`."""
    place = {fact: i for i, fact in enumerate(load_quiz())}

    def ask(task, asked, n_tokens):
        return [knows(place[fact], steering) for steering, fact in asked]

    monkeypatch.setattr("isv_lens.scoring.writer._ask", ask)


def alpha_of(steering):
    return steering[0].coefficient if steering else 0.0
