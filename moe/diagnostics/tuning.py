"""`moe tune`: times the experts' Triton kernels over tile sizes, and then Triton against Mosaic."""

import concurrent.futures
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from moe import sharding
from moe.config.kernels import products_of
from moe.diagnostics.timing import Name, interleaved
from moe.errors import RunError, UsageError, first_line
from moe.layers.experts.networks import Experts, implementation_of
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.interface import Model
from moe.ops.back_ends import BackEnd, Op, Problem
from moe.ops.dot import reference as dot
from moe.ops.fused import reference as fused
from moe.ops.sample import Sample, Workload, on_device
from moe.ops.table import FUSED, MOSAIC, RAGGED_DOT, TRITON
from moe.ops.tiling import Tiles
from moe.ops.tuning import CANDIDATES, Tuning, choose_tiles, save_tuning, tuning_key
from moe.runtime.isolation import isolated

_CALLS = 10  # Queued per timing, so that launch latency hides behind the kernels.
_ROUNDS = 5


class BestTiles(NamedTuple):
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


class Comparison(NamedTuple):
    """The speed of an op's GPU back ends, forward plus backward."""

    key: str
    tflops: dict[str, float]
    faults: dict[str, str]  # Why each of the others has no time.

    @property
    def fastest(self) -> str | None:
        return max(self.tflops, key=self.tflops.__getitem__, default=None)

    def __str__(self) -> str:
        lines = [f"  {name}: {tflops:.0f} TFLOP/s" for name, tflops in self.tflops.items()]
        lines += [f"  {name} {reason}" for name, reason in self.faults.items()]
        verdict = f"{self.fastest} is the default" if self.fastest else "neither is right"
        return "\n".join([f"{self.key}, forward plus backward: {verdict}", *lines])


def _repeat(call: Callable[[], PyTree], count: int) -> None:
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)


def seconds_per_call(calls: Mapping[Name, Callable[[], PyTree]]) -> dict[Name, float]:
    count, rounds = (1, 1) if jax.default_backend() == "cpu" else (_CALLS, _ROUNDS)  # The interpreter is slow.
    queued = {name: functools.partial(_repeat, call, count) for name, call in calls.items()}
    return {name: statistics.median(times) / count for name, times in interleaved(queued, rounds).items()}


@jax.jit
def _agree(got: PyTree, want: PyTree) -> Bool[Array, ""]:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return jnp.array([jnp.abs(ours - true).max() <= 0.03 * jnp.abs(true).max() for ours, true in pairs]).all()


def _working(workload: Workload, candidates: Sequence[Tiles]) -> Iterator[tuple[Tiles, Callable[[], PyTree]]]:
    lowered = [jax.jit(functools.partial(workload.run, tiles=tiles)).lower(*workload.operands) for tiles in candidates]
    # Compiling is most of a sweep's time.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = [pool.submit(program.compile) for program in lowered]
    for tiles, future in zip(candidates, compiled, strict=True):
        try:
            if _agree(future.result()(*workload.operands), workload.expected):
                yield tiles, functools.partial(future.result(), *workload.operands)
        except jax.errors.JaxRuntimeError:  # Too much shared memory for this card.
            continue


def sweep_tiles(workload: Workload, dtype: str, candidates: Sequence[Tiles]) -> BestTiles | None:
    """Returns the fastest of `candidates` and of the tiles in use, or None if none gives the right result."""
    problem = workload.product, dtype, workload.k, workload.n, workload.activation
    current = choose_tiles(*problem)
    tried = list(dict.fromkeys([current, *candidates]))
    if not (seconds := seconds_per_call(dict(_working(workload, tried)))):
        return None
    best = min(seconds, key=seconds.__getitem__)
    speedup = seconds[current] / seconds[best] if current in seconds else None
    tflops = workload.flops / seconds[best] / 1e12
    return BestTiles(tuning_key(*problem), best, tflops, speedup, len(tried) - len(seconds))


def _time(names: Mapping[str, str], make_sample: Callable[[], Sample]) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the seconds of the back ends that give the reference's result, and the faults of the others."""
    sample = make_sample()
    operands = jax.device_put(sample.operands)
    want = on_device(sample.reference, *operands)
    calls, faults = {}, {}
    for name, implementation in names.items():
        call = functools.partial(sample.jit(implementation), *operands)
        try:
            if _agree(call(), want):
                calls[name] = call
            else:
                faults[name] = "gives wrong results"
        except Exception as error:  # A kernel that cannot compile or launch is a finding like any other.
            faults[name] = f"cannot run. {type(error).__name__}: {first_line(error)}"
    return seconds_per_call(calls), faults


