"""Averages of the weights, which are evaluated in place of those that take the gradients.

A schedule-free optimizer holds one in its state, and `train.ema_decay` keeps one beside it. Arrays go by their dotted
names, as a checkpoint holds them, so that reading one needs no optimizer.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

T = TypeVar("T")
IN_MOVING_AVERAGE = "weights."


class MovingAverage(NamedTuple):
    """An exponential moving average, in which the weights that it starts from have no share after the first update."""

    weights: PyTree
    total: Float[Array, ""]  # Of all updates' shares, which rises from 0 to 1.

    @classmethod
    def of(cls, weights: PyTree) -> "MovingAverage":
        return cls(jax.tree.map(jnp.copy, weights), jnp.zeros(()))

    def updated(self, weights: PyTree, share: Float[ArrayLike, ""]) -> "MovingAverage":
        """Returns the average with `weights` in it. Their `share` is one minus the decay."""
        total = self.total + share * (1 - self.total)
        change = optax.tree.sub(weights, self.weights)
        return MovingAverage(optax.tree.add_scale(self.weights, share / total, change), total)


def moving_average_of(stored: Mapping[str, T]) -> dict[str, T]:
    """Returns the entries of a stored `MovingAverage` under the names of the weights that they average."""
    return {name.removeprefix(IN_MOVING_AVERAGE): x for name, x in stored.items() if name.startswith(IN_MOVING_AVERAGE)}


def averaged_by(weights: Collection[str], state: Collection[str]) -> dict[str, tuple[str, str]]:
    """Returns, for each weight under a schedule-free optimizer, the names of its `z` and its `b1` in the state."""
    prefixes = [name.removesuffix("b1") for name in state if name.rpartition(".")[2] == "b1"]
    pairs = ((name, (f"{prefix}z.{name}", f"{prefix}b1")) for prefix in prefixes for name in weights)
    return {name: own for name, own in pairs if own[0] in state}


@jax.jit
def _average(y: Float[Array, "..."], z: Float[Array, "..."], b1: Float[Array, ""]) -> Float[Array, "..."]:
    return ((y - (1 - b1) * z) / b1).astype(y.dtype)


def averaged(trees: Mapping[str, Mapping[str, Array]]) -> dict[str, Array]:
    """Returns the model's arrays from a checkpoint's trees, with the average in place of each weight that has one."""
    weights, state = trees.get("model", {}), trees.get("optimizer", {})
    if moving := trees.get("average"):
        return {**weights, **moving_average_of(moving)}
    sources = averaged_by(weights, state).items()
    return {**weights, **{name: _average(weights[name], state[z], state[b1]) for name, (z, b1) in sources}}
