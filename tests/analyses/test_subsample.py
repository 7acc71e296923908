from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.analyses.spoof.cells import read_cells
from isv_lens.analyses.spoof.quadrature import rules_for
from isv_lens.analyses.spoof.refining import settle
from isv_lens.analyses.spoof.score import spoof_interval
from isv_lens.analyses.spoof.subsample import Shifts
from isv_lens.core import stats
from isv_lens.core.errors import InputError
from isv_lens.engine import BatchRunner
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.chat import Chat
from tests.support import tiny
from tests.support.case import MIN_AUC

QUESTIONS = [
    f"{first['question']} {second['question']}" for first, second in product(tiny.rows()[:8], tiny.rows()[8:13])
]


def response(case, questions=QUESTIONS, **options):
    return isv.RepresentationResponse(case.model, case.vectors, questions, MIN_AUC, **options)


def test_signs_equal_the_exact_ones_and_flip_the_same_heads(llama, tmp_path):
    heads = llama.vectors.top(6)
    exact, signs = (response(llama).spoof_scores(heads, method, extras=False) for method in ("exact", "sign"))
    defined = [head for head in heads if exact[head].downstream]
    assert min(signs[head].n_steered for head in defined) < len(QUESTIONS)
    for head in defined:
        assert np.sign(signs[head].spoof) == np.sign(exact[head].spoof)
        assert signs[head].ci_low < exact[head].spoof < signs[head].ci_high
    assert isv.iti_rrf(llama.vectors, signs, 6, 1).offsets.equal(isv.iti_rrf(llama.vectors, exact, 6, 1).offsets)

    stored = isv.SpoofScores.load(signs.save(tmp_path / "signs"))
    assert stored.to_frame().equals(signs.to_frame())
    for shown in (repr(stored), stored[defined[0]].summary, str(stored.tables()[0]), stored.plot().layout.title.text):
        assert "rough" in shown
    with pytest.raises(InputError, match="sign method"):
        stored[defined[0]].gamma(stored[defined[0]].downstream[0])


def test_fast_on_some_questions_agrees_with_exact_whatever_else_is_in_the_call(llama, tmp_path):
    heads, alphas = llama.vectors.shape.heads(["0.1", "1.0", "1.3", "2.2"]), np.arange(-10, 11) / 2
    exact, fast = (response(llama, alphas=alphas).spoof_scores(heads, method) for method in ("exact", "fast"))
    assert min(result.n_steered for result in fast) < len(QUESTIONS)
    for result, truth in zip(fast, exact, strict=True):
        assert result.spoof == pytest.approx(truth.spoof, rel=0.05, abs=(truth.ci_high - truth.ci_low) / 10)
        assert result.ci_low < truth.spoof < result.ci_high
        assert result.spoof == pytest.approx(result.curves.gamma.mean())
        assert result.to_frame().query("alpha != 0").n_questions.max() <= result.n_steered
        assert (truth.curves.n_questions == len(QUESTIONS)).all()

    least = min(fast, key=lambda result: result.n_steered)
    assert "estimated from" in isv.SpoofScores.load(fast.save(tmp_path / "fast")).site_details(least.head)["note"]
    other = response(llama, QUESTIONS[::-1], alphas=alphas, batch_tokens=200)
    (alone,) = other.spoof_scores(least.head, extras=False)
    assert (alone.spoof, alone.ci_low, alone.n_steered) == pytest.approx(
        (least.spoof, least.ci_low, least.n_steered), rel=1e-3
    )
    (shown,) = other.spoof_scores(least.head, "gradient")
    assert (shown.ci_low, shown.spoof) == pytest.approx((least.near_zero_low, least.near_zero), rel=1e-3)


def test_near_zero_and_behaviour_in_blocks_are_means_over_all_the_questions(llama):
    rows = [isv.Row(question, "Yes, surely.", "No.") for question in QUESTIONS]
    (whole,) = response(llama, rows).spoof_scores((1, 0), "gradient")
    halves = [response(llama, part).spoof_scores((1, 0), "gradient")[1, 0] for part in (rows[::2], rows[1::2])]
    assert whole.behaviour == pytest.approx(np.mean([half.behaviour for half in halves]), rel=1e-3)
    (steered,) = response(llama, alphas=[-0.05, 0.05]).spoof_scores((1, 0), "exact", extras=False)
    assert whole.near_zero == pytest.approx(steered.spoof, rel=1e-2)
    assert whole.ci_high - whole.ci_low == pytest.approx(steered.ci_high - steered.ci_low, rel=0.4)


