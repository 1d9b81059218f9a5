"""The reference of the fused operation, and its sample operands."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from moe.ops import fused
from moe.ops.activations import Activation
from moe.ops.dispatch import Permutation
from moe.ops.dot.reference import matmul, outer
from moe.ops.fused.network import Network, Projection
from moe.ops.sample import AnyArray, Sample, astype, normal

Hidden = Float[AnyArray, "rows d_hidden"]


class Assignments(NamedTuple):
    sizes: Int[AnyArray, " experts"]
    order: Int[AnyArray, " rows"]  # The slots by expert, the dropped ones last.
    kept: Bool[AnyArray, "tokens k"]

    @property
    def tokens(self) -> Int[AnyArray, " rows"]:
        return self.order // self.kept.shape[1]


class Steps(NamedTuple):
    """The values and gradients of each row, so that a single kernel can be checked too."""

    projections: list[Hidden]
    hidden: Hidden
    gated_hidden: Hidden
    gated_out: Float[AnyArray, "rows d"]
    gate_grads: Float[AnyArray, "rows 1"]
    projection_grads: list[Hidden]
    rows_grad: Float[AnyArray, "rows d"]
    network_grad: Network


def steps(plan: Assignments, grad: AnyArray, network: Network, x: AnyArray, gates: AnyArray) -> Steps:
    """Computes in NumPy or in JAX, whichever the arrays are."""
    xp, sizes = x.__array_namespace__(), plan.sizes
    rows, grad, gate = x[plan.tokens], grad[plan.tokens], gates.ravel()[plan.order, None]
    ones = xp.ones_like(gate)

    def project(projection: Projection, rows: AnyArray) -> AnyArray:
        out = matmul(rows, projection.kernel, sizes)
        return out if projection.bias is None else out + matmul(ones, projection.bias[:, None], sizes)

    def weight_grads(projection: Projection, rows: AnyArray, grad: AnyArray) -> Projection:
        bias_grad = None if projection.bias is None else outer(ones, grad, sizes)[:, 0]
        return Projection._make([outer(rows, grad, sizes), bias_grad])

    projections = [project(inner, rows) for inner in network.inner]
    # JAX gives the activation and its slopes, element by element and on no kernel of ours.
    hidden, pull_back = jax.vjp(network.activation.__call__, *astype(projections, np.float32))
    hidden, *slopes = map(xp.asarray, (hidden, *pull_back(jnp.ones_like(hidden))))
    out = project(network.down, hidden)
    hidden_grad = matmul(gate * grad, network.down.kernel.mT, sizes)
    grads = [hidden_grad * slope for slope in slopes]
    pairs = list(zip(network.inner, grads, strict=True))
    inner_grads = tuple(weight_grads(inner, rows, own) for inner, own in pairs)
    return Steps(
        projections=projections,
        hidden=hidden,
        gated_hidden=gate * hidden,
        gated_out=gate * out,
        gate_grads=(out * grad).sum(1, keepdims=True),
        projection_grads=grads,
        rows_grad=xp.stack([matmul(own, inner.kernel.mT, sizes) for inner, own in pairs]).sum(0),
        network_grad=Network(inner_grads, weight_grads(network.down, hidden, gate * grad), network.activation),
    )


def _reference(plan: Assignments, grad: AnyArray, *inputs: PyTree) -> list[PyTree]:
    def by_slot(rows: Float[AnyArray, "rows d"]) -> Float[AnyArray, "tokens k d"]:
        slots = rows[plan.order.argsort()].reshape(*plan.kept.shape, -1)
        return rows.__array_namespace__().where(plan.kept[..., None], slots, 0)

    found = steps(plan, grad, *inputs)
    y, x_grad, gates_grad = map(by_slot, (found.gated_out, found.rows_grad, found.gate_grads))
    return [y.sum(1), found.network_grad, x_grad.sum(1), gates_grad[..., 0]]


def _op(implementation: str, plan: Assignments, network: Network, x: Array, gates: Array) -> Array:
    sizes, order, kept = map(jnp.asarray, plan)
    return fused.mix(network, x, gates, Permutation.from_order(order, sizes, kept, rows=kept.size), implementation)


def sample(
    dtype: str,
    sizes: Int[np.ndarray, " experts"],
    d_model: int,
    d_hidden: int,
    activation: Activation,
    *,
    slots: int = 2,
    use_bias: bool = False,
    dead_rows: int = 0,
    is_exact: bool = False,
) -> Sample:
    """Returns operands for experts that get `sizes` rows. A token that keeps no slot holds NaN, as an exchange may.

    Args:
      is_exact: Every type holds the projections exactly, so that rounding moves none across an activation's kink.
        That is no use for timing, since a GPU multiplies such simple numbers faster.
    """
    rng, tokens = np.random.default_rng(0), -(-(sizes.sum() + dead_rows) // slots)
    order = rng.permutation(tokens * slots).astype(np.int32)
    kept = (order.argsort() < sizes.sum()).reshape(tokens, slots)

    def draw(*shape: int, scale: float = 1) -> np.ndarray:
        values = rng.integers(-1, 2, shape, np.int8) if is_exact else rng.standard_normal(shape, np.float32)
        return (np.float32(scale) * values).astype(jnp.dtype(dtype))

    def projection(kernel: np.ndarray) -> Projection:
        return Projection._make([kernel, draw(*kernel.shape[::2], scale=0.5) if use_bias else None])

    x, scale = draw(tokens, d_model), 2.0 ** -round(np.log2(d_model) / 2)
    kernels = [draw(len(sizes), d_model, d_hidden, scale=scale) for _ in range(2 if activation.is_gated else 1)]
    grad, gates, down = normal(dtype, x.shape, kept.shape, (len(sizes), d_hidden, d_model))
    down *= down.dtype.type(d_hidden**-0.5)
    x[~kept.any(1)] = grad[~kept.any(1)] = np.nan
    network = Network(tuple(map(projection, kernels)), projection(down), activation)
    inputs = {"network": network, "x": x, "gates": gates.astype(np.float32)}
    return Sample(_op, _reference, Assignments(sizes.astype(np.int32), order, kept), grad, inputs)
