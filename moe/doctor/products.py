"""The checks of ragged dot and of the fused experts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe.doctor.check import Check, Pairs, draw, pairs, with_gradients
from moe.ops import cards, dot, fused
from moe.ops.activations import Activation
from moe.ops.back_ends import BackEnd
from moe.ops.dispatch import Permutation
from moe.ops.fused.network import Network, Projection
from moe.ops.mosaic.layout import TILE
from moe.ops.table import FUSED, RAGGED_DOT

_SWIGLU = Activation.checked("swiglu", None)
_GROUP_SIZES = (600, 0, 1, 299)  # Several tiles, none, and less than one.
_DEAD_ROWS = 200
_TILES_PER_CORE = 3


def _group_sizes(row: BackEnd, k: int, n: int) -> np.ndarray:
    """A persistent kernel gets enough groups and rows for each multiprocessor to go on from tile to tile."""
    sizes = np.array(_GROUP_SIZES)
    if not row.is_persistent or row.is_interpreted:
        return sizes
    tiles = _TILES_PER_CORE * cards.multiprocessors()
    across = -(-min(k, n) // (2 * TILE))
    groups = np.tile(sizes, -(-tiles // (sizes.size * across * -(-max(k, n) // TILE))))
    return groups * -(-tiles * TILE // (across * groups.sum()))


def _runs(sizes: np.ndarray) -> list[slice]:
    return list(map(slice, sizes.cumsum() - sizes, sizes.cumsum()))


def _multiply(rows: np.ndarray, matrices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([rows[run] @ matrix for run, matrix in zip(_runs(sizes), matrices, strict=True)])


def _outer(left: np.ndarray, right: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.stack([left[run].T @ right[run] for run in _runs(sizes)])


def _ragged_dot_pairs(implementation: str, dtype: str, k: int, n: int) -> Pairs:
    sizes = _group_sizes(RAGGED_DOT[implementation], k, n)
    rows = sizes.sum() + _DEAD_ROWS
    lhs, rhs, grad = draw(dtype, (rows, k), (len(sizes), k, n), (rows, n))
    lhs[-_DEAD_ROWS:] = grad[-_DEAD_ROWS:] = np.nan
    products = _multiply(lhs, rhs, sizes), _multiply(grad, rhs.mT, sizes)
    want = *(np.pad(product, [(0, _DEAD_ROWS), (0, 0)]) for product in products), _outer(lhs, grad, sizes)
    got = with_gradients(lambda lhs, rhs: dot.ragged_dot(lhs, rhs, sizes, implementation), dtype, grad, lhs, rhs)
    return pairs(("input", "weight"), got, want)


def ragged_dot_check(implementation: str, dtype: str, k: int = 200, n: int = 328) -> Check:
    row = RAGGED_DOT[implementation]
    compute = functools.partial(_ragged_dot_pairs, implementation, dtype, k, n)
    remedy = f"model.moe.implementation={row.instead}"
    return Check(f"ragged_dot {implementation} {k}x{n}", dtype, compute, remedy, can_hang=row.is_persistent)


def _activated(activation: Activation, projections: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The hidden units, and their slope along each projection. Element by element, on no kernel of ours."""
    hidden, pull_back = jax.vjp(activation.__call__, *(x.astype(np.float32) for x in projections))
    return np.asarray(hidden), [np.asarray(slope) for slope in pull_back(np.ones(hidden.shape, np.float32))]