def _in_mode(op: Op, back_end: BackEnd, interpret: bool) -> BackEnd:
    return op[back_end.interpreted().name if interpret else back_end.name]


def compare(op: Op, problem: Problem, make_sample: Callable[[], Sample], flops: int, interpret: bool) -> Comparison:
    """Times Triton against Mosaic. Mosaic may hang, so it runs in another process, and `make_sample` must pickle."""
    both = {back_end.name: _in_mode(op, back_end, interpret) for back_end in (TRITON, MOSAIC)}
    faults = {name: reason for name, back_end in both.items() if (reason := back_end.why_not(problem))}
    names = {name: back_end.name for name, back_end in both.items() if name not in faults}
    timed = None
    if MOSAIC.name in names:
        try:
            timed = isolated(functools.partial(_time, names, make_sample))
        except RunError as error:
            faults[MOSAIC.name] = f"cannot run. {error}"
            del names[MOSAIC.name]
    seconds, failed = timed or _time(names, make_sample)
    tflops = {name: flops / own / 1e12 for name, own in seconds.items()}
    return Comparison(op.tuning_key(problem), tflops, faults | failed)


def _tune(
    layer: MoE, op: Op, problem: Problem, tokens: int, experts: int, candidates: Sequence[Tiles]
) -> Iterator[BestTiles | Comparison | str]:
    """Tunes one product of `layer`, for a device that has so many `tokens` and `experts`."""
    implementation = implementation_of(layer.experts)
    interpret = implementation is not None and RAGGED_DOT[implementation].is_interpreted
    if jax.default_backend() != "gpu" and not interpret:
        raise UsageError(f"moe tune times GPU kernels, and JAX is on {jax.default_backend()}.")
    rng, rows, (k, n) = np.random.default_rng(0), tokens * layer.top_k, problem.widths
    sizes = rng.multinomial(rows, rng.dirichlet(np.full(experts, 20.0)))
    if op is FUSED and isinstance(layer.experts, Experts):
        activation = layer.experts.activation
        make_sample = functools.partial(fused.sample, problem.dtype, sizes, k, n, activation, slots=layer.top_k)
        matrices = 3 if activation.is_gated else 2
    else:
        make_sample, matrices = functools.partial(dot.sample, problem.dtype, sizes, k, n), 1

    if not TRITON.why_not(problem):
        workloads = op.function(_in_mode(op, TRITON, interpret), "workloads")
        yield from _tune_tiles(workloads(make_sample()), problem.dtype, candidates)
    comparison = compare(op, problem, make_sample, 6 * matrices * rows * k * n, interpret)
    yield comparison
    if comparison.fastest is None:
        raise RunError(f"No GPU back end of {op.name} is right here. Run `moe doctor`.")
    save_tuning(Tuning(fastest={comparison.key: comparison.fastest}))


def _tune_tiles(workloads: Iterator[Workload], dtype: str, candidates: Sequence[Tiles]) -> Iterator[BestTiles | str]:
    for workload in workloads:
        if best := sweep_tiles(workload, dtype, candidates):
            save_tuning(Tuning(tiles={best.key: best.tiles}))
        yield best or f"No tile size gives a correct {workload.product} here. Run `moe doctor`."


def tune_experts(
    model: Model, *, microbatch: int, seq_len: int, mesh: Mapping[str, int], candidates: int | None = None
) -> Iterator[BestTiles | Comparison | str]:
    """Tunes for each distinct MoE layer of `model`, which needs no weights. Saves and yields each result when found.

    Args:
      mesh: The size of each mesh axis in training.
      candidates: How many tile sizes to try. By default, all.
    """
    if not moe_layers(model):
        raise UsageError("model.moe is null, so there are no experts to tune for.")
    tokens = max(1, microbatch * seq_len // math.prod(mesh[axis] for axis in sharding.RULES["batch"]))
    done = set()
    for layer in moe_layers(model):
        experts = max(1, layer.num_experts // mesh["expert"])
        for op, problem in products_of(layer, interface.dtype(model), "cuda", mesh["tensor"]):
            if problem not in done:  # A tuning is saved by widths, whatever the number of experts and rows.
                done.add(problem)
                yield from _tune(layer, op, problem, tokens, experts, CANDIDATES[:candidates])
