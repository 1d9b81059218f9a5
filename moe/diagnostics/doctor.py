"""Checks each kernel's values and gradients against NumPy, on the devices that are present."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from moe.layers import exchange
from moe.layers.rounds import in_rounds
from moe.layers.traffic import Traffic
from moe.ops import attention, cards, dot, fused
from moe.ops.activations import Activation
from moe.ops.back_ends import Problem, Table
from moe.ops.dispatch import Permutation
from moe.ops.fused.network import Network, Projection
from moe.sharding import EXPERT_AXIS

Pairs = dict[str, tuple[jax.Array, np.ndarray]]  # What was computed and what is true, by name.
_SWIGLU = Activation.checked("swiglu", None)


class Check(NamedTuple):
    name: str
    dtype: str
    compute: Callable[[], Pairs]
    remedy: str


class Result(NamedTuple):
    check: Check
    passed: bool
    detail: str

    def __str__(self) -> str:
        line = f"{'ok    ' if self.passed else 'FAILED'}  {self.check.name}, {self.check.dtype}: {self.detail}"
        return line if self.passed else f"{line}\n        To avoid it, set {self.check.remedy}"


def run_check(check: Check) -> Result:
    try:
        errors = {name: _error(got, want) for name, (got, want) in check.compute().items()}
    except Exception as error:  # A kernel that cannot compile or launch is a finding like any other.
        return Result(check, False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}")
    # GPUs multiply float32 as TF32 by default, which has the precision of float16.
    limit = {"bfloat16": 3e-2, "float16": 5e-3}.get(check.dtype, 5e-3 if jax.default_backend() != "cpu" else 1e-4)
    if wrong := [f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= limit]:
        return Result(check, False, f"{', '.join(wrong)} (limit {limit:.0e})")
    return Result(check, True, f"largest error {max(errors.values()):.1e}")


def _error(got: jax.Array, want: np.ndarray) -> float:
    whole = got if got.is_fully_addressable else multihost_utils.process_allgather(got, tiled=True)
    return float(np.abs(np.asarray(whole).astype(np.float64) - want).max() / np.abs(want).max())


def _draw(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Values that `dtype` holds exactly."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(jnp.dtype(dtype)).astype(np.float64) for shape in shapes]


def _with_gradients(f: Callable[..., jax.Array], dtype: str, grad: np.ndarray, *inputs: np.ndarray) -> list[Any]:
    def run(grad: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(f, *inputs)
        return [out, *pull_back(grad)]

    return jax.jit(run)(*(x.astype(jnp.dtype(dtype)) for x in (grad, *inputs)))


def _pairs(names: Sequence[str], got: Sequence[jax.Array], want: Sequence[np.ndarray]) -> Pairs:
    return dict(zip(("the output", *(f"the {n} gradient" for n in names)), zip(got, want, strict=True), strict=True))


def ragged_dot_check(implementation: str, dtype: str, k: int = 200, n: int = 328) -> Check:
    def compute() -> Pairs:
        sizes, rows = np.array([300, 0, 1, 129, 70]), 700
        lhs, rhs, grad = _draw(dtype, (rows, k), (len(sizes), k, n), (rows, n))
        lhs[sizes.sum() :] = grad[sizes.sum() :] = np.nan
        out, lhs_grad, rhs_grad = np.zeros(grad.shape), np.zeros(lhs.shape), np.zeros(rhs.shape)
        for group, run in enumerate(map(slice, sizes.cumsum() - sizes, sizes.cumsum())):
            out[run], lhs_grad[run] = lhs[run] @ rhs[group], grad[run] @ rhs[group].T
            rhs_grad[group] = lhs[run].T @ grad[run]
        got = _with_gradients(lambda lhs, rhs: dot.ragged_dot(lhs, rhs, sizes, implementation), dtype, grad, lhs, rhs)
        return _pairs(("input", "weight"), got, (out, lhs_grad, rhs_grad))

    other = dot.BACK_ENDS[implementation].instead
    return Check(f"ragged_dot {implementation} {k}x{n}", dtype, compute, f"model.moe.implementation={other}")


def _activated(activation: Activation, projections: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The hidden units, and their slope along each projection. Element by element, on no kernel of ours."""
    hidden, pull_back = jax.vjp(activation.__call__, *(x.astype(np.float32) for x in projections))
    return np.asarray(hidden), [np.asarray(slope) for slope in pull_back(np.ones(hidden.shape, np.float32))]


