import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logit

import isv_lens as isv
from isv_lens.analyses.spoof.sweep import Sweep
from isv_lens.core import stats
from isv_lens.core.errors import DataError, InputError, MismatchError
from isv_lens.data import examples
from isv_lens.engine import Pass
from tests.benchmarks import coverage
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


def products(case, alpha, downstream, head=HEAD):
    z = case.plain.last([(q,) for q in case.questions], case.offsets([head], alpha))
    return (z * case.vectors.mu).sum(-1)[:, *zip(*downstream, strict=True)].numpy()


def jackknife(estimate, left_out, s):
    """`scaled_interval` has tests of its own. This gives it plainly computed parts."""
    scales = [(s.std(0, ddof=1) / np.delete(s, q, 0).std(0, ddof=1)).mean() for q in range(len(s))]
    return np.ravel(stats.scaled_interval(np.array([estimate]), np.c_[left_out], np.c_[scales]))


def test_interval_agreement_and_bounds_equal_a_plain_computation(case):
    found = case.response(alphas=[-3, 3]).measure(HEAD)
    low, s, high = (products(case, alpha, found.downstream) for alpha in (-3, 0, 3))
    slope = (high - low) / 6
    left_out = [(np.delete(slope, q, 0).mean(0) / np.delete(s, q, 0).std(0, ddof=1)).mean() for q in range(8)]
    assert (found.ci_low, found.ci_high) == pytest.approx(jackknife(found.spoof, left_out, s), rel=1e-3)
    assert found.agreement == np.mean(np.sign(slope.mean(0)) == np.sign(found.spoof))

    first = found.downstream[0]
    assert found.gamma(first) == pytest.approx(slope[:, 0].mean() / s[:, 0].std(ddof=1), rel=1e-3)
    assert found.kappa(first, 3) == pytest.approx((high - s)[:, 0].mean() / s[:, 0].std(ddof=1), rel=1e-3)
    bounds = found.plug_in_bounds(first, 3)
    expected = np.abs(high - s)[:, 0].max(), np.abs(s[:, 0] - s[:, 0].mean()).max(), s[:, 0].var()
    assert (bounds.b_x, bounds.b_s, bounds.v0) == pytest.approx(expected, rel=1e-3)
    assert bounds.guarantee(8).plug_in


def test_near_zero_and_its_interval_equal_finite_differences(case):
    found = case.response().spoof_scores(HEAD)[HEAD]
    low, s, high = (products(case, alpha, found.downstream) for alpha in (-0.02, 0, 0.02))
    slope, deviation = (high - low) / 0.04, s.std(0, ddof=1)
    assert found.near_zero == pytest.approx((slope / deviation).mean(), abs=2e-5)
    left_out, order = [], np.argsort([row.stem for row in case.concept.validation])
    for q, partner in zip(order, np.roll(order, 4), strict=True):
        change = slope[partner] * (1 / np.delete(s, q, 0).std(0, ddof=1) - 1 / deviation)
        left_out.append((np.delete(slope, q, 0).mean(0) / deviation + change).mean())
    assert (found.near_zero_low, found.near_zero_high) == pytest.approx(
        jackknife(found.near_zero, left_out, s[order]), abs=1e-4
    )


@pytest.mark.parametrize("batch_tokens", [None, 50])
def test_behaviour_equals_finite_differences_of_the_margin(case, batch_tokens):
    rows = list(case.concept.validation)
    rows[0] = isv.Row(rows[0].prompt, (*rows[0].positive, "Yes, surely."), rows[0].negative)
    rows += [isv.Row(rows[1].prompt, "Fine.", "Awful."), isv.Row(rows[2].prompt.upper(), "Good.", "Bad.")]
    given = iter([*rows, "A bare question?", isv.Row("And one side only?", "Yes.")])
    response = isv.RepresentationResponse(case.model, case.vectors, given, MIN_AUC, batch_tokens=batch_tokens)
    for found in response.spoof_scores([HEAD, (3, 1)], "gradient"):
        low, high = (
            logit([case.plain.likelihood(row, case.offsets([found.head], a)) for row in rows]) for a in (-0.02, 0.02)
        )
        expected = stats.mean_interval((high - low) / 0.04, [row.stem for row in rows])
        assert (found.behaviour, found.behaviour_low, found.behaviour_high) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("site", ["mlp", "resid"])
def test_behaviour_at_other_sites_is_of_the_letters_in_the_choice_setting(case, site):
    vectors, rows = isv.fit_vectors(case.model, case.concept, "choice", site=site), case.concept.validation
    (found,) = isv.RepresentationResponse(case.model, vectors, rows, 0).spoof_scores(f"{site}.2", "gradient")

    def margin(alpha):
        total = 0
        for example in examples(rows, "choice"):
            ids, start = case.plain.ids(example.prompt, example.answer), len(case.plain.ids(example.prompt))
            logits = case.plain.wide(ids, site, {2: lambda x: x + alpha * vectors.mu[2, 0]})[2].double()
            log_prob = logits.log_softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]].mean().item()
            total += log_prob if example.positive else -log_prob
        return total / len(rows)

    assert found.behaviour == pytest.approx((margin(0.05) - margin(-0.05)) / 0.1, rel=1e-2)


