import math

import pytest

from moe.study.statistics import differences, estimate


def test_an_interval_from_the_t_table():
    assert estimate({0: 1.0, 1: 2.0, 2: 3.0}) == pytest.approx((2, 4.303 / math.sqrt(3), 3), rel=1e-3)
    assert estimate({0: 1.0}) == (1, math.inf, 1)
    assert not estimate({}).excludes_zero


def test_pairing_removes_what_a_seed_does_to_all():
    base, worse = {0: 1.0, 1: 2.0, 2: 3.0}, {2: 3.11, 0: 1.1, 1: 2.09, 7: 9.0}
    assert differences(worse, base) == pytest.approx({0: 0.1, 1: 0.09, 2: 0.11})
