"""The fused operation as one loop over tiles of rows, in plain JAX: for a CPU without a C++ compiler.

On CPU, much of the separate steps' time goes into filling and re-reading buffers with a row per assignment. Here such
rows are made tile by tile, in cache.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.ops.dispatch import sum_over_slots, take
from moe.ops.dot.tile_loop import Tile, for_each_tile
from moe.ops.fused import separate
from moe.ops.fused.network import Inputs, Network, Projection, Saved
from moe.ops.precision import wide_dot, wide_type
from moe.ops.varying import zeros_like


def _project(projection: Projection, tile: Tile, rows: Float[Array, "tile d_in"]) -> Float[Array, "tile d_out"]:
    kernel, bias = projection
    out = wide_dot("mi,io->mo", rows.astype(kernel.dtype), kernel[tile.group])
    return out if bias is None else out + bias[tile.group]


def _project_back(projection: Projection, tile: Tile, grad: Float[Array, "tile d_out"]) -> Float[Array, "tile d_in"]:
    return wide_dot("mo,io->mi", grad.astype(projection.kernel.dtype), projection.kernel[tile.group])


def _accumulate(total: Projection, tile: Tile, rows: Array, out_grad: Array, bias_grads: Array) -> Projection:
    kernel = tile.add_outer(total.kernel, rows, out_grad.astype(rows.dtype))
    if total.bias is None:
        return Projection(kernel, None)
    bias = total.bias[tile.group] + bias_grads.sum(0)
    return Projection(kernel, lax.dynamic_update_index_in_dim(total.bias, bias, tile.group, 0))


def forward(inputs: Inputs, saves: bool) -> tuple[Float[Array, "tokens d"], Saved]:
    network, x, gates, plan = inputs
    tokens, rows = plan.token_of_row, plan.slot_of_row.size

    def visit(buffers: list[Array], tile: Tile) -> list[Array]:
        gathered = take(x, tile.peek(tokens))
        projections = [_project(inner, tile, gathered) for inner in network.inner]
        out = _project(network.down, tile, network.activation(*projections))
        return list(map(tile.write, buffers, [out, *projections]))

    buffers = [zeros_like(x, (rows, x.shape[1]))]
    if saves:
        buffers += separate.outline(inputs)[1]
    out, *saved = for_each_tile(visit, buffers, plan.group_sizes, rows)
    return sum_over_slots(out, gates, plan), saved


def backward(inputs: Inputs, saved: Saved, y_grad: Float[Array, "tokens d"], wanted: Inputs) -> Inputs:
    network, x, gates, plan = inputs
    tokens, rows = plan.token_of_row, plan.slot_of_row.size
    row_gates = plan.per_row(gates)

    def gated(gates: Array, *projections: Array) -> Array:
        # Gating the hidden rows yields the gates' gradient without keeping the experts' output.
        return gates * network.activation(*projections)

    def visit(grads: tuple[Network, Array, Array], tile: Tile) -> tuple[Network, Array, Array]:
        totals, rows_grad, gates_grad = grads
        gathered = jnp.where(tile.live, take(x, tile.peek(tokens)), 0)
        out_grad = jnp.where(tile.live, take(y_grad, tile.peek(tokens)), 0)
        tile_gates = tile.read(row_gates)
        projections = [tile.read(projection).astype(wide_type(x)) for projection in saved]
        hidden, pull_back = jax.vjp(gated, tile_gates, *projections)
        gate_grad, *parts = pull_back(_project_back(network.down, tile, out_grad))
        if network.down.bias is not None:
            gate_grad += wide_dot("md,d->m", out_grad, network.down.bias[tile.group])[:, None]
        inner = [
            _accumulate(total, tile, gathered, part, part) for total, part in zip(totals.inner, parts, strict=True)
        ]
        down = _accumulate(totals.down, tile, hidden.astype(x.dtype), out_grad, tile_gates * out_grad)
        terms = [_project_back(inner, tile, part) for inner, part in zip(network.inner, parts, strict=True)]
        return (
            Network(tuple(inner), down, network.activation),
            tile.write(rows_grad, sum(terms[1:], terms[0])),
            tile.write(gates_grad, gate_grad),
        )

    totals = jax.tree.map(lambda weights: zeros_like(x, weights.shape, wide_type(x)), network)
    start = totals, zeros_like(x, (rows, x.shape[1])), jnp.zeros_like(row_gates)
    totals, rows_grad, gates_grad = for_each_tile(visit, start, plan.group_sizes, rows)
    network_grad = jax.tree.map(lambda total: total.astype(x.dtype), totals)
    x_grad = sum_over_slots(rows_grad, jnp.ones_like(gates), plan)
    return Inputs(network_grad, x_grad, plan.per_slot(gates_grad[:, 0]), plan)
