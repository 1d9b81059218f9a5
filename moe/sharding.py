"""Which mesh axes split what. Everything here reads the mesh of `jax.set_mesh` and works without one."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from moe.errors import UsageError, warn

T = TypeVar("T")
Variable = TypeVar("Variable", bound=nnx.Variable)

EXPERT_AXIS, TENSOR_AXIS = "expert", "tensor"
# Outermost first, so that the axes which talk the most lie between neighbouring devices.
MESH_AXES = ("data", "fsdp", EXPERT_AXIS, TENSOR_AXIS)

# Logical axis of an array -> the mesh axes that split it. Any other logical axis is whole on each device.
RULES = {
    # Of activations:
    "batch": ("data", "fsdp", EXPERT_AXIS),
    "seq": (TENSOR_AXIS,),  # Between blocks, with sequence parallelism.
    "shares": (TENSOR_AXIS,),  # Partial results.
    # Of weights:
    "num_experts": (EXPERT_AXIS,),
    "d_model": ("fsdp",),
    "d_hidden": (TENSOR_AXIS,),
    "heads": (TENSOR_AXIS,),
    "vocab_size": (TENSOR_AXIS,),
}


# Pairs of one of `MESH_AXES`, or of None for no use, and the user's name. Compiled programs are told apart by it.
_names = jax.make_user_context(())


class axis_names(contextlib.ExitStack):
    """Tells the layers what your mesh calls its axes. Like `jax.set_mesh`, use it as a call or in a `with` block.

    Args:
      unused: Axes of the mesh that the layers should not use or warn of. Their devices repeat the same work.

    Example:
      mesh = jax.make_mesh((1, 1), ("dp", "ep"))
      with jax.set_mesh(mesh), moe.axis_names(data="dp", expert="ep"):
          layer = moe.MoE(32, 16, 4, 2, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        *,
        data: str | None = None,
        fsdp: str | None = None,
        expert: str | None = None,
        tensor: str | None = None,
        unused: Collection[str] = (),
    ) -> None:
        super().__init__()
        pairs: list[tuple[str | None, str]] = [
            (ours, name) for ours, name in zip(MESH_AXES, (data, fsdp, expert, tensor), strict=True) if name is not None
        ]
        pairs += [(None, name) for name in ([unused] if isinstance(unused, str) else unused)]
        names = [name for _, name in pairs]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise UsageError(f"Each axis needs one name of its own, got {names}. The expert axis splits the batch too.")
        self.enter_context(_names(tuple(pairs)))


def name_of(axis: str, mesh: jax.sharding.Mesh | None = None) -> str:
    """Returns what `mesh`, by default the current one, calls one of `MESH_AXES`, or "" if it lacks that axis."""
    present = (mesh or jax.sharding.get_abstract_mesh()).axis_names
    uses = {name: name for name in MESH_AXES} | {name: ours for ours, name in _names.value}
    return next((name for name in reversed(uses) if name in present and uses[name] == axis), "")


def warn_of_idle_axes() -> None:
    mesh = jax.sharding.get_abstract_mesh()
    known = {*map(name_of, MESH_AXES), *(name for ours, name in _names.value if ours is None), *mesh.manual_axes}
    if idle := [name for name, size in mesh.shape.items() if size > 1 and name not in known]:
        warn(
            f"The layer has no use for the mesh axes {idle}, so their devices all hold the same experts and do the "
            f"same work. It knows {list(MESH_AXES)}. Say what yours are, as in moe.axis_names(expert={idle[-1]!r}), "
            f"or moe.axis_names(unused={idle})."
        )


def mesh_axes(logical_axis: str) -> tuple[str, ...]:
    """Returns the axes of the current mesh that split `logical_axis`. Inside `shard_map` nothing is left to split."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(name for name in map(name_of, RULES.get(logical_axis, ())) if name and name not in manual)


def shard_count(logical_axis: str) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in mesh_axes(logical_axis))


def is_split() -> bool:
    return any(shard_count(axis) > 1 for axis in RULES)


def activations(sequence_parallel: bool) -> tuple[str, ...]:
    """Returns the logical axes of what passes between blocks."""
    return ("batch", "seq") if sequence_parallel else ("batch",)


def spec(*axes: str) -> P:
    return P(*(mesh_axes(axis) or None for axis in axes))


def check_divides(what: str, size: int, logical_axis: str) -> None:
    shards = shard_count(logical_axis)
    if size % shards:
        shape = jax.sharding.get_abstract_mesh().shape
        axes = " x ".join(f"{axis}={shape[axis]}" for axis in mesh_axes(logical_axis) if shape[axis] > 1)
        below = size // shards * shards
        nearest = " or ".join(str(n) for n in (below, below + shards) if n)
        raise UsageError(f"{what} is {size}, which does not divide over the mesh's {axes}. Use {nearest}.")


def check_activations(shape: tuple[int, ...], sequence_parallel: bool) -> None:
    names = "The batch size", "With sequence_parallel, the sequence length"
    for name, size, axis in zip(names, shape, activations(sequence_parallel), strict=False):
        check_divides(name, size, axis)


def check_mesh_is_set(module: nnx.Module) -> None:
    if jax.sharding.get_abstract_mesh().empty and any(
        jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(module)[:1]
    ):
        raise UsageError("These weights live on a mesh that is not set. Make the call under the same jax.set_mesh.")


def constrain(x: jax.Array, *axes: str) -> jax.Array:
    """Pins the layout of `x`. For use under Auto axes, that is, within `with_auto_axes`."""
    if not any(mesh_axes(axis) for axis in axes):
        return x
    return jax.lax.with_sharding_constraint(x, spec(*axes))


def replicate(tree: T) -> T:
    """Puts results whole on every device, so that any process can read them. For use under Auto axes."""
    return jax.lax.with_sharding_constraint(tree, P()) if is_split() else tree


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


def jit(f: Callable[..., T], out_specs: Any) -> Callable[..., T]:
    """Jits `with_auto_axes(f)` once, so that a notebook's second call compiles nothing."""
    return _jitted(f, out_specs, jax.sharding.get_abstract_mesh().explicit_axes)


