"""Which mesh axes split what. Everything here reads the mesh of `jax.set_mesh` and works without one."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

from moe.errors import UsageError

T = TypeVar("T")

EXPERT_AXIS = "expert"

# Logical axis of an array -> the mesh axes that split it. Any other logical axis is whole on each device.
RULES = {
    "batch": ("data", "fsdp", EXPERT_AXIS),
    "experts": (EXPERT_AXIS,),
}


def mesh_axes(logical_axis: str) -> tuple[str, ...]:
    """The axes of the current mesh that split `logical_axis`. Inside `shard_map` nothing is left to split."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(a for a in RULES.get(logical_axis, ()) if a in mesh.axis_names and a not in mesh.manual_axes)


def shard_count(logical_axis: str) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in mesh_axes(logical_axis))


def spec(*logical_axes: str) -> P:
    return P(*(mesh_axes(axis) or None for axis in logical_axes))


def check_divides(what: str, size: int, logical_axis: str) -> None:
    shards = shard_count(logical_axis)
    if size % shards:
        shape = jax.sharding.get_abstract_mesh().shape
        axes = " x ".join(f"{axis}={shape[axis]}" for axis in mesh_axes(logical_axis))
        below = size // shards * shards
        nearest = " or ".join(str(n) for n in (below, below + shards) if n)
        raise UsageError(f"{what} is {size}, which does not divide over the mesh's {axes}. Use {nearest}.")


def check_mesh_is_set(module: nnx.Module) -> None:
    if jax.sharding.get_abstract_mesh().empty and any(
        jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(module)[:1]
    ):
        raise UsageError("These weights live on a mesh that is not set. Make the call under the same jax.set_mesh.")


def constrain(x: jax.Array, *logical_axes: str) -> jax.Array:
    """Pins the layout of `x`. For use under Auto axes, that is, within `with_auto_axes`."""
    if not any(mesh_axes(axis) for axis in logical_axes):
        return x
    return jax.lax.with_sharding_constraint(x, spec(*logical_axes))


def with_auto_axes(f: Callable[..., T], out_specs: Any) -> Callable[..., T]:
    """Runs `f` as if the mesh were Auto, so that one body serves both kinds. `out_specs` types the results."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    if not explicit:
        return f

    def keep_explicit(entry: str | tuple[str, ...] | None) -> tuple[str, ...] | None:
        axes = (entry,) if isinstance(entry, str) else entry or ()
        return tuple(axis for axis in axes if axis in explicit) or None

    out_specs = jax.tree.map(lambda s: P(*map(keep_explicit, s)), out_specs)
    return jax.sharding.auto_axes(f, axes=explicit, out_sharding=out_specs)


def per_batch_shard(f: Callable[..., T], *logical_axes: str) -> Callable[..., T]:
    """Runs `f` on each device's part of the batch. One logical axis per argument names what splits its first axis."""
    if shard_count("batch") == 1:
        return f
    mapped = jax.shard_map(f, in_specs=tuple(map(spec, logical_axes)), out_specs=spec("batch"), check_vma=False)
    return with_auto_axes(mapped, spec("batch"))


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _initialize(init: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, ...], axis: str) -> jax.Array:
    return with_auto_axes(lambda key: constrain(init(key, shape), axis), spec(axis))(key)


def expert_param(init: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, ...]) -> nnx.Param:
    """A parameter with experts first. Each device draws only its own part, and the values are the same on any mesh."""
    return nnx.Param(_initialize(init, key, shape, "experts"), logical_axes=("experts",))


def shard_experts(module: nnx.Module) -> None:
    """Splits the first axis of every variable in `module` over the expert axis, in place."""
    for _, variable in nnx.iter_graph(module):
        if isinstance(variable, nnx.Variable) and "logical_axes" not in variable.get_metadata():
            variable.set_metadata(logical_axes=("experts",))
            place = with_auto_axes(lambda x: constrain(x, "experts"), spec("experts"))
            variable.set_value(jax.jit(place)(variable.get_value()))


def state_specs(state: T) -> T:
    """The PartitionSpec of each array in a tree of variables. Optax states mirror the variables, so they work too."""

    def specs(node: Any) -> Any:
        axes = node.get_metadata().get("logical_axes", ()) if isinstance(node, nnx.Variable) else ()
        return jax.tree.map(lambda _: spec(*axes), node)

    return jax.tree.map(specs, state, is_leaf=lambda node: isinstance(node, nnx.Variable))
