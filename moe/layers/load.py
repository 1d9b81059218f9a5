"""How evenly the rows that experts keep lie over devices."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from moe.layers.loans import busiest_rows

EXCHANGE_DEVICES = 8  # The expert axis that figures about devices are for, in a run without one.
FIGURES = ("busiest_device", "device_imbalance")


class DeviceLoad(NamedTuple):
    """Rows, summed over calls of layers. Each call waits for its busiest device.

    Attributes:
      busiest: Those of the busiest device after lending, as if every device had as many.
    """

    busiest: int = 0
    requested: int = 0
    kept: int = 0

    @classmethod
    def of(
        cls,
        requested: Int[np.ndarray, "... experts"],
        kept: Int[np.ndarray, "*calls experts"],
        expert_axis: int,
        guests: int,
    ) -> "DeviceLoad":
        """Returns the load of these counts, which is empty if the experts do not divide over the devices."""
        devices = expert_axis if expert_axis > 1 else EXCHANGE_DEVICES
        if not kept.size or kept.shape[-1] % devices:
            return cls()
        totals = (int(counts.sum(dtype=np.int64)) for counts in (requested, kept))
        return cls(devices * busiest_rows(kept, devices, guests), *totals)

    def plus(self, other: "DeviceLoad") -> "DeviceLoad":
        return DeviceLoad(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def figures(self) -> dict[str, float]:
        """Returns the busiest device's rows over an even share of the requests, and over the mean device's rows."""
        if not self.kept:
            return {}
        return dict(zip(FIGURES, (self.busiest / self.requested, self.busiest / self.kept), strict=True))
