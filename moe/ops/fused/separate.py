"""The fused operation as separate steps. It defines the result, and gives the derivatives that no kernel does."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe.ops.counting import counted_as
from moe.ops.dispatch import combine, dispatch
from moe.ops.dot import ragged_dot
from moe.ops.fused.network import Inputs, Projection, Saved
from moe.ops.mosaic.layout import padded_shape
from moe.ops.varying import zeros_like


def _by_first_expert(projection: Projection, rows: Float[Array, "m d_in"], *_: object) -> Float[Array, "m d_out"]:
    out = rows @ projection.kernel[0]
    return out if projection.bias is None else out + projection.bias[0]


@counted_as(_by_first_expert)
def project(
    projection: Projection, rows: Float[Array, "m d_in"], group_sizes: Int[Array, " g"], implementation: str | None
) -> Float[Array, "m d_out"]:
    out = ragged_dot(rows, projection.kernel, group_sizes, implementation)
    if projection.bias is None:
        return out
    # As a product with ones, the bias skips dead rows and its gradient needs no scatter.
    ones = jnp.ones((rows.shape[0], 1), rows.dtype)
    return out + ragged_dot(ones, projection.bias[:, None], group_sizes, implementation)


def mix(inputs: Inputs, implementation: str | None = None) -> Float[Array, "tokens d"]:
    network, x, gates, plan = inputs
    rows = dispatch(x, plan)
    hidden = network.activation(*(project(inner, rows, plan.group_sizes, implementation) for inner in network.inner))
    return combine(project(network.down, hidden, plan.group_sizes, implementation), gates, plan)


def shapes(inputs: Inputs, is_padded: bool = False) -> tuple[Float[Array, "tokens d"], Saved]:
    """Returns zeros in the shapes of a forward pass's results."""
    network, x, _, plan = inputs
    shape = plan.slot_of_row.size, network.d_hidden
    if is_padded:
        shape = padded_shape(shape, plan.group_sizes.size)
    return zeros_like(x, x.shape), [zeros_like(x, shape) for _ in network.inner]
