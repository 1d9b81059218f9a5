"""Loss as a law of cost, and from it what the baseline would have to spend for another setting's loss."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

_EXPONENTS = 1e-3, 3.0  # Published ones lie near 0.05 to 0.5.

Curve = Float[np.ndarray, " sizes"]


class Law(NamedTuple):
    """`loss = floor + excess * (cost / unit) ** -exponent`"""

    floor: float
    excess: float
    exponent: float
    unit: float

    def loss(self, cost: Curve) -> Curve:
        return self.floor + self.excess * (cost / self.unit) ** -self.exponent

    def log_cost(self, loss: Curve) -> Curve:
        """NaN for a loss that the law never reaches."""
        with np.errstate(all="ignore"):
            return math.log(self.unit) + np.log(self.excess / (loss - self.floor)) / self.exponent


def fit_law(costs: Curve, losses: Curve) -> Law:
    """By least squares, with no negative floor. Two sizes cannot tell a floor, and get none."""
    unit = float(costs.max())

    def linear_part(log_exponent: float) -> tuple[Float[np.ndarray, " 2"], float]:
        columns = np.full(len(costs), len(costs) > 2), (costs / unit) ** -math.exp(log_exponent)
        return optimize.nnls(np.stack(columns, axis=1), losses)

    best = optimize.minimize_scalar(
        lambda log_exponent: linear_part(log_exponent)[1] ** 2, bounds=np.log(_EXPONENTS), options={"xatol": 1e-8}
    )
    floor, excess = linear_part(best.x)[0]
    return Law(float(floor), float(excess), math.exp(best.x), unit)


class Rungs(NamedTuple):
    """A setting's runs, from the smallest size up. A size that it leaves out holds NaN."""

    costs: Float[np.ndarray, "sizes seeds"]
    losses: Float[np.ndarray, "sizes seeds"]

    def at(self, sizes: slice = slice(None), seeds: slice | list[int] = slice(None)) -> "Rungs":
        return Rungs(self.costs[sizes, seeds], self.losses[sizes, seeds])

    @property
    def has_run(self) -> Curve:
        return ~np.isnan(self.losses[:, 0])

    @property
    def cost(self) -> Curve:
        return self.costs.mean(1)

    @property
    def loss(self) -> Curve:
        return self.losses.mean(1)

    def law(self) -> Law:
        return fit_law(self.cost, self.loss)


def log_multipliers(baseline: Rungs, own: Rungs) -> Curve:
    """At each size that `own` has: what the baseline needs for its loss, over what it spent.

    The law only carries the baseline from its measured run to the setting's loss. So whatever a seed or a size does to
    both, and the law misses, cancels.
    """
    law = baseline.law()
    further = law.log_cost(own.loss) - law.log_cost(baseline.loss)
    return (further + np.log(baseline.cost / own.cost))[own.has_run]


def predicted_loss(baseline: Rungs, own: Rungs) -> float:
    """Of `own` at the largest size, from the law and the mean multiplier of the smaller sizes alone."""
    smaller = baseline.at(slice(-1))
    multiplier = np.exp(log_multipliers(smaller, own.at(slice(-1))).mean())
    return float(smaller.law().loss(own.cost * multiplier)[-1])


def gap_slopes(baseline: Rungs, own: Rungs) -> Float[np.ndarray, " seeds"]:
    """How much the gap in loss changes with ten times the baseline's cost."""
    return np.polyfit(np.log10(baseline.cost[own.has_run]), (own.losses - baseline.losses)[own.has_run], 1)[0]
