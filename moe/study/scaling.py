"""What a ladder shows: each setting's compute multiplier, and how its gap to the baseline goes with size."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from moe.runs.folder import Row
from moe.study import laws
from moe.study.ladder import Ladder
from moe.study.laws import Law, Rungs
from moe.study.ranking import FEWEST_SEEDS, flaw
from moe.study.statistics import Estimate, estimate, jackknife

FEWEST_SIZES = 3
COSTS = {"flops": "FLOPs", "seconds": "seconds"}


def interval(log_multiplier: Estimate) -> tuple[float, float, float]:
    """The multiplier, with its lower and upper end."""
    mean, margin, _ = log_multiplier
    with np.errstate(over="ignore"):
        value, low, high = np.exp([mean, mean - margin, mean + margin]).tolist()
    return value, low, high


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Of a setting with the baseline, at the seeds that both have at every one of their sizes."""

    baseline: Rungs
    own: Rungs

    @property
    def seeds(self) -> int:
        return self.own.losses.shape[1]

    @property
    def sizes(self) -> int:
        return int(self.own.has_run.sum())

    def _over_seeds(self, pick: Callable[[laws.Curve], float]) -> Estimate:
        def statistic(seeds: list[int]) -> float:
            return float(pick(laws.log_multipliers(self.baseline.at(seeds=seeds), self.own.at(seeds=seeds))))

        return jackknife(statistic, self.seeds)

    @functools.cached_property
    def log_multiplier(self) -> Estimate:
        """The mean over sizes."""
        return self._over_seeds(np.mean)

    @functools.cached_property
    def log_multipliers(self) -> list[Estimate]:
        """At each of the setting's sizes."""
        return [self._over_seeds(lambda values, size=size: values[size]) for size in range(self.sizes)]  # type: ignore[misc]

    @property
    def gaps(self) -> list[Estimate]:
        return [estimate(dict(enumerate(gaps))) for gaps in (self.own.losses - self.baseline.losses)[self.own.has_run]]

    @property
    def gap_slope(self) -> Estimate | None:
        return estimate(dict(enumerate(laws.gap_slopes(self.baseline, self.own)))) if self.sizes > 1 else None

    @property
    def trend(self) -> str | None:
        """Of the gap's magnitude, whether it is a lead or a deficit."""
        if self.gap_slope is None:
            return None
        first, *_, last = self.gaps
        if not self.gap_slope.excludes_zero or not (first.excludes_zero or last.excludes_zero):
            return "undecided"
        if first.excludes_zero and last.excludes_zero and first.mean * last.mean < 0:
            return "changes sign"
        return "grows" if abs(last.mean) > abs(first.mean) else "shrinks"

    @property
    def predicted_loss(self) -> float | None:
        """At the largest size, by a fit without it."""
        if not self.own.has_run[-1] or self.sizes < 2:
            return None
        loss = laws.predicted_loss(self.baseline, self.own)
        return loss if math.isfinite(loss) else None


