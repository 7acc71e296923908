import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import isv_lens as isv
from isv_lens.core.errors import InputError

sizes = st.floats(0.01, 10)


def test_the_worked_example():
    assert isv.required_samples(b_x=1, b_s=1, v0=0.25, epsilon=0.1, delta=0.05) == 6963696


def test_nothing_is_promised_below_1016_questions():
    below, at = (isv.guaranteed_epsilon(1, 1, 1, n) for n in (1015, 1016))
    assert (below.epsilon, below.least_n) == (None, 1016)
    assert at.epsilon == pytest.approx((2 + 10 * math.sqrt(2)) * math.sqrt(math.log(160) / 1016))


@given(sizes, sizes, st.floats(0.05, 1), sizes, st.floats(0.001, 0.999))
def test_eq_9_and_its_inverse(b_x, b_s, share, epsilon, delta):
    v0, log = share * b_s**2, math.log(8 / delta)
    scale = 2 * b_x / v0**0.5 + 10 * 2**0.5 * b_x * b_s**2 / v0**1.5
    n = isv.required_samples(b_x, b_s, v0, epsilon, delta)
    assert n == pytest.approx(max(4, 200 * b_s**4 * log / v0**2, scale**2 * log / epsilon**2), abs=1, rel=1e-12)
    assert isv.guaranteed_epsilon(b_x, b_s, v0, n, delta).epsilon <= epsilon * (1 + 1e-12)
    assert (isv.guaranteed_epsilon(b_x, b_s, v0, n - 1, delta).epsilon or math.inf) > epsilon * (1 - 1e-12)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"v0": 2}, "impossible"),
        ({"b_x": 0}, "b_x"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"delta": 1}, "delta"),
        ({"epsilon": 1e-300}, "1e308"),
    ],
)
def test_impossible_input_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        isv.required_samples(**{"b_x": 1, "b_s": 1, "v0": 0.25, "epsilon": 0.1, "delta": 0.05} | change)
