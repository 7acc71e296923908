from dataclasses import replace

import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.steering import optimise
from isv_lens.core.errors import InputError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Task
from isv_lens.scoring.drift import own_answers
from isv_lens.scoring.likelihood import margin_terms
from tests.support.scripted import script_texts


@pytest.fixture
def task(case, monkeypatch):
    monkeypatch.setattr("isv_lens.analyses.steering.iti.N_STEPS", 8)
    monkeypatch.setattr(optimise, "ANCHORS", optimise.ANCHORS[:3])
    monkeypatch.setattr("isv_lens.scoring.drift._N_TOKENS", 4)
    return Task(ModelAdapter(case.model), case.concept.train, case.vectors.provenance)


@pytest.mark.parametrize("of", ["log_prob", "divergence"])
def test_the_engines_gradient_is_the_finite_difference(case, task, of):
    texts, _, signs = margin_terms(task, task.rows, "open-ended")
    runner, steering = task.runner(texts), isv.steer(case.vectors, [(1, 0), (2, 3)], 2).interventions
    value, gradient = optimise.weighted_gradient(runner, steering, torch.from_numpy(signs), of)
    step = gradient / gradient.norm() + 0.1 * torch.randn(2, 16, generator=torch.Generator().manual_seed(0))

    def total(size):
        moved = [replace(item, tensor=item.tensor + size * own) for item, own in zip(steering, step, strict=True)]
        return float(
            signs @ (runner.predict([moved]).log_prob[0] if of == "log_prob" else runner.diverge(moved).numpy())
        )

    assert value == pytest.approx(total(0), abs=1e-4)
    assert float((gradient * step).sum()) == pytest.approx((total(0.01) - total(-0.01)) / 0.02, rel=0.03)


@pytest.mark.parametrize(("learned", "sign"), [("coefficients", 1), ("vectors", -1)])
def test_it_gains_on_train_within_the_bound_and_leaves_the_weights_alone(case, task, learned, sign):
    start = isv.steer(case.vectors, case.vectors.shape.all_heads()[4:], 0.5).interventions
    state = ModelAdapter(case.model).state
    found = optimise._steering(start, optimise.learn(task, start, sign, learned, 0, 8), learned)
    texts, _, signs = margin_terms(task, task.rows, "open-ended")
    before, after = sign * task.runner(texts).predict([start, found]).log_prob @ signs
    assert after > before
    anchors = task.runner(own_answers(task, [*optimise.ANCHORS, *(row.prompt for row in task.rows[:3])]))
    assert anchors.diverge(found).sum() <= anchors.diverge(start).sum()
    assert ModelAdapter(case.model).state == state
    assert all(weight.grad is None for weight in case.model.parameters())


def test_it_joins_the_table_and_passes_the_same_text_check(case, task, monkeypatch, tmp_path):
    scores = case.response().spoof_scores(case.vectors.shape.all_heads(), "gradient")
    options = {"ks": [4], "alphas": [1], "goals": ["promote"], "optimise": "vectors", "rule": "paper"}
    script_texts(monkeypatch, lambda steering, n: 0.0)
    found = isv.ItiSearch.load(
        isv.search_iti(case.model, case.vectors, case.concept, scores, **options).save(tmp_path / "s")
    )
    assert found.table.method.tolist() == ["baseline", "iti", "iti-rrf", "optimised", "random-flip"]
    offsets = found.bundle("optimised").offsets
    expected = [
        case.plain.likelihood(row, {head: offsets[head] for head in case.vectors.top(4)}) for row in case.concept.test
    ]
    assert found.table.score[3] == pytest.approx(sum(expected) / len(expected), abs=1e-5)
    assert "Optimised" in str(found.plot())

    script_texts(
        monkeypatch, lambda steering, n: float(any(not i.tensor.equal(case.vectors.mu[i.site]) for i in steering))
    )
    assert isv.search_iti(case.model, case.vectors, case.concept, scores, **options).table.k.tolist() == [0, 4, 4, 0, 4]
    with pytest.raises(InputError, match="optimise must be"):
        isv.search_iti(case.model, case.vectors, case.concept, scores, optimise="weights")
