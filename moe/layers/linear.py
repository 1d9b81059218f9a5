"""Linear maps, dense or one per expert, whose weights know how the mesh splits them."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.ops.dot import ragged_dot
from moe.ops.fused.network import Projection
from moe.ops.fused.separate import project

_dense_init, _ragged_init = nnx.initializers.lecun_normal(), nnx.initializers.lecun_normal(batch_axis=0)


def _weights(axes: dict[str, int], use_bias: bool, rngs: nnx.Rngs) -> tuple[nnx.Param, nnx.Param | None]:
    """A kernel of these logical axes and sizes, which end in the input's and the output's, and its bias."""
    key, (*first, axis_in, axis_out) = rngs.params(), axes
    kernel = sharding.param(_ragged_init if first else _dense_init, key, tuple(axes.values()), *axes)
    if not use_bias:
        return kernel, None
    shape, in_shares = (*kernel.shape[:-2], kernel.shape[-1]), sharding.TENSOR_AXIS in sharding.RULES[axis_in]
    return kernel, sharding.param(nnx.initializers.zeros, key, shape, *first, axis_out, added_to_shares=in_shares)


class Adapter(nnx.Module):
    """The two factors that LoRA adds to a kernel. They start as zero, and are split as the kernel is."""

    def __init__(self, kernel: nnx.Param, rank: int, scale: float, *, rngs: nnx.Rngs) -> None:
        (*stack, d_in, d_out), (*first, axis_in, axis_out) = kernel.shape, sharding.logical_axes(kernel)
        param = functools.partial(sharding.param, kind=nnx.LoRAParam)
        self.a = param(
            _ragged_init if stack else _dense_init, rngs.params(), (*stack, d_in, rank), *first, axis_in, "whole"
        )
        self.b = param(nnx.initializers.zeros, rngs.params(), (*stack, rank, d_out), *first, "whole", axis_out)
        self.scale = scale


def _adapted(out: Array, adapter: Adapter | None, x: Array, multiply: Callable[[Array, Array], Array]) -> Array:
    if adapter is None:
        return out
    return out + multiply(adapter.scale * multiply(x, adapter.a[...].astype(x.dtype)), adapter.b[...].astype(x.dtype))


class Linear(nnx.Module):
    """A linear map that computes in the type of its input. `axes` names its input and output, with their sizes."""

    def __init__(self, axes: dict[str, int], *, use_bias: bool = False, rngs: nnx.Rngs) -> None:
        self.kernel, self.bias = _weights(axes, use_bias, rngs)
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: Float[Array, "... d_in"]) -> Float[Array, "... d_out"]:
        # As a matrix, or XLA on CPU copies the input to transpose it for the kernel's gradient.
        rows = x.reshape(-1, x.shape[-1])
        out = _adapted(rows @ self.kernel[...].astype(x.dtype), self.adapter, rows, jnp.matmul)
        return (out if self.bias is None else out + self.bias[...].astype(x.dtype)).reshape(*x.shape[:-1], -1)


class RaggedLinear(nnx.Module):
    """A linear map per expert."""

    def __init__(
        self, axes: dict[str, int], num_experts: int, *, use_bias: bool, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.implementation = implementation
        self.kernel, self.bias = _weights({"num_experts": num_experts} | axes, use_bias, rngs)
        self.adapter: Adapter | None = nnx.data(None)

    def projection(self, dtype: DTypeLike) -> Projection:
        """Without the adapter."""
        return Projection(self.kernel[...].astype(dtype), None if self.bias is None else self.bias[...].astype(dtype))

    def __call__(self, rows: Float[Array, "m d_in"], group_sizes: Int[Array, " experts"]) -> Float[Array, "m d_out"]:
        out = project(self.projection(rows.dtype), rows, group_sizes, self.implementation)
        multiply = functools.partial(ragged_dot, group_sizes=group_sizes, implementation=self.implementation)
        return _adapted(out, self.adapter, rows, multiply)
