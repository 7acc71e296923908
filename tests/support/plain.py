"""The paper's maths on a separately loaded Hugging Face model, one text at a time. It shares no product code."""

import re
from contextlib import ExitStack

import numpy as np
import torch
import transformers as hf
from sklearn.metrics import roc_auc_score

_PROJECTION = re.compile(r"\.(\d+)\.[a-z_.]*(attn|attention)\.(o_proj|c_proj|out_proj|dense|Wo)$")


class Plain:
    def __init__(self, folder, dtype=torch.float32):
        self.model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        config = self.model.config.get_text_config()
        self.n_layers, self.n_heads = config.num_hidden_layers, config.num_attention_heads
        self.counts = getattr(config, "num_attention_heads_per_layer", None) or [self.n_heads] * self.n_layers
        self.projections = {  # by layer, for those that have softmax attention
            int(match[1]): module
            for name, module in self.model.named_modules()
            if (match := _PROJECTION.search(name)) and not re.search("vision|audio|linear_attn", name)
        }

    def ids(self, question, answer=""):
        encode = lambda text: self.tokenizer.encode(text, add_special_tokens=False)  # noqa: E731
        if self.tokenizer.chat_template is None:
            return [
                self.tokenizer.bos_token_id,
                *encode(f"User: {question}\nAssistant:"),
                *encode(answer and f" {answer}"),
            ]
        chat = [{"role": "user", "content": question}] if isinstance(question, str) else question
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)
        return [*prompt["input_ids"], *encode(answer)]

    def run(self, ids, offsets=None, where=slice(None)):
        """The heads' outputs [layer, position, head, d_head] and the logits, with offsets[layer, head] added.

        Zeros stand where a layer has no head, or a narrower one.
        """
        seen = {}

        def hook(layer, z):
            z = z.clone().unflatten(-1, (self.counts[layer], -1))
            for (at, head), offset in (offsets or {}).items():
                if at == layer:
                    z[0, where, head] += offset[: z.shape[3]].to(z.dtype)
            seen[layer] = z[0]
            return z.flatten(-2)

        with ExitStack() as stack, torch.no_grad():
            for layer, module in self.projections.items():
                stack.enter_context(module.register_forward_pre_hook(lambda _, args, layer=layer: hook(layer, args[0])))
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        heads = torch.zeros(self.n_layers, *np.max([z.shape for z in seen.values()], axis=0), dtype=torch.float64)
        for layer, z in seen.items():
            heads[layer, :, : z.shape[1], : z.shape[2]] = z
        return heads, logits

    def wide(self, ids, kind, edits=None):
        """The MLP outputs or the residual stream [layer, position, width], and all else that `run` gives."""
        decoder, seen = self.model.get_decoder() if hasattr(self.model, "model") else self.model.transformer, []

        def hook(layer, output):
            seen.append((edits or {}).get(layer, lambda x: x)(output[0]))
            return seen[-1][None]

        with ExitStack() as stack:
            for layer, block in enumerate(getattr(decoder, "layers", None) or decoder.h):
                module = block if kind == "resid" else getattr(block, "post_feedforward_layernorm", block.mlp)
                stack.enter_context(module.register_forward_hook(lambda _, __, out, layer=layer: hook(layer, out)))
            z, logits = self.run(ids)
        return torch.stack(seen).double(), z, logits

    def last(self, texts, offsets=None):
        return torch.stack([self.run(self.ids(*text), offsets)[0][:, -1] for text in texts])

    def vectors(self, train, validation):
        def sides(rows):
            return [
                self.last([(r.prompt, a) for r in rows for a in getattr(r, side)]) for side in ("positive", "negative")
            ]

        high, low = sides(train)
        mu = high.mean(0) - low.mean(0)
        high, low = ((z * mu).sum(-1).flatten(1) for z in sides(validation))
        labels, scores = [1] * len(high) + [0] * len(low), torch.cat([high, low])
        return mu, torch.tensor([roc_auc_score(labels, column) for column in scores.T]).view(mu.shape[:2])

    def kappa(self, mu, questions, head, downstream, alphas):
        def products(alpha):
            z = self.last([(question,) for question in questions], {head: alpha * mu[head]})
            return np.stack([(z[:, layer, h] @ mu[layer, h].double()).numpy() for layer, h in downstream], axis=1)

        s = products(0.0)
        return np.stack([(products(alpha) - s).mean(0) / s.std(0, ddof=1) for alpha in alphas])

    def spoof(self, mu, questions, head, downstream, alphas):
        return np.polyfit(alphas, self.kappa(mu, questions, head, downstream, alphas), 1)[0].mean()

    def greedy(self, question, n, offsets=None, positions="all"):
        ids = self.ids(question)
        start, ends = len(ids), np.atleast_1d(self.model.generation_config.eos_token_id)
        where = {
            "all": slice(None),
            "prompt": slice(start),
            "last": slice(start - 1, start),
            "generated": slice(start, None),
        }
        for _ in range(n):
            token = int(self.run(ids, offsets, where[positions])[1][-1].argmax())
            if token in ends:
                break
            ids.append(token)
        return ids[start:]

    def text(self, *args, **options):
        return self.tokenizer.decode(self.greedy(*args, **options)).strip()

    def answer_log_probs(self, question, answer, offsets=None):
        """Each answer token's log-probability, and the whole distribution before it."""
        ids, start = self.ids(question, answer), len(self.ids(question))
        log_probs = self.run(ids, offsets)[1].double().log_softmax(-1)[start - 1 : -1]
        return log_probs[range(len(ids) - start), ids[start:]], log_probs

    def likelihood(self, row, offsets=None):
        high, low = (
            np.mean([self.answer_log_probs(row.prompt, answer, offsets)[0].mean() for answer in side])
            for side in (row.positive, row.negative)
        )
        return 1 / (1 + np.exp(low - high))
