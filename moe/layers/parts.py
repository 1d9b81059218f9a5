"""Building a router, an expert module or a mixer from what a user named, and checking what it returns."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from moe import sharding
from moe.errors import UsageError, check_choice
from moe.routing.traits import behaves_as, declaring_class
from moe.routing.types import Routing, RoutingContext

Shapes = dict[str, tuple[int, ...]]


def is_recipe(part: object) -> bool:
    """Whether `part` is a name, a class or a partial of one, as opposed to an object that its user has built."""
    return isinstance(part, str) or inspect.isclass(part.func if isinstance(part, functools.partial) else part)


def accepted(make: Callable[..., object], **offered: object) -> dict[str, object]:
    """Returns those keywords that `make` names, or hands on to an ancestor that does. A partial's own values win."""
    if isinstance(make, functools.partial):
        return accepted(make.func, **{name: value for name, value in offered.items() if name not in make.keywords})
    named: set[str] = set()
    for function in [kind.__init__ for kind in make.__mro__[:-1]] if inspect.isclass(make) else [make]:  # type: ignore[misc]
        parameters = inspect.signature(function).parameters
        named |= parameters.keys()
        if all(own.kind != own.VAR_KEYWORD for own in parameters.values()):
            break
    else:
        named |= set() if inspect.isclass(make) else offered.keys()  # A function with **options takes all.
    return {name: value for name, value in offered.items() if name in named}


def build(name: str, part: Any, known: Mapping[str, Any], *sizes: int, layer: int = 0, **options: Any) -> Any:
    """Looks a string up, builds a class or a partial of one, and takes any other callable as it is."""
    if isinstance(part, str):
        check_choice(name, part, known)
        part = known[part]
    if is_recipe(part):
        return part(*sizes, **options, **accepted(part, layer=layer))
    if not callable(part):
        raise UsageError(f"{name} must be a name, a class or a callable object, got {part!r}.")
    return part


def is_in_force(part: object, name: str, *others: str) -> bool:
    """Whether `part` has the attribute `name`, and still the `__call__` and `others` of the class that defined it."""
    kind = declaring_class(type(part), name)
    return kind is not None and behaves_as(part, kind, ["__call__", *others])


def _arrays(module: nnx.Module) -> dict[str, nnx.Variable | jax.Array]:
    leaves = jax.tree.leaves_with_path(module, is_leaf=sharding.is_variable)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _shapes(module: nnx.Module) -> Shapes:
    return {name: array.shape for name, array in _arrays(module).items()}


def _by_expert(shapes: Shapes, num_experts: int, make: Callable[[int], nnx.Module] | None) -> set[str]:
    """Returns the names of the arrays that grow with the experts. A shared one's first axis may match by chance."""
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


def lay_out_experts(module: object, d_model: int, num_experts: int, make: Callable[[int], nnx.Module] | None) -> None:
    """Shards an expert module's arrays in place: by expert, and along the first further axis as long as `d_model`.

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
            sharding.declare(variable, *first, *whole, *["d_model"] * (d_model in rest))
            sharding.check_layout(variable)
            variable.set_value(sharding.place(variable.get_value(), sharding.logical_axes(variable)))


def cast_parameters(part: object, dtype: str) -> None:
    for _, node in nnx.iter_graph(part) if isinstance(part, nnx.Module) else ():
        if isinstance(node, nnx.Param) and jnp.issubdtype(node.dtype, jnp.floating):
            node.set_value(node[...].astype(dtype))


def checked_routing(source: str, routing: Any, shape: tuple[int, ...], context: RoutingContext) -> Routing:
    """Checks what `source` returned against `shape`. An assignment to no existing expert counts as not kept."""
    if not isinstance(routing, Routing):
        raise UsageError(f"The {source} must return a moe.Routing, got {type(routing).__name__}.")
    per_expert = (*shape[:2], context.num_experts + context._null_experts)
    shapes = dict.fromkeys(("logits", "probs", "preference", "margins"), per_expert) | {"aux_loss": shape[:2]}
    for field, value in vars(routing).items():
        want = shapes.get(field, shape)
        if value is not None and jnp.shape(value) != want:
            raise UsageError(f"The {source} gave Routing.{field} the shape {list(jnp.shape(value))}, not {list(want)}.")
    if not jnp.issubdtype(routing.experts.dtype, jnp.integer):
        raise UsageError(f"The {source} must give Routing.experts as integers, got {routing.experts.dtype}.")
    experts: Array = jnp.clip(routing.experts.astype(jnp.int32), 0, per_expert[-1] - 1)
    kept = routing.kept.astype(bool) & (experts == routing.experts) & (experts < context.num_experts)
    return dataclasses.replace(routing, experts=experts, weights=routing.weights.astype(jnp.float32), kept=kept)


def call(name: str, part: Any, *arguments: Any, **options: Any) -> Any:
    """Calls a part, and refuses a change of its state: it runs on a copy of the layer, where that would be lost."""
    before = jax.tree.leaves(part)
    result = part(*arguments, **options)
    if any(old is not new for old, new in zip(before, jax.tree.leaves(part), strict=False)):
        raise UsageError(
            f"The {name} changed its own state, as nnx.Dropout and nnx.BatchNorm do, and no such change is "
            "kept. A router or drop rule can set `uses_key = True` and draw from context.key, and a router can change "
            "its state in update_balance(stats)."
        )
    return result


def checked_output(name: str, result: object, x: Array) -> Array:
    if not isinstance(result, Array) or result.shape != x.shape:
        given = list(result.shape) if isinstance(result, Array) else f"a {type(result).__name__}"
        raise UsageError(f"The {name} turned {'rows' if x.ndim == 2 else 'x'} of shape {list(x.shape)} into {given}.")
    return result.astype(x.dtype)


def per_token(name: str, given: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    value = jnp.asarray(given)
    if value.shape != shape:
        raise UsageError(f"{name} must have an entry per token, {list(shape)}, got {list(value.shape)}.")
    if jnp.issubdtype(value.dtype, jnp.inexact):
        raise UsageError(f"{name} must hold booleans or integers, got {value.dtype}.")
    return value


def compute_type(dtype: DTypeLike | None, name: str = "dtype") -> str | None:
    """Returns the name of `dtype`, which must be a floating-point type or None."""
    try:
        if dtype is None or jnp.issubdtype(dtype, jnp.floating):
            return None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        pass
    raise UsageError(f"{name} must be a floating-point type such as 'bfloat16', got {dtype!r}.")
