"""The fused operation on Pallas Mosaic GPU kernels, for Hopper.

Rows are gathered as a product reads them, and activated before it writes them. The gates' gradient comes from the
hidden units, so the experts' output is never kept. All that has a row for each assignment is in the padded layout.
"""

import jax
import jax.numpy as jnp
from jax import Ref
from jaxtyping import Array, Float

from moe.ops.activations import Activation
from moe.ops.dispatch import collect
from moe.ops.fused.network import Inputs, Network, Projection, Saved
from moe.ops.mosaic.layout import TILE, Layout, narrowed, widened
from moe.ops.mosaic.pipeline import Block, Term
from moe.ops.mosaic.products import Products, gathered
from moe.ops.precision import wide_dot


def _biased(block: Block, biases: list[Ref | None]) -> list[Array]:
    pairs = zip(block.totals, biases, strict=True)
    return [total if bias is None else total + block.per_column(bias) for total, bias in pairs]


def _finish_up(block: Block, activation: Activation, biases: list[Ref | None], results: list[Ref]) -> None:
    hidden, *saved = results
    projections = _biased(block, biases)
    for ref, projection in zip(saved, projections, strict=False):
        block.store(ref, projection)
    block.store(hidden, activation.in_kernel(*projections))


def _finish_down(block: Block, extras: tuple[Ref | None, Ref], results: list[Ref]) -> None:
    bias, gates = extras
    block.store(results[0], _biased(block, [bias])[0] * block.per_row(gates))


def _finish_hidden_grad(
    block: Block, activation: Activation, extras: tuple[list[Ref], Ref], results: list[Ref]
) -> None:
    saved, gates = extras
    gated_hidden, *projection_grads, gate_grads = results
    grad, gate = block.totals[0], block.per_row(gates)
    hidden, grads = activation.in_kernel_with_gradients(gate * grad, *map(block.load, saved))
    block.store_row_sums(gate_grads, grad * hidden)
    for ref, value in zip([gated_hidden, *projection_grads], [gate * hidden, *grads], strict=True):
        block.store(ref, value)


def _padded(inputs: Inputs) -> tuple[Layout, Inputs]:
    """Returns the padded layout and the inputs in it, with a gate for each row. The padding's gates are zero."""
    network, x, gates, plan = inputs
    layout = Layout.of(plan.group_sizes, plan.slot_of_row.size)
    row_gates = layout.spread(plan.per_row(gates)[:, 0].astype(jnp.float32), 0)
    return layout, Inputs(jax.tree.map(widened, network), x, row_gates, layout.padded(plan))


def forward(inputs: Inputs, saves: bool, interpret: bool = False) -> tuple[Float[Array, "tokens d"], Saved]:
    layout, (network, x, gates, plan) = _padded(inputs)
    products = Products(layout, interpret)
    kernels, biases = map(list, zip(*network.inner, strict=True))
    up = Term(gathered(x, plan.token_of_row), kernels)
    hidden, *saved = products.over_rows(
        "experts_up", [up], _finish_up, network.activation, extras=biases, results=1 + saves * len(kernels)
    )
    down = Term(hidden, [network.down.kernel])
    (out,) = products.over_rows("experts_down", [down], _finish_down, extras=(network.down.bias, gates))
    return narrowed(collect(out, plan), x.shape), saved


def backward(
    inputs: Inputs, saved: Saved, y_grad: Float[Array, "tokens d"], wanted: Inputs, interpret: bool = False
) -> Inputs:
    """Returns every gradient. XLA drops the kernels whose results are not wanted."""
    layout, (network, x, gates, plan) = _padded(inputs)
    products = Products(layout, interpret)
    rows, out_grad = (gathered(tokens, plan.token_of_row) for tokens in (x, y_grad))
    gated_hidden, *grads, gate_grads = products.over_rows(
        "experts_hidden_grad",
        [Term(out_grad, [network.down.kernel])],
        _finish_hidden_grad,
        network.activation,
        extras=(saved, gates),
        results=1 + len(saved),
        row_sums=True,
        transposed=True,
    )
    gate_grads = gate_grads.sum(0)
    terms = [Term(grad, [inner.kernel]) for grad, inner in zip(grads, network.inner, strict=True)]
    (rows_grad,) = products.over_rows("experts_input_grad", terms, transposed=True)
    inner = [Projection(grad, None) for grad in products.outer("experts_inner_grad", rows, grads)]
    down = Projection(products.outer("experts_down_grad", gated_hidden, [out_grad])[0], None)

    # A bias is a kernel of one row, whose input is 1 on the way up and the gate on the way down.
    if any(projection.bias is not None for projection in network.inner):
        bias_grads = products.outer("experts_inner_grad", jnp.ones((gates.size, TILE), x.dtype), grads)
        for index, projection in enumerate(network.inner):
            inner[index] = inner[index]._replace(bias=None if projection.bias is None else bias_grads[index][:, 0])
    if network.down.bias is not None:
        (bias_grad,) = products.outer("experts_down_grad", widened(gates[:, None].astype(x.dtype)), [out_grad])
        down = down._replace(bias=bias_grad[:, 0])
        by_expert = wide_dot("td,ed->te", out_grad.matrix, network.down.bias)
        gate_grads += by_expert[plan.token_of_row, layout.group_of_tile.repeat(TILE)]

    padded_grads = Network(tuple(inner), down, network.activation), collect(rows_grad, plan)
    network_grad, x_grad = jax.tree.map(lambda grad, like: narrowed(grad, like.shape), padded_grads, inputs[:2])
    return Inputs(network_grad, x_grad, plan.per_slot(gate_grads).astype(inputs.gates.dtype), inputs.plan)
