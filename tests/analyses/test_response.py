import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import isv_lens as isv
from isv_lens.analyses.spoof.baseline import Baseline
from isv_lens.core import stats
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.data import stem_of
from tests.support import constructed
from tests.support.case import MIN_AUC, mlp_weight

HEAD = (1, 2)


@pytest.mark.parametrize("method", ["exact", "fast", "gradient"])
def test_the_constructed_model_gets_its_known_verdicts(known, method):
    model, concept = isv.load_model(known), constructed.concept()
    vectors = isv.fit_vectors(model, concept)
    scores = isv.RepresentationResponse(model, vectors, concept.validation).spoof_scores(
        vectors.top(4), method, stability=True
    )
    assert vectors.auc.min() > 0.99
    assert [r.verdict for r in scores] == ["regular", "inverted", "undefined", "undefined"]
    assert scores[constructed.INVERTED].stability == scores[constructed.REGULAR].stability == 1
    assert math.isnan(scores[1, 0].spoof)

    signs = (isv.iti_rrf(vectors, scores, 4, 2.0).offsets * vectors.mu).sum(-1).sign()
    assert signs.tolist() == [[1, -1], [1, 1]]


def test_an_asymmetric_alpha_set_is_fitted_with_an_intercept(case):
    alphas, downstream = [-1, 2, 3, 9], case.vectors.downstream_of(HEAD, MIN_AUC)
    expected = case.plain.spoof(case.vectors.mu, case.questions, HEAD, downstream, alphas)
    for method in ("exact", "fast"):
        assert case.response(alphas=alphas).spoof_scores(HEAD, method)[HEAD].spoof == pytest.approx(expected, rel=1e-4)


def test_interval_agreement_and_bounds_equal_a_plain_computation(case):
    found = case.response(alphas=[-3, 3], seed=5).measure(HEAD)
    layers, heads = zip(*found.downstream, strict=True)

    def products(alpha):
        z = case.plain.last([(q,) for q in case.questions], case.offsets([HEAD], alpha))
        return (z * case.vectors.mu).sum(-1)[:, layers, heads].numpy()

    s, slope = products(0), (products(3) - products(-3)) / 6
    draws = stats.resample_counts([stem_of(q) for q in case.questions], 1000, 5).astype(int)
    picks = [np.repeat(np.arange(len(s)), counts) for counts in draws]
    bias = np.mean([s.std(0, ddof=1) / s[pick].std(0, ddof=1) for pick in picks], axis=0)
    replicates = [(slope[pick].mean(0) / s[pick].std(0, ddof=1) / bias).mean() for pick in picks]
    assert (found.ci_low, found.ci_high) == pytest.approx(np.percentile(replicates, [2.5, 97.5]), rel=1e-3)
    assert found.agreement == np.mean(np.sign(slope.mean(0)) == np.sign(found.spoof))

    first = found.downstream[0]
    assert found.gamma(first) == pytest.approx(slope[:, 0].mean() / s[:, 0].std(ddof=1), rel=1e-3)
    assert found.kappa(first, 3) == pytest.approx((products(3) - s)[:, 0].mean() / s[:, 0].std(ddof=1), rel=1e-3)
    bounds = found.plug_in_bounds(first, 3)
    expected = np.abs(products(3) - s)[:, 0].max(), np.abs(s[:, 0] - s[:, 0].mean()).max(), s[:, 0].var()
    assert (bounds.b_x, bounds.b_s, bounds.v0) == pytest.approx(expected, rel=1e-3)
    assert bounds.guarantee(8).plug_in


@pytest.mark.parametrize(("n", "least"), [(8, 0.75), (16, 0.8), (64, 0.9)])
def test_the_interval_covers_a_known_score_over_many_downstream_heads(n, least):
    rng, counts, covered = np.random.default_rng(0), stats.resample_counts(range(n), 1000, 0), []
    for _ in range(150):
        s, x = (rng.normal(size=(n, 1)) * 0.5 + rng.normal(size=(n, 40)) * 0.75**0.5 for _ in range(2))
        baseline, x = Baseline((), (), s, np.full(40, 1e-5)), 1 + 0.4 * x
        low, high = stats.interval((stats.resampled_mean(x, counts) / baseline.resampled_deviation(counts)).mean(1))
        assert low < (x.mean(0) / baseline.deviation).mean() < high
        covered.append(low < 1 < high)
    assert np.mean(covered) >= least


def test_an_interval_that_spans_zero_is_uncertain(case):
    found = case.response().measure(HEAD)
    assert replace(found, ci_low=-1, ci_high=0.1).verdict == "uncertain"


