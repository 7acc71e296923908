import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.core.errors import InputError
from isv_lens.scoring.evaluator import Evaluator
from tests.support import tiny
from tests.support.scripted import script_texts

ROWS = [{"text": row["question"] + " +-"[1 + i % 2], "label": 1 - i % 2} for i, row in enumerate(tiny.rows()[:48])]


@pytest.fixture
def labelled(monkeypatch):
    script_texts(monkeypatch, lambda steering, n: 0.0)
    monkeypatch.setattr("isv_lens.scoring.drift.UNRELATED", ["Why?"])
    return isv.load_concept(train=ROWS[:16], validation=ROWS[16:32], test=ROWS[32:])


def test_the_grid_equals_a_plain_computation(case, labelled):
    openings = ["Yes", "No", "No way"]
    found = isv.search_layers(case.model, labelled, isv.Openings(openings), positions=[-1, -2], layers=[1], alpha=2)
    mu = isv.fit_vectors(case.model, labelled, site="resid", read=-2).mu[1, 0]

    def score(side, edits):
        total = 0
        for row in (row for row in labelled.validation if getattr(row, side)):
            for opening in openings[:2]:
                ids, start = case.plain.ids(row.prompt, opening), len(case.plain.ids(row.prompt))
                log_probs = case.plain.wide(ids, "resid", edits)[2].double().log_softmax(-1)
                total += log_probs[range(start - 1, len(ids) - 1), ids[start:]].sum().exp().item()
        return total / 8

    ablation = dict.fromkeys(range(4), lambda x: x - (x @ mu)[:, None] * mu / (mu @ mu))
    expected = (
        score("positive", ablation) - score("positive", {}),
        score("negative", {1: lambda x: x + 2 * mu}) - score("negative", {}),
    )
    np.testing.assert_allclose(found.grid.loc[1, ["ablated", "added"]].to_numpy(float), expected, rtol=1e-2)


def test_the_strongest_direction_that_passes_is_chosen_and_tested(case, labelled, monkeypatch, tmp_path):
    mu = isv.fit_vectors(case.model, labelled, site="resid", read=-1).mu[:, 0]

    def layer_of(steering):
        return next(i for i, own in enumerate(mu) if torch.equal(own, steering[0].tensor))

    def scorer(model, rows, bundle):
        items = bundle.interventions
        sizes = [] if not items else [-9, -5, -3, -2] if len(items) > 1 else [-1, 1, 1, 1]
        return [sizes[layer_of(items)] if items else 0] * len(rows)

    monkeypatch.setattr(Evaluator, "drifts", lambda self, steerings: [float(layer_of(steerings[0]) == 1)])
    script_texts(monkeypatch, lambda steering, n: float(bool(steering) and layer_of(steering) == 2))
    found = isv.LayerSearch.load(isv.search_layers(case.model, labelled, scorer).save(tmp_path / "found"))
    assert found.grid.status.tolist() == ["adding does not raise", "drifts", "degraded", "chosen"]
    assert (found.layer, found.test.change.tolist()) == (3, [-2, 1])
    assert found.vectors.readers.shape == case.vectors.shape
    assert len(found.plot().data) == 6

    none = isv.search_layers(case.model, labelled, scorer, layers=[0, 1])
    with pytest.raises(InputError, match="No direction was chosen"):
        _ = none.layer


def test_a_direction_that_barely_acts_when_added_is_not_chosen(case, labelled):
    mu = isv.fit_vectors(case.model, labelled, site="resid", read=-1).mu[0, 0]

    def scorer(model, rows, bundle):
        items = bundle.interventions
        ablated, added = (-9, 0.01) if items and torch.equal(items[0].tensor, mu) else (-5, 1)
        return [0 if not items else ablated if len(items) > 1 else added] * len(rows)

    found = isv.search_layers(case.model, labelled, scorer, layers=[0, 1], max_drift=100)
    assert found.grid.status.tolist() == ["slight", "chosen"]


def test_labelled_prompts_need_a_scorer_without_answers(case, labelled):
    with pytest.raises(InputError, match="positive and a negative answer"):
        isv.search_layers(case.model, labelled)
    with pytest.raises(InputError, match="negative indices"):
        isv.search_layers(case.model, labelled, positions=[0])


@pytest.mark.parametrize(("ablated", "status"), [(0.01, "ablating does not lower"), (-0.5, "drifts")])
def test_a_direction_that_fails_does_not_rule_out_a_weaker_one(case, labelled, monkeypatch, ablated, status):
    mu = isv.fit_vectors(case.model, labelled, site="resid", read=-1).mu[0, 0]

    def scorer(model, rows, bundle):
        items = bundle.interventions
        changes = (ablated, 0.9) if items and torch.equal(items[0].tensor, mu) else (-0.4, 0.08)
        return [changes[len(items) == 1] if items else 0] * len(rows)

    monkeypatch.setattr(Evaluator, "drifts", lambda self, steerings: [float(torch.equal(steerings[0][0].tensor, mu))])
    assert isv.search_layers(case.model, labelled, scorer, layers=[0, 1]).grid.status.tolist() == [status, "chosen"]
