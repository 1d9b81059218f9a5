"""Which arrays of an expert module belong to each expert, which all of them share, and how a mesh splits them."""

import contextlib
from collections.abc import Callable

import jax
from flax import nnx

from moe import sharding
from moe.errors import UsageError

Shapes = dict[str, tuple[int, ...]]


def _arrays(module: nnx.Module) -> dict[str, nnx.Variable | jax.Array]:
    leaves = jax.tree.leaves_with_path(module, is_leaf=sharding.is_variable)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _shapes(module: nnx.Module) -> Shapes:
    return {name: array.shape for name, array in _arrays(module).items()}


def _by_expert(shapes: Shapes, num_experts: int, make: Callable[[int], nnx.Module] | None) -> set[str]:
    """A shared array's first axis may be as long by chance. So, where it can, this asks what grows with the experts."""
    larger: Shapes = {}
    with contextlib.suppress(Exception):  # A class may refuse another number.
        larger = _shapes(nnx.eval_shape(lambda: make(2 * num_experts))) if make else {}
    growing = {name for name, shape in shapes.items() if larger.get(name, shape) != shape}
    found = {name for name, shape in shapes.items() if shape[:1] == (num_experts,)}
    if wrong := sorted(growing - found if found else shapes):
        raise UsageError(
            f"experts.{wrong[0]} has shape {list(shapes[wrong[0]])}. An array with a part for each expert needs "
            f"num_experts={num_experts} as its first axis."
        )
    return growing or found


def lay_out(module: object, d_model: int, num_experts: int, make: Callable[[int], nnx.Module] | None) -> None:
    """In place: by expert, and along the first further axis as long as `d_model`.

    Args:
      make: Makes the module for another number of experts.
    """
    if not isinstance(module, nnx.Module):
        raise UsageError(f"experts must be an nnx.Module, or a class that makes one; got {module!r}.")
    arrays = {name: array for name, array in _arrays(module).items() if not sharding.logical_axes(array)}
    by_expert = _by_expert(_shapes(module), num_experts, make) if arrays else set()
    for name, variable in arrays.items():
        if isinstance(variable, nnx.Variable):
            first = ("num_experts",) if name in by_expert else ()
            rest = variable.shape[len(first) :]
            whole = ["whole"] * (rest.index(d_model) if d_model in rest else len(rest))
            variable.set_metadata(logical_axes=(*first, *whole, *["d_model"] * (d_model in rest)))
            sharding.check_layout(variable)
            variable.set_value(sharding.place(variable.get_value(), sharding.logical_axes(variable)))
