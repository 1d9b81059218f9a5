"""An exact exchange through a small buffer. What a device is sent beyond its buffer waits for a later round.

The first round is ordinary code, and keeps its activations. How many follow depends on the data, so the backward pass
computes those again. If nothing overflows, they touch no array.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe.layers.placement import Rounds
from moe.ops import primitive
from moe.ops.derivatives import moving_leaves
from moe.ops.dispatch import Choices

Tokens = Float[Array, "tokens d"]
Apply = Callable[[nnx.Module, Tokens, Choices], Tokens]
Total = TypeVar("Total")

SCOPE = "overflow"  # By which `moe plan` knows the loops that even routing never enters.


class _Inputs(NamedTuple):
    module: nnx.Module
    tokens: Tokens
    choices: Choices
    rounds: Rounds


def _add_later_rounds(term: Callable[..., Total], most: int, rounds: Rounds, start: Total, *operands: object) -> Total:
    """`start`, plus `term(number, *operands)` for each round after the first."""

    def up_to(end: Int[Array, ""] | int, start: Total, operands: tuple[object, ...]) -> Total:
        def add(number: Array, total: Total) -> Total:
            return jax.tree.map(jnp.add, total, term(number, *operands))

        with jax.named_scope(SCOPE):
            return lax.fori_loop(1, end, add, start)

    loop = jax.custom_jvp(up_to)
    # Only a loop of fixed length has every derivative. Its spare rounds are empty, and a plain gradient never runs it.
    loop.defjvp(lambda primals, tangents: jax.jvp(functools.partial(up_to, most), primals[1:], tangents[1:]))
    return loop(rounds.total, start, operands)


def in_rounds(trip: Apply, most: int, module: nnx.Module, tokens: Tokens, choices: Choices, rounds: Rounds) -> Tokens:
    """The sum of `trip(module, tokens, choices)` over up to `most` rounds, each of which keeps only its own choices."""

    def one_round(number: Array | int, inputs: _Inputs) -> Tokens:
        module, tokens, choices, rounds = inputs
        return trip(module, tokens, choices._replace(kept=choices.kept & (rounds.of_slot == number)))

    def add_later(inputs: _Inputs, first: Tokens) -> Tokens:
        return _add_later_rounds(one_round, most, inputs.rounds, first, inputs)

    @jax.custom_jvp
    def call(inputs: _Inputs) -> Tokens:
        return add_later(inputs, one_round(0, inputs))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Tokens, Tokens]:
        (inputs,), (moving, parts) = primals, moving_leaves(tangents)

        def gradients(number: Array, inputs: _Inputs, y_grad: Tokens) -> list[Array]:
            this_round = functools.partial(one_round, number)
            return jax.vjp(*primitive.restricted(this_round, inputs, moving))[1](y_grad)[0]

        def push(inputs: _Inputs, parts: list[Array]) -> tuple[list[Array], Tokens]:
            later = functools.partial(add_later, first=jnp.zeros_like(inputs.tokens))
            return parts, primitive.push_forward(later, inputs, moving, parts)

        def pull(inputs: _Inputs, grads: tuple[list[Array], Tokens]) -> list[Array]:
            first_grads, y_grad = grads
            return _add_later_rounds(gradients, most, inputs.rounds, first_grads, inputs, y_grad)

        # The tangents pass through on their way to the first round. So backwards, the loop adds to that round's
        # gradients in place, where it would otherwise fill and add arrays of zeros.
        parts, later_tangent = primitive.linear(SCOPE, push, pull, inputs, parts, like=(parts, inputs.tokens))
        first_round, operands = primitive.restricted(functools.partial(one_round, 0), inputs, moving)
        first, first_tangent = jax.jvp(first_round, (operands,), (parts,))
        return add_later(inputs, first), first_tangent + later_tangent

    return call(_Inputs(module, tokens, choices, rounds))
