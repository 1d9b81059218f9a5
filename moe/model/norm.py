"""The norm before each part of a block."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe import sharding
from moe.errors import check_counts, check_positive
from moe.layers import parts
from moe.ops import native, norm
from moe.ops.native import shortcuts
from moe.ops.table import NORMS, PLAIN_NORM
from moe.routing.traits import behaves_as

Stream = Float[Array, "batch seq d"]
Operands = tuple[Float[Array, "... d"], Float[Array, " d"]]


class RMSNorm(nnx.RMSNorm):
    """Flax's RMSNorm over the last axis, on faster kernels. The GPU's kernel can also add to the residual stream.

    Args:
      dtype: The type of the result. By default float32.
      implementation: The kernel of `add_and_normalize`: "triton", the default on NVIDIA GPUs, or "plain".
      sequence_parallel: Its input is split along the sequence over the mesh's `tensor` axis.

    Example:
      norm = moe.RMSNorm(32, rngs=nnx.Rngs(0))
      stream, normed = norm.add_and_normalize(x, 0.5 * x)
      assert jnp.allclose(normed, norm(stream), atol=1e-5)
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        implementation: str | None = None,
        sequence_parallel: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(num_features=num_features)
        check_positive(norm_epsilon=epsilon)
        NORMS.check_name(implementation)
        super().__init__(num_features, epsilon=epsilon, dtype=parts.compute_type(dtype), rngs=rngs)
        self.implementation = implementation
        self.sequence_parallel = sequence_parallel

    def __call__(self, x: Float[Array, "... d"], mask: Array | None = None) -> Float[Array, "... d"]:
        epsilon, operands = self.epsilon, (x, self.scale[...])  # type: ignore[index]
        if mask is not None or self.dtype != "float32" or not shortcuts.suits(operands):
            return super().__call__(x, mask)

        def plain(operands: Operands) -> Array:
            x, scale = operands
            return x * (lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale)

        def forward(operands: Operands) -> tuple[Array, None]:
            return native.call("norm_forward", operands, [operands[0].shape], [epsilon])[0], None

        def backward(operands: Operands, _: None, y_grad: Array) -> tuple[Array, ...]:
            return tuple(native.call("norm_backward", [*operands, y_grad], [a.shape for a in operands], [epsilon]))

        return shortcuts.with_gradient("norm", plain, forward, backward, lambda pair: (pair[0], None), operands)

    def add_and_normalize(self, x: Stream, update: Stream | None = None) -> tuple[Stream, Stream]:
        """Returns `x + update` and its norm. A kernel makes both in one pass over memory."""
        back_end = norm.choose(self.implementation, x.dtype, x.shape[-1])
        has_kernel = back_end is not PLAIN_NORM and x.dtype == (self.dtype or "float32")
        if not has_kernel or not behaves_as(self, RMSNorm, ["__call__"]):
            return _in_two_steps(self, x, update)
        run: Callable[..., norm.Results] = functools.partial(
            norm.rms_norm, epsilon=self.epsilon, implementation=back_end.name
        )
        if sharding.is_split():
            layout = sharding.spec(*sharding.activations(self.sequence_parallel))
            specs = norm.Inputs._make([layout, jax.P(), layout, None])
            # With checked types, JAX sums no gradient over devices that hold the same rows. The interpreter has none.
            run = jax.shard_map(run, in_specs=(specs,), out_specs=layout, check_vma=not back_end.is_interpreted)
            run = sharding.with_auto_axes(run, layout)
        return run(norm.Inputs(x, self.scale[...], update))  # type: ignore[index, return-value]


def _in_two_steps(module: nnx.Module, x: Stream, update: Stream | None) -> tuple[Stream, Stream]:
    x = x if update is None else x + update
    return x, module(x)  # type: ignore[operator]


def add_and_normalize(module: nnx.Module, x: Stream, update: Stream | None) -> tuple[Stream, Stream]:
    """Returns `x + update` and its norm by any module."""
    return module.add_and_normalize(x, update) if isinstance(module, RMSNorm) else _in_two_steps(module, x, update)