@functools.cache
def _jitted(f: Callable[..., T], out_specs: Any, _explicit_axes: tuple[str, ...]) -> Callable[..., T]:
    return jax.jit(with_auto_axes(f, out_specs))


def abstract_mesh(sizes: Mapping[str, int]) -> jax.sharding.AbstractMesh:
    """Returns a mesh without devices. Its axes are Auto, as a run's are, though newer JAX defaults to Explicit."""
    return jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), (jax.sharding.AxisType.Auto,) * len(sizes))


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def logical_axes(node: Any) -> tuple[str, ...]:
    return node.get_metadata().get("logical_axes", ()) if is_variable(node) else ()


@dataclasses.dataclass(frozen=True)
class _AxisRules:
    """Flax's `sharding_rules` for a variable: by the current mesh, or else by that under which it was made.

    They compare equal on any mesh, so that a model's tree structure does not depend on one.
    """

    axes: tuple[str, ...]
    as_made: P = dataclasses.field(compare=False)

    def __iter__(self) -> Iterator[tuple[str, object]]:
        layout = self.as_made if jax.sharding.get_abstract_mesh().empty else spec(*self.axes)
        return zip(self.axes, layout, strict=True)


def declare(variable: Variable, *axes: str) -> Variable:
    """Gives a variable its logical axes, in place, for us and for `nnx.get_partition_spec`. It moves no data."""
    # Eager sharding would have Flax ask for a mesh whenever an optimizer copies the variable.
    rules = _AxisRules(axes, spec(*axes))
    variable.set_metadata(logical_axes=axes, out_sharding=axes, sharding_rules=rules, eager_sharding=False)
    return variable


def check_layout(module: Any) -> None:
    """Refuses a module whose weights do not divide over the current mesh."""
    for variable in jax.tree.leaves(module, is_leaf=is_variable):
        for axis, size in zip(logical_axes(variable), jnp.shape(variable), strict=False):
            check_divides(axis, size, axis)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _initialize(init: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, ...], axes: Any) -> jax.Array:
    return with_auto_axes(lambda key: constrain(init(key, shape), *axes), spec(*axes))(key)


def param(
    init: Callable[..., jax.Array],
    key: jax.Array,
    shape: tuple[int, ...],
    *axes: str,
    kind: type[nnx.Param] = nnx.Param,
    **metadata: Any,
) -> nnx.Param:
    """Makes a sharded parameter. Each device draws only its own part, and the values are the same on any mesh."""
    for axis, size in zip(axes, shape, strict=True):
        check_divides(axis, size, axis)
    return declare(kind(_initialize(init, key, shape, axes), **metadata), *axes)


@functools.partial(jax.jit, static_argnums=1)
def place(x: jax.typing.ArrayLike, axes: tuple[str, ...]) -> jax.Array:
    return with_auto_axes(lambda x: constrain(x, *axes), spec(*axes))(x)


def zeros(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, *axes: str) -> jax.Array:
    mesh = jax.sharding.get_mesh()
    return jnp.zeros(shape, dtype, device=None if mesh.empty else jax.NamedSharding(mesh, spec(*axes)))


def has_expert_axis(node: Any) -> bool:
    return logical_axes(node)[:1] == ("num_experts",)


def split_over_fsdp(variable: nnx.Variable) -> None:
    """Declares the layout of a plain matrix: along its longest axis that divides."""
    fitting = [axis for axis, size in enumerate(variable.shape) if size % shard_count("d_model") == 0]
    if variable.ndim > 1 and fitting and not logical_axes(variable):
        longest = max(fitting, key=lambda axis: variable.shape[axis])
        declare(variable, *["whole"] * longest, "d_model")


def state_specs(state: T) -> T:
    """Returns the PartitionSpec of each array in a tree of variables. Optax states mirror such trees."""

    def one(node: Any, x: Any) -> P:
        # A factored statistic has its parameter's axes and not its shape. It is small, so any layout that fits will do.
        pairs = zip(logical_axes(node), jnp.shape(x), strict=False)
        return spec(*(axis if size % shard_count(axis) == 0 else "whole" for axis, size in pairs))

    return jax.tree.map(lambda node: jax.tree.map(functools.partial(one, node), node), state, is_leaf=is_variable)


def placed(abstract: T, mesh: jax.sharding.Mesh | None = None) -> T:
    """Gives each of a tree's shapes its sharding on `mesh`, which is by default the current one, or else one device."""
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], ("one",)) if mesh.empty else mesh

    def one(x: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(one, abstract, state_specs(abstract))
