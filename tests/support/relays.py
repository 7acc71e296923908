"""Models whose head 0.0 is built to steer backwards through one known path.

As in `constructed`, head 0.0 averages the concept and writes it into a relay dimension. Something in layer 1 reads
that, and writes its opposite into a second relay. The logits read that one, and so, beside the concept, does layer 2.
"""

import torch
import transformers as hf

from tests.support import tiny
from tests.support.constructed import CONCEPT, CONSTANT, RELAY

SECOND = 3


def save(folder, through):
    """Through the "value" of head 1.3, which shares it with head 1.2, or through the "mlp" of layer 1."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 3}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.SIZES | sizes, tie_word_embeddings=False))
    signs = tiny.make_tokenizer().convert_tokens_to_ids(["+", "-"])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("norm" in name))
        embedding = model.model.embed_tokens.weight
        embedding[:, CONCEPT] = 0.05 * torch.randn(tiny.VOCAB, generator=torch.Generator().manual_seed(0))
        embedding[signs, CONCEPT] = torch.tensor([3.0, -3.0])
        embedding[:, CONSTANT] = 10.0
        first, second, third = model.model.layers
        first.self_attn.v_proj.weight[0, CONCEPT] = 1.0
        first.self_attn.o_proj.weight[RELAY, 0] = 1.0
        if through == "value":
            second.self_attn.v_proj.weight[2, RELAY] = 1.0
            second.self_attn.o_proj.weight[SECOND, [4, 6]] = torch.tensor([1.0, -30.0])
        else:
            second.mlp.gate_proj.weight[0, CONSTANT] = 1.0
            second.mlp.up_proj.weight[0, RELAY] = 1.0
            second.mlp.down_proj.weight[SECOND, 0] = -2.0
        third.self_attn.v_proj.weight[0, [CONCEPT, SECOND]] = 1.0
        model.lm_head.weight[signs, SECOND] = torch.tensor([1.0, -1.0])
    return tiny.save(model, folder)
