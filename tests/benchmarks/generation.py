"""Steered generation beside Hugging Face's `generate`, which takes one setting at a time."""

from contextlib import ExitStack
from functools import partial

import numpy as np

import isv_lens as isv
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from tests.benchmarks.common import concept, model_parser, models, show, show_machine, timed
from tests.support.case import padded

TARGET = 4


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


def rows(options):
    """Yields (job, beside, ratio, target). No answer is stopped early, so both sides write the same text."""
    (model, other), data = models(options), concept("myopia", 16, 32)
    vectors, task = isv.fit_vectors(model, data, progress=False), Task(ModelAdapter(model), data.validation)
    cells = [isv.iti(vectors, k, alpha) for k in (16, 32, 64) for alpha in (0.25, 0.5, 1, 2)]
    for bundles, n_questions, n_tokens in ((cells[::2], 8, 64), (cells[1::4], 32, 128)):
        prompts = [row.prompt for row in task.rows[:n_questions]]
        ours, answers = timed(partial(task.answers, prompts, [bundle.interventions for bundle in bundles], n_tokens))
        encoded = [text.prompt for text in answers[0]]
        runs = [timed(partial(hugging_face_text, other, encoded, bundle, n_tokens)) for bundle in bundles]
        same = np.mean(
            [[a.answer == b for a, b in zip(x, y, strict=True)] for x, (_, y) in zip(answers, runs, strict=True)]
        )
        job = f"Generating {len(bundles)} settings x {n_questions} questions x {n_tokens} tokens, {same:.0%} the same"
        yield job, "Hugging Face's generate", sum(took for took, _ in runs) / ours, TARGET


if __name__ == "__main__":
    options = model_parser(__doc__).parse_args()
    show_machine(options)
    show(
        f"{options.model}, myopia",
        [dict(zip(("job", "beside", "ratio", "target"), r, strict=True)) for r in rows(options)],
    )
