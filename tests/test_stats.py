import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import sem, skew, ttest_1samp
from scipy.stats import t as student
from sklearn.metrics import roc_auc_score

from isv_lens.core import stats

seeds = st.integers(0, 999)


@given(seeds)
def test_auc_equals_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores, positive = (
        rng.integers(0, 5, (20, 3)).astype(np.float32),
        rng.permutation(20) < rng.integers(1, 20),
    )
    assert stats.auc(scores, positive) == pytest.approx([roc_auc_score(positive, column) for column in scores.T])


@given(seeds)
def test_the_slope_has_an_intercept(seed):
    x, y = np.random.default_rng(seed).normal(3, 1, (2, 7))
    assert stats.slope_weights(x) @ y == pytest.approx(np.polyfit(x, y, 1)[0])


@given(seeds)
def test_resampling_draws_whole_groups_in_any_order(seed):
    groups = list("abcabdefgh")
    counts = stats.resample_counts(groups, 5, seed)
    assert (counts[:, :2] == counts[:, 3:5]).all()
    assert (stats.resample_counts(groups[::-1], 5, seed) == counts[:, ::-1]).all()


@given(seeds)
def test_leaving_a_group_out_equals_dropping_its_rows(seed):
    groups, values = np.array(list("cbacbhgfed")), np.random.default_rng(seed).normal(1e4, 1, (10, 2))
    samples = [values[groups != group] for group in "abcdefgh"]
    np.testing.assert_allclose(stats.means_without(values, groups), [sample.mean(0) for sample in samples])
    np.testing.assert_allclose(stats.deviations_without(values, groups), [sample.std(0, ddof=1) for sample in samples])


def test_a_symmetric_sample_gets_students_interval():
    values = np.array([-3, -1, -0.5, 0, 0, 0.5, 1, 3]) + 7
    expected = ttest_1samp(values, 0).confidence_interval()
    assert stats.mean_interval(values, range(8)) == pytest.approx((7, *expected))


def test_a_skewed_sample_is_lengthened_on_that_side_by_halls_transformation():
    values = np.random.default_rng(0).exponential(size=30)
    mean, low, high = stats.mean_interval(values, range(30))
    t, a = (mean - high) / sem(values), skew(values, bias=False) / 30**0.5
    assert t + a * t**2 / 3 + a**2 * t**3 / 27 + a / 6 == pytest.approx(student.ppf(0.025, 29))
    assert low == pytest.approx(ttest_1samp(values, 0).confidence_interval().low)
    assert stats.mean_interval(-values, range(30)) == pytest.approx((-mean, -high, -low))


@given(seeds)
def test_a_mean_skips_missing_values_in_each_column_and_counts_a_group_once(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((12, 3)) < 0.2, np.nan, rng.exponential(size=(12, 3)))
    columns = np.array(stats.mean_interval(np.tile(values, (2, 1)), [(i, "a") for i in range(12)] * 2)).T
    for result, column in zip(columns, values.T, strict=True):
        known = column[np.isfinite(column)]
        assert result == pytest.approx(stats.mean_interval(known, range(len(known))))
        assert result[1] < known.mean() < result[2]


def test_too_few_groups_give_no_interval_and_equal_values_a_point():
    np.testing.assert_equal(stats.mean_interval(np.array([1.0, 3.0]), "aa"), (2, np.nan, np.nan))
    np.testing.assert_equal(stats.mean_interval(np.full(3, np.nan), "abc"), (np.nan,) * 3)
    assert stats.mean_interval(np.zeros(3), "abc") == (0, 0, 0)
    assert stats.mean_interval(np.array([1.0, 3.0]), "ab") == pytest.approx((2, -10.706, 14.706), abs=1e-3)


@pytest.mark.parametrize("n", [8, 16, 32, 64])
def test_intervals_of_a_skewed_mean_and_of_a_ratio_cover_as_they_claim(n):
    rng = np.random.default_rng(n)
    gaps = rng.normal(3, 1, (n, 3000))
    effects = gaps * rng.normal(0.4, 0.2, gaps.shape)
    for truth, (_, low, high) in (
        (1, stats.mean_interval(rng.exponential(size=gaps.shape), range(n))),
        (0.4, stats.ratio_interval(effects, gaps, range(n))),
    ):
        assert 0.93 <= np.mean((low < truth) & (truth < high)) <= 0.98
    shared = stats.ratio_interval(effects[:, :2], gaps[:, 0], range(n))
    assert np.array(shared)[:, 1] == pytest.approx(stats.ratio_interval(effects[:, 1], gaps[:, 0], range(n)))


@given(seeds, st.floats(-2, 2))
def test_doubt_about_a_scale_never_changes_whether_an_interval_excludes_zero(seed, mean):
    rng = np.random.default_rng(seed)
    values, scales = rng.normal(mean, 1, (8, 1)), rng.lognormal(0, 0.3, (8, 1))
    left_out, plain = stats.means_without(values, range(8)), ttest_1samp(values[:, 0], 0).confidence_interval()
    assert np.ravel(stats.scaled_interval(values.mean(0), left_out, np.ones((8, 1)))) == pytest.approx(plain)
    ends = np.ravel(stats.scaled_interval(values.mean(0), left_out * scales, scales))
    assert (np.sign(ends) == np.sign(plain)).all()


@pytest.mark.parametrize("power", [1, -1])
def test_a_scale_that_moves_with_the_rest_adds_to_it_and_one_that_opposes_cancels(power):
    left_out = 5 + np.linspace(-1e-3, 1e-3, 9)[:, None]
    scales = (left_out / 5) ** power
    width, scaled = (
        np.diff(np.ravel(stats.scaled_interval(np.array([5.0]), left_out * factor, factor))).item()
        for factor in (np.ones_like(scales), scales)
    )
    assert scaled / width == pytest.approx(1 + power, abs=0.01)
