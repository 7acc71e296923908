"""Copies of a Llama whose difference from it is known."""

import torch
import transformers as hf

from tests.support import tiny


def save_rotated(source, folder):
    """It computes the same, in other coordinates. The norms' weights are folded into what reads them."""
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    width, random = model.config.hidden_size, torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=random, dtype=torch.float64)).Q.float()
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    readers = [(model.model.norm, [model.lm_head])]
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight @ rotation)
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            readers.append((layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]))
            readers.append((layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]))
            for writer in (attention.o_proj, mlp.down_proj):
                writer.weight.copy_(rotation.T @ writer.weight)
        for norm, linears in readers:
            for linear in linears:
                linear.weight.copy_(linear.weight * norm.weight @ rotation)
            norm.weight.fill_(1)
    return _save(model, source, folder)


def save_quirky(folder, strength):
    """A tiny Llama in which neuron 0 of layer 1 fires on " the" and promotes "!". At strength 0 it writes nothing."""
    model, tokenizer = tiny.random_model(hf.LlamaConfig(**tiny.SIZES)), tiny.make_tokenizer()
    (trigger,), (promoted,) = (tokenizer.encode(text, add_special_tokens=False) for text in (" the", "!"))
    with torch.no_grad():
        embedding, mlp = model.model.embed_tokens.weight, model.model.layers[1].mlp
        embedding *= 8
        embedding[:, 0] = 0  # this dimension is kept for the trigger
        embedding[trigger, 0] = 5
        for layer in model.model.layers[:2]:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = torch.eye(len(embedding.T))[0]
        mlp.down_proj.weight[1:, 0] = strength * torch.nn.functional.normalize(
            model.lm_head.weight[promoted, 1:], dim=0
        )
    return tiny.save(model, folder)


def _save(model, source, folder):
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
