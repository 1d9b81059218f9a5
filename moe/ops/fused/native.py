"""The fused operation in C++: the default on CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe.ops.activations import Activation
from moe.ops.fused.network import Inputs, Network, Projection, Saved
from moe.ops.native import call

_ACTIVATIONS = ("swiglu", "clamped_swiglu", "geglu", "gelu", "relu", "relu2")  # In the order of activation.h.
_NOTHING = (0, 0)  # The shape of an array that is absent, or not wanted.


def _options(activation: Activation) -> list[float]:
    options = dict(activation.options)
    return [_ACTIVATIONS.index(activation.name), options.get("limit", 0), options.get("alpha", 0)]


def _six_parts(network: Network) -> list[Array | None]:
    """Returns the kernel and bias of up, gate and down."""
    gate = network.inner[1] if network.activation.is_gated else (None, None)
    return [*network.inner[0], *gate, *network.down]


def _operands(inputs: Inputs) -> list[Array]:
    network, x, gates, plan = inputs
    weights = [jnp.zeros(_NOTHING, x.dtype) if part is None else part for part in _six_parts(network)]
    indices = [array.astype(jnp.int32) for array in (plan.slot_of_row, plan.group_sizes)]
    return [*weights, x, gates.astype(jnp.float32), *indices]


def forward(inputs: Inputs, saves: bool) -> tuple[Float[Array, "tokens d"], Saved]:
    network, x, _, plan = inputs
    rows = plan.slot_of_row.size
    up = (rows, network.d_hidden) if saves else _NOTHING
    gate = up if network.activation.is_gated else _NOTHING
    shapes = [x.shape, up, gate, (rows, x.shape[1])]
    y, *saved, _ = call("experts_forward", _operands(inputs), shapes, _options(network.activation))
    return y.astype(x.dtype), [projection.astype(x.dtype) for projection in saved[: len(network.inner)]]


def backward(inputs: Inputs, saved: Saved, y_grad: Float[Array, "tokens d"], wanted: Inputs) -> Inputs:
    network, x, gates, plan = inputs
    parts = zip(_six_parts(network), _six_parts(wanted.network), strict=True)
    shapes = [part.shape if part is not None and is_wanted else _NOTHING for part, is_wanted in parts]
    shapes += [x.shape, gates.shape, (plan.slot_of_row.size, x.shape[1])]
    saved = [projection.astype(jnp.float32) for projection in saved]
    operands = [*_operands(inputs), saved[0], saved[-1], y_grad]
    *weight_grads, x_grad, gates_grad, _ = call("experts_backward", operands, shapes, _options(network.activation))

    def projection_grad(projection: Projection, index: int) -> Projection:
        kernel, bias = weight_grads[2 * index : 2 * index + 2]
        return Projection(kernel, None if projection.bias is None else bias)

    inner = tuple(projection_grad(projection, index) for index, projection in enumerate(network.inner))
    network_grad = Network(inner, projection_grad(network.down, 2), network.activation)
    network_grad, x_grad = jax.tree.map(lambda grad: grad.astype(x.dtype), (network_grad, x_grad))
    return Inputs(network_grad, x_grad, gates_grad.astype(gates.dtype), plan)
