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
from moe.ops import cards, dot
from moe.ops.back_ends import MOSAIC, MOSAIC_INTERPRETED, TRITON, BackEnd, Problem, Table, native_back_end
from moe.ops.derivatives import with_kernels
from moe.ops.dispatch import Permutation
from moe.ops.fused import separate
from moe.ops.fused.network import Inputs, Network, Saved
from moe.ops.primitive import Target
from moe.ops.varying import match_varying

# Not fused: a step at a time, on any back end of ragged dot.
SEPARATE = BackEnd(name="separate", is_default=lambda _: True, instead="tiled")
_TRITON = dataclasses.replace(TRITON, instead=dot.TRITON_SEPARATE.name)
BACK_ENDS = Table(
    "experts",
    "implementation",
    __name__,
    (
        native_back_end(instead="tiled"),
        _TRITON,
        MOSAIC,
        BackEnd(name="tiled", is_default=lambda problem: problem.platform == "cpu", instead="xla"),
        SEPARATE,
        _TRITON.interpreted(),
        MOSAIC_INTERPRETED,
    ),
)


def choose(implementation: str | None, problem: Problem) -> BackEnd:
    """`implementation` is one of ragged dot's. Those that have no fused form work as separate steps."""
    if implementation is None or implementation in BACK_ENDS.names:
        return BACK_ENDS.choose(implementation, problem)
    return SEPARATE


def fuses(implementation: str | None, platform: str, dtype: jax.typing.DTypeLike) -> bool:
    """Whether to call `mix`, rather than take the steps one by one."""
    if implementation is not None:
        return implementation in BACK_ENDS.names
    # A CPU has `tiled` if nothing else, and to ask would build the native kernels.
    return platform == "cpu" or BACK_ENDS.choose(None, Problem(platform, jnp.dtype(dtype).name)) is not SEPARATE


def mix(
    network: Network,
    x: Float[Array, "tokens d"],
    gates: Float[Array, "tokens k"],
    plan: Permutation,
    implementation: str | None = None,
) -> Float[Array, "tokens d"]:
    """Each token's kept experts, summed by their gates. The weights have the type of `x`."""
    dot.BACK_ENDS.check_name(implementation)
    network.check_shapes(plan.group_sizes.size, x.shape[1])
    return _mix(Inputs(network, x, gates, plan), implementation)


def _traced_for_mosaic(implementation: str | None, problem: Problem) -> bool:
    """Mosaic saves its rows padded, and their shape must be known before the platform is certain."""
    if implementation is None:
        return problem.platform == "cuda" and BACK_ENDS.choose(None, problem) is MOSAIC
    return dot.BACK_ENDS[implementation].module == MOSAIC.name


@functools.partial(jax.jit, static_argnums=1)
def _mix(inputs: Inputs, implementation: str | None) -> Float[Array, "tokens d"]:
    network, x = inputs.network, inputs.x
    widths = x.shape[1], network.d_hidden
    expected = Problem(cards.expected_platform(), x.dtype.name, widths=widths, activation=network.activation.name)
    is_padded = _traced_for_mosaic(implementation, expected)
    outline = functools.partial(separate.outline, is_padded=is_padded)

    def back_end(target: Target) -> BackEnd:
        problem = dataclasses.replace(expected, platform=target.platform, is_exported=target.is_exported)
        row = choose(implementation, problem)
        return row if (row.module == MOSAIC.name) == is_padded else SEPARATE

    def forward(target: Target, inputs: Inputs, saves: bool) -> tuple[Array, Saved]:
        # A program that was traced for a fused kernel may be compiled for a platform without it.
        if (row := back_end(target)) is SEPARATE:
            return separate.mix(inputs), outline(inputs)[1]
        return BACK_ENDS.function(row, "forward")(inputs, saves)

    def backward(target: Target, inputs: Inputs, saved: Saved, y_grad: Array, wanted: Inputs) -> Inputs:
        if (row := back_end(target)) is SEPARATE:
            return jax.vjp(separate.mix, inputs)[1](y_grad)[0]
        return BACK_ENDS.function(row, "backward")(inputs, saved, y_grad, wanted)

    def run(inputs: Inputs) -> Array:
        plain = functools.partial(separate.mix, implementation=implementation)
        # Outside our own rules, so that JAX itself sums the gradient of a weight that `shard_map` replicates.
        return with_kernels("experts", plain, forward, backward, outline, match_varying(inputs), spares=True)

    like_x = jax.P(*jax.typeof(inputs.x).sharding.spec[:1])
    return sharding.with_auto_axes(run, like_x)(inputs)
