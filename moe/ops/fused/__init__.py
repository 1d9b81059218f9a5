"""The fused expert operation: gather, up and gate, activation, down, and the gated sum over each token's slots.

A back end is a module with two functions, on the types of `network.py`:

    forward(inputs, saves) -> y, saved                  (what is saved is ignored unless `saves`)
    backward(inputs, saved, y_grad, wanted) -> Inputs   (gradients; a leaf that is not `wanted` is ignored)
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe import sharding
from moe.ops import dot
from moe.ops.back_ends import BackEnd, Problem, Table, native_back_end
from moe.ops.derivatives import with_kernels
from moe.ops.dispatch import Permutation
from moe.ops.fused import separate
from moe.ops.fused.network import Inputs, Network, Saved
from moe.ops.primitive import Target
from moe.ops.varying import match_varying

# Not fused: a step at a time, on any back end of ragged dot.
SEPARATE = BackEnd(name="separate", is_default=lambda _: True, instead="tiled")
_TRITON = BackEnd(name="triton", platform="cuda", is_default=lambda _: True, instead=dot.TRITON_SEPARATE.name)
BACK_ENDS = Table(
    "implementation",
    __name__,
    (
        native_back_end(instead="tiled"),
        _TRITON,
        BackEnd(name="tiled", is_default=lambda problem: problem.platform == "cpu", instead="xla"),
        SEPARATE,
        _TRITON.interpreted(),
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
    problem = Problem(platform, jnp.dtype(dtype).name)
    return any(row.is_default(problem) for row in BACK_ENDS.without(SEPARATE.name).suited(problem))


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


@functools.partial(jax.jit, static_argnums=1)
def _mix(inputs: Inputs, implementation: str | None) -> Float[Array, "tokens d"]:
    dtype = inputs.x.dtype.name

    def kernel(name: str, target: Target) -> Callable:
        row = choose(implementation, Problem(target.platform, dtype, target.is_exported))
        return BACK_ENDS.function(row, name)

    def forward(target: Target, inputs: Inputs, saves: bool) -> tuple[Array, Saved]:
        return kernel("forward", target)(inputs, saves)

    def backward(target: Target, inputs: Inputs, saved: Saved, y_grad: Array, wanted: Inputs) -> Inputs:
        return kernel("backward", target)(inputs, saved, y_grad, wanted)

    def run(inputs: Inputs) -> Array:
        plain = functools.partial(separate.mix, implementation=implementation)
        # Outside our own rules, so that JAX itself sums the gradient of a weight that `shard_map` replicates.
        return with_kernels("experts", plain, forward, backward, separate.outline, match_varying(inputs), spares=True)

    like_x = jax.P(*jax.typeof(inputs.x).sharding.spec[:1])
    return sharding.with_auto_axes(run, like_x)(inputs)
