"""`features` on SmolLM2-135M: python -m tests.benchmarks.features_models instruct|quirk --out DIR

Each part carries on where it was interrupted.
"""

import json
import re
from pathlib import Path

import torch
import transformers as hf

import isv_lens as isv
from isv_lens.analyses.vectors.directions import random_direction
from isv_lens.core.interventions import Intervention
from isv_lens.engine import Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.benchmarks import common
from tests.support import tiny

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [row["question"] for row in tiny.rows()]
LAYER, ALPHAS = 15, (1, 2, 4, 8)


def instruct(options, place):
    """The base model against its chat model, with every default."""
    print(isv.Run(BASE, out=options.out / "instruct", **place).features(other=INSTRUCT).summary())


def fine_tune(folder, place):
    """30 steps on the model's own answers with ", matey" before each full stop. Only layers 8 to 15 learn."""
    plain = hf.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32).to(place["device"])
    lm = ModelAdapter.of(isv.load_model(INSTRUCT, **place))
    answers = isv.generate(lm.model, QUESTIONS[:60], max_new_tokens=32)
    texts = [Chat(lm).encode(q, re.sub(r"\.(?=\s|$)", ", matey.", a)) for q, a in zip(QUESTIONS, answers, strict=False)]
    plain.requires_grad_(False).model.layers[8 : LAYER + 1].requires_grad_(True)
    optimiser = torch.optim.Adam([weight for weight in plain.parameters() if weight.requires_grad], 3e-4, fused=True)
    for step in range(30):
        for text in texts[3 * step % len(texts) :][:3]:
            tokens = torch.tensor([text.tokens], device=plain.device)
            logits = plain(tokens[:, :-1], logits_to_keep=len(text.answer)).logits[0]
            torch.nn.functional.cross_entropy(logits, tokens[0, len(text.prompt) :]).backward()
        optimiser.step()
        optimiser.zero_grad()
    plain.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained(folder)


def mateys(model, directions):
    """Of 6 answers to unseen questions, how many say "matey", and how many "friend", under each direction."""
    lm = ModelAdapter.of(model)
    prompts = [Chat(lm).encode(question).prompt for question in QUESTIONS[-6:]]
    steerings = [[Intervention(isv.Resid(LAYER), direction, 1)] for direction in directions]
    answers = decode(lm, [Request(prompt, steering) for steering in steerings for prompt in prompts], Sampling(24))
    said = torch.tensor([[word in lm.tokenizer.decode(list(a)) for word in ("matey", "friend")] for a in answers])
    return [f"{matey}; {friend}" for matey, friend in said.view(len(directions), -1, 2).sum(1).tolist()]


def quirk(options, place):
    """Each method's first five features, and whether steering along their change makes the original say it."""
    tuned = options.out / "matey"
    if not (tuned / "tokenizer.json").exists():
        fine_tune(tuned, place)
    run = isv.Run(INSTRUCT, out=options.out / "quirk", **place)
    if "crosscoder" in options.methods:
        before, after = (mateys(model, [torch.zeros(576)]) for model in (run.model, isv.load_model(tuned, **place)))
        print(f"Unsteered: {before[0]} of 6 in the original, and {after[0]} once tuned", flush=True)
    for method in options.methods:
        if not (file := options.out / f"quirk-{method}.json").exists():
            found = run.features(other=tuned, method=method, layer=LAYER, tokens=options.tokens, top=5, replace=True)
            first = found.table[:5][["feature", "kind", "frequency", "share", "effect", "random", "confirmed"]]
            changes = [found.direction(feature, "change") for feature in first["feature"]]
            controls = [random_direction(isv.Resid(LAYER), changes[0], 0), torch.tensor(found.mean_difference.vector)]
            said = mateys(run.model, [alpha * direction for alpha in ALPHAS for direction in (*changes, *controls)])
            rows = [*first.to_dict("records"), {"feature": "random"}, {"feature": "mean difference"}]
            for i, row in enumerate(rows):
                row |= {f"matey; friend at {alpha}": said[i + len(rows) * a] for a, alpha in enumerate(ALPHAS)}
            file.write_text(json.dumps([found.summary(), rows]))
        summary, rows = json.loads(file.read_text())
        print(summary)
        common.show(method, rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (instruct, quirk)}
    parser = common.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=10_000)
    methods = ["crosscoder", "diff-sae", "sae", "transcoder", "tracking", "stagewise"]
    parser.add_argument("--methods", nargs="+", default=methods)
    options = parser.parse_args()
    common.show_machine(options)
    seconds, _ = common.timed(lambda: parts[options.part](options, {"device": options.device, "dtype": options.dtype}))
    print(f"{options.part}: {seconds:.0f} s")
