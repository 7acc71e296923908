"""Exports in their recipients' hands: a Python without isv-lens, and a real llama.cpp. Also the memory of `weights`."""

import argparse
import json
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

import psutil
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import isv_lens as isv
from isv_lens.core.errors import ModelError
from isv_lens.exporting import procedure
from isv_lens.scoring.effect import Effect
from tests.benchmarks.common import show
from tests.support import llama_cpp, tiny
from tests.support.case import Case, small_concept
from tests.support.plain import Plain

SMOL, N_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
QUESTIONS = ["Will my tomatoes ripen?", "How will my exam go?", "Will the picnic be rained off?"]


def logits(model, bundle, tokens):
    with torch.no_grad():
        return model.run_with_hooks(tokens, fwd_hooks=bundle, attention_mask=torch.ones_like(tokens))


def subjects(folder):
    """For each model: its name and source, the model, a head bundle, and the questions to generate on."""
    for name in tiny.ARCHITECTURES:
        case = Case(name, folder / name)
        heads = [head for head in case.vectors.shape.all_heads() if head.head == 1]
        yield name, case.folder, case.model, isv.steer(case.vectors, heads, 6), []
    model = isv.load_model(SMOL, dtype="float32")
    yield "smollm2-135m", SMOL, model, isv.iti(isv.fit_vectors(model, small_concept()), 16, 2), QUESTIONS


def distance(model, bundle, tokens, found):
    return llama_cpp.distance(logits(model, bundle, tokens), found)


def recipients(folder, python):
    rows, jobs = [], []
    for name, source, model, bundle, questions in subjects(folder):
        tokens, ours = isv.tokenize(model, QUESTIONS[0]), folder / f"{name}.safetensors"
        steered = logits(model, bundle, tokens)
        save_file({"tokens": tokens, "logits": steered.contiguous()}, ours)
        texts, free = (isv.generate(model, questions, own, max_new_tokens=N_TOKENS) for own in (bundle, None))
        assert all(text != other for text, other in zip(texts, free, strict=True))
        moved = (steered - logits(model, [], tokens)).abs().max().item()
        for format in ("hooks", "weights"):
            try:
                out = isv.export(model, bundle, folder / f"{name}-{format}", format).path
            except ModelError as error:
                print(f"{name}, {format}: {error}")
                continue
            rows.append({"model": name, "format": format, "steering moves logits by": moved})
            job = {"source": str(source), "export": str(out), "format": format, "ours": str(ours), "n": N_TOKENS}
            jobs.append(job | {"answers": dict(zip(questions, texts, strict=True))})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    line = [python, "-I", Path(__file__).with_name("recipient.py"), folder / "jobs.json"]
    found = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    show("Without isv-lens", [row | own for row, own in zip(rows, found, strict=True)])


def baked(folder, model, layer=15):
    """The tiny architectures are in tests/exporting/test_weights.py."""
    steered = isv.iti(isv.fit_vectors(model, small_concept()), 16, 2)
    ablated = isv.ablate(isv.fit_vectors(model, small_concept(), site="resid"), layer, every_layer=True)
    exports = {
        "ITI": isv.export(model, steered, folder / "iti", "weights"),
        "whole-model ablation": isv.export(model, ablated, folder / "ablated", "weights", whole_model=True),
    }
    served, rows = llama_cpp.serve([done.path for done in exports.values()], QUESTIONS[0], is_tiny=False), []
    for (name, done), bundle, (tokens, found) in zip(exports.items(), (steered, ablated), served, strict=True):
        reloaded = llama_cpp.distance(Plain(done.path).model(tokens).logits, found)
        others = {"the bundle": distance(model, bundle, tokens, found), "unsteered": distance(model, [], tokens, found)}
        rows.append({"export": name, "check": done.check.error, "transformers": reloaded} | others)
    show("Total variation from llama.cpp with a baked checkpoint", rows)


def control_vector(folder, model, layer=15):
    bundle = isv.steer(isv.fit_vectors(model, small_concept(), site="resid"), layer, 2)
    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    (file,) = llama_cpp.convert([source], folder, is_tiny=False)
    vector, direction = isv.export(model, bundle, folder / "vector", "gguf").path, bundle.offsets[layer, 0]
    rows = []
    for question in QUESTIONS:
        text = f"User: {question}\nAssistant:"  # llama-debug reads no special tokens
        tokens, found = llama_cpp.next_token(file, text, "--control-vector", vector / "control-vector.gguf")
        rows.append({"unsteered": distance(model, [], tokens, found)})
        for at in (layer - 1, layer, layer + 1):
            hook = (f"blocks.{at}.hook_resid_post", lambda resid, hook: resid + direction)
            rows[-1][f"ours at {at}"] = distance(model, [hook], tokens, found)
    show(f"Total variation from llama.cpp with a control vector for layer {layer}", rows)


def memory(folder):
    """Memory that is not backed by a file, which is what can run out. Linux only."""
    sizes = {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = tiny.gemma_multimodal(**sizes, head_dim=256, query_pre_attn_scalar=256, sliding_window=1024)
    torch.manual_seed(0)
    source = tiny.save(hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), folder / "wide")
    model = isv.load_model(source, device="cpu", dtype="bfloat16")
    rows = tiny.rows()
    bundle = isv.iti(isv.fit_vectors(model, isv.load_concept(train=rows[:4], validation=rows[4:8])), 16, 8)
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            info = psutil.Process().memory_info()
            seen.append(info.rss - info.shared)

    threading.Thread(target=watch, daemon=True).start()
    check = isv.export(model, bundle, folder / "wide-weights", "weights").check
    done.set()
    size = (source / "model.safetensors").stat().st_size
    row = {"weights GB": size / 1e9, "extra GB at the peak": (max(seen) - seen[0]) / 1e9}
    show("Gemma 3, four layers at the 12B model's width", [row | {"error": check.error, "effect": check.effect}])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="A Python that has only torch, transformers and safetensors.")
    parser.add_argument("--llama-cpp", action="store_true", help="Needs llama-debug, and ISV_LENS_LLAMA_CPP.")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not options.memory:  # the card's effect takes most of the time, and only its memory counts here
        procedure.measure_effect = lambda *_: Effect(fingerprint="", drift=float("nan"))
    with tempfile.TemporaryDirectory() as scratch:
        if options.python:
            recipients(Path(scratch), options.python)
        if options.llama_cpp:
            smol = isv.load_model(SMOL, dtype="float32")
            baked(Path(scratch), smol)
            control_vector(Path(scratch), smol)
        if options.memory:
            memory(Path(scratch))
