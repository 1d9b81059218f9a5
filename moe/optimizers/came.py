"""CAME (Luo et al., arXiv 2307.02047): Adafactor with momentum, slowed where updates and momentum disagree."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from moe.optimizers.per_matrix import per_matrix


class Factored(NamedTuple):
    """A running mean of a positive matrix, kept as the means of its rows and columns. A vector is a single column."""

    rows: Float[Array, " rows"]
    columns: Float[Array, " columns"]

    def updated(self, matrix: Float[Array, "rows columns"], decay: float) -> "Factored":
        return optax.tree.update_moment(Factored(matrix.mean(1), matrix.mean(0)), self, decay, 1)

    def divide_by_root(self, x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        # One factor at a time, since their product underflows for an expert without tokens.
        return x * lax.rsqrt(self.rows / self.rows.mean())[:, None] * lax.rsqrt(self.columns)


class CameState(NamedTuple):
    momentum: Any
    square: Factored
    instability: Factored


def _as_matrix(x: Array) -> Float[Array, "rows columns"]:
    return x if x.ndim == 2 else x.reshape(-1, 1)


def scale_by_came(
    b1: float, b2: float, b3: float, eps: tuple[float, float] = (1e-30, 1e-16), clip: float = 1.0
) -> optax.GradientTransformation:
    def init(x: Array) -> CameState:
        return CameState(jnp.zeros_like(x), *(Factored(*map(jnp.zeros, _as_matrix(x).shape)) for _ in range(2)))

    def update(grad: Array, state: CameState, _: Any = None) -> tuple[Array, CameState]:
        square = state.square.updated(_as_matrix(grad) ** 2 + eps[0], b2)
        step = square.divide_by_root(_as_matrix(grad)).reshape(grad.shape)
        step /= jnp.maximum(1, jnp.sqrt(jnp.mean(step**2)) / clip)
        momentum = b1 * state.momentum + (1 - b1) * step
        if grad.ndim < 2:  # The paper defines the correction for matrices, and its code leaves vectors without.
            return momentum, CameState(momentum, square, state.instability)
        instability = state.instability.updated((step - momentum) ** 2 + eps[1], b3)
        return instability.divide_by_root(momentum), CameState(momentum, square, instability)

    return per_matrix(optax.GradientTransformation(init, update))  # type: ignore[arg-type]


def came(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    b3: float = 0.9999,
    weight_decay: float = 0.0,
    mask: Any = None,
) -> optax.GradientTransformation:
    """Makes the CAME optimizer, with about half of Adam's state. Statistics are per matrix, and so per expert.

    After Luo et al. (arXiv 2307.02047).

    Args:
      b1: The decay of the momentum.
      b2: The decay of the squared gradient.
      b3: The decay of the instability.
      mask: Where `weight_decay` applies, as in `optax.adamw`.

    Returns:
      An Optax transformation.

    Example:
      optimizer = nnx.Optimizer(model, moe.came(1e-3), wrt=nnx.Param)
    """
    decay = optax.add_decayed_weights(weight_decay, mask) if weight_decay else optax.identity()
    return optax.chain(scale_by_came(b1, b2, b3), decay, optax.scale_by_learning_rate(learning_rate))
