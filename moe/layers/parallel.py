"""Running a module on each device's shards. Every gather of a weight or an activation is written out here.

A module runs on its own part of the batch, with whole sequences. Its weights are gathered over `fsdp`, and stay split
over `expert` and `tensor`. So each device of the tensor axis computes a share of the result, and the shares add up.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.ops.derivatives import with_transpose
from moe.sharding import EXPERT_AXIS, TENSOR_AXIS, name_of


def offset(local: int, whole: int) -> Int[Array, ""] | int:
    """Returns where this device's `local` entries start, of `whole` that are split over the tensor axis."""
    return 0 if local == whole else lax.axis_index(name_of(TENSOR_AXIS)) * local


def total(x: Array, local: int, whole: int) -> Array:
    """Turns a sum over this device's `local` entries into that over all that are split over the tensor axis."""
    return x if local == whole else lax.psum(x, name_of(TENSOR_AXIS))


def _counted_once(x: Array) -> Array:
    return jnp.where(lax.axis_index(name_of(TENSOR_AXIS)) == 0, x, 0)


def _all_gather(x: Array, axis: str, dimension: int, stored: DTypeLike, sent: DTypeLike) -> Array:
    """Gathers values in the type they are used in, and sums their gradients in the type they are stored in."""

    def gather(_: None, x: Array) -> Array:
        return lax.all_gather(x.astype(sent), axis, axis=dimension, tiled=True)

    def scatter(_: None, grad: Array) -> Array:
        return lax.psum_scatter(grad.astype(stored), axis, scatter_dimension=dimension, tiled=True)

    return with_transpose("all_gather", gather, scatter, None, x)


def _gathered(x: Array, spec: P, staying: tuple[str, ...], dtype: DTypeLike | None = None) -> Array:
    for dimension, entry in enumerate(spec):
        for axis in reversed((entry,) if isinstance(entry, str) else entry or ()):
            if axis not in staying and lax.axis_size(axis) > 1:
                x = _all_gather(x, axis, dimension, x.dtype, dtype or x.dtype)
    return x


def _shard_map(
    f: Callable[..., Any], module: Any, x: Any, per_token: Any, out_specs: Any, sequence_parallel: bool, splits: bool
) -> Any:
    sharding.check_layout(module)
    specs, x_spec = sharding.state_specs(module), sharding.spec(*sharding.activations(sequence_parallel))
    batch_axes, is_shared = sharding.mesh_axes("batch"), sharding.shard_count("d_hidden") > 1
    staying = (name_of(EXPERT_AXIS), name_of(TENSOR_AXIS)) if splits else (name_of(EXPERT_AXIS),)
    # Our own modules compute in their `dtype` or else their input's. A user's might need its weights as they are.
    dtype = (getattr(module, "dtype", None) or x.dtype) if splits and x is not None else None

    def prepare(node: Any, spec: Any) -> Any:
        node = jax.tree.map(lambda array, spec: _gathered(array, spec, staying, dtype), node, spec)
        is_added = sharding.is_variable(node) and node.get_metadata().get("added_to_shares")
        return jax.tree.map(_counted_once, node) if is_added and is_shared else node

    def on_device(module: Any, x: Any, per_token: Any) -> Any:
        with jax.named_scope("gather"):
            module = jax.tree.map(prepare, module, specs, is_leaf=sharding.is_variable)
            x = None if x is None else _gathered(x, x_spec, batch_axes)
        return f(module, x, *per_token)

    in_specs = specs, x_spec, sharding.spec("batch")
    return jax.shard_map(on_device, in_specs=in_specs, out_specs=out_specs, check_vma=False)(module, x, per_token)


def shares(
    f: Callable[..., Any], module: Any, x: Float[Array, "batch seq d"] | None, *per_token: Any, sequence_parallel: bool
) -> Any:
    """Returns `f(module, x, *per_token)` of each device of the tensor axis, stacked on a new first axis."""

    def stacked(*arguments: Any) -> Any:
        return jax.tree.map(lambda share: share[None], f(*arguments))

    if not sharding.is_split():
        return stacked(module, x, *per_token)
    return _shard_map(stacked, module, x, per_token, sharding.spec("shares", "batch"), sequence_parallel, True)


def on_shards(f: Callable[..., Array], *, sequence_parallel: bool, splits: bool = True) -> Callable[..., Array]:
    """Makes `f(module, x, *per_token)` run on shards, with its result laid out as activations are. Needs Auto axes.

    Args:
      splits: False for a module that may not be a sum over its hidden units. It runs whole on each tensor device.
    """
    if not sharding.is_split():
        return f
    layout, tensor = sharding.activations(sequence_parallel), name_of(TENSOR_AXIS)

    def share(*arguments: Any) -> Array:
        y = f(*arguments) if splits else _counted_once(f(*arguments))
        return lax.psum_scatter(y, tensor, scatter_dimension=1, tiled=True) if sequence_parallel else y[None]

    def apply(module: Any, x: Float[Array, "batch seq d"] | None, *per_token: Any) -> Float[Array, "batch seq d"]:
        if sharding.shard_count("d_hidden") == 1:
            return _shard_map(f, module, x, per_token, sharding.spec(*layout), sequence_parallel, splits)
        if sequence_parallel:
            return _shard_map(share, module, x, per_token, sharding.spec(*layout), True, splits)
        # Summed outside, since the gradient of a psum inside would be a second all-reduce.
        stacked = _shard_map(share, module, x, per_token, sharding.spec("shares", "batch"), False, splits)
        return sharding.constrain(lax.reduce_sum(stacked, (0,)), *layout)

    return apply
