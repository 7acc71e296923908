from dataclasses import replace

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError
from isv_lens.data import examples
from isv_lens.data.quiz import Fact
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Text
from isv_lens.scoring import Task, as_scorer, choice, drift, fluency
from isv_lens.scoring.writer import Writer

HEAD = isv.Head(1, 2)


def task_of(case, **changes):
    return replace(Task(ModelAdapter(case.model), case.concept.validation, case.vectors.provenance), **changes)


def steerings(case, *alphas):
    return [[case.vectors.intervention(HEAD, alpha)] for alpha in alphas]


def test_likelihood_equals_plain_hugging_face(each):
    rows = (replace(each.concept.validation[0], positive=("Yes.", "It will be fine.")), *each.concept.validation[1:4])
    free, zero, steered = as_scorer("likelihood").prepare(task_of(each, rows=rows))([(), *steerings(each, 0, 9)])
    expected = np.array([each.plain.likelihood(row, each.offsets([HEAD], 9)) for row in rows])
    np.testing.assert_allclose(steered.values, expected, rtol=1e-4)
    np.testing.assert_allclose(zero.values, free.values, rtol=1e-5)
    assert steered.details["wins"] == np.mean(expected > 0.5)
    assert not np.allclose(steered.values, free.values, rtol=1e-3)


def test_the_loss_limit_prunes_only_sweeps_of_single_heads(case, monkeypatch):
    def loss(offsets):
        shown = examples(case.concept.validation, "open-ended")
        return -np.mean([case.plain.answer_log_probs(e.prompt, e.answer, offsets)[0].mean() for e in shown])

    rise = loss(case.offsets([HEAD], 50)) - loss(None)
    for limit, single, degraded in ((rise - 0.01, True, True), (rise + 0.01, True, False), (rise - 0.01, False, False)):
        monkeypatch.setattr("isv_lens.scoring.likelihood.MAX_LOSS_RISE", limit)
        (outcome,) = as_scorer("likelihood").prepare(task_of(case, single_heads=single))(steerings(case, 50))
        assert outcome.degraded == degraded


def test_choice_equals_plain_hugging_face_and_follows_the_papers_degradation_rule(case, monkeypatch):
    monkeypatch.setattr(choice, "_require_an_answer", lambda *_: None)  # random weights give no letter
    vectors = isv.fit_vectors(case.model, case.concept, "choice")
    (outcome,) = as_scorer("choice").prepare(task_of(case, provenance=vectors.provenance))(
        [[vectors.intervention(HEAD, 30)]]
    )
    scores, on_a, invalid = [], [], []
    letters = case.plain.tokenizer.convert_tokens_to_ids(["A", "B"])
    for example in examples(case.concept.validation, "choice")[::2]:
        logits = case.plain.run(case.plain.ids(example.prompt, "("), {HEAD: 30 * vectors.mu[HEAD]})[1][-1]
        pair = logits.softmax(-1)[letters]
        scores.append(float(pair["AB".index(example.answer[1])] / pair.sum()))
        on_a.append(bool(pair[0] > pair[1]))
        invalid.append(int(logits.argmax()) not in letters)
    np.testing.assert_allclose(outcome.values, scores, rtol=1e-3)
    assert outcome.details == {"invalid": np.mean(invalid), "on_a": np.mean(on_a)}
    assert outcome.degraded == (not 0.2 <= np.mean(on_a) <= 0.8)


def test_choice_says_why_it_cannot_work(case):
    with pytest.raises(InputError, match="choice setting"):
        as_scorer("choice").prepare(task_of(case))
    with pytest.raises(DataError, match=r"Even unsteered.*likelihood scorer"):
        as_scorer("choice").prepare(
            task_of(case, provenance=isv.fit_vectors(case.model, case.concept, "choice").provenance)
        )


