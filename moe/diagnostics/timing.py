"""Timing that compares fairly on a machine whose speed drifts."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def interleaved(
    contenders: Mapping[Name, Callable[[], object]], rounds: int, *, pause: float = 0.0
) -> dict[Name, list[float]]:
    """Seconds per call. Contenders take turns, after two warm-up rounds, and each must wait for its own result.

    Args:
      pause: Seconds before each call, for the last contender's threads to stop spinning.
    """
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[2:] for name, times in seconds.items()}
