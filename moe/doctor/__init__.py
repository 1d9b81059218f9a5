"""Checks each kernel's values and gradients against its op's NumPy reference, on the devices that are present."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Int, PyTree

from moe.doctor import exchange
from moe.errors import RunError, collective_advice, first_line
from moe.ops import cards
from moe.ops.activations import Activation
from moe.ops.attention import reference as attention
from moe.ops.attention.reference import Features
from moe.ops.back_ends import BackEnd, Op, Problem
from moe.ops.dot import reference as dot
from moe.ops.fused import reference as fused
from moe.ops.mosaic.layout import TILE
from moe.ops.norm import reference as norm
from moe.ops.sample import Sample
from moe.ops.table import ATTENTION, FUSED, NORMS, PLAIN_NORM, RAGGED_DOT, SEPARATE, TRANSPORTS, TRITON_SEPARATE
from moe.runtime.isolation import isolated
from moe.sharding import EXPERT_AXIS, name_of

_SWIGLU, _PLAIN = Activation.checked("swiglu", None), Features()
_GROUP_SIZES = (600, 0, 1, 299)  # Several tiles, none, and less than one.
_DEAD_ROWS = 200
_TILES_PER_CORE = 3

# For each type that a back end takes. Between them they reach every path, without a compile for each combination.
_ATTENTION_CASES = {
    "float32": [Features(), Features(odd_length=True, segments=True, padding=True, sinks=True)],
    "bfloat16": [Features(odd_length=True), Features(window=True, segments=True, padding=True, sinks=True)],
    "float16": [Features(window=True)],
}
# The activation, and whether there are biases.
_EXPERTS_CASES = {
    "float32": [("swiglu", False), ("relu2", True)],
    "bfloat16": [("swiglu", False), ("geglu", True)],
    "float16": [("gelu", False), ("clamped_swiglu", True)],
}


class Check(NamedTuple):
    name: str
    dtype: str
    compute: Callable[[], dict[str, float]]  # Returns the relative error of each result.
    remedy: str  # The setting that avoids this kernel.
    can_hang: bool = False  # It then runs in a process with a time limit, so `compute` must pickle.


class Result(NamedTuple):
    check: Check
    passed: bool
    detail: str
    fault: str = "gives wrong results"
    advice: str | None = None  # In place of the check's remedy.

    def __str__(self) -> str:
        line = f"{'ok    ' if self.passed else 'FAILED'}  {self.check.name}, {self.check.dtype}: {self.detail}"
        if self.passed:
            return line
        return f"{line}\n        {self.advice or f'To avoid it, set {self.check.remedy}'}"


def run_check(check: Check) -> Result:
    try:
        errors = isolated(check.compute) if check.can_hang else check.compute()
    except Exception as error:  # A kernel that cannot compile or launch is a finding like any other.
        detail = first_line(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
        return Result(check, False, detail, "cannot run", collective_advice(error))
    # GPUs multiply float32 as TF32 by default, which has the precision of float16.
    limit = {"bfloat16": 3e-2, "float16": 5e-3}.get(check.dtype, 5e-3 if jax.default_backend() != "cpu" else 1e-4)
    if wrong := [f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= limit]:
        return Result(check, False, f"{', '.join(wrong)} (limit {limit:.0e})")
    return Result(check, True, f"largest error {max(errors.values()):.1e}")


def _errors(inputs: Iterable[str], got: Sequence[PyTree], want: Sequence[PyTree]) -> dict[str, float]:
    """Returns each array's largest error over its largest value. The gradients of `inputs` follow the output."""
    errors = {}
    labels = ["the output", *(f"the gradient of {name}" for name in inputs)]
    for label, ours, true in zip(labels, got, want, strict=True):
        for (path, array), expected in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(true), strict=True):
            whole = array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
            error = np.abs(np.asarray(whole).astype(np.float64) - expected).max() / np.abs(expected).max()
            errors[label + jax.tree_util.keystr(path)] = float(error)
    return errors


def _sample_errors(implementation: str, sample: Sample) -> dict[str, float]:
    return _errors(sample.inputs, sample.jit(implementation)(*sample.operands), sample.expected())


