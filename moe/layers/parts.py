"""Building a router, an expert module or a mixer from what a user named, and checking what it returns."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from moe.errors import UsageError, check_choice
from moe.routing.types import Routing, RoutingContext


def is_recipe(part: object) -> bool:
    """A name, a class or a partial of one, as opposed to an object that its user has built."""
    return isinstance(part, str) or inspect.isclass(part.func if isinstance(part, functools.partial) else part)


def _takes_layer(recipe: type | functools.partial) -> bool:
    """Whether a constructor names `layer`, or hands `**options` on to one that does. A partial's own value wins."""
    if isinstance(recipe, functools.partial):
        return "layer" not in recipe.keywords and _takes_layer(recipe.func)  # type: ignore[arg-type]
    for ancestor in recipe.__mro__[:-1]:
        parameters = inspect.signature(ancestor.__init__).parameters  # type: ignore[misc]
        if "layer" in parameters or all(own.kind != own.VAR_KEYWORD for own in parameters.values()):
            return "layer" in parameters
    return False


def build(name: str, part: Any, known: Mapping[str, Any], *sizes: int, layer: int = 0, **options: Any) -> Any:
    """Looks a string up, builds a class or a partial of one, and takes any other callable as it is."""
    if isinstance(part, str):
        check_choice(name, part, known)
        part = known[part]
    if is_recipe(part):
        return part(*sizes, **options, **({"layer": layer} if _takes_layer(part) else {}))
    if not callable(part):
        raise UsageError(f"{name} must be a name, a class or a callable object, got {part!r}.")
    return part


def is_in_force(part: object, method: str, *others: str) -> bool:
    """Whether `part` has this method, and no subclass has since overridden `__call__` or one of the `others`."""
    for ancestor in type(part).__mro__:
        if method in vars(ancestor):
            return True
        if vars(ancestor).keys() & {"__call__", *others}:
            break
    return False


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


def call(name: str, part: Any, *arguments: Any) -> Any:
    """Parts run on a copy of the layer, where a change of state would be lost without a word."""
    before = jax.tree.leaves(part)
    result = part(*arguments)
    if any(old is not new for old, new in zip(before, jax.tree.leaves(part), strict=False)):
        raise UsageError(
            f"The {name} changed its own state, as nnx.Dropout and nnx.BatchNorm do, and no such change is "
            "kept. A router or drop rule can set `uses_key = True` and draw from context.key."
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
    """The name of a floating-point type."""
    try:
        if dtype is None or jnp.issubdtype(dtype, jnp.floating):
            return None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        pass
    raise UsageError(f"{name} must be a floating-point type such as 'bfloat16', got {dtype!r}.")
