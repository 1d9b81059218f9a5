"""Batches of windows. A window is `seq_len + 1` tokens: the inputs, and one further for the last target."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Int, Integer

T = TypeVar("T")


def count_windows(tokens: Integer[np.ndarray, " n"], seq_len: int) -> int:
    return max(0, (len(tokens) - 1) // seq_len)


def _windows(tokens: Integer[np.ndarray, " n"], index: np.ndarray, seq_len: int) -> Int[np.ndarray, "batch window"]:
    return tokens[index[:, None] * seq_len + np.arange(seq_len + 1)].astype(np.int32)


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, windows: int) -> Int[np.ndarray, " windows"]:
    # NumPy keeps this generator's stream fixed across versions, so a resumed run sees the same order.
    return np.random.RandomState([seed, epoch]).permutation(windows)


def training_batch(
    tokens: Integer[np.ndarray, " n"], step: int, *, seed: int, batch_size: int, seq_len: int
) -> Int[np.ndarray, "batch window"]:
    """The batch for `step`, counted from 1. Each epoch visits every window once, in an order set by the seed."""
    windows = count_windows(tokens, seq_len)
    places = (divmod(drawn, windows) for drawn in range((step - 1) * batch_size, step * batch_size))
    return _windows(tokens, np.array([_epoch_order(seed, epoch, windows)[i] for epoch, i in places]), seq_len)


def evaluation_batches(
    tokens: Integer[np.ndarray, " n"], *, batch_size: int, seq_len: int, max_tokens: int | None
) -> Iterator[tuple[Int[np.ndarray, "batch window"], Bool[np.ndarray, " batch"]]]:
    """Evenly spread windows, each once, and which rows are real: the last batch is filled up."""
    windows = count_windows(tokens, seq_len)
    count = windows if max_tokens is None else min(windows, max(1, max_tokens // seq_len))
    for first in range(0, count, batch_size):
        rows = np.arange(first, first + batch_size)
        yield _windows(tokens, np.minimum(rows, count - 1) * windows // count, seq_len), rows < count


def prefetch(load: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Iterator[T]:
    """`map(load, steps)`, worked out a little ahead in another thread."""
    with ThreadPoolExecutor(1) as pool:
        queue: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            queue.append(pool.submit(load, step))
            if len(queue) > ahead:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)
