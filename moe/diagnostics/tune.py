"""The tile sweep: times the Triton kernels over tile sizes, and keeps the fastest that computes the right result."""

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe.diagnostics.timing import interleaved
from moe.errors import RunError
from moe.ops.dot import tiled
from moe.ops.dot.tiles import Tiles, choose_tiles, tuning_key

CANDIDATES = tuple(
    Tiles(rows, columns, depth, 8 if rows * columns > 128 * 64 else 4, stages)
    for (rows, columns), depth, stages in itertools.product(
        [(64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128)], [32, 64], [3, 4]
    )
)
_CALLS = 10  # Queued per timing, so that launch latency hides behind the kernels.


class Tuned(NamedTuple):
    key: str
    tiles: Tiles
    tflops: float
    speedup: float | None  # Over the tiles in use before, unless those were rejected.
    rejected: int  # Candidates that did not compile or gave another result.


def _repeat(call: Any, operands: Sequence[jax.Array]) -> None:
    for _ in range(_CALLS):
        result = call(*operands)
    result.block_until_ready()


def sweep(
    *,
    rows: int,
    groups: int,
    k: int,
    n: int,
    dtype: str,
    candidates: Sequence[Tiles] = CANDIDATES,
    interpret: bool = False,
) -> Iterator[Tuned]:
    """Tunes the three products behind `[rows, k] x [groups, k, n]` and its gradients."""
    from moe.ops.dot import triton

    rng = np.random.default_rng(0)
    sizes = jnp.asarray(rng.multinomial(rows, rng.dirichlet(np.full(groups, 20.0))), jnp.int32)
    lhs, rhs, grad = (
        jax.random.normal(jax.random.key(seed), shape, dtype)
        for seed, shape in enumerate([(rows, k), (groups, k, n), (rows, n)])
    )
    for product, function, options, operands, widths in (
        ("matmul", "matmul", {"transpose_rhs": False}, (lhs, rhs, sizes), (k, n)),
        ("matmul_transposed", "matmul", {"transpose_rhs": True}, (grad, rhs, sizes), (n, k)),
        ("outer", "outer", {}, (lhs, grad, sizes), (k, n)),
    ):
        want = jax.jit(functools.partial(getattr(tiled, function), **options))(*operands).astype(jnp.float32)
        current = choose_tiles(product, dtype, *widths)
        tried, working = dict.fromkeys([current, *candidates]), {}
        for tiles in tried:
            call = jax.jit(functools.partial(getattr(triton, function), **options, tiles=tiles, interpret=interpret))
            try:
                if jnp.abs(call(*operands) - want).max() <= 0.02 * jnp.abs(want).max():
                    working[tiles] = functools.partial(_repeat, call, operands)
            except jax.errors.JaxRuntimeError:  # Too much shared memory for this card.
                continue
        if not working:
            raise RunError(f"No tile size gives a correct {product} here. Run `moe doctor`.")
        seconds = {tiles: statistics.median(times) / _CALLS for tiles, times in interleaved(working, 5).items()}
        best = min(seconds, key=seconds.__getitem__)
        speedup = seconds[current] / seconds[best] if current in seconds else None
        tflops = 2 * rows * k * n / seconds[best] / 1e12
        yield Tuned(tuning_key(product, dtype, *widths), best, tflops, speedup, len(tried) - len(working))
