"""`generate` on one long prompt, against Hugging Face: the first call, each in a fresh process.

python -m tests.benchmarks.long_prompt [--tokens 12000] [--window 4096]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

N_NEW = 16


def prompt(n_tokens):
    return "Why" + " is" * n_tokens


def hugging_face(folder):
    import transformers as hf

    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)

    def generate(text):
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=N_NEW, do_sample=False, repetition_penalty=1.0)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    return generate


def isv_lens(folder):
    from isv_lens import generate, load_model

    model = load_model(folder, device="cpu", dtype="float32")
    return lambda text: generate(model, text, max_new_tokens=N_NEW, progress=False)[0]


def measure(library, folder, n_tokens):
    generate = {"transformers": hugging_face, "isv-lens": isv_lens}[library](folder)
    loaded = time.process_time()
    text = generate(prompt(n_tokens))
    end, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return {"call, CPU s": end - loaded, "process, CPU s": end, "peak MB": megabytes, "text": text}


def save(folder, n_tokens, window):
    import transformers as hf

    from tests.support import tiny

    sizes = tiny.SIZES | {"max_position_embeddings": n_tokens + 256}
    tiny.save(tiny.random_model(hf.MistralConfig(**sizes, sliding_window=window)), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=12000)
    parser.add_argument("--window", type=int)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, folder = options.child
        result = save(folder, options.tokens, options.window) if job == "save" else measure(job, folder, options.tokens)
        print(json.dumps(result))
        return

    def run(job, folder):  # this process imports no torch, since a child's peak memory starts at its parent's
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", job, folder]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder:
        run("save", folder)
        theirs, ours = run("transformers", folder), run("isv-lens", folder)
    print(f"{options.tokens} tokens; the same text: {theirs.pop('text') == ours.pop('text')}")
    for name, value in theirs.items():
        print(f"{name:>15}: transformers {value:.2f}, isv-lens {ours[name]:.2f}, ratio {ours[name] / value:.2f}")


if __name__ == "__main__":
    main()