class Scaling:
    """A ladder under one measure of loss.

    Attributes:
      sizes: Those at which the baseline has enough seeds, by rising cost.
    """

    def __init__(self, ladder: Ladder, column: str) -> None:
        self.ladder = ladder
        self.column = column
        self.unit = COSTS[ladder.cost]
        sizes = [size for size in ladder.studies if len(self._seeds(ladder.baseline, size)) >= FEWEST_SEEDS]
        self.sizes = sorted(sizes, key=lambda size: self.cost(ladder.baseline, size))

    def _seeds(self, setting: str, size: str | None) -> set[int]:
        study = self.ladder.studies[size]
        return study.values(setting, self.column).keys() & study.values(setting, self.ladder.cost).keys()

    def cost(self, setting: str, size: str | None) -> float:
        return estimate(self.ladder.studies[size].values(setting, self.ladder.cost)).mean

    def _rungs(self, setting: str, sizes: list[str | None], seeds: list[int]) -> Rungs:
        def table(column: str) -> np.ndarray:
            found = {size: self.ladder.studies[size].values(setting, column) for size in sizes}
            return np.array([[found[size][s] if size in found else np.nan for s in seeds] for size in self.sizes])

        return Rungs(table(self.ladder.cost), table(self.column))

    def _paired(self, setting: str) -> Comparison | None:
        baseline = self.ladder.baseline
        sizes = [size for size in self.sizes if len(self._seeds(setting, size)) >= FEWEST_SEEDS]
        needed = [
            *(self._seeds(baseline, size) for size in self.sizes),
            *(self._seeds(setting, size) for size in sizes),
        ]
        if not sizes or len(seeds := sorted(set.intersection(*needed))) < FEWEST_SEEDS:
            return None
        return Comparison(self._rungs(baseline, self.sizes, seeds), self._rungs(setting, sizes, seeds))

    def _flaw(self, setting: str) -> str | None:
        return flaw(list(self.ladder.studies.values()), setting, self.column)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why nothing is fitted, if so."""
        runs, paired = self.ladder.finished(), self._paired(self.ladder.baseline)
        if reason := self._flaw(self.ladder.baseline):
            return f"the baseline {reason}"
        if len(self.sizes) < FEWEST_SIZES or paired is None:
            return (
                f"a law needs the baseline at {FEWEST_SIZES} sizes or more, with the same {FEWEST_SEEDS} seeds or more"
            )
        if len({run.held_out_sha256 for run in runs}) > 1:
            return "the runs are held out on different data"
        if self.ladder.cost == "seconds" and len({run.row["hardware"] for run in runs}) > 1:
            return "the runs were timed on different hardware"
        if not (np.diff(np.log(paired.baseline.cost)) > 0.01).all():
            return f"two sizes cost the baseline about the same {self.unit}"
        if not (np.diff(paired.baseline.loss) < 0).all():
            return f"the baseline's loss does not fall at each step up in {self.unit}"
        return None

    @functools.cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """Of the settings that can be judged, the baseline among them."""
        fair = [] if self.obstacle else [name for name in self.ladder.settings if not self._flaw(name)]
        return {name: paired for name in fair if (paired := self._paired(name))}

    @property
    def law(self) -> Law:
        return self.comparisons[self.ladder.baseline].baseline.law()

    def why_not(self, setting: str) -> str | None:
        """Why it has no multiplier, if so."""
        if self.obstacle:
            return self.obstacle
        if setting not in self.comparisons:
            return f"it {self._flaw(setting) or f'has fewer than {FEWEST_SEEDS} seeds beside the baseline'}"
        if not math.isfinite(self.comparisons[setting].log_multiplier.mean):
            return "by its law, the baseline never gets down to this loss"
        return None

    def reading(self, setting: str) -> str:
        """Judges a setting that has a multiplier. The words are of cost, since equivalent losses may differ in that."""
        value = self.comparisons[setting].log_multiplier
        if not value.excludes_zero:
            return "undecided"
        return f"needs {'fewer' if value.mean > 0 else 'more'} {self.unit}"

    def row(self, setting: str) -> Row:
        """What `scaling.csv` holds. A figure that does not apply is None."""
        found, reason = self.comparisons.get(setting), self.why_not(setting)
        is_known = found is not None and reason is None
        whole, largest = (found.log_multiplier, found.log_multipliers[-1]) if found and is_known else (None, None)
        row: Row = {}
        for name, value in {"compute_multiplier": whole, "multiplier_at_largest": largest}.items():
            ends = interval(value) if value else [None] * 3
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
        slope = found.gap_slope if found and setting != self.ladder.baseline else None
        predicted = found.predicted_loss if found else None
        return row | {
            "gap_trend": found.trend if found and slope else None,
            "gap_per_decade": slope.mean if slope else None,
            "gap_per_decade_margin": slope.margin if slope else None,
            "predicted_loss": predicted,
            "measured_loss": float(found.own.loss[-1]) if found and predicted else None,
            "sizes": found.sizes if found else None,
            "seeds": found.seeds if found else None,
            "note": reason,
        }
