"""Which examples each step draws. It is a function of the seed and the step, so a resumed run needs no state."""

import collections
import functools
import heapq
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from moe.data import MAX_SOURCES

T = TypeVar("T")

SHUFFLED_AT_ONCE = 1 << 20  # Examples. Changing it changes the order, and so what a resumed run sees.


@functools.lru_cache(maxsize=MAX_SOURCES + 2)
def _shuffled(seed: int, epoch: int, sweep: int, size: int) -> Int[np.ndarray, " size"]:
    # NumPy keeps this generator's stream fixed across versions, so a resumed run sees the same order.
    return np.random.RandomState([seed, epoch, sweep] if sweep else [seed, epoch]).permutation(size).astype(np.int32)


def shuffled_index(drawn: int, examples: int, seed: int) -> int:
    """Returns the example that follows `drawn` earlier ones. Each epoch visits every example once, in its own order."""
    # An epoch is n sweeps, each over every n-th example in random order, so that no table grows with the data.
    (epoch, place), sweeps = divmod(drawn, examples), -(-examples // SHUFFLED_AT_ONCE)
    size, longer = divmod(examples, sweeps)  # The first `longer` sweeps have one example more.
    sweep = max(place // (size + 1), (place - longer) // size)
    order = _shuffled(seed, epoch, sweep, size + (sweep < longer))
    return sweep + sweeps * int(order[place - sweep * size - min(sweep, longer)])


def turns(shares: Sequence[Fraction], first: int, count: int) -> list[tuple[int, int]]:
    """Returns, for `count` draws from the `first` on, the source of each and how often that was drawn before.

    A source's n-th turn comes at the time (n + 1/2) / share. That spreads each evenly, and needs no state.
    """
    half = Fraction(1, 2)
    early = max(0, first - len(shares))  # By this time there have been no more than `first` turns.
    taken = [math.floor(early * share + half) for share in shares]
    queue = [((taken[source] + half) / share, source) for source, share in enumerate(shares)]
    heapq.heapify(queue)
    found = []
    for _ in range(first + count - sum(taken)):
        source = queue[0][1]
        found.append((source, taken[source]))
        taken[source] += 1
        heapq.heapreplace(queue, ((taken[source] + half) / shares[source], source))
    return found[-count:]


def times_drawn(shares: Sequence[Fraction], draws: int) -> list[int]:
    """Returns each source's part of the first `draws`."""
    early = max(0, draws - 2 * len(shares))
    taken = [math.floor(early * share + Fraction(1, 2)) for share in shares]
    for source, before in turns(shares, sum(taken), draws - sum(taken)) if draws else ():
        taken[source] = before + 1
    return taken


def prefetch(load: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Generator[T, None, None]:
    """Yields `map(load, steps)`, worked out a little ahead in another thread."""
    with ThreadPoolExecutor(1) as pool:
        queue: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            queue.append(pool.submit(load, step))
            if len(queue) > ahead:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)
