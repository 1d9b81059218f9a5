"""Running an optimizer on each expert's matrix as if it were a parameter of its own."""

import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from moe import sharding
from moe.optimizers.by_name import dotted


def _leaves(tree: Any) -> list[tuple[bool, jax.Array]]:
    """Lists each array, after whether its first axis is that of the experts. Outside our layers, its name says."""
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=sharding.is_variable):
        is_stacked = re.search(r"\bexperts\.\D", dotted(path)) is not None  # Unlike a list of modules, `experts.0`.
        if sharding.logical_axes(node):
            is_stacked = sharding.has_expert_axis(node)
        found += [(is_stacked, x) for x in jax.tree.leaves(node)]
    return found


def _mapped(f: Callable[..., Any], is_stacked: bool, x: jax.Array) -> Callable[..., Any]:
    """Maps a function over all axes but the last two, and over the first of an expert's vector."""
    for _ in range(max(x.ndim - 2, is_stacked)):
        f = jax.vmap(f)
    return f


def per_matrix(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies `inner` to each matrix alone, so that no statistic mixes experts. Its state's fields become trees."""

    def init(params: Any) -> Any:
        leaves, structure = _leaves(params), jax.tree.structure(params)
        states = [_mapped(inner.init, is_stacked, x)(x) for is_stacked, x in leaves]
        return jax.tree.map(lambda *field: jax.tree.unflatten(structure, field), *states)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves, structure, stored = _leaves(grads), jax.tree.structure(grads), jax.tree.leaves(state)
        fields = jax.tree.structure(jax.eval_shape(inner.init, jax.ShapeDtypeStruct((), "float32")))
        weights = jax.tree.leaves(grads if params is None else params)
        results = [
            _mapped(inner.update, is_stacked, grad)(
                grad, jax.tree.unflatten(fields, stored[index :: len(leaves)]), weights[index]
            )
            for index, (is_stacked, grad) in enumerate(leaves)
        ]
        by_field = zip(*(jax.tree.leaves(new) for _, new in results), strict=True)
        state = jax.tree.unflatten(jax.tree.structure(state), [x for field in by_field for x in field])
        return jax.tree.unflatten(structure, [change for change, _ in results]), state

    return optax.GradientTransformation(init, update)