def test_scores_of_format_1_open_with_the_new_columns_empty():
    frame = isv.SpoofScores.load(Path(__file__).parents[1] / "results/format-1/spoof").to_frame()
    assert (frame.columns[12], frame.columns[13], frame.columns[-1]) == ("n_passes", "near_zero", "n_steered")
    assert frame.iloc[:, 13:].isna().all(axis=None)


def test_extras_are_kept_by_their_answers_and_can_be_skipped(case, monkeypatch, tmp_path):
    def scores(rows, **options):
        response = isv.RepresentationResponse(case.model, case.vectors, rows, MIN_AUC, memo=memo)
        return response.spoof_scores(HEAD, **options)

    memo, rows = {}, case.concept.validation
    usual, swapped = scores(rows), scores([isv.Row(row.prompt, row.negative, row.positive) for row in rows])
    assert swapped[HEAD].behaviour == pytest.approx(-usual[HEAD].behaviour)
    bare = scores(case.questions)
    assert math.isnan(bare[HEAD].behaviour)
    assert bare[HEAD].near_zero == pytest.approx(usual[HEAD].near_zero, abs=1e-6)

    monkeypatch.setattr(Pass, "run", lambda *_, **__: pytest.fail("measured again"))
    frame = scores(rows).to_frame()
    assert frame.equals(usual.to_frame())
    assert frame.equals(isv.SpoofScores.load(usual.save(tmp_path / "scores")).to_frame())
    assert (frame.n_steered[0], frame.notna().drop(columns="stability").all(axis=None)) == (8, True)
    plain = scores(rows, extras=False)[HEAD]
    assert (plain.spoof, math.isnan(plain.near_zero), math.isnan(plain.behaviour)) == (usual[HEAD].spoof, True, True)


@pytest.mark.parametrize(("regime", "n"), [("3 heads", 8), ("Gammas of both signs", 16), ("3 questions a stem", 32)])
def test_intervals_cover_a_known_score(regime, n):
    covered = coverage.coverage(*coverage.synthetic(**coverage.REGIMES[regime], stems=3000), n, draws=400)
    assert covered == pytest.approx(dict.fromkeys(covered, 95.5), abs=3.5)  # 93 to 98, and the error of 400 draws


def test_an_interval_that_spans_zero_is_uncertain(case):
    found = case.response().measure(HEAD)
    assert replace(found, ci_low=-1, ci_high=0.1).verdict == "uncertain"
    negative = replace(found, ci_low=-2, ci_high=-1, near_zero_high=1)
    assert [replace(negative, near_zero_low=low).verdict for low in (-0.1, 0.1)] == ["inverted", "reverses"]


@pytest.mark.parametrize("method", ["exact", "fast", "gradient"])
def test_batch_size_and_question_order_change_nothing(case, method):
    heads = [(2, 0), (0, 3), HEAD]
    usual = case.response().spoof_scores(heads, method, stability=True).to_frame()
    other = isv.RepresentationResponse(case.model, case.vectors, case.questions[::-1], MIN_AUC, batch_tokens=50)
    found = other.spoof_scores(heads[::-1], method, stability=True).to_frame()
    columns = ["layer", "head", "spoof", "ci_low", "ci_high", "stability", "near_zero", "near_zero_low"]
    np.testing.assert_allclose(found[columns], usual[columns], rtol=1e-3, atol=1e-6)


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


@pytest.mark.parametrize("alphas", [[-99, 99], [40, 99]])
def test_refits_are_steered_where_the_gradient_is_unlike_the_score(case, monkeypatch, alphas):
    monkeypatch.setattr(Sweep.refit_scores_by_steering, "__defaults__", (8,))  # all the questions
    few = replace(case.vectors, refit_mu=case.vectors.refit_mu[:6], refit_auc=case.vectors.refit_auc[:6])
    response = isv.RepresentationResponse(case.model, few, case.questions, MIN_AUC, alphas=alphas)
    scores = response.spoof_scores(few.shape.all_heads()[4:12], stability=True)
    result = min((r for r in scores if r.spoof * r.near_zero < 0), key=lambda r: r.stability)
    signs = []
    for mu, auc in zip(few.refit_mu, few.refit_auc, strict=True):
        downstream = [tuple(pair) for pair in (auc >= MIN_AUC).nonzero().tolist() if pair[0] > result.head.layer]
        signs.append(np.sign(case.plain.spoof(mu, case.questions, tuple(result.head), downstream, alphas)))
    assert result.stability == np.mean(np.array(signs) == np.sign(result.spoof)) < 1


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
