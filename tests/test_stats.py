import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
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
def test_resampling_draws_whole_groups_and_equals_repeating_the_rows(seed):
    groups, values = list("abcabdefgh"), np.random.default_rng(seed).normal(1e4, 1, (10, 2))
    counts = stats.resample_counts(groups, 5, seed)
    assert (counts[:, :2] == counts[:, 3:5]).all()
    assert (stats.resample_counts(groups[::-1], 5, seed) == counts[:, ::-1]).all()
    samples = [np.repeat(values, row.astype(int), axis=0) for row in counts]
    np.testing.assert_allclose(stats.resampled_mean(values, counts), [sample.mean(0) for sample in samples])
    np.testing.assert_allclose(stats.resampled_deviation(values, counts), [sample.std(0, ddof=1) for sample in samples])