class _Assignments(NamedTuple):
    """Two slots for each token. `order` lists them by expert, the dropped ones last."""

    sizes: np.ndarray
    order: np.ndarray
    kept: np.ndarray

    @classmethod
    def at_random(cls, sizes: np.ndarray) -> "_Assignments":
        order = np.random.default_rng(0).permutation((sizes.sum() + _DEAD_ROWS) // 2 * 2)
        return cls(sizes, order, (np.argsort(order) < sizes.sum()).reshape(-1, 2))

    def by_token(self, rows: np.ndarray) -> np.ndarray:
        slots = np.zeros((self.kept.size, rows.shape[1]))
        slots[self.order[: len(rows)]] = rows
        return slots.reshape(*self.kept.shape, -1)


def _experts_truth(activation: Activation, plan: _Assignments, *arrays: np.ndarray) -> list[np.ndarray]:
    grad, x, gates, inner, down, inner_bias, down_bias = arrays
    sizes, slots = plan.sizes, plan.order[: plan.sizes.sum()]
    rows, grad, gate = x[slots // 2], grad[slots // 2], gates.ravel()[slots, None]
    ones = np.ones_like(gate)
    weights = zip(inner, inner_bias, strict=True)
    hidden, slopes = _activated(activation, [_multiply(rows, w, sizes) + b.repeat(sizes, 0) for w, b in weights])
    out = _multiply(hidden, down, sizes) + down_bias.repeat(sizes, 0)
    hidden_grad = _multiply(gate * grad, down.mT, sizes)
    grads = [hidden_grad * slope for slope in slopes]
    rows_grad = np.sum([_multiply(part, w.mT, sizes) for part, w in zip(grads, inner, strict=True)], axis=0)
    return [
        plan.by_token(gate * out).sum(1),
        plan.by_token(rows_grad).sum(1),
        plan.by_token((out * grad).sum(1, keepdims=True))[..., 0],
        np.stack([_outer(rows, part, sizes) for part in grads]),
        _outer(gate * hidden, grad, sizes),
        np.stack([_outer(ones, part, sizes)[:, 0] for part in grads]),
        _outer(gate, grad, sizes)[:, 0],
    ]


def _experts_pairs(
    implementation: str, dtype: str, d_model: int, d_hidden: int, activation: Activation, use_bias: bool
) -> Pairs:
    rng = np.random.default_rng(0)
    plan = _Assignments.at_random(_group_sizes(FUSED[implementation], d_model, d_hidden))
    tokens, experts = len(plan.kept), len(plan.sizes)
    stack = 2 if activation.is_gated else 1, experts
    grad, gates, down = draw(dtype, (tokens, d_model), plan.kept.shape, (experts, d_hidden, d_model))
    # Projections that every type holds exactly, so that rounding moves none across an activation's kink.
    x = rng.integers(-1, 2, (tokens, d_model)).astype(float)
    inner = rng.integers(-1, 2, (*stack, d_model, d_hidden)) / 2 ** round(np.log2(d_model) / 2)
    biases = [use_bias * rng.integers(-2, 3, shape) / 4 for shape in [(*stack, d_hidden), (experts, d_model)]]
    # As an exchange may leave them.
    x[~plan.kept.any(1)] = grad[~plan.kept.any(1)] = np.nan
    arrays = grad, x, gates, inner, down, *biases

    def projection(kernel: jax.Array, bias: jax.Array) -> Projection:
        return Projection(kernel, bias if use_bias else None)

    def mix(x: jax.Array, gates: jax.Array, inner: jax.Array, down: jax.Array, *biases: jax.Array) -> jax.Array:
        network = Network(tuple(map(projection, inner, biases[0])), projection(down, biases[1]), activation)
        sizes, order, kept = map(jnp.asarray, plan)
        permutation = Permutation.from_order(order, sizes, kept, rows=kept.size)
        return fused.mix(network, x, gates.astype(jnp.float32), permutation, implementation)

    names = "input", "gates'", "inner weight", "down weight", "inner bias", "down bias"
    found = pairs(names, with_gradients(mix, dtype, *arrays), _experts_truth(activation, plan, *arrays))
    return {name: pair for name, pair in found.items() if use_bias or "bias" not in name}


def experts_check(
    implementation: str,
    dtype: str,
    d_model: int = 72,
    d_hidden: int = 136,
    activation: Activation = _SWIGLU,
    use_bias: bool = False,
) -> Check:
    row = FUSED[implementation]
    name = f"experts {implementation} {d_model}x{d_hidden} {activation.name}"
    if use_bias:
        name += " with biases"
    compute = functools.partial(_experts_pairs, implementation, dtype, d_model, d_hidden, activation, use_bias)
    return Check(name, dtype, compute, f"model.moe.implementation={row.instead}", can_hang=row.is_persistent)
