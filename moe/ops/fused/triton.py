"""The fused operation on Pallas Triton kernels: the default on NVIDIA GPUs from Ampere on.

Rows are gathered as a product reads them, and activated before it writes them. The gates' gradient comes from the
hidden units, so the experts' output is never kept.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe.ops.dispatch import Permutation, collect
from moe.ops.fused.network import Inputs, Network, Projection, Saved
from moe.ops.fused.triton_kernels import Kernels
from moe.ops.triton.access import Rows


def _rows(x: Float[Array, "tokens d"], plan: Permutation) -> Rows:
    return Rows(x, plan.token_of_row.astype(jnp.int32))


def forward(inputs: Inputs, saves: bool, interpret: bool = False) -> tuple[Float[Array, "tokens d"], Saved]:
    network, x, gates, plan = inputs
    kernels = Kernels(plan.group_sizes, network.activation, interpret)
    hidden, saved = kernels.up(_rows(x, plan), network.inner, saves)
    return collect(kernels.down(hidden, network.down, plan.per_row(gates)[:, 0]), plan), saved


def backward(
    inputs: Inputs, saved: Saved, y_grad: Float[Array, "tokens d"], wanted: Inputs, interpret: bool = False
) -> Inputs:
    """XLA drops the kernels whose results are not wanted."""
    network, x, gates, plan = inputs
    kernels = Kernels(plan.group_sizes, network.activation, interpret)
    out_grad = _rows(y_grad, plan)
    row_gates = plan.per_row(gates)
    grads, gated_hidden, gate_grads = kernels.hidden_grad(out_grad, network.down.kernel, saved, row_gates[:, 0])
    x_grad = collect(kernels.input_grad(grads, [inner.kernel for inner in network.inner]), plan)

    # A bias is a kernel of one row, whose input is 1 on the way up and the gate on the way down.
    kernel_grads = kernels.inner_grad(_rows(x, plan), grads)
    bias_grads = kernels.inner_grad(Rows(jnp.ones_like(row_gates, x.dtype)), grads)
    inner = [
        Projection(kernel_grad, None if projection.bias is None else bias_grad[:, 0])
        for projection, kernel_grad, bias_grad in zip(network.inner, kernel_grads, bias_grads, strict=True)
    ]
    down = Projection(kernels.down_grad(gated_hidden, out_grad), None)
    if network.down.bias is not None:
        down = down._replace(bias=kernels.down_grad(row_gates.astype(x.dtype), out_grad)[:, 0])
        gate_grads += kernels.bias_term(out_grad, network.down.bias)

    network_grad = Network(tuple(inner), down, network.activation)
    return Inputs(network_grad, x_grad, plan.per_slot(gate_grads).astype(gates.dtype), plan)
