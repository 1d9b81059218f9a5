"""Made-up losses from a known law."""

import math

import numpy as np
import pytest

from moe.study.scaling import Comparison, Rungs, fit_law, interval
from moe.study.statistics import estimate, jackknife
from tests.helpers import exhaustive_if, slow_if

COSTS = np.array([1e11, 6e11, 3.6e12, 2e13])


def law(cost, floor=1.0):
    return floor + (2 - floor) * (cost / 1e11) ** -0.2


def rungs(multiplier=1.0, noise=(0, 0), spent=1.0, costs=COSTS, floor=1.0):
    losses = law(costs * spent * multiplier, floor)[:, None] + np.asarray(noise)
    return Rungs(np.broadcast_to(spent * costs[:, None], losses.shape), losses)


@pytest.mark.parametrize(("sizes", "floor"), [(4, 1.0), (3, 1.5), (3, 0), (2, 0)])
def test_the_law_is_found(sizes, floor):
    found = fit_law(COSTS[:sizes], law(COSTS[:sizes], floor))
    assert (found.floor, found.exponent) == pytest.approx((floor, 0.2), abs=1e-4)
    assert found.log_cost(law(np.array([1e15]), floor)) == pytest.approx(math.log(1e15), abs=1e-2)


@pytest.mark.parametrize(("multiplier", "spent"), [(1, 1), (1.5, 1), (0.6, 1), (1.25, 0.8), (1, 3)])
def test_the_multiplier_counts_what_was_spent(multiplier, spent):
    found = Comparison(rungs(), rungs(multiplier, spent=spent))
    assert interval(found.log_multiplier) == pytest.approx([multiplier] * 3, rel=1e-4)
    assert found.predicted_loss == pytest.approx(law(COSTS[-1] * spent * multiplier), abs=1e-5)


def test_the_prediction_does_not_see_the_largest_size():
    surprise = np.array([[0, 0]] * 3 + [[-0.05, -0.05]])
    found = Comparison(rungs(noise=surprise), rungs(2, noise=2 * surprise))
    assert found.predicted_loss == pytest.approx(law(2 * COSTS[-1]), abs=1e-5)


@pytest.mark.parametrize(
    ("gaps", "trend"),
    [
        ([0.01, 0.02, 0.03, 0.04], "grows"),
        ([-0.01, -0.02, -0.03, -0.04], "grows"),
        ([-0.04, -0.03, -0.02, -0.01], "shrinks"),
        ([0.02, 0.01, -0.01, -0.03], "changes sign"),
        ([0.02, 0.02, 0.02, 0.02], "undecided"),
        ([np.nan, 0.02, np.nan, 0.01], "shrinks"),
        ([np.nan, 0.02, np.nan, np.nan], None),
    ],
)
def test_the_trend_is_that_of_the_gaps_magnitude(gaps, trend):
    noise = 1e-4 * np.outer([1, -1, 1, -1], [1, 0, -1])
    assert Comparison(rungs(noise=[0] * 3), rungs(noise=np.array(gaps)[:, None] + noise)).trend == trend


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.array([1.0, 4.0, 2.5, 2.0])
    assert jackknife(lambda seeds: values[seeds].mean(), 4) == pytest.approx(estimate(dict(enumerate(values))))


@pytest.mark.parametrize(
    ("sizes", "seeds", "floor", "multiplier", "of_a_seed"),
    [(3, 3, 1.0, 1.5, 0.01), slow_if(True, 3, 2, 0, 0.7, 0), exhaustive_if(True, 4, 5, 1.4, 1.0, 0.02)],
)
def test_the_intervals_cover_the_truth_as_often_as_they_claim(sizes, seeds, floor, multiplier, of_a_seed):
    """Small sizes are noisier. A seed moves all of its runs, and a seed at one size moves both settings."""
    random, costs, trials = np.random.default_rng(0), COSTS[:sizes], 400
    scale = 0.006 * (costs[:, None] / costs[0]) ** -0.2
    true_slope = np.polyfit(np.log10(costs), law(0.9 * costs * multiplier, floor) - law(costs, floor), 1)[0]
    covered = np.zeros(2)
    for _ in range(trials):
        shared, first, second = scale * random.normal(size=(3, sizes, seeds))
        shared += of_a_seed * random.normal(size=seeds)
        found = Comparison(
            rungs(1, shared + first, 1, costs, floor), rungs(multiplier, shared + second, 0.9, costs, floor)
        )
        truths = (found.log_multiplier, math.log(multiplier)), (found.gap_slope, true_slope)
        covered += [abs(value.mean - truth) <= value.margin for value, truth in truths]
    assert covered / trials == pytest.approx([0.95] * 2, abs=0.03)  # 2.75 standard errors.
