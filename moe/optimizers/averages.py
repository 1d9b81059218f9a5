"""The weights to evaluate, where an optimizer takes its gradients at other ones.

Arrays go by their dotted names, as a checkpoint holds them, so that reading one needs no optimizer.
"""

from collections.abc import Collection, Mapping

import jax
from jaxtyping import Array, Float


def averaged_by(weights: Collection[str], state: Collection[str]) -> dict[str, tuple[str, str]]:
    """Returns, for each weight under a schedule-free optimizer, the names of its `z` and its `b1` in the state."""
    prefixes = [name.removesuffix("b1") for name in state if name.rpartition(".")[2] == "b1"]
    pairs = ((name, (f"{prefix}z.{name}", f"{prefix}b1")) for prefix in prefixes for name in weights)
    return {name: own for name, own in pairs if own[0] in state}


@jax.jit
def _average(y: Float[Array, "..."], z: Float[Array, "..."], b1: Float[Array, ""]) -> Float[Array, "..."]:
    return ((y - (1 - b1) * z) / b1).astype(y.dtype)


def averaged(weights: Mapping[str, Array], state: Mapping[str, Array]) -> dict[str, Array]:
    """Returns all `weights`, with the average in place of each that has one."""
    sources = averaged_by(weights, state).items()
    return {**weights, **{name: _average(weights[name], state[z], state[b1]) for name, (z, b1) in sources}}