@pytest.mark.parametrize(("site", "layer"), [("head", 0), ("head", 2), ("mlp", 1), ("resid", 1)])
def test_alphas_that_share_a_batch_give_what_each_gives_alone(case, site, layer):
    vectors, lm = isv.fit_vectors(case.model, case.concept, site=site), ModelAdapter.of(case.model)
    runner, head = BatchRunner(lm, list(map(Chat(lm).encode, case.questions)), 100), vectors.shape.all_heads()[0]
    head, readout = head._replace(layer=layer), vectors.readers.readout(case.vectors.shape.all_heads()[-4:])
    cells = {-3.0: np.array([5, 0, 2]), 3.0: np.array([5, 0, 2]), 7.5: np.array([1, 5]), 1.0: np.arange(8)}
    portions = list(read_cells(runner, vectors, head, readout, cells))
    assert {alpha: members.tolist() for alpha, members, _ in portions} == {a: m.tolist() for a, m in cells.items()}
    for alpha, members, values in portions:
        expected = runner.read(readout, [[vectors.intervention(head, alpha)]])[0, members]
        np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-4)


def settled(seed, curve, explained, spread, method="fast", alphas=range(-10, 11), n=200):
    """A made-up head with one reader: its estimate, its exact score and tolerance, and the share of work done."""
    rng, alphas = np.random.default_rng(seed), np.array(alphas, dtype=float)
    gradients, unexplained, s = rng.normal(size=n), rng.standard_t(5, n), rng.normal(size=(n, 1))
    sizes, groups = 1 + spread * (explained * gradients + (1 - explained) * unexplained), np.arange(n)
    deviation, done = s.std(0, ddof=1), []

    def measure(cells):
        for alpha, members in cells.items():
            done.extend((alpha, member) for member in members)
            yield alpha, members, curve(alpha) * sizes[members, None]

    def interval(slopes):
        without = stats.deviations_without(s, groups)
        return slopes.mean() / deviation[0], *spoof_interval(slopes, deviation, without, groups)

    rules = rules_for(alphas, exact=False)
    result = settle(Shifts(rules, deviation, gradients), rules, groups, method, measure, interval)
    assert len(set(done)) == len(done)
    exact, low, high = interval(np.polyfit(alphas, curve(alphas), 1)[0] * sizes[:, None])
    return result, exact, max(0.05 * abs(exact), (high - low) / 10), len(done) / (n * np.count_nonzero(alphas))


@pytest.mark.parametrize(
    ("curve", "explained", "spread", "alphas", "most_work"),
    [
        (lambda alpha: alpha + alpha**2, 0.95, 1, range(-10, 11), 0.02),
        (lambda alpha: alpha + alpha**2, 0, 0.2, range(-10, 11), 0.1),
        (lambda alpha: np.sign(alpha) * (abs(alpha) < 6.5), 0, 0.2, range(-10, 11), 0.25),
        (np.tanh, 0.5, 0.3, range(-2, 9), 0.15),
    ],
)
def test_fast_keeps_its_promise_on_made_up_heads(curve, explained, spread, alphas, most_work):
    runs = [settled(seed, curve, explained, spread, alphas=alphas) for seed in range(60)]
    assert np.mean([abs(result.spoof - exact) <= tolerance for result, exact, tolerance, _ in runs]) >= 0.95
    assert all(result.low < exact < result.high for result, exact, _, _ in runs)
    assert np.mean([work for *_, work in runs]) < most_work


@given(st.integers(0, 999), st.sampled_from(["fast", "sign"]))
def test_a_head_that_is_all_noise_is_steered_until_its_sign_is_right(seed, method):
    result, exact, _, _ = settled(seed, lambda alpha: alpha, 0, 50, method, n=40)
    assert np.sign(result.spoof) == np.sign(exact)
    assert result.low < exact < result.high


def test_the_sampling_error_of_one_sided_alphas_is_not_understated():
    rules, rng, errors, stated = rules_for(np.array([5.0, 10.0]), exact=True), np.random.default_rng(0), [], []
    for slopes in rng.normal(1, 1, (300, 16)):
        shifts = Shifts(rules, np.ones(1), np.zeros(16))
        for alpha, members in ((5.0, np.arange(6)), (10.0, np.arange(5, 16))):
            shifts.add(alpha, members, alpha * slopes[members, None])
        estimate = shifts.estimate(0)
        errors.append(estimate.slopes.mean() - slopes.mean())
        stated.append(estimate.noise.error)
    assert np.sqrt(np.mean(np.square(stated))) == pytest.approx(np.std(errors), rel=0.1)
