"""A small model and small files, in place of those that the manual names."""

import shutil
from pathlib import Path

import pandas as pd
import transformers as hf

from isv_lens.models.planning import ALIASES
from tests.support import tiny


def save_model(folder, seed=0):
    """Six narrow and random layers, with SmolLM2-135M's heads and tokenizer.

    It answers "Sorry", or "Joy" if its stream is steered towards the exclamation mark of the positive answers.
    """
    source = ALIASES["smollm2-135m"]
    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 48, "num_hidden_layers": 6}
    model = tiny.random_model(hf.AutoConfig.from_pretrained(source, tie_word_embeddings=False, **sizes), seed)
    model, tokenizer = model.float().requires_grad_(False), hf.AutoTokenizer.from_pretrained(source)
    embedding, unembedding = model.model.embed_tokens.weight, model.lm_head.weight
    sorry, joy, newline, mark = (tokenizer.encode(text)[0] for text in ("Sorry", "Joy", "\n", "!"))
    unembedding[[sorry, joy]] = 0
    rules = [([newline], {sorry: 40, joy: 39.9}), ([sorry, joy], {tokenizer.eos_token_id: 40}), ([mark], {joy: 5})]
    for i, (tokens, following) in enumerate(rules):  # each has a coordinate of the stream that no layer writes to
        for block in model.model.layers:
            block.self_attn.o_proj.weight[i] = block.mlp.down_proj.weight[i] = 0
        embedding[:, i] = unembedding[:, i] = 0
        embedding[tokens, i] = 2
        for token, weight in following.items():
            unembedding[token, i] = weight
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def small_concept(name):
    """Each concept has a file of its own, and so a run folder of its own."""
    return shutil.copy("small.csv", f"small-{Path(name).stem}.csv")


def write_files():
    """Into the working folder. Returns the names that the manual's Python takes as given."""
    frame = pd.DataFrame(tiny.rows()[:60])
    frame["positive"] += " Joy joy joy joy!"  # so that random heads detect the concept
    frame.to_csv("my-concept.csv", index=False)
    frame[:30].to_csv("small.csv", index=False)
    frame[:20].to_json("t.jsonl", orient="records", lines=True)
    frame[20:40].to_json("v.jsonl", orient="records", lines=True)
    prompts = pd.DataFrame({"prompt": frame.question, "label": ["harmful", "harmless"] * 30})
    prompts.to_csv("prompts.csv", index=False)
    for label, side in prompts.groupby("label"):
        Path(f"{label}.txt").write_text("\n".join(side.prompt))
    return {"frame": frame.rename(columns={"question": "prompt_text"})}
