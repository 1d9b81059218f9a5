"""RMSNorm as one pass over memory each way, with the residual sum before it or the rotary turn after it.

XLA takes two passes, the first for the sums. A back end is a module with two functions:

    forward(inputs, epsilon) -> Results
    backward(inputs, stream, result_grads, epsilon) -> the gradients of the stream and the scale
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe.ops import cards
from moe.ops.back_ends import BackEnd, Problem
from moe.ops.derivatives import with_kernels
from moe.ops.primitive import Target
from moe.ops.table import NORMS
from moe.ops.varying import match_varying


class Turn(NamedTuple):
    """Rotates feature i of each row with feature i + d/2, by the angles of the row's position."""

    cos: Float[Array, "length d/2"]
    sin: Float[Array, "length d/2"]
    positions: Int[Array, "*rows"]


class Inputs(NamedTuple):
    x: Float[Array, "*rows d"]
    scale: Float[Array, " d"]
    update: Float[Array, "*rows d"] | None = None  # Added to `x` first.
    turn: Turn | None = None


class Results(NamedTuple):
    """The norm and its input. Going on from `stream`, not `x`, lets the backward kernel add that gradient too."""

    stream: Float[Array, "*rows d"] | None  # `x` with its update. None after a turn, which no residual goes around.
    normed: Float[Array, "*rows d"]


def choose(implementation: str | None, dtype: DTypeLike, width: int) -> BackEnd:
    problem = Problem(cards.expected_platform(), jnp.dtype(dtype).name, widths=(width, width))
    return NORMS.choose(implementation, problem)


def plain(inputs: Inputs, epsilon: float) -> Results:
    x, scale, update, turn = inputs
    stream = x if update is None else x + update
    y = stream.astype(jnp.float32)
    y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon) * scale
    if turn is None:
        return Results(stream, y.astype(x.dtype))
    cos, sin = (jnp.take(table, turn.positions, 0, mode="clip") for table in (turn.cos, turn.sin))
    low, high = jnp.split(y, 2, -1)
    return Results(None, jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def rms_norm(inputs: Inputs, epsilon: float, implementation: str) -> Results:
    """Normalises one device's rows, by a back end that has kernels. With a turn, `d` must be a power of two."""
    back_end, reference = NORMS[implementation], functools.partial(plain, epsilon=epsilon)

    def has_kernels(target: Target) -> bool:
        return not target.is_exported and back_end.platform in (None, target.platform)

    def shapes(inputs: Inputs) -> tuple[Results, Array | None]:
        x = inputs.x
        return Results(x if inputs.turn is None else None, x), None if inputs.update is None else x

    def forward(target: Target, inputs: Inputs, saves: bool) -> tuple[Results, Array | None]:
        results = NORMS.function(back_end, "forward")(inputs, epsilon) if has_kernels(target) else reference(inputs)
        return results, None if inputs.update is None else results.stream

    def backward(target: Target, inputs: Inputs, stream: Array | None, grads: Results, wanted: Inputs) -> Inputs:
        if not has_kernels(target):
            return jax.vjp(reference, inputs)[1](grads)[0]
        stream = inputs.x if stream is None else stream
        x_grad, scale_grad = NORMS.function(back_end, "backward")(inputs, stream, grads, epsilon)
        return Inputs(x_grad, scale_grad, None if inputs.update is None else x_grad, inputs.turn)

    return with_kernels("norm", reference, forward, backward, shapes, match_varying(inputs))
