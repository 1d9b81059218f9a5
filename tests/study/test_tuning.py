import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.study import tuning


def nearest(**optimum):
    return lambda point: sum(abs(point[key] - value) for key, value in optimum.items())


@pytest.mark.parametrize(
    ("values", "optimum", "grid", "best", "is_on_the_edge"),
    [
        ([1e-3, 2e-3, 4e-3], 2e-3, [1e-3, 2e-3, 4e-3], 2e-3, False),
        ([1e-3, 2e-3, 4e-3], 8e-3, [1e-3, 2e-3, 4e-3, 8e-3, 16e-3], 8e-3, False),
        ([1e-3, 3e-3, 1e-2], 0, [3.7e-5, 1.1e-4, 3.3e-4, 1e-3, 3e-3, 1e-2], 3.7e-5, True),
        ([8, 12], 99, [8, 12, 18, 27, 40], 40, True),
        ([1, 2], 0.5, [0.25, 0.5, 1, 2], 0.5, False),
        ([0, 0.1], 0.2, [0, 0.1, 0.2, 0.4], 0.2, False),
        ([0, 0.1], -1, [0, 0.1], 0, True),  # Negative values are refused.
        ([0.98, 0.99], 0.97, [0.9601, 0.97, 0.98, 0.99], 0.97, False),
    ],
)
def test_the_grid_widens_towards_the_best_value_within_its_limit(values, optimum, grid, best, is_on_the_edge):
    found = tuning.search({"x": values}, nearest(x=optimum), lambda point: point["x"] >= 0)
    assert found.grid["x"] == pytest.approx(grid, rel=2e-3)
    assert found.best["x"] == pytest.approx(best, rel=2e-3)
    assert found.edges == ["x"] * is_on_the_edge


def test_two_keys_widen_each_its_own_way():
    found = tuning.search({"x": [2, 4], "y": [2, 4]}, nearest(x=1, y=8), lambda _: True)
    assert (found.grid, found.best) == ({"x": [0.5, 1, 2, 4], "y": [2, 4, 8, 16]}, {"x": 1, "y": 8})


def test_nothing_is_chosen_while_a_run_is_missing():
    losses = {1: 3.0, 2: 2.0}
    assert tuning.search({"x": [1, 2]}, lambda point: losses.get(point["x"]), bool) == ({"x": [1, 2, 4]}, None)


def test_a_grid_that_diverges_widens_downwards_and_one_without_effect_stays():
    found = tuning.search({"x": [8, 16]}, lambda point: math.inf if point["x"] > 4 else abs(point["x"] - 4), bool)
    assert (found.best, found.edges) == ({"x": 4}, [])
    assert tuning.search({"x": [1, 2, 3]}, lambda _: 1.0, bool) == ({"x": [1, 2, 3]}, {"x": 2})


@given(st.sets(st.integers(-9, 99) | st.floats(-1e3, 1e3).map(lambda x: round(x, 6)), min_size=2), st.floats(-1e4, 1e4))
def test_any_grid_ends_rising_with_its_best_point(values, optimum):
    loss = nearest(x=optimum)
    grid, best = tuning.search({"x": sorted(values)}, loss, lambda _: True)
    assert grid["x"] == sorted({*grid["x"], *values})
    assert len(grid["x"]) <= len(values) + tuning.MAX_WIDENINGS
    assert loss(best) == min(map(loss, tuning.points(grid)))