def group_sizes(back_end: BackEnd, k: int, n: int) -> Int[np.ndarray, " groups"]:
    """Returns the sizes to check at. A persistent kernel gets enough for several tiles on each multiprocessor."""
    sizes = np.array(_GROUP_SIZES)
    if not back_end.is_persistent or back_end.is_interpreted:
        return sizes
    tiles = _TILES_PER_CORE * cards.multiprocessors()
    across = -(-min(k, n) // (2 * TILE))
    groups = np.tile(sizes, -(-tiles // (sizes.size * across * -(-max(k, n) // TILE))))
    return groups * -(-tiles * TILE // (across * groups.sum()))


def _product_errors(implementation: str, sample: Callable[..., Sample], dtype: str, k: int, n: int) -> dict[str, float]:
    sizes = group_sizes(RAGGED_DOT[implementation], k, n)
    return _sample_errors(implementation, sample(dtype, sizes, k, n, dead_rows=_DEAD_ROWS))


def _product_check(name: str, back_end: BackEnd, sample: Callable[..., Sample], dtype: str, k: int, n: int) -> Check:
    compute = functools.partial(_product_errors, back_end.name, sample, dtype, k, n)
    return Check(name, dtype, compute, f"model.moe.implementation={back_end.instead}", back_end.is_persistent)


def ragged_dot_check(implementation: str, dtype: str, k: int = 200, n: int = 328) -> Check:
    return _product_check(f"ragged_dot {implementation} {k}x{n}", RAGGED_DOT[implementation], dot.sample, dtype, k, n)


def experts_check(
    implementation: str,
    dtype: str,
    d_model: int = 72,
    d_hidden: int = 136,
    activation: Activation = _SWIGLU,
    use_bias: bool = False,
) -> Check:
    name = f"experts {implementation} {d_model}x{d_hidden} {activation.name}" + " with biases" * use_bias
    sample = functools.partial(fused.sample, activation=activation, use_bias=use_bias, is_exact=True)
    return _product_check(name, FUSED[implementation], sample, dtype, d_model, d_hidden)


def attention_check(implementation: str, dtype: str, head_dim: int = 64, features: Features = _PLAIN) -> Check:
    name = f"attention {implementation}, heads of {head_dim}" + f" ({features})" * any(features)
    remedy = f"model.attention={ATTENTION[implementation].instead}"
    sample = functools.partial(attention.sample, dtype, head_dim, features)
    return Check(name, dtype, lambda: _sample_errors(implementation, sample()), remedy)


def norm_check(implementation: str, dtype: str, width: int, turns: bool = False) -> Check:
    """Returns the check of the residual stream's norm, or with `turns` that of a head's."""
    name = f"norm {implementation}, {'heads' if turns else 'rows'} of {width}"
    remedy = f"model.norms={NORMS[implementation].instead}"
    sample = norm.head_sample if turns else norm.stream_sample
    return Check(name, dtype, lambda: _sample_errors(implementation, sample(dtype, width)), remedy)


def exchange_check(transport: str, dtype: str, mesh: Mesh, guests: int = 0) -> Check:
    def compute() -> dict[str, float]:
        trips = list(exchange.round_trips(transport, dtype, mesh, guests))  # With no other collective between them.
        return {
            name + when: error
            for when, inputs, got, want in trips
            for name, error in _errors(inputs, got, want).items()
        }

    name = f"all-to-all {transport} on {mesh.shape[name_of(EXPERT_AXIS, mesh)]} devices"
    remedy = "model.moe.transport=padded" if transport != "padded" else "model.moe.transport=ragged or mesh.expert=1"
    return Check(f"{name}, with guests" if guests else name, dtype, compute, remedy)


def _runnable(op: Op, dtype: str, is_plain: bool = True) -> list[str]:
    suited = op.suited(Problem(cards.expected_platform(), dtype, is_plain=is_plain))
    return [back_end.name for back_end in suited if not back_end.is_interpreted and not back_end.why_missing()]


def _checks_in(dtype: str, mesh: Mesh) -> list[Check]:
    products = _runnable(RAGGED_DOT.without(TRITON_SEPARATE.name), dtype)
    checks = [ragged_dot_check(name, dtype) for name in products]
    for name in _runnable(FUSED.without(SEPARATE.name), dtype):
        for activation, use_bias in _EXPERTS_CASES[dtype]:
            checked = Activation.checked(activation, None)
            checks.append(experts_check(name, dtype, activation=checked, use_bias=use_bias))
    for features in _ATTENTION_CASES[dtype]:
        is_plain = not (features.segments or features.padding or features.sinks)
        checks += [attention_check(name, dtype, features=features) for name in _runnable(ATTENTION, dtype, is_plain)]
    for name in _runnable(NORMS.without(PLAIN_NORM.name), dtype):
        checks += [norm_check(name, dtype, 1536), norm_check(name, dtype, 128, turns=True)]
    if mesh.size > 1:
        guests = int(dtype == "bfloat16")  # One type is enough to try lending.
        checks += [exchange_check(name, dtype, mesh, guests) for name in TRANSPORTS.names]
    return checks


def all_checks() -> list[Check]:
    """Returns every check that the devices here can run. Those that can hang come last."""
    mesh = Mesh(jax.devices(), (EXPERT_AXIS,))
    checks = [check for dtype in ("float32", "bfloat16", "float16") for check in _checks_in(dtype, mesh)]
    return sorted(checks, key=lambda check: check.can_hang)
