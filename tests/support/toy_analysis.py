"""An analysis as a user would add it: one file, outside the package."""

import os
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

import isv_lens as isv


@dataclass(frozen=True)
class Entropies(isv.Result):
    name, title = "entropy", "Entropy of the first token"

    table: pd.DataFrame
    temperature: float

    def to_frame(self):
        return self.table

    def findings(self):
        return [[f"The model is least sure of {self.table.question[self.table.entropy.idxmax()]!r}."]]

    def figures(self):
        return {"entropy": go.Figure(go.Bar(y=self.table.entropy), {"title": "Entropy", "height": 300})}


class Entropy(isv.Analysis):
    """How unsure the model is of how to begin its answer."""

    name = "entropy"

    n: int = isv.option(4, "How many questions.", ge=1)
    temperature: float = isv.option(1.0, "Of the softmax.", gt=0)

    def compute(self, job):
        def measure(model, question):
            log_probs = (model(isv.tokenize(model, question))[0, -1] / self.temperature).log_softmax(-1)
            return {"question": question, "entropy": -(log_probs.exp() @ log_probs).item(), "process": os.getpid()}

        questions = [row.prompt for row in job.concept.validation[: self.n]]
        return Entropies(pd.DataFrame(job.map(measure, questions)), self.temperature)
