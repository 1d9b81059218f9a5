"""Confidence intervals over seeds. Values come as a mapping from seed to value."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95

BySeed = Mapping[int, float]
Reading = Literal["better", "equivalent", "worse", "undecided"]


class Estimate(NamedTuple):
    mean: float  # NaN without a seed.
    margin: float  # Half the width of the confidence interval. Infinite with fewer than two seeds.
    seeds: int

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.margin


def estimate(values: BySeed) -> Estimate:
    """Returns the mean with Student's interval."""
    sample, count = list(values.values()), len(values)
    if count < 2:
        return Estimate(sample[0] if sample else math.nan, math.inf, count)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)
    return Estimate(float(np.mean(sample)), float(quantile * np.std(sample, ddof=1) / math.sqrt(count)), count)


def jackknife(statistic: Callable[[list[int]], float], seeds: int) -> Estimate:
    """Estimates a smooth statistic of the seeds at some indices. For a mean, this gives Student's interval."""
    places = list(range(seeds))
    without = {left_out: statistic([place for place in places if place != left_out]) for left_out in places}
    is_bounded = all(map(math.isfinite, without.values()))
    return Estimate(statistic(places), (seeds - 1) * estimate(without).margin if is_bounded else math.inf, seeds)


def differences(values: BySeed, baseline: BySeed) -> BySeed:
    """Returns the differences at the seeds that both have, so that what a seed does to both cancels."""
    return {seed: value - baseline[seed] for seed, value in values.items() if seed in baseline}


def reading(gap: Estimate, margin: float) -> Reading:
    """Judges a difference in loss. It is equivalent to none only if its whole interval lies within `margin` of 0."""
    if abs(gap.mean) + gap.margin <= margin:
        return "equivalent"
    if gap.excludes_zero:
        return "worse" if gap.mean > 0 else "better"
    return "undecided"
