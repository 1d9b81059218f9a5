"""Timing that compares fairly on a machine whose speed drifts."""

import random
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def _fastest(call: Callable[[], object], turn: float) -> float:
    """Returns the seconds of the fastest call in a turn. Other work on the machine only ever adds time."""
    times: list[float] = []
    # A turn's first call pays for the memory and caches that the last contender left behind.
    fewest = 2 if turn else 1
    while len(times) < fewest or sum(times) < turn:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def interleaved(
    contenders: Mapping[Name, Callable[[], object]], rounds: int, *, pause: float = 0.0, turn: float = 0.0
) -> dict[Name, list[float]]:
    """Returns the seconds per call in each round. Contenders take turns after a warm-up, and must await their results.

    Args:
      pause: Seconds before each turn, for the last contender's threads to stop spinning.
      turn: Seconds for which a contender is called again and again, at least twice. Its fastest call counts.
    """
    for call in contenders.values():
        call()
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    # What ran just before affects caches and the allocator, so the order changes from round to round.
    order = random.Random(0)
    for _ in range(rounds):
        for name, call in order.sample(list(contenders.items()), len(contenders)):
            time.sleep(pause)
            seconds[name].append(_fastest(call, turn))
    return seconds
