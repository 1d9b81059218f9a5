"""Compiling a step, with the arrays that it closes over as arguments, so that other values need no other program."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import ArrayLike, PyTree


class Memory(NamedTuple):
    """Bytes on each device during a step, by the compiler's count."""

    state: int
    scratch: int


def memory_of(step: jax.stages.Compiled) -> Memory:
    analysis = step.memory_analysis()
    assert analysis is not None
    scratch = analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return Memory(analysis.argument_size_in_bytes, scratch)


def as_argument(value: ArrayLike) -> jax.Array:
    """Returns numbers as an array that `hoisted` will find, if it is made before tracing."""
    return jax.device_put(np.asarray(value))


def hoisted(step: Callable[..., PyTree], *arguments: PyTree) -> tuple[Callable[..., PyTree], list[jax.Array]]:
    """Returns `step` with a last argument for the arrays that it closes over, such as a teacher's, and those arrays."""
    traced, results = jax.make_jaxpr(step, return_shape=True)(*arguments)
    held = {index: array for index, array in enumerate(traced.consts) if isinstance(array, jax.Array)}

    def with_them(*arguments: PyTree) -> PyTree:
        given = dict(zip(held, arguments[-1], strict=True))
        constants = [given.get(index, constant) for index, constant in enumerate(traced.consts)]
        leaves = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(arguments[:-1]))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return with_them, list(held.values())


def in_place(step: Callable[..., PyTree], layout: PyTree, mesh: Mesh) -> jax.stages.Wrapped:
    """Jits a step so that its results, laid out as `layout` says, reuse the memory of its first argument."""
    # Without this, XLA on CPU copies both of Adam's moments before it overwrites them.
    on_cpu = {"xla_cpu_copy_insertion_use_region_analysis": True}
    options = on_cpu if mesh.devices.flat[0].platform == "cpu" else None
    return jax.jit(step, donate_argnums=0, out_shardings=layout, compiler_options=options)


def on_mesh(array: jax.Array, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """Returns an array's shape on `mesh`: split as it is if it lies there, and otherwise whole on each device."""
    is_there = getattr(array.sharding, "mesh", None) == mesh
    layout = array.sharding if is_there else NamedSharding(mesh, jax.P())
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout)
