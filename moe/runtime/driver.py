"""Which of JAX's CUDA builds suits the NVIDIA driver and cards of this machine.

As a program it prints the extra to install, if any. The Makefile runs it before anything is installed, so it needs only
the standard library.
"""

import subprocess
import sys
from typing import NamedTuple

# The oldest driver and compute capability that each extra takes, the newest CUDA first.
_NEEDS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}


class Driver(NamedTuple):
    version: str
    capability: float  # The lowest among its cards.

    def __str__(self) -> str:
        return f"driver {self.version} with a card of compute capability {self.capability}"

    @property
    def extra(self) -> str | None:
        major = int(self.version.partition(".")[0])
        return next((name for name, needs in _NEEDS.items() if major >= needs[0] and self.capability >= needs[1]), None)

    @property
    def advice(self) -> str:
        if self.extra is None:
            return "JAX needs driver {} and compute capability {}, or later.".format(*_NEEDS["cuda12"])
        return f"That takes the extra {self.extra}: pip install '.[{self.extra}]', with no other CUDA build beside it."


def installed_driver() -> Driver | None:
    """Returns the NVIDIA driver, or None where nvidia-smi is missing or cannot say."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        versions, capabilities = zip(*(line.split(",") for line in listing.strip().splitlines()), strict=True)
        return Driver(versions[0], min(map(float, capabilities)))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


if __name__ == "__main__" and (driver := installed_driver()):
    if driver.extra is None:
        print(f"Installing for CPU, since this machine has {driver}. {driver.advice}", file=sys.stderr)
    else:
        print(driver.extra)
