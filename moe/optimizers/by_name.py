"""Weight decay and a multiple of the learning rate for each parameter, by its dotted name."""

import fnmatch
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from moe import sharding
from moe.errors import UsageError, suggest

Patterns = Mapping[str, float]


def dotted(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_matrix(name: str, parameter: nnx.Variable) -> bool:
    """One that multiplies. An axis of experts does not count."""
    axes = parameter.ndim - sharding.has_expert_axis(parameter)
    return axes > 1 and not {"bias", "scale", "embedding"} & set(name.split("."))


def _longest_matches(patterns: Patterns, name: str) -> list[str]:
    matches = [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)]
    return [pattern for pattern in matches if len(pattern) == max(map(len, matches))]


def check_patterns(key: str, patterns: Patterns, names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            hint = f"Did you mean '*{pattern}*'?" if any(pattern in name for name in names) else None
            raise UsageError(
                f"{key}: {pattern!r} matches no trained parameter. {hint or suggest(pattern, list(names)[:30])}"
            )
    for name in names:
        if len({patterns[pattern] for pattern in _longest_matches(patterns, name)}) > 1:
            rivals = " and ".join(map(repr, _longest_matches(patterns, name)))
            raise UsageError(f"{key}: {rivals} both match {name}. The longer would hold, and they are equally long.")


def descend(
    schedule: optax.Schedule, weight_decay: ArrayLike, decays: Patterns, multipliers: Patterns, *, has_rate: bool
) -> optax.GradientTransformation:
    """From a direction to an update, with decoupled weight decay.

    Args:
      has_rate: What comes in is an update already, as Optax's whole optimizers give.
    """

    def value(patterns: Patterns, name: str, default: ArrayLike) -> ArrayLike:
        return next((patterns[pattern] for pattern in _longest_matches(patterns, name)), default)

    def update(
        updates: optax.Updates, state: optax.ScaleByScheduleState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.ScaleByScheduleState]:
        def one(path: KeyPath, parameter: nnx.Variable, change: nnx.Variable) -> nnx.Variable:
            name = dotted(path)
            decay = value(decays, name, weight_decay if is_matrix(name, parameter) else 0)
            multiplier = value(multipliers, name, 1)

            def of_arrays(change: jax.Array, weights: jax.Array) -> jax.Array:
                step = jnp.asarray(-schedule(state.count), change.dtype)
                pull = jnp.asarray(decay, change.dtype) * weights
                return (change + step * pull) * multiplier if has_rate else step * multiplier * (change + pull)

            return jax.tree.map(of_arrays, change, parameter)

        updates = jax.tree.map_with_path(one, params, updates, is_leaf=sharding.is_variable)
        return updates, optax.ScaleByScheduleState(optax.safe_increment(state.count))

    return optax.GradientTransformation(optax.scale_by_schedule(schedule).init, update)  # type: ignore[arg-type]
