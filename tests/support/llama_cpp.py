"""A real llama.cpp: its programs on the path, and its source, for the converter, in `ISV_LENS_LLAMA_CPP`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

SOURCE = os.environ.get("ISV_LENS_LLAMA_CPP")
needed = pytest.mark.skipif(
    not (SOURCE and shutil.which("llama-debug")), reason="needs llama.cpp on the path, and ISV_LENS_LLAMA_CPP"
)
# One process for all folders, since importing is most of the cost. The converter knows tokenizers by a hash, and has
# never seen the tiny models' own. It also reads some settings by old names, as the published configs have them.
_CONVERT = """
import json, logging, runpy, sys
source, is_tiny, jobs = json.loads(sys.argv[1])
sys.path.insert(0, source)
from conversion.base import ModelBase, TextModel
if is_tiny:
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    from conversion import gemma, phi
    gemma.Gemma2Model.set_vocab = phi.Phi3MiniModel.set_vocab = TextModel._set_vocab_gpt2
    def with_old_names(*args, read=ModelBase.load_hparams, **options):
        config = read(*args, **options)
        share = config.get("rope_parameters", {}).get("partial_rotary_factor", 1.0)
        return {"n_ctx": 256, "rotary_pct": share, "partial_rotary_factor": share} | config
    ModelBase.load_hparams = staticmethod(with_old_names)
for folder, file in jobs:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", file]
    logging.basicConfig(filename=file + ".log", level=logging.ERROR, force=True)
    try:
        runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
    except SystemExit:
        pass
    except Exception as error:
        logging.error(repr(error))
"""


def convert(folders, out, is_tiny=True):
    """For each checkpoint its file in fp32, or the converter's complaint."""
    jobs = [(str(folder), f"{out}/{i}.gguf") for i, folder in enumerate(folders)]
    subprocess.run(
        [sys.executable, "-c", _CONVERT, json.dumps([SOURCE, is_tiny, jobs])], check=True, capture_output=True
    )
    return [Path(f"{file}.log").read_text().strip() or Path(file) for _, file in jobs]


def serve(folders, text, is_tiny=True):
    """For each checkpoint its `next_token`, or why llama.cpp refused it."""
    with tempfile.TemporaryDirectory() as out:
        files = convert(folders, out, is_tiny)
        return [file if isinstance(file, str) else _complaint(file) or next_token(file, text) for file in files]


def _complaint(model):
    """llama-debug may crash before it has logged why a model does not load."""
    load = subprocess.run(["llama-simple", "-m", model, "-n", "0", "Hi"], capture_output=True, check=False)
    lines = load.stderr.decode(errors="replace").splitlines()
    return next((line.rpartition(": ")[2] for line in lines if "error loading" in line), None)


def next_token(model, text, *options):
    """The ids [1, position] that llama.cpp makes of `text`, and its next-token probabilities."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-t", "1", "-ngl", "0", "-c", "256", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
        line = ["llama-debug", "-m", model, "-p", text, "--save-logits", "--logits-output-dir", folder]
        subprocess.run([*line, *exact, *options], check=True, capture_output=True)
        stem = Path(folder, f"llamacpp-{Path(model).stem}")
        ids, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return torch.tensor(ids).long()[None], torch.tensor(logits).softmax(-1)


def distance(logits, found):
    """Total variation between the next token of `logits` and llama.cpp's."""
    return (logits[0, -1].softmax(-1) - found).abs().sum().item() / 2
