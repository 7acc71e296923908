from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import isv_lens as isv
from isv_lens.core.errors import DataError, InputError
from tests.support.case import MIN_AUC

HEAD = (2, 1)


def fit(case, direction, **options):
    return isv.fit_vectors(case.model, case.concept, direction=direction, **options)


@pytest.mark.parametrize("name", ["logistic", "pca"])
def test_an_estimate_has_its_textbook_direction_and_the_mean_differences_norm_and_side(case, name):
    texts = [(row.prompt, answers[0]) for row in case.concept.train for answers in (row.positive, row.negative)]
    z = case.plain.last(texts)[:, *HEAD].numpy()
    z = z - z.mean(0)
    probe = LogisticRegression(max_iter=1000).fit(z / z.std(), [1, 0] * (len(z) // 2))
    expected = probe.coef_[0] if name == "logistic" else np.linalg.svd(z)[2][0]
    found, mu = fit(case, name).mu[HEAD].numpy(), case.vectors.mu[HEAD].numpy()
    assert abs(found @ expected) / np.linalg.norm(found) / np.linalg.norm(expected) > 0.999
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(mu), rel=1e-3)
    assert found @ mu > 0


def test_a_users_estimator_is_taken_as_it_is(case):
    vectors = fit(case, lambda positive, negative: 2 * (negative.mean(0) - positive.mean(0)))
    torch.testing.assert_close(vectors.mu, -2 * case.vectors.mu, atol=1e-4, rtol=1e-3)


def paired_pca(positive, negative, pairs):
    return np.linalg.svd(positive[pairs[0]] - negative[pairs[1]])[2][0]


def test_an_estimator_can_ask_which_examples_share_a_row(case):
    first, second, third, *rest = case.concept.train
    train = [
        isv.Row(first.prompt, first.positive),
        isv.Row(second.prompt, second.positive + third.positive, second.negative),
        isv.Row(third.prompt, (), third.negative),
        *rest,
    ]
    concept = replace(case.concept, train=tuple(train))
    differences = [
        case.plain.last([(row.prompt, positive), (row.prompt, negative)]).diff(dim=0)[0, *HEAD]
        for row in train
        for positive, negative in product(row.positive, row.negative)
    ]
    vector = isv.fit_vectors(case.model, concept, direction=paired_pca).mu[HEAD].double()
    assert abs(vector @ torch.linalg.svd(torch.stack(differences))[2][0]) > 0.9999
    unpaired = [replace(row, **{side: ()}) for row in rest for side in ("positive", "negative")]
    with pytest.raises(DataError, match="no train row has both"):
        isv.fit_vectors(case.model, replace(concept, train=tuple(unpaired)), direction=paired_pca)


def test_an_estimator_can_ask_for_its_site_and_keeps_its_defaults(case):
    vectors = fit(case, lambda positive, negative, *, site: np.full(positive.shape[1], 10 * site.layer + site.head))
    assert vectors.mu[..., 0].equal(10 * torch.arange(4.0)[:, None] + torch.arange(4))
    assert (fit(case, lambda positive, negative, site=7: np.full(positive.shape[1], site)).mu == 7).all()


def test_an_outside_vector_gets_the_causal_test_against_the_usual_readers(case):
    vectors = fit(case, {HEAD: -case.vectors.mu[HEAD]})
    assert vectors.auc[HEAD] == pytest.approx(1 - case.vectors.auc[HEAD])
    found = isv.RepresentationResponse(case.model, vectors, case.questions, MIN_AUC).spoof_scores(HEAD, stability=True)
    assert found[HEAD].spoof == pytest.approx(-case.response().spoof_scores(HEAD)[HEAD].spoof, rel=1e-3)
    assert np.isnan(found[HEAD].stability)
    with pytest.raises(InputError, match="given no direction"):
        isv.steer(vectors, (0, 0))


def test_random_directions_are_seeded_and_have_the_same_norms(case):
    one, again, other = (fit(case, "random", seed=seed).mu for seed in (1, 1, 2))
    assert torch.equal(one, again)
    assert not torch.equal(one, other)
    torch.testing.assert_close(one.norm(dim=-1), case.vectors.mu.norm(dim=-1))


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        ("lda", "direction must be one of"),
        (torch.ones(32), "a dict from sites"),
        ({1: torch.ones(31)}, r"shape \(32,\)"),
        ({9: torch.ones(32)}, "out of range"),
        ({1: torch.full((32,), torch.nan)}, "not finite"),
        (lambda positive, negative: None, "must be a tensor"),
    ],
)
def test_a_bad_direction_is_refused(case, direction, message):
    with pytest.raises(InputError, match=message):
        fit(case, direction, site="resid")
