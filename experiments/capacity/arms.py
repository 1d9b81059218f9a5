"""The study's CSV file, read as arms: a setting that was trained, and a placement of its experts."""

import csv
import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from moe.study.scaling import Comparison, Rungs
from moe.study.statistics import BySeed, Estimate, differences, estimate

RESULTS = Path(__file__).parent / "results"
SIZES = "small", "medium", "large"
DROPLESS, AS_TRAINED = "val_bits_per_byte_at_dropless", "val_bits_per_byte_at_training_capacity"


class Arm(NamedTuple):
    setting: str
    placement: str = "in order"

    def with_guest(self) -> "Arm":
        return self._replace(placement="one_guest")

    def __str__(self) -> str:
        return self.setting if self == Arm(self.setting) else f"{self.setting}, {self.placement.replace('_', ' ')}"


BASELINE = Arm("balance loss")
GUEST = BASELINE.with_guest()
LADDER = [
    *(BASELINE, Arm("balance loss", "repacked"), GUEST, Arm("loss-free"), Arm("loss-free").with_guest()),
    *(Arm("pooled paced 1.0"), Arm("null experts"), Arm("pooled paced 0.75"), Arm("top-3").with_guest()),
]


@dataclasses.dataclass(frozen=True)
class Results:
    rows: list[dict[str, str]]

    @classmethod
    def read(cls, path: Path = RESULTS / "sweep.csv") -> "Results":
        return cls(list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())))

    def values(self, arm: Arm, size: str, column: str) -> BySeed:
        own = (row for row in self.rows if (row["setting"], row["placement"], row["size"]) == (*arm, size))
        return {int(row["seed"]): float(row[column]) for row in own if row[column]}

    def mean(self, arm: Arm, size: str, column: str) -> float:
        return statistics.fmean(self.values(arm, size, column).values())

    def gap(self, arm: Arm, size: str) -> Estimate:
        """Returns the dropless loss above the baseline's, paired by seed."""
        return estimate(differences(self.values(arm, size, DROPLESS), self.values(BASELINE, size, DROPLESS)))

    def work(self, arm: Arm, size: str) -> float:
        """Returns the FLOPs of the busiest device's experts, over those of the baseline's mean device."""
        busiest = self.mean(arm, size, "expert_flops_per_token") * self.mean(arm, size, "device_imbalance")
        return busiest / self.mean(BASELINE, size, "expert_flops_per_token")

    def is_causal(self, arm: Arm) -> bool:
        return all(row["causal"] == "True" for row in self.rows if row["setting"] == arm.setting)

    def comparison(
        self,
        arm: Arm,
        against: Arm = BASELINE,
        *,
        loss: str = DROPLESS,
        cost: str = "busiest_flops",
        sizes: Sequence[str] = SIZES,
    ) -> Comparison:
        """Returns the runs of `arm` at these sizes, beside the whole ladder of `against`."""
        seeds = sorted(self.values(against, SIZES[-1], loss))

        def table(own: Arm, column: str, own_sizes: Sequence[str]) -> Float[np.ndarray, "sizes seeds"]:
            by_size = [self.values(own, size, column) if size in own_sizes else {} for size in SIZES]
            return np.array([[found[seed] if found else np.nan for seed in seeds] for found in by_size])

        baseline = Rungs(table(against, cost, SIZES), table(against, loss, SIZES))
        return Comparison(baseline, Rungs(table(arm, cost, sizes), table(arm, loss, sizes)))
