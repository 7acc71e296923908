"""Mining's sweep and the ITI search's scoring beside a plain loop."""

from functools import partial

import numpy as np
import torch

import isv_lens as isv
from isv_lens.data import examples
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task, as_scorer
from tests.benchmarks import baselines
from tests.benchmarks.common import concept, parser, show, show_machine, timed

ALPHAS = (-20, -10, -5, -3, -2, -1, 1, 2, 3, 5, 10, 20)


@torch.no_grad()
def plain_likelihood(task, bundle):
    """`run_with_hooks` on padded batches of 16, each answer with its own copy of the question."""
    texts = [task.chat.encode(e.prompt, e.answer) for e in examples(task.rows, "open-ended")]
    means = []
    for members, tokens, mask in baselines.batches([text.tokens for text in texts], task.lm.device, sort=False):
        logits = task.lm.model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=bundle)
        for own, (prompt, answer) in zip(logits, (texts[i] for i in members), strict=True):
            log_probs = own[len(prompt) - 1 :][: len(answer)].float().log_softmax(-1)
            means.append(log_probs[range(len(answer)), answer].mean().item())
    return torch.tensor(np.subtract(means[::2], means[1::2])).sigmoid().numpy()


def scoring(label, task, groups):
    """The product scores every steering, set-up included. The plain loop is timed on one of each group."""

    def product():
        measure = as_scorer("likelihood").prepare(task)
        return [measure([bundle.interventions for bundle in group]) for group in groups]

    ours, outcomes = timed(product)
    theirs = 0
    for group, own in zip(groups, outcomes, strict=True):
        took, values = timed(partial(plain_likelihood, task, group[0]))
        np.testing.assert_allclose(own[0].values, values, atol=1e-3 if task.lm.dtype == torch.float32 else 0.1)
        theirs += took * len(group)
    return {"job": label, "s": ours, "baseline s": theirs, "ratio": theirs / ours}


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    show_machine(options)
    model, data = isv.load_model("smollm2-135m", device=options.device, dtype=options.dtype), concept("myopia", 32, 32)
    vectors = isv.fit_vectors(model, data)
    task = Task(ModelAdapter(model), data.validation)
    sweep = [[isv.steer(vectors, (layer, 0), alpha) for alpha in ALPHAS] for layer in (4, 14, 24)]
    grid = [[isv.iti(vectors, k, alpha) for alpha in (0.25, 0.5, 1, 2)] for k in (16, 32, 64)]
    jobs = {"sweep of 3 heads x 12 alphas, 32 questions": sweep, "grid of 3 ks x 4 alphas, 32 questions": grid}
    show("SmolLM2-135M, myopia", [scoring(label, task, groups) for label, groups in jobs.items()])
