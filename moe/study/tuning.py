"""The search for the best point of a grid, which widens while that point lies on its edge."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

MAX_WIDENINGS = 3  # New values for each key.

Point = dict[str, int | float]  # A value for each tuned key.
Grid = dict[str, list[int | float]]  # Each key's values, rising.


class Search(NamedTuple):
    grid: Grid  # As far as it has been widened.
    best: Point | None  # None while runs are missing.

    @property
    def edges(self) -> list[str]:
        """The keys whose best value may lie outside the grid."""
        return [key for key, value in (self.best or {}).items() if value in (self.grid[key][0], self.grid[key][-1])]


def points(grid: Grid) -> list[Point]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def middle(grid: Grid) -> Point:
    return {key: values[len(values) // 2] for key, values in grid.items()}


def in_words(point: Point) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value:g}" for key, value in point.items())


def _beyond(values: list[int | float], best: float) -> int | float:
    """Returns the next value past the edge that `best` is on, at the ratio of the last two or their distance."""
    last, before = values[:2] if best == values[0] else values[:-3:-1]
    value = last * last / before if min(last, before) > 0 else 2 * last - before
    if value >= 1 and all(isinstance(own, int) for own in values):
        return round(value)
    # Two digits of the step, so that 0.9, 0.95 goes on as finely as 1e-3, 2e-3 does.
    return round(value, 1 - math.floor(math.log10(min(abs(value - last), abs(value) or math.inf))))


def _best(grid: Grid, losses: list[float]) -> Point:
    """Returns the point of lowest loss. Ties go to the most central, so that a key without effect widens no grid."""

    def distance(point: Point) -> float:
        return sum(abs(grid[key].index(value) - (len(grid[key]) - 1) / 2) for key, value in point.items())

    if min(losses) == math.inf:  # Divergence is mostly of a value too large.
        return points(grid)[0]
    return min(zip(losses, points(grid), strict=True), key=lambda pair: (pair[0], distance(pair[1])))[1]


def search(given: Grid, loss_at: Callable[[Point], float | None], is_allowed: Callable[[Point], bool]) -> Search:
    """Searches as far as the known losses allow. The same losses always lead the same way.

    Args:
      loss_at: Infinite if the run diverged, and None if it is still to do.
    """
    grid = given
    while True:
        losses = [loss for point in points(grid) if (loss := loss_at(point)) is not None]
        if len(losses) < len(points(grid)):
            return Search(grid, None)
        best = _best(grid, losses)
        found = Search(grid, best)
        for key in found.edges:
            value = _beyond(grid[key], best[key])
            has_room = value not in grid[key] and len(grid[key]) < len(given[key]) + MAX_WIDENINGS
            if has_room and all(map(is_allowed, points(grid | {key: [value]}))):
                grid = grid | {key: sorted([*grid[key], value])}
        if grid == found.grid:
            return found
