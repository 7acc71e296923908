"""Mining's sweep and the ITI search's scoring beside a plain loop, and generation beside Hugging Face's."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

import isv_lens as isv
from isv_lens.data import examples
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task, as_scorer
from tests.benchmarks import baselines
from tests.benchmarks.common import concept, parser, show, show_machine, timed
from tests.support.case import padded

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


def hugging_face_text(model, prompts, bundle, n):
    tokens, mask = (part.to(model.device) for part in padded(prompts, "left"))
    with ExitStack() as stack:
        for block, offset in zip(model.model.layers, bundle.offsets.to(model.device, model.dtype), strict=True):
            if offset.any():
                add = partial(lambda offset, _, args: args[0] + offset, offset.flatten())
                stack.enter_context(block.self_attn.o_proj.register_forward_pre_hook(add))
        found = model.generate(tokens, attention_mask=mask, max_new_tokens=n, do_sample=False)[:, tokens.shape[1] :]
    end = model.generation_config.eos_token_id
    return [tuple(row[: [*row, end].index(end)]) for row in found.tolist()]


def generation(task, other, bundles, n_questions, n_tokens):
    prompts = [row.prompt for row in task.rows[:n_questions]]
    ours, answers = timed(partial(task.answers, prompts, [bundle.interventions for bundle in bundles], n_tokens))
    encoded = [text.prompt for text in answers[0]]
    theirs, expected = timed(lambda: [hugging_face_text(other, encoded, bundle, n_tokens) for bundle in bundles])
    same = np.mean(
        [text.answer == own for pair in zip(answers, expected, strict=True) for text, own in zip(*pair, strict=True)]
    )
    label = f"generating {len(bundles)} settings x {n_questions} questions x {n_tokens} tokens, {same:.0%} the same"
    return {"job": label, "s": ours, "baseline s": theirs, "ratio": theirs / ours}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--generation-only", action="store_true")
    options = options.parse_args()
    show_machine(options)
    model, data = isv.load_model("smollm2-135m", device=options.device, dtype=options.dtype), concept("myopia", 32, 32)
    vectors = isv.fit_vectors(model, data)
    task, other = (
        Task(ModelAdapter(model), data.validation),
        baselines.hugging_face(ModelAdapter(model).info.name, options),
    )
    sweep = [[isv.steer(vectors, (layer, 0), alpha) for alpha in ALPHAS] for layer in (4, 14, 24)]
    grid = [[isv.iti(vectors, k, alpha) for alpha in (0.25, 0.5, 1, 2)] for k in (16, 32, 64)]
    cells = [bundle for group in grid for bundle in group]
    jobs = {"sweep of 3 heads x 12 alphas, 32 questions": sweep, "grid of 3 ks x 4 alphas, 32 questions": grid}
    rows = [] if options.generation_only else [scoring(label, task, groups) for label, groups in jobs.items()]
    rows += [generation(task, other, cells[::2], 8, 64), generation(task, other, cells[1::4], 32, 128)]
    show("SmolLM2-135M, myopia", rows)
