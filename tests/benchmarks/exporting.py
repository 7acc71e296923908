"""Exports in their recipients' hands: a Python without isv-lens, and a real llama.cpp. Also the memory of `weights`."""

import argparse
import json
import subprocess
import sys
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
from tests.benchmarks.common import show
from tests.support import llama_cpp, tiny
from tests.support.case import Case, small_concept

SMOL, N_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
QUESTIONS = ["Will my tomatoes ripen?", "How will my exam go?", "Will the picnic be rained off?"]
# The converter knows tokenizers by a hash, and has never seen the tiny models' own.
CONVERT_TINY = """import runpy, sys; sys.path[:0] = [sys.argv[1]]; sys.argv = sys.argv[2:]
import conversion.base; conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
runpy.run_path(sys.argv[0], run_name="__main__")"""


def logits(model, bundle, tokens):
    with torch.no_grad():
        return model.run_with_hooks(tokens, fwd_hooks=bundle, attention_mask=torch.ones_like(tokens))


def subjects(folder):
    """For each model: its name and source, the model, a head bundle, and the questions to generate on."""
    for name in tiny.ARCHITECTURES:
        case = Case(name, folder / name)
        yield name, case.folder, case.model, isv.steer(case.vectors, [(0, 1), (2, 0), (3, 3)], 6), []
    model = isv.load_model(SMOL, dtype="float32")
    yield "smollm2-135m", SMOL, model, isv.iti(isv.fit_vectors(model, small_concept()), 16, 2), QUESTIONS


def in_llama_cpp(converter, source, file, *, stand_in_tokenizer):
    line = [f"{converter}/convert_hf_to_gguf.py", source, "--outtype", "f32", "--outfile", file]
    start = ["-c", CONVERT_TINY, converter] if stand_in_tokenizer else []
    subprocess.run([sys.executable, *start, *line], check=True, capture_output=True)
    return file


def distance(model, bundle, tokens, found):
    """Total variation between our next-token probabilities and llama.cpp's."""
    return (logits(model, bundle, tokens)[0, -1].softmax(-1) - found).abs().sum().item() / 2


def served(converter, folder, model, bundle, is_tiny):
    config = json.loads((folder / "config.json").read_text())
    if "n_positions" in config:  # the converter reads an old name, which the published GPT-2 still has
        (folder / "config.json").write_text(json.dumps(config | {"n_ctx": config["n_positions"]}))
    file = in_llama_cpp(converter, folder, folder.with_suffix(".gguf"), stand_in_tokenizer=is_tiny)
    # llama-debug may crash before it has logged why a model does not load.
    load = subprocess.run(["llama-simple", "-m", file, "-n", "0", "Hi"], capture_output=True, check=False)
    if reasons := [line for line in load.stderr.decode(errors="replace").splitlines() if "error loading" in line]:
        return reasons[0].rpartition(": ")[2]
    tokens, found = llama_cpp.next_token(file, QUESTIONS[0])
    return f"{distance(model, bundle, tokens, found):.1e} from ours, {distance(model, [], tokens, found):.2f} unsteered"


def recipients(folder, python, converter):
    rows, jobs, servers = [], [], []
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
            if format == "weights" and converter:
                servers.append({"model": name, "llama.cpp": served(converter, out, model, bundle, not questions)})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    line = [python, "-I", Path(__file__).with_name("recipient.py"), folder / "jobs.json"]
    found = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    show("Without isv-lens", [row | own for row, own in zip(rows, found, strict=True)])
    show("Baked biases", servers)


def control_vector(folder, converter, layer=15):
    model = isv.load_model(SMOL, dtype="float32")
    bundle = isv.steer(isv.fit_vectors(model, small_concept(), site="resid"), layer, 2)
    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    file = in_llama_cpp(converter, source, folder / "smol.gguf", stand_in_tokenizer=False)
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
    parser.add_argument("--llama-cpp", help="llama.cpp's source, for its converter. llama-debug must be on the path.")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if options.python:
            recipients(Path(scratch), options.python, options.llama_cpp)
        if options.llama_cpp:
            control_vector(Path(scratch), options.llama_cpp)
        if options.memory:
            memory(Path(scratch))
