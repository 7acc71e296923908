import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isv_lens.analyses.spoof.quadrature import gauss_points, rules_for
from isv_lens.analyses.spoof.refining import doubt
from isv_lens.analyses.spoof.subsample import Noise

GRID = np.arange(-10.0, 11)


def estimate(alphas, curve):
    """The slope, its error and the number of passes, with an interval too narrow to excuse any error."""
    kappa = {}
    for rule in rules_for(alphas, exact=False):
        kappa |= {alpha: np.atleast_1d(curve(alpha)) for alpha in rule.weights}
        slope = sum(weight * kappa[alpha].mean() for alpha, weight in rule.weights.items())
        if doubt(slope, 0, rule.error(kappa), Noise(), "fast") <= 1:
            break
    return slope, rule.error(kappa), len(kappa)


def test_the_points_for_the_papers_alphas():
    points, shares = gauss_points(GRID[11:])
    assert [*points, *shares] == pytest.approx([5.595, 9.447, 0.405, 0.595], abs=5e-4)


@given(st.integers(0, 999), st.integers(5, 30), st.floats(0.1, 3))
def test_two_pairs_are_exact_up_to_degree_8(seed, n, step):
    alphas, coefficients = np.arange(-n, n + 1) * step, np.random.default_rng(seed).normal(size=9)
    curve = lambda alpha: np.polyval(coefficients, alpha / alphas[-1])  # noqa: E731
    weights = rules_for(alphas, exact=False)[0].weights
    assert len(weights) == 4
    assert sum(w * curve(a) for a, w in weights.items()) == pytest.approx(np.polyfit(alphas, curve(alphas), 1)[0])


@given(st.floats(0.02, 2), st.floats(-5, 5), st.floats(-0.3, 0.3))
def test_a_saturating_curve_gets_its_sign_and_size(steepness, shift, drift):
    def curve(alpha):
        return np.tanh(steepness * (alpha - shift)) - np.tanh(-steepness * shift) + drift * alpha

    exact = np.polyfit(GRID, curve(GRID), 1)[0]
    assert estimate(GRID, curve)[0] == pytest.approx(exact, rel=0.1)


def test_only_doubt_costs_more_passes():
    assert estimate(GRID, lambda a: 2 * a + a * a) == pytest.approx((2, 0, 4), abs=1e-9)
    nearly_flat = estimate(GRID, lambda a: a**3 - 65.7 * a)
    assert nearly_flat == pytest.approx((0.1, 0, 8), abs=1e-9)
    jumpy = estimate(GRID, lambda a: np.sign(a) * (abs(a) < 6.5) - 0.05 * a)
    assert jumpy == pytest.approx((2 * 21 / 770 - 0.05, 0, 24))


@pytest.mark.parametrize(
    "alphas", [np.arange(-3.0, 11), np.arange(-4.0, 5), np.array([-200.0, -50, -4, -2, -1, 1, 2, 4, 50, 200])]
)
def test_asymmetric_small_and_log_spaced_sets_take_the_exact_route(alphas):
    (rule,) = rules_for(alphas, exact=False)
    assert sorted(rule.weights) == [alpha for alpha in alphas if alpha]
