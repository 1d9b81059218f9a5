"""Feed-forward networks: one per expert on ragged rows, or a single dense one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from moe import sharding
from moe.errors import UsageError, check_counts, check_flags
from moe.layers import parallel, parts
from moe.layers.linear import KernelInitializer, Linear, RaggedLinear
from moe.ops import cards, dot, fused
from moe.ops.activations import Activation
from moe.ops.counting import counted_as
from moe.ops.dispatch import Permutation
from moe.ops.fused.network import Network
from moe.ops.table import RAGGED_DOT
from moe.routing.traits import Traits, behaves_as, traits_in_force


def checked_initializer(kernel_init: nnx.Initializer | None, param_dtype: DTypeLike) -> KernelInitializer:
    if kernel_init is not None and not callable(kernel_init):
        raise UsageError(f"kernel_init must be a function such as nnx.initializers.normal(0.02), got {kernel_init!r}.")
    return KernelInitializer(kernel_init, parts.compute_type(param_dtype, "param_dtype") or "float32")


class FeedForward(nnx.Module):
    """The base of the feed-forward networks. `linear` makes a projection from the names and sizes of its two axes."""

    def __init__(
        self, linear: Callable[[dict[str, int]], Any], d_model: int, d_hidden: int, activation: Activation
    ) -> None:
        self.activation = nnx.static(activation)
        inner = {"d_model": d_model, "d_hidden": d_hidden}
        self.up, self.down = linear(inner), linear(dict(reversed(inner.items())))
        self.gate = linear(inner) if activation.is_gated else None

    @property
    def projections(self) -> list[Any]:
        """The linear maps: those that feed the activation, in the order of its arguments, and then `down`."""
        return [linear for linear in (self.up, self.gate, self.down) if linear is not None]

    def _apply(self, x: Array, *extra: Array) -> Array:
        return self.down(self.activation(*(linear(x, *extra) for linear in self.projections[:-1])), *extra)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertTraits(Traits):
    """What a subclass of `Experts` can still do after it overrides a method. Set it as the attribute `traits`.

    Attributes:
      fused: Its call gives what `Experts` gives, so the layer may run the fused kernels in its place.
      splits: Its result is a sum over the hidden units, so each device of the `tensor` axis computes a share.
        Otherwise each of them runs the whole module.
      lora: Its call goes through `up`, `gate` and `down`, so adapters on those take effect.
      export: Its weights and activation say all that it computes, so `moe.hf.save` may write them.

    Example:
      class Halved(moe.Experts):
          traits = moe.ExpertTraits(splits=True, lora=True)

          def __call__(self, rows, group_sizes):
              return super().__call__(rows, group_sizes) / 2
    """

    fused: bool = False
    splits: bool = False
    lora: bool = False
    export: bool = False


class Experts(FeedForward):
    """The default experts: `num_experts` feed-forward networks, created sharded over the current mesh.

    The weights are `up`, `gate` and `down`, each with a `kernel` of `[experts, in, out]`.
    The gated activations are those of Shazeer (arXiv 2002.05202).

    Args:
      activation: "swiglu", "clamped_swiglu", "geglu", "gelu", "relu" or "relu2".
      activation_options: For "clamped_swiglu", its `limit` and `alpha`; by default gpt-oss's 7.0 and 1.702.
      dtype: The type to compute in; by default that of the rows.
      param_dtype: The type that the weights are held in.
      kernel_init: A Flax initializer, called for each expert's matrix. By default LeCun's normal.
      implementation: A back end of `moe.ops.ragged_dot`. "native", "triton" and "mosaic" fuse the whole network.

    Example:
      experts = moe.Experts(32, 16, num_experts=4, rngs=nnx.Rngs(0))
      rows = experts(x[0], jnp.array([8, 0, 5, 3]))  # The first 8 rows go through expert 0.
    """

    traits: ClassVar[ExpertTraits] = ExpertTraits(fused=True, splits=True, lora=True, export=True)

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        activation: str = "swiglu",
        activation_options: Mapping[str, float] | None = None,
        use_bias: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = "float32",
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, d_hidden=d_hidden, num_experts=num_experts)
        check_flags(use_bias=use_bias)
        RAGGED_DOT.check_name(implementation)
        self.dtype = dtype
        linear = functools.partial(
            RaggedLinear,
            num_experts=num_experts,
            use_bias=use_bias,
            implementation=implementation,
            initializer=checked_initializer(kernel_init, param_dtype),
            rngs=rngs,
        )
        super().__init__(linear, d_model, d_hidden, Activation.checked(activation, activation_options))

    def __call__(self, rows: Float[Array, "m d"], group_sizes: Int[Array, " experts"]) -> Float[Array, "m d"]:
        """Passes rows, sorted by expert, through their experts. Rows past `sum(group_sizes)` come out zero."""
        rows, group_sizes = jnp.asarray(rows, self.dtype), jnp.asarray(group_sizes)
        if rows.ndim != 2 or group_sizes.ndim != 1:
            shapes = f"{list(rows.shape)} and {list(group_sizes.shape)}"
            raise UsageError(f"Experts take rows [m, d] and group_sizes [experts], got {shapes}.")
        if not (rows.size and jnp.issubdtype(rows.dtype, jnp.floating) and self._fuses(rows.dtype)):
            return self._apply(rows, group_sizes)
        plan = Permutation.identity(dot.sizes_within(group_sizes, rows.shape[0]), rows.shape[0])
        gates = jnp.ones(plan.kept.shape, jnp.float32)
        return fused.mix(self.network(rows.dtype), rows, gates, plan, implementation_of(self))

    def network(self, dtype: DTypeLike) -> Network:
        """Returns the weights and the activation as the fused operation takes them."""
        *inner, down = (linear.projection(dtype) for linear in self.projections)
        return Network(tuple(inner), down, self.activation)

    @property
    def _has_own_parts(self) -> bool:
        """False once a projection, the activation or the way they are joined has been replaced."""
        own_projections = all(behaves_as(linear, RaggedLinear) for linear in self.projections)
        return own_projections and isinstance(self.activation, Activation) and behaves_as(self, Experts, ["_apply"])

    @counted_as(lambda *_: False)
    def _fuses(self, dtype: DTypeLike, platform: str | None = None) -> bool:
        if not self._has_own_parts or any(linear.adapter is not None for linear in self.projections):
            return False
        return fused.fuses(implementation_of(self), platform or cards.expected_platform(), self.dtype or dtype)


def traits_of(module: nnx.Module) -> ExpertTraits:
    """Returns the traits of an expert module. Each rests on the parts of `Experts`, so another module can have none."""
    traits = traits_in_force(module, ExpertTraits)
    if traits == ExpertTraits():
        return traits
    if not isinstance(module, Experts):
        raise UsageError(f"{type(module).__name__} declares traits, which only a subclass of moe.Experts can have.")
    return traits if module._has_own_parts else ExpertTraits()


def is_fused(module: nnx.Module, dtype: DTypeLike, platform: str) -> bool:
    """Whether gather, experts and combine are one operation, on tokens of `dtype`."""
    return isinstance(module, Experts) and traits_of(module).fused and module._fuses(dtype, platform)


def implementation_of(module: nnx.Module) -> str | None:
    """Returns the back end that an expert module, or a part of it, names in an attribute `implementation`."""
    named = (getattr(part, "implementation", None) for _, part in nnx.iter_modules(module))
    return next((name for name in named if name in RAGGED_DOT.names), None)


class MLP(FeedForward):
    """A dense feed-forward network, which splits its hidden units over the mesh's `tensor` axis.

    Args:
      activation: As in `moe.Experts`, and so is `activation_options`.
      output_gate: Multiplies each token's output by the sigmoid of a learned projection of its input.
      sequence_parallel: The input and output are split along the sequence over the `tensor` axis.

    Example:
      network = moe.MLP(d_model=32, d_hidden=128, rngs=nnx.Rngs(0))
      y = x + network(x)
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: str = "swiglu",
        activation_options: Mapping[str, float] | None = None,
        use_bias: bool = False,
        output_gate: bool = False,
        sequence_parallel: bool = False,
        param_dtype: DTypeLike = "float32",
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, d_hidden=d_hidden)
        check_flags(use_bias=use_bias, output_gate=output_gate, sequence_parallel=sequence_parallel)
        linear = functools.partial(
            Linear, use_bias=use_bias, initializer=checked_initializer(kernel_init, param_dtype), rngs=rngs
        )
        super().__init__(linear, d_model, d_hidden, Activation.checked(activation, activation_options))
        self.output_gate = linear({"d_model": d_model, "whole": 1}, use_bias=False) if output_gate else None
        self.sequence_parallel = sequence_parallel

    def __call__(self, x: Float[ArrayLike, "... d_model"]) -> Float[Array, "... d_model"]:
        """Returns the network's output for each token."""
        x, layout = jnp.asarray(x), sharding.activations(self.sequence_parallel)
        divides = all(size % sharding.shard_count(axis) == 0 for size, axis in zip(x.shape, layout, strict=False))
        if x.ndim != 3 or not divides:  # The mesh cannot split it as it does a batch, so it is left to XLA.
            return sharding.with_auto_axes(MLP._share, jax.typeof(x).sharding.spec)(self, x)
        is_a_sum = isinstance(self.activation, Activation) and all(behaves_as(own, Linear) for own in self.projections)
        run = parallel.on_shards(MLP._share, sequence_parallel=self.sequence_parallel, splits=is_a_sum)
        return sharding.with_auto_axes(run, sharding.spec(*layout))(self, x)

    def _share(self, x: Float[Array, "... d_model"]) -> Float[Array, "... d_model"]:
        """Returns the sum over the hidden units whose weights this device holds."""
        y = self._apply(x)
        return y if self.output_gate is None else y * nnx.sigmoid(self.output_gate(x))
