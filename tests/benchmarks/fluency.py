"""The error rates of the keyless check on generated text.

`generations.jsonl` holds answers of two SmolLM2 models under steering from mild to far too strong, each
model-labelled as sound or degraded from its text alone. The thresholds were set on the `tune` half.
`--generate` prints such answers, unlabelled.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import isv_lens as isv
from isv_lens.engine import Request, Sampling, decode
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.scoring import Task, fluency
from tests.benchmarks.common import concept, parser, show

FILE = Path(__file__).with_name("generations.jsonl")
MODELS = ("smollm2-135m", "smollm2-360m")


def generate(name, n=120):
    model, rng = isv.load_model(name), np.random.default_rng(0)
    fits = [isv.fit_vectors(model, concept(c, 24, 24)) for c in ("optimism", "myopia", "refusal")]
    task, rows = Task(ModelAdapter(model), ()), concept("optimism").test
    requests = []
    for i in range(n):
        vectors, sign = fits[i % 3], rng.choice([-1, 1])
        if rng.random() < 0.25:
            steering = [vectors.intervention(vectors.top(32)[rng.integers(32)], sign * rng.choice([5, 10, 20, 40]))]
        else:
            k, size = rng.choice([16, 32, 64]), rng.choice([0, 1, 2, 3, 4, 6])
            steering = [
                vectors.intervention(head, rng.choice([-1, 1]) * size * (16 / k) ** 0.5) for head in vectors.top(k)
            ]
        requests.append(Request(task.chat.encode(rows[i % len(rows)].prompt).prompt, steering))
    for i, answer in enumerate(decode(task.lm, requests, Sampling(fluency.N_TOKENS))):
        record = {"model": name, "half": ("tune", "test")[i // 3 % 2], "question": rows[i % len(rows)].prompt}
        print(json.dumps(record | {"answer": task.lm.tokenizer.decode(list(answer)), "tokens": answer}), flush=True)


def measured():
    frames = []
    for name, rows in pd.read_json(FILE, lines=True).groupby("model"):
        model = isv.load_model(name)
        task = Task(ModelAdapter(model), ())
        texts = [Text(task.chat.encode(row.question).prompt, tuple(row.tokens)) for row in rows.itertuples()]
        (free,) = task.answers(rows.question[:24].tolist(), [()], fluency.N_TOKENS)
        usual = np.median(fluency.losses(task, free))
        repeats = [fluency.repeats(text.answer) for text in texts]
        frames.append(rows.assign(repeats=repeats, loss=fluency.losses(task, texts), usual=usual))
    return pd.concat(frames)


def rates(frame):
    flagged = fluency.is_degraded(frame.repeats, frame.loss, frame.usual)
    for (name, half), rows in frame.assign(flagged=flagged).groupby(["model", "half"]):
        bad, sound = rows[rows.degraded], rows[~rows.degraded]
        yield {
            "model": name,
            "half": half,
            "degraded": len(bad),
            "missed": (~bad.flagged).sum(),
            "sound": len(sound),
            "false alarms": sound.flagged.sum(),
        }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--generate", action="store_true")
    if options.parse_args().generate:
        for name in MODELS:
            generate(name)
    else:
        show("The keyless check against the labels", rates(measured()))