@pytest.mark.parametrize("method", ["exact", "fast", "gradient"])
def test_batch_size_and_question_order_change_nothing(case, method):
    heads = [(2, 0), (0, 3), HEAD]
    usual = case.response().spoof_scores(heads, method, stability=True).to_frame()
    other = isv.RepresentationResponse(case.model, case.vectors, case.questions[::-1], MIN_AUC, batch_tokens=50)
    found = other.spoof_scores(heads[::-1], method, stability=True).to_frame()
    columns = ["layer", "head", "spoof", "ci_low", "ci_high", "stability"]
    np.testing.assert_allclose(found[columns], usual[columns], rtol=1e-3, atol=1e-6)


def test_the_seed_moves_the_interval_and_not_the_score(case):
    one, two = (case.response(seed=seed).measure(HEAD) for seed in (0, 1))
    assert one.spoof == two.spoof
    assert one.ci_low != two.ci_low


def test_stability_is_the_share_of_refits_whose_finite_difference_keeps_the_sign(case):
    found = case.response().spoof_scores(HEAD, "gradient", stability=True)[HEAD]
    signs = []
    for mu, auc in zip(case.vectors.refit_mu, case.vectors.refit_auc, strict=True):
        downstream = [tuple(pair) for pair in (auc >= MIN_AUC).nonzero().tolist() if pair[0] > HEAD[0]]
        signs.append(np.sign(case.plain.spoof(mu, case.questions, HEAD, downstream, [-0.05, 0.05])))
    assert 0 < found.stability < 1
    assert found.stability == np.mean(np.array(signs) == np.sign(found.spoof))


def test_refits_that_equal_the_fit_are_stable_even_where_the_gradient_has_another_sign(case):
    same = replace(case.vectors, refit_mu=case.vectors.mu[None], refit_auc=case.vectors.auc[None])
    response, heads = (
        isv.RepresentationResponse(case.model, same, case.questions, MIN_AUC, alphas=[-99, 99]),
        same.shape.all_heads()[:12],
    )
    scores, limits = response.spoof_scores(heads, stability=True), response.spoof_scores(heads, "gradient")
    assert any(one.spoof * limit.spoof < 0 for one, limit in zip(scores, limits, strict=True))
    assert {one.stability for one in scores} == {1}


def test_a_downstream_head_that_does_not_vary_is_left_out_and_counted(case):
    flat = case.vectors.downstream_of(HEAD, MIN_AUC)[0]
    mu = case.vectors.mu.clone()
    mu[flat] = 0
    found = isv.RepresentationResponse(case.model, replace(case.vectors, mu=mu), case.questions, MIN_AUC).measure(HEAD)
    assert (found.n_left_out, flat in found.downstream, math.isfinite(found.spoof)) == (1, False, True)


def test_the_gradient_leaves_no_weight_gradient_and_runs_in_inference_mode(case):
    usual = case.response().spoof_scores(HEAD, "gradient", stability=True)[HEAD]
    with torch.inference_mode():
        found = case.response().spoof_scores(HEAD, "gradient", stability=True)[HEAD]
    assert (found.spoof, found.stability) == (usual.spoof, usual.stability)
    assert all(weight.grad is None and weight.requires_grad for weight in case.model.parameters())


def test_another_models_vectors_are_refused_unless_transferred(case, cases):
    other = case.load()
    with torch.no_grad():
        mlp_weight(other)[3, 5] += 0.5
    with pytest.raises(MismatchError, match="transfer"):
        case.response(other)
    assert case.response(other, transfer=True).measure(HEAD).spoof != case.response().measure(HEAD).spoof
    with pytest.raises(MismatchError, match="each 16 wide"):
        case.response(cases("llama").model, transfer=True)


def test_bad_input_is_named(case):
    with pytest.raises(DataError, match=r"best AUC is 0\.\d+"):
        isv.RepresentationResponse(case.model, case.vectors, case.questions, 1.0)
    with pytest.raises(DataError, match="at least 8"):
        isv.RepresentationResponse(case.model, case.vectors, case.questions[:7], MIN_AUC)
    for alphas in ([1], [1, 1], [0, math.inf], "ab", 3):
        with pytest.raises(InputError, match="alphas"):
            case.response(alphas=alphas)
    for heads, cause in (
        ((4, 0), "out of range"),
        ((-1, 0), "out of range"),
        (1.2, "not a head"),
        ([HEAD] * 2, "twice"),
        ([], "No heads"),
    ):
        with pytest.raises(InputError, match=cause):
            case.response().spoof_scores(heads)
    with pytest.raises(InputError, match="method"):
        case.response().spoof_scores(HEAD, "quick")
