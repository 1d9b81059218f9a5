"""Timing that compares fairly on a machine whose speed drifts."""

import random
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def interleaved(
    contenders: Mapping[Name, Callable[[], object]], rounds: int, *, pause: float = 0.0
) -> dict[Name, list[float]]:
    """Seconds per call. Contenders take turns, after a warm-up round, and each must wait for its own result.

    Args:
      pause: Seconds before each call, for the last contender's threads to stop spinning.
    """
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    # What ran just before affects caches and the allocator, so the order changes from round to round.
    order = random.Random(0)
    for _ in range(1 + rounds):
        for name, call in order.sample(list(contenders.items()), len(contenders)):
            time.sleep(pause)
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}
