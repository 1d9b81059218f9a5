"""The fused expert operation: gather, up and gate, activation, down, and the gated sum over each token's slots.

A back end is a module with two functions, on the types of `network.py`:

    forward(inputs, saves) -> y, saved                  (what is saved is ignored unless `saves`)
    backward(inputs, saved, y_grad, wanted) -> Inputs   (gradients; a leaf that is not `wanted` is ignored)
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe import sharding
from moe.ops import cards
from moe.ops.back_ends import BackEnd, Problem
from moe.ops.derivatives import with_kernels
from moe.ops.dispatch import Permutation
from moe.ops.fused import separate
from moe.ops.fused.network import Inputs, Network, Saved
from moe.ops.primitive import Target
from moe.ops.table import FUSED, MOSAIC, RAGGED_DOT, SEPARATE
from moe.ops.varying import match_varying


def choose(implementation: str | None, problem: Problem) -> BackEnd:
    """Returns the back end for `implementation`, which is one of ragged dot's. Some have only separate steps."""
    if implementation is None or implementation in FUSED.names:
        return FUSED.choose(implementation, problem)
    return SEPARATE


def fuses(implementation: str | None, platform: str, dtype: jax.typing.DTypeLike) -> bool:
    """Returns whether to call `mix`, rather than take the steps one by one."""
    if implementation is not None:
        return implementation in FUSED.names
    return FUSED.choose(None, Problem(platform, jnp.dtype(dtype).name)) is not SEPARATE


def mix(
    network: Network,
    x: Float[Array, "tokens d"],
    gates: Float[Array, "tokens k"],
    plan: Permutation,
    implementation: str | None = None,
) -> Float[Array, "tokens d"]:
    """Returns the sum of each token's kept experts, by their gates. The weights have the type of `x`."""
    RAGGED_DOT.check_name(implementation)
    network.check_shapes(plan.group_sizes.size, x.shape[1])
    return _mix(Inputs(network, x, gates, plan), implementation)


def _traced_for_mosaic(implementation: str | None, problem: Problem) -> bool:
    """Returns whether to save rows padded, as Mosaic does. Their shape is needed before the platform is certain."""
    if implementation is None:
        return problem.platform == "cuda" and FUSED.choose(None, problem) is MOSAIC
    return RAGGED_DOT[implementation].code is MOSAIC.code


@functools.partial(jax.jit, static_argnums=1)
def _mix(inputs: Inputs, implementation: str | None) -> Float[Array, "tokens d"]:
    network, x = inputs.network, inputs.x
    widths = x.shape[1], network.d_hidden
    expected = Problem(cards.expected_platform(), x.dtype.name, widths=widths, activation=network.activation.name)
    is_padded = _traced_for_mosaic(implementation, expected)
    shapes = functools.partial(separate.shapes, is_padded=is_padded)

    def chosen(target: Target) -> BackEnd:
        problem = dataclasses.replace(expected, platform=target.platform, is_exported=target.is_exported)
        back_end = choose(implementation, problem)
        return back_end if (back_end.code is MOSAIC.code) == is_padded else SEPARATE

    def forward(target: Target, inputs: Inputs, saves: bool) -> tuple[Array, Saved]:
        # A program that was traced for a fused kernel may be compiled for a platform without it.
        if (back_end := chosen(target)) is SEPARATE:
            return separate.mix(inputs), shapes(inputs)[1]
        return FUSED.function(back_end, "forward")(inputs, saves)

    def backward(target: Target, inputs: Inputs, saved: Saved, y_grad: Array, wanted: Inputs) -> Inputs:
        if (back_end := chosen(target)) is SEPARATE:
            return jax.vjp(separate.mix, inputs)[1](y_grad)[0]
        return FUSED.function(back_end, "backward")(inputs, saved, y_grad, wanted)

    def run(inputs: Inputs) -> Array:
        plain = functools.partial(separate.mix, implementation=implementation)
        # Outside our own rules, so that JAX itself sums the gradient of a weight that `shard_map` replicates.
        return with_kernels("experts", plain, forward, backward, shapes, match_varying(inputs), names_saved=True)

    like_x = jax.P(*jax.typeof(inputs.x).sharding.spec[:1])
    return sharding.with_auto_axes(run, like_x)(inputs)
