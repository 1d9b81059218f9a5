"""The tile sweep: times the Triton kernels over tile sizes, and keeps the fastest that computes the right result."""

import concurrent.futures
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from moe.diagnostics.timing import Name, interleaved
from moe.errors import RunError
from moe.ops.tiling import Tiles
from moe.ops.triton.tiles import choose_tiles
from moe.ops.tuning import tuning_key

CANDIDATES = tuple(
    Tiles(rows, columns, depth, 8 if rows * columns > 128 * 64 else 4, stages)
    for depth, stages, (rows, columns) in itertools.product(
        [64, 32], [4, 3], [(128, 128), (128, 256), (128, 64), (256, 128), (64, 128), (64, 64)]
    )
)
_CALLS = 10  # Queued per timing, so that launch latency hides behind the kernels.
_ROUNDS = 5


class Workload(NamedTuple):
    """One kernel on operands of its real size. `k` and `n` are the widths that its tuning is saved under."""

    product: str
    k: int
    n: int
    flops: int
    run: Callable[..., PyTree]  # (tiles, *operands)
    truth: Callable[..., PyTree]  # (*operands), on no Triton kernel.
    operands: tuple[PyTree, ...]
    activation: str | None = None


class Tuned(NamedTuple):
    key: str
    tiles: Tiles
    tflops: float
    speedup: float | None  # Over the tiles in use before, unless those were rejected.
    rejected: int  # Candidates that did not compile or gave another result.

    def __str__(self) -> str:
        line = f"{self.key}: {self.tiles}, {self.tflops:.0f} TFLOP/s"
        if self.speedup:
            line += f", {self.speedup:.2f}x the speed before"
        return f"{line}, {self.rejected} rejected"


def _repeat(call: Callable[[], PyTree], count: int) -> None:
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)


def seconds_per_call(calls: Mapping[Name, Callable[[], PyTree]]) -> dict[Name, float]:
    count, rounds = (1, 1) if jax.default_backend() == "cpu" else (_CALLS, _ROUNDS)  # The interpreter is slow.
    queued = {name: functools.partial(_repeat, call, count) for name, call in calls.items()}
    return {name: statistics.median(times) / count for name, times in interleaved(queued, rounds).items()}


@jax.jit
def agree(got: PyTree, want: PyTree) -> jax.Array:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return jnp.array([jnp.abs(ours - true).max() <= 0.03 * jnp.abs(true).max() for ours, true in pairs]).all()


def _working(workload: Workload, candidates: Sequence[Tiles]) -> Iterator[tuple[Tiles, Callable[[], PyTree]]]:
    want = jax.jit(workload.truth)(*workload.operands)
    lowered = [jax.jit(functools.partial(workload.run, tiles)).lower(*workload.operands) for tiles in candidates]
    # Compiling is most of a sweep's time.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = [pool.submit(program.compile) for program in lowered]
    for tiles, future in zip(candidates, compiled, strict=True):
        try:
            if agree(future.result()(*workload.operands), want):
                yield tiles, functools.partial(future.result(), *workload.operands)
        except jax.errors.JaxRuntimeError:  # Too much shared memory for this card.
            continue


def sweep(workload: Workload, dtype: str, candidates: Sequence[Tiles] = CANDIDATES) -> Tuned:
    problem = workload.product, dtype, workload.k, workload.n, workload.activation
    current = choose_tiles(*problem)
    tried = list(dict.fromkeys([current, *candidates]))
    if not (working := dict(_working(workload, tried))):
        raise RunError(f"No tile size gives a correct {workload.product} here. Run `moe doctor`.")
    seconds = seconds_per_call(working)
    best = min(seconds, key=seconds.__getitem__)
    speedup = seconds[current] / seconds[best] if current in seconds else None
    return Tuned(tuning_key(*problem), best, workload.flops / seconds[best] / 1e12, speedup, len(tried) - len(working))