def experts_check(
    implementation: str, dtype: str, d_model: int = 72, d_hidden: int = 136, activation: Activation = _SWIGLU
) -> Check:
    def compute() -> Pairs:
        tokens, inner_count = 500, 2 if activation.is_gated else 1
        rng = np.random.default_rng(0)
        experts = rng.choice([0, 2, 3], (tokens, 2), p=[0.7, 0.29, 0.01])
        kept = rng.random((tokens, 2)) < 0.9
        x, grad, gates, down = _draw(dtype, (tokens, d_model), (tokens, d_model), (tokens, 2), (4, d_hidden, d_model))
        # A power of two keeps the values exact, and the projections where an activation bends.
        inner = _draw(dtype, (inner_count, 4, d_model, d_hidden))[0] / 2 ** round(np.log2(d_model) / 2)

        y, x_grad, gates_grad, inner_grad, down_grad = want = [np.zeros(a.shape) for a in (x, x, gates, inner, down)]
        for expert, choice in np.ndindex(4, 2):
            own = kept[:, choice] & (experts[:, choice] == expert)
            gate = gates[own, choice, None]
            hidden, slopes = _activated(activation, [x[own] @ kernel for kernel in inner[:, expert]])
            hidden_grad = grad[own] @ down[expert].T
            y[own] += gate * hidden @ down[expert]
            gates_grad[own, choice] = (hidden * hidden_grad).sum(1)
            down_grad[expert] += (gate * hidden).T @ grad[own]
            for index, slope in enumerate(slopes):
                inner_grad[index, expert] += x[own].T @ (gate * hidden_grad * slope)
                x_grad[own] += (gate * hidden_grad * slope) @ inner[index, expert].T

        def mix(x: jax.Array, gates: jax.Array, inner: jax.Array, down: jax.Array) -> jax.Array:
            order = jnp.argsort(np.where(kept, experts, 4).ravel())
            sizes = jnp.asarray(np.bincount(experts[kept], minlength=4))
            plan = Permutation.from_order(order, sizes, jnp.asarray(kept), rows=kept.size)
            network = Network(tuple(Projection(kernel, None) for kernel in inner), Projection(down, None), activation)
            return fused.mix(network, x, gates.astype(jnp.float32), plan, implementation)

        got = _with_gradients(mix, dtype, grad, x, gates, inner, down)
        return _pairs(("input", "gates'", "inner weight", "down weight"), got, want)

    name = f"experts {implementation} {d_model}x{d_hidden} {activation.name}"
    return Check(name, dtype, compute, f"model.moe.implementation={fused.BACK_ENDS[implementation].instead}")


def attention_check(implementation: str, dtype: str, head_dim: int = 64, window: int | None = None) -> Check:
    def compute() -> Pairs:
        seq, scale = 640, head_dim**-0.5
        grad, query, key, value = _draw(dtype, *((1, seq, heads, head_dim) for heads in (4, 4, 2, 2)))
        want = [np.zeros(x.shape) for x in (query, query, key, value)]
        for head in range(4):
            g, q, k, v = grad[0, :, head], query[0, :, head], key[0, :, head // 2], value[0, :, head // 2]
            probs = np.triu(np.tril(np.exp(q @ k.T * scale)), 1 - (window or seq))
            probs /= probs.sum(1, keepdims=True)
            score_grad = probs * (g @ v.T - (g * (probs @ v)).sum(1, keepdims=True)) * scale
            want[0][0, :, head], want[1][0, :, head] = probs @ v, score_grad @ k
            want[2][0, :, head // 2] += score_grad.T @ q
            want[3][0, :, head // 2] += probs.T @ g
        attend = functools.partial(attention.causal_attention, window=window, implementation=implementation)
        return _pairs(("query", "key", "value"), _with_gradients(attend, dtype, grad, query, key, value), want)

    other = attention.BACK_ENDS[implementation].instead
    return Check(
        f"attention {implementation}" + " in a window" * bool(window), dtype, compute, f"model.attention={other}"
    )


def exchange_check(transport: str, dtype: str, mesh: Mesh) -> Check:
    """Rows travel to stand-in experts that multiply by their own number, and back."""
    peers = mesh.shape[EXPERT_AXIS]

    def compute() -> Pairs:
        local, rows = 2, 64 * peers
        rng = np.random.default_rng(0)
        sizes = rng.integers(1, 32, (peers, peers * local)) * (rng.random((peers, peers * local)) < 0.7)
        sizes[:, -1] = 31
        x, grad = _draw(dtype, (peers * rows, 128), (peers * rows, 128))
        numbers = np.arange(1, peers * local + 1)
        factor = np.concatenate([np.pad(np.repeat(numbers, row), (0, rows - row.sum())) for row in sizes])[:, None]

        def experts(_: None, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
            index = jnp.searchsorted(group_sizes.cumsum(), jnp.arange(len(x)), side="right", method="compare_all")
            return x * (jax.lax.axis_index(EXPERT_AXIS) * local + index + 1)[:, None].astype(x.dtype)

        def trip(x: jax.Array, sizes: Any) -> jax.Array:
            if transport == "rounds":
                return in_rounds(experts, None, x, Traffic.of(sizes[0]), rows // 4)
            return exchange.apply_across_devices(
                experts, None, x, sizes[0], exchange.Buffers(rows, 64, rows), transport
            )

        split = P(EXPERT_AXIS)
        mapped = jax.shard_map(trip, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        return _pairs(
            ("input",), _with_gradients(lambda x: mapped(x, sizes), dtype, grad, x), (x * factor, grad * factor)
        )

    other = "model.moe.transport=padded" if transport != "padded" else "model.moe.transport=ragged or mesh.expert=1"
    return Check(f"all-to-all {transport} on {peers} devices", dtype, compute, other)


def _runnable(table: Table, dtype: str) -> list[str]:
    rows = table.suited(Problem(cards.expected_platform(), dtype))
    return [row.name for row in rows if not row.is_interpreted and not row.why_missing()]


def all_checks() -> list[Check]:
    """Everything that can run on the devices present."""
    mesh = Mesh(jax.devices(), (EXPERT_AXIS,))
    fused_kernels = fused.BACK_ENDS.without(fused.SEPARATE.name)
    checks = []
    for dtype in ("float32", "bfloat16", "float16"):
        checks += [ragged_dot_check(name, dtype) for name in _runnable(dot.BACK_ENDS, dtype)]
        checks += [experts_check(name, dtype) for name in _runnable(fused_kernels, dtype)]
        checks += [attention_check(name, dtype) for name in _runnable(attention.BACK_ENDS, dtype)]
        checks += [exchange_check(name, dtype, mesh) for name in exchange.TRANSPORTS if mesh.size > 1]
    return checks
