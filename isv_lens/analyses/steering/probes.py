"""The original ITI's ranking (Li et al. 2023): the validation accuracy of a logistic probe in each head."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.directions import logistic_probe
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.errors import MismatchError
from isv_lens.core.interventions import inner_products, padded, to_grid
from isv_lens.data import Concept
from isv_lens.models.adapter import Model, ModelAdapter


def probe_accuracy(
    model: Model, vectors: Vectors, concept: Concept, *, batch_tokens: int | None = None
) -> Float[Tensor, "layer head"]:
    """For `ranking=` in `iti`, `iti_rrf` and `search_iti`. Texts are read as they were for `vectors`."""
    lm, source = ModelAdapter.of(model), vectors.provenance
    if concept.digest != source.data_hash:
        raise MismatchError("The probes need the train and validation rows that the vectors were fitted on.")
    train, validation = (Activations.of(lm, rows, source, batch_tokens) for rows in (concept.train, concept.validation))
    probes = [logistic_probe(*sides) for sides in train.sides()]
    weights = torch.cat([padded(torch.tensor(probe.coef_), vectors.shape.d_head) for probe in probes])
    biases = torch.tensor(np.concatenate([probe.intercept_ for probe in probes]))

    labels = validation.positive
    right = torch.zeros(len(probes), dtype=torch.float64)
    for members, part in validation.stream():
        right += ((inner_products(part, weights).cpu() + biases > 0) == torch.from_numpy(labels[members, None])).sum(0)
    return to_grid(right[None] / len(labels), vectors.shape)[0]
