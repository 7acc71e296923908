"""What the benchmarks share."""

import argparse
import os
import platform
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers as hf

import isv_lens as isv
from isv_lens.models.planning import plan_model
from isv_lens.models.random_weights import plan_random, random_model

FILES = {"myopia": "myopic-reward.json", "refusal": "refusal.json", "wealth": "wealth-seeking-inclination.lm.jsonl"}


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu")
    options.add_argument("--dtype", default="float32")
    return options


def model_parser(description):
    options = parser(description)
    options.add_argument("--model", default="smollm2-135m")
    options.add_argument("--random-weights", action="store_true")
    return options


@cache
def _models(name, device, dtype, random_weights):
    if not random_weights:
        plan = plan_model(name, device, dtype)
        plain = hf.AutoModelForCausalLM.from_pretrained(plan.source, dtype=plan.dtype).to(device).eval()
        return isv.load_model(plain), plain
    texts = [" ".join([row.prompt, *row.positive, *row.negative]) for row in concept("myopia").train]
    plain, tokenizer = random_model(plan_random(name, device, dtype), texts)
    return isv.load_model(plain, tokenizer=tokenizer), plain


def models(options):
    """isv-lens's model, and the Hugging Face model whose weights it shares."""
    return _models(options.model, options.device, options.dtype, options.random_weights)


def source(name):
    """A public concept's file if ISV_LENS_SHARED holds it, and otherwise its name."""
    shared = os.environ.get("ISV_LENS_SHARED")
    return str(Path(shared, "data", FILES[name])) if shared and name in FILES else name


def concept(name, train=None, validation=None):
    whole = isv.load_concept(source(name))
    return isv.load_concept(
        train=whole.train[:train], validation=whole.validation[:validation], test=whole.test, name=name
    )


def distinct_rows(name, n):
    """Rows with distinct questions, from validation first, and last from the end of train."""
    data, rows = concept(name), {}
    for row in [*data.validation, *data.test, *data.train[::-1]]:
        rows.setdefault(row.prompt, row)
    assert len(rows) >= n, f"{name} has only {len(rows)} questions"
    return list(rows.values())[:n]


def spread_heads(vectors, n):
    """`n` heads, spread evenly over the layers that have a downstream head: each layer's most discriminative."""
    layers = np.linspace(0, vectors.discriminative(vectors.provenance.downstream_auc)[-1].layer, n, endpoint=False)
    ranked = vectors.auc.argsort(dim=1, descending=True, stable=True).tolist()
    return sorted(isv.Head(layer, ranked[layer].pop(0)) for layer in layers.astype(int).tolist())


def timed(work):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


def show(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).to_string(index=False, float_format=lambda x: f'{x:.4g}')}", flush=True)


def show_machine(options):
    where = torch.cuda.get_device_name(options.device) if "cuda" in options.device else platform.machine()
    print(f"{where}, {torch.get_num_threads()} threads, {options.dtype}, torch {torch.__version__}", flush=True)