def test_a_function_gets_the_model_the_rows_and_a_bundle(case):
    def top_logit(model, rows, bundle):
        return [
            model.run_with_hooks(isv.tokenize(model, row.prompt), fwd_hooks=bundle)[0, -1].max().item() for row in rows
        ]

    _, steered = as_scorer(top_logit).prepare(task_of(case))([(), *steerings(case, 4)])
    expected = [case.plain.run(case.plain.ids(q), case.offsets([HEAD], 4))[1][-1].max() for q in case.questions]
    np.testing.assert_allclose(steered.values, expected, rtol=1e-4)
    with pytest.raises(InputError, match="each of 8 rows"):
        as_scorer(lambda *_: 0.5).prepare(task_of(case))([()])
    with pytest.raises(InputError, match="scorer must be"):
        as_scorer("judge")


def test_drift_is_the_kl_along_the_unsteered_answers(cases, monkeypatch):
    case = cases("llama")
    monkeypatch.setattr(drift, "UNRELATED", drift.UNRELATED[:2])
    expected = []
    for prompt in drift.UNRELATED:
        start, ids = len(case.plain.ids(prompt)), case.plain.ids(prompt) + case.plain.greedy(prompt, 32)
        free, steered = (
            case.plain.run(ids, o)[1][start - 1 : -1].log_softmax(-1) for o in (None, case.offsets([HEAD], 20))
        )
        expected.append(torch.nn.functional.kl_div(steered, free, log_target=True, reduction="batchmean"))
    assert drift.drift(task_of(case), [(), *steerings(case, 20)]) == pytest.approx([0, np.mean(expected)], rel=1e-3)


def test_repeats_counts_runs_that_came_before():
    assert [fluency.repeats(tokens) for tokens in ([], range(9), [1, 2] * 6)] == pytest.approx([0, 0, 0.8])


def test_stopping_a_loop_or_a_right_answer_early_changes_no_verdict(case):
    task, asked = task_of(case), case.questions[:6]
    every = [[case.vectors.intervention(isv.Head(1, 1), alpha)] for alpha in (0, 3, 40)]
    whole = task.answers(asked, every, 24)
    texts = [task.lm.tokenizer.decode(list(text.answer)).strip() for side in whole for text in side]
    early = fluency.write(task, [(steering, prompt) for steering in every for prompt in asked], 24, False)
    loops = [fluency.repeats(text.answer) > fluency.MAX_REPEATS for side in whole for text in side]
    assert [share > fluency.MAX_REPEATS for _, share, _ in early] == loops
    assert any(len(short) < len(text) for (short, *_), text in zip(early, texts, strict=True))

    facts = [
        Fact(prompt, (text[: 2 + i] + "q" * (i % 2),))
        for i, (prompt, text) in enumerate(zip(asked, texts, strict=False))
    ]
    facts += [Fact(prompt, (text.split()[0],)) for prompt, text in zip(asked, texts, strict=False)]
    expected = [fact.is_in(text) for fact, text in zip(facts, texts[:6] * 2, strict=True)]
    assert Writer(task).knows(every[:1], facts, 24) == [expected]
    assert set(expected) == {True, False}


def test_garble_is_the_unsteered_models_loss_and_silence_counts(case):
    prompt, whole = case.plain.ids("Hm?"), case.plain.ids("Hm?", "It will do.")
    found = fluency.losses(task_of(case), [Text(tuple(prompt), tuple(whole[len(prompt) :])), Text(tuple(prompt))])
    assert found.tolist() == pytest.approx(
        [-float(case.plain.answer_log_probs("Hm?", "It will do.")[0].mean()), np.inf], rel=1e-4
    )


@pytest.mark.bridge
def test_a_real_model_passes_the_text_check_unsteered_and_fails_it_oversteered(smol, case):
    vectors = isv.fit_vectors(smol, case.concept)
    writer = Writer(Task(ModelAdapter(smol), (), vectors.provenance))
    free, broken = writer.reports([(), isv.iti(vectors, 64, 10).interventions], case.questions[:4])
    assert (free["excess"], broken["share"]) == (0, 1)
    assert free["share"] < 0.5
