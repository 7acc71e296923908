import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isv_lens.analyses.diff.compute import matched_layers
from isv_lens.analyses.diff.similarity import similarities
from tests.support.similarity import measures

seeds, widths = st.integers(0, 999), st.integers(1, 24)


def related(seed, width, other_width, n=200):
    """Off centre, with variances that fall over four decades, so that SVCCA drops some directions."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, width))
    y = x @ random.normal(size=(width, other_width)) + 2 * random.normal(size=(n, other_width))
    return [torch.from_numpy(side * np.logspace(0, -2, side.shape[1]) + 5) for side in (x, y)]


def rotated(x):
    return 3 * x @ torch.from_numpy(np.linalg.qr(np.random.default_rng(0).normal(size=(x.shape[1],) * 2))[0]) - 1


@given(seeds, widths, widths)
def test_each_measure_equals_its_definition(seed, width, other_width):
    x, y = related(seed, width, other_width)
    assert similarities(x, y)[0] == pytest.approx(measures(x, y), abs=1e-6)


def test_sums_over_slices_of_fp32_samples_lose_nothing(monkeypatch):
    monkeypatch.setattr("isv_lens.analyses.diff.similarity._ROWS", 64)
    x, y = (side.float() + 1000 for side in related(0, 12, 20))
    assert similarities(x, y)[0] == pytest.approx(measures(x, y), abs=1e-6)


@given(seeds, widths)
def test_a_representation_equals_itself_rotated_scaled_and_shifted(seed, width):
    x, _ = related(seed, width, 1)
    for first, second in ((x, x), (x, rotated(x)), (rotated(x), x)):
        assert similarities(first, second)[0] == pytest.approx((1, 1, 1), abs=1e-6)


@given(seeds, widths)
def test_rotation_changes_nothing_but_the_weights_of_pwcca(seed, width):
    x, y = related(seed, width, width)
    found = similarities(x, y)[0]
    assert similarities(x, rotated(y))[0] == pytest.approx(found, abs=1e-6)
    assert similarities(rotated(x), y)[0][:2] == pytest.approx(found[:2], abs=1e-6)


def test_a_direction_that_holds_only_rounding_does_not_count():
    x, y = related(0, 8, 8)
    centred = (x - x.mean(1, keepdim=True)).float()  # as TransformerLens centres what is written to the residual
    assert similarities(centred, rotated(centred.double()).float())[0] == pytest.approx((1, 1, 1), abs=1e-6)
    assert np.isnan(similarities(torch.ones_like(x), y)).all()


def test_chance_is_what_unrelated_samples_give():
    x = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    unrelated = torch.randn(300, 100, generator=torch.Generator().manual_seed(1))
    assert similarities(x, x)[1] == pytest.approx(measures(x, unrelated), abs=0.02)


def test_layers_are_matched_by_relative_depth():
    assert matched_layers(5, 5) == [0, 1, 2, 3, 4]
    assert matched_layers(6, 12) == [1, 3, 5, 7, 9, 11]
    assert matched_layers(12, 6) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert matched_layers(5, 1) == [0] * 5
