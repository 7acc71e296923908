"""What a head writes and what it attends to, whoever reads it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.explain.writes import write_slope
from isv_lens.analyses.vectors.activations import Activations
from isv_lens.core.interventions import Intervention, Readout
from isv_lens.core.sites import Point, Resid, Site
from isv_lens.engine import BatchRunner, Pass
from isv_lens.engine.guards import running
from isv_lens.engine.routes import Stop, model_hooks
from isv_lens.models.adapter import ModelAdapter

N_TOKENS = 10  # that are listed as promoted, and as suppressed


def mean_write(runner: BatchRunner, steering: Intervention) -> Float[Tensor, " d_model"]:
    """For a unit of alpha, at the texts' last tokens."""

    def work(step: Pass) -> Tensor:
        return write_slope(step, steering)[None, [path[-1] for path in step.batch.paths]]

    return runner.gather(steering.site.layer, work)[0].mean(0)


def stream_directions(examples: Activations, last_layer: int) -> Float[Tensor, "layer d_model"]:
    """The concept's mean difference in the residual stream, after each layer."""
    readout = Readout(tuple(map(Resid, range(last_layer + 1))), examples.source.read)
    (stream,) = BatchRunner(examples.lm, examples.texts, examples.batch_tokens).read(readout).double()
    return (stream[examples.positive].mean(0) - stream[~examples.positive].mean(0)).float()


def favoured_tokens(runner: BatchRunner, write: Float[Tensor, " d_model"]) -> list[dict[str, Any]]:
    """The two ends of the logit lens: the model's last norm and unembedding, applied to `write` alone."""
    lm = runner.lm
    last = Point(lm.shape.n_layers - 1, "resid")
    both = torch.stack([write, -write])[:, None, None]  # half their difference has no bias

    def work(step: Pass) -> Tensor:
        edits = {last: lambda x: both.to(x).expand_as(x).contiguous()}
        return step.run(edits, logits_at=step.batch.index([0]), copies=2).logits.float()

    up, down = runner.gather(0, work)[:, 0, : len(lm.tokenizer)]
    logits = (up - down) / 2
    logits -= logits.mean()
    return [
        {"side": side, "token": lm.tokenizer.decode([token]), "logit": logits[token].item()}
        for side, sign in (("promotes", 1), ("suppresses", -1))
        for token in (sign * logits).topk(N_TOKENS).indices.tolist()
        if sign * logits[token] > 0
    ]


def attention(examples: Activations, head: Site) -> list[dict[str, Any]]:
    """From where the vector was read, on the shortest example of each side."""
    lm, read, rows = examples.lm, examples.source.read, []
    for side in ("positive", "negative"):
        members = [i for i, example in enumerate(examples.examples) if example.positive == (side == "positive")]
        text = min((examples.texts[i] for i in members), key=lambda text: len(text.tokens))
        pattern = _pattern(lm, head, text.tokens)
        weights = pattern[-len(text.answer) :].mean(0) if read == "mean" else pattern[-1 if read == "last" else read]
        rows += [
            {"side": side, "position": i, "token": lm.tokenizer.decode([token]), "weight": weight}
            for i, (token, weight) in enumerate(zip(text.tokens, weights.tolist(), strict=True))
        ]
    return rows


def _pattern(lm: ModelAdapter, head: Site, tokens: Sequence[int]) -> Float[Tensor, "query key"]:
    """From the model's own pass, since the engine's fused attention never forms it."""
    patterns = []

    def keep(pattern: Tensor, hook: Any) -> None:
        patterns.append(pattern[0, head.head].float().cpu())
        raise Stop

    ids = torch.tensor([tokens], device=lm.device)
    hooks = [(f"blocks.{head.layer}.attn.hook_pattern", keep)]
    with running(), model_hooks(lm, {}), lm.model.hooks(fwd_hooks=hooks), suppress(Stop):
        lm.model(ids, attention_mask=torch.ones_like(ids))
    return patterns[0]
