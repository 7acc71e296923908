"""The gradient of one BatchTopK step: loss = mean ||f D + b - y||^2 + (1/32) mean ||f_dead D - error||^2.

Only the encoder's forward product is dense. All else touches just the k features of each token, so the gradients are
written out: autograd would make five more dense products.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from isv_lens.analyses.features.dictionary import Dictionary, Rows

AUXILIARY = 1 / 32
_SAMPLED = 16  # one token in this many sets the bar for the candidates


class Step(NamedTuple):
    gradients: list[Tensor]  # in the order of `Dictionary.weights`
    fired: Int[Tensor, " kept"]
    smallest: Float[Tensor, ""]  # of the kept scores


def batch_top_k(scores: Float[Tensor, "token feature"], k: int) -> Int[Tensor, " kept"]:
    """The flat places of the k * tokens largest positive scores, in order. The sample only narrows the search."""
    flat, sample, wanted = scores.flatten(), scores[::_SAMPLED], k * len(scores)
    bar = sample.flatten().topk(min(sample.numel(), 2 * k * len(sample)), sorted=False).values.min().clamp(min=0)
    places = (flat > bar).nonzero()[:, 0]
    if len(places) < wanted:
        places = (flat > 0).nonzero()[:, 0]
    return places[flat[places].topk(min(wanted, len(places)), sorted=False).indices].sort().values


def gradients(dictionary: Dictionary, rows: Rows, k: int, dead: Int[Tensor, " dead"]) -> Step:
    """The `dead` features are also fitted to the error that the others leave."""
    (x, y), (encoder, encoder_bias, decoder, decoder_bias) = dictionary.standardise(rows), dictionary.weights
    n_tokens, size, norms = len(x), len(encoder), dictionary.norms.clamp(min=1e-12)
    scores = torch.addmm(encoder_bias * norms, x, (encoder * norms[:, None]).T)
    places = batch_top_k(scores, k)
    tokens, features, kept = places // size, places % size, scores.flatten()[places]
    with torch.enable_grad():  # for the kernel that takes one dot product for each kept pair
        codes = (kept / norms[features]).requires_grad_()
        decoded = _sums(decoder, features, _starts(tokens, n_tokens), codes)
    error = decoded.detach() + decoder_bias - y
    by_output = error * (2 / n_tokens)
    (by_code,) = torch.autograd.grad(decoded, codes, by_output)

    sorted_features, order = features.sort(stable=True)
    tokens, starts, by_code = tokens[order], _starts(sorted_features, size), by_code[order]
    by_encoder = _sums(x, tokens, starts, by_code)
    by_bias = _sums(x.new_ones(n_tokens, 1), tokens, starts, by_code)[:, 0]
    by_decoder = _sums(by_output, tokens, starts, codes.detach()[order])

    if len(dead):
        top, chosen = scores[:, dead].topk(min(k, len(dead)), sorted=False)
        spare = x.new_zeros(n_tokens, len(dead)).scatter_(1, chosen, top.relu()) / norms[dead]
        by_spare_output = torch.addmm(error, spare, decoder[dead]) * (2 * AUXILIARY / n_tokens)
        by_spare = by_spare_output @ decoder[dead].T * (spare > 0)
        by_encoder[dead] += by_spare.T @ x
        by_bias[dead] += by_spare.sum(0)
        by_decoder[dead] += spare.T @ by_spare_output
    smallest = kept.min() if len(kept) else kept.sum()
    return Step([by_encoder, by_bias, by_decoder, by_output.sum(0)], features, smallest)


def _starts(groups: Int[Tensor, " item"], n: int) -> Int[Tensor, " group"]:
    """Where each of `n` groups begins in a sorted list."""
    return torch.searchsorted(groups, torch.arange(n, device=groups.device))


def _sums(
    table: Float[Tensor, "row width"],
    rows: Int[Tensor, " item"],
    starts: Int[Tensor, " group"],
    weights: Float[Tensor, " item"],
) -> Float[Tensor, "group width"]:
    """A sparse matrix times a dense one."""
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)
