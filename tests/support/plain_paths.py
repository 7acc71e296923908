"""Cutting paths with hooks on a Hugging Face model, one text at a time. It shares no product code."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import torch


def blocks(model):
    return model.transformer.h if hasattr(model, "transformer") else model.get_decoder().layers


def first_of(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def mlp_entry(block):
    """The module that takes the stream on its way into the MLP."""
    norms = ["pre_feedforward_layernorm", "post_attention_layernorm"] * hasattr(block, "input_layernorm")
    return first_of(block, "ln_2", *norms, "mlp")


def write(plain, ids, head, offset):
    """What adding `offset` to a head adds to the stream."""
    seen = []
    with mlp_entry(blocks(plain.model)[head[0]]).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        plain.run(ids)
        plain.run(ids, {head: offset})
    return seen[1] - seen[0]


def run_cut(plain, ids, head, offset, paths):
    """As `plain.run`, with the write hidden from each path: a (reader, route) as explain.csv has it."""
    hidden, model, streams = write(plain, ids, head, offset), plain.model, {}
    with ExitStack() as stack:

        def before(module, hook):
            stack.enter_context(module.register_forward_pre_hook(lambda _, args: hook(args[0])))

        def project(block, route, heads, module, args, output):
            stream, fused = streams[block] - hidden, hasattr(block, "attn")
            norm = getattr(block, "ln_1", getattr(block, "input_layernorm", torch.nn.Identity()))
            width = first_of(block, "attn", "self_attn").head_dim
            both = [x.unflatten(-1, (-1, width)) for x in (output, module.forward(norm.forward(stream)))]
            # Every head gets a key and a value of its own.
            kept, cut = (x.repeat_interleave(max(1, plain.n_heads // x.shape[2]), dim=2) for x in both)
            columns = [h + fused * "qkv".index(route) * plain.n_heads for h in heads]
            kept[:, :, columns] = cut[:, :, columns]
            return kept.flatten(-2)

        for layer, block in enumerate(blocks(model)):
            before(block, partial(streams.__setitem__, block))
            if (f"mlp.{layer}", "") in paths:
                before(mlp_entry(block), lambda x: x - hidden)
            attention = first_of(block, "attn", "self_attn")
            stack.enter_context(patch.object(attention, "num_key_value_groups", 1, create=True))
            for route in "qkv":
                heads = [h for h in range(plain.n_heads) if (f"{layer}.{h}", route) in paths]
                projection = first_of(attention, "c_attn", f"{route}_proj")
                stack.enter_context(projection.register_forward_hook(partial(project, block, route, heads)))
        if ("logits", "") in paths:
            decoder = model.transformer if hasattr(model, "transformer") else model.get_decoder()
            before(first_of(decoder, "ln_f", "norm"), lambda x: x - hidden)
        return plain.run(ids, {head: offset})


def spoof_left(plain, mu, head, downstream, scaled_on, questions, alpha, paths):
    """The spoof score between -alpha and alpha on `questions`, with the deviations of the questions `scaled_on`."""

    def products(z):
        return np.array([float(z[layer, h] @ mu[layer, h].double()) for layer, h in downstream])

    def steered(question, a):
        return products(run_cut(plain, plain.ids(question), head, a * mu[head], paths)[0][:, -1])

    deviation = np.std([products(z) for z in plain.last([(question,) for question in scaled_on])], axis=0, ddof=1)
    return np.mean([(steered(q, alpha) - steered(q, -alpha)) / deviation for q in questions]) / (2 * alpha)


def behaviour_left(plain, mu, head, rows, alpha, paths):
    def log_prob(question, answer, a):
        ids, start = plain.ids(question, answer), len(plain.ids(question))
        log_probs = run_cut(plain, ids, head, a * mu[head], paths)[1].double().log_softmax(-1)
        return float(log_probs[range(start - 1, len(ids) - 1), ids[start:]].mean())

    def margin(a):
        return np.mean([log_prob(r.prompt, r.positive[0], a) - log_prob(r.prompt, r.negative[0], a) for r in rows])

    return (margin(alpha) - margin(-alpha)) / (2 * alpha)
