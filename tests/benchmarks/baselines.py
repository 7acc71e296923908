"""What a researcher would write without isv-lens. Each gives <z, mu> [question, head] under one (head, alpha)."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import torch
import transformers as hf

from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.support.case import padded

BATCH = 16


def batches(texts, device, sort):
    """Padded on the right, so the last real token is at length - 1."""
    order = sorted(range(len(texts)), key=lambda i: len(texts[i])) if sort else list(range(len(texts)))
    for start in range(0, len(order), BATCH):
        members = order[start : start + BATCH]
        tokens, mask = padded([texts[i] for i in members], "right")
        yield members, tokens.to(device), mask.to(device)


class Baseline:
    sort = True

    def __init__(self, model, texts, mu):
        self.model, self.device = model, next(model.parameters()).device
        self.n, self.batches, self.mu = len(texts), list(batches(texts, self.device, self.sort)), mu.to(self.device)
        self.n_tokens = sum(tokens.numel() for _, tokens, _ in self.batches)

    @torch.no_grad()
    def products(self, head, alpha, downstream):
        by_layer = defaultdict(list)
        for layer, h in downstream:
            by_layer[layer].append(h)
        found = torch.empty(self.n, len(downstream))
        for i, (members, tokens, mask) in enumerate(self.batches):
            last = torch.arange(len(tokens), device=self.device), mask.sum(1) - 1
            z = self.last_z(i, head, alpha * self.mu[head], list(by_layer), last)
            parts = [
                (own[:, hs].float() * self.mu[layer, hs]).sum(-1)
                for own, (layer, hs) in zip(z, by_layer.items(), strict=True)
            ]
            found[members] = torch.cat(parts, 1).cpu()
        return found

    def prepare(self, layer):
        """Work that all the alphas of a head share, and that is left out of the timing."""


class PlainLoop(Baseline):
    """`run_with_hooks` on padded batches of 16."""

    sort = False

    def last_z(self, i, head, offset, layers, last):
        seen = []

        def steer(z, hook):
            z[:, :, head[1]] += offset

        hooks = [(f"blocks.{layer}.attn.hook_z", lambda z, hook: seen.append(z[last])) for layer in layers]
        _, tokens, mask = self.batches[i]
        hooks.append((f"blocks.{head[0]}.attn.hook_z", steer))
        self.model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=hooks, return_type=None)
        return seen


class Done(Exception):
    pass


class TunedLoop(Baseline):
    """Hugging Face hooks, SDPA, sorted by length, no mask, no logits, and no layer below or above those needed."""

    @torch.no_grad()
    def prepare(self, layer):
        self.residuals = [
            self.model.model(tokens, output_hidden_states=True, use_cache=False).hidden_states[layer]
            for _, tokens, _ in self.batches
        ]

    def last_z(self, i, head, offset, layers, last):
        decoder, hidden, seen = self.model.model, self.residuals[i], []

        def steer(_, args):
            args[0].unflatten(-1, self.mu.shape[1:])[:, :, head[1]] += offset

        def read(_, args):
            seen.append(args[0][last].unflatten(-1, self.mu.shape[1:]))
            if len(seen) == len(layers):
                raise Done

        positions = torch.arange(hidden.shape[1], device=self.device)[None]
        kinds = decoder.config.layer_types if "full_attention" in decoder.config.rope_parameters else None
        rotary = {kind: decoder.rotary_emb(hidden, positions, *filter(None, [kind])) for kind in set(kinds or [None])}
        with ExitStack() as stack, suppress(Done):
            for layer, hook in [(head[0], steer), *((layer, read) for layer in layers)]:
                stack.enter_context(decoder.layers[layer].self_attn.o_proj.register_forward_pre_hook(hook))
            for i in range(head[0], len(decoder.layers)):
                hidden = decoder.layers[i](hidden, position_embeddings=rotary[kinds and kinds[i]])
        return seen


class NNsightLoop(TunedLoop):
    """One trace for each batch, with `skip` on the lower layers and `tracer.stop()` after the last read."""

    def __init__(self, model, texts, mu):
        import nnsight

        super().__init__(model, texts, mu)
        self.traced, self.save = nnsight.NNsight(model), nnsight.save

    def last_z(self, i, head, offset, layers, last):
        blocks, residual, shape = self.traced.model.layers, self.residuals[i], self.mu.shape[1:]
        with self.traced.trace(self.batches[i][1], use_cache=False) as tracer:
            seen = self.save([])
            for layer in range(head[0]):
                blocks[layer].skip(residual)
            blocks[head[0]].self_attn.o_proj.input.unflatten(-1, shape)[:, :, head[1]] += offset
            for layer in layers:
                seen.append(blocks[layer].self_attn.o_proj.input[last].unflatten(-1, shape))
            tracer.stop()
        return seen


def hugging_face(name, options):
    load = partial(hf.AutoModelForCausalLM.from_pretrained, attn_implementation="sdpa")
    return load(name, dtype=getattr(torch, options.dtype)).to(options.device).eval()


def residual_fits(plain, model, rows):
    """The fits of steering-vectors and repeng on the same tokens, ready to be timed.

    Both pin older libraries, so install them with `pip install --no-deps steering-vectors repeng gguf`.
    """
    vars(np).setdefault("float_", np.float64)  # repeng's annotations name it
    from repeng import ControlVector, DatasetEntry
    from steering_vectors import train_steering_vector

    lm = ModelAdapter(model)
    chat, tokenizer = Chat(lm), hf.AutoTokenizer.from_pretrained(lm.info.name)

    def text(prompt, answer):
        ids = list(chat.encode(prompt, answer).tokens)
        assert tokenizer(tokenizer.decode(ids))["input_ids"] == ids
        return tokenizer.decode(ids)

    pairs = [(text(row.prompt, row.positive[0]), text(row.prompt, row.negative[0])) for row in rows]
    entries = [DatasetEntry(*pair) for pair in pairs]
    return {
        "steering-vectors": partial(train_steering_vector, plain, tokenizer, pairs, batch_size=BATCH),
        "repeng": partial(ControlVector.train, plain, tokenizer, entries, batch_size=BATCH),
    }


@torch.no_grad()
def cached_fit(model, train, validation):
    """`run_with_cache` on padded batches, keeping only `hook_z`. Texts alternate positive and negative."""

    def last_z(texts):
        parts = []
        for _, tokens, mask in batches(texts, next(model.parameters()).device, sort=False):
            names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
            _, cache = model.run_with_cache(tokens, attention_mask=mask, names_filter=names, return_type=None)
            parts.append(torch.stack([cache[name][range(len(tokens)), mask.sum(1) - 1] for name in names], 1))
        return torch.cat(parts).float().cpu()

    z = last_z(train)
    mu = z[::2].mean(0) - z[1::2].mean(0)
    return mu, (last_z(validation) * mu).sum(-1)
