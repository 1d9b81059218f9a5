"""Under `shard_map(check_vma=True)`, an array's type says over which mesh axes it varies. These make types agree."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Tree = TypeVar("Tree")


def vary(x: Array, axes: frozenset[str]) -> Array:
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def match_varying(tree: Tree) -> Tree:
    """Makes each array vary over every axis that any of them does."""
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: vary(x, axes), tree)


def zeros_like(x: Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike | None = None) -> Array:
    """Returns zeros of another shape that vary as `x` does, as a loop's carry must."""
    return vary(jnp.zeros(shape, dtype or x.dtype), jax.typeof(x).manual_axis_type.varying)


def shaped_like(x: Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    """Returns the type of a kernel's output that varies as `x` does."""
    return jax.ShapeDtypeStruct(shape, dtype or x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)
