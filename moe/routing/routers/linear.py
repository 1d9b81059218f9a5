"""What the learned routers share."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.errors import UsageError, check_counts, check_flags, check_non_negative
from moe.ops import selection
from moe.ops.remat import checkpoint_names
from moe.ops.split_product import split_product
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext

LINEAR_TRAITS = RouterTraits(
    distinct_experts=True, leaks="never", per_token=True, draws_in_evaluation=False, prune=True
)


def best_k(scores: Float[Array, "batch ... n"], k: int) -> Int[Array, "batch ... k"]:
    """Returns the indices of the `k` highest scores. XLA's own `top_k` gathers the batch on every device."""
    best, batch = functools.partial(selection.top_k, k=k), sharding.spec("batch")
    if sharding.is_split():
        best = jax.shard_map(best, in_specs=batch, out_specs=batch)
    return checkpoint_names(best(scores))


def check_decay(quantile_decay: float) -> None:
    check_non_negative(quantile_decay=quantile_decay)
    if quantile_decay >= 1:
        raise UsageError(f"quantile_decay must be below 1, got {quantile_decay!r}.")


class SelectionBias(nnx.Variable):
    """A bias on the choice of experts. It is no `Param`, so no optimizer or weight decay touches it."""


class LinearRouter(nnx.Module):
    """The abstract base of the learned routers. Its keyword options are those of them all.

    Args:
      scale: Multiplies the gates.
      use_bias: Adds a learned bias to the logits.
      jitter: In training, multiplies the router's input by uniform noise in `[1 - jitter, 1 + jitter]`.
      noise: In training, the standard deviation of Gaussian noise on the logits.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        scale: float = 1.0,
        use_bias: bool = False,
        jitter: float = 0.0,
        noise: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, num_experts=num_experts, top_k=top_k)
        check_non_negative(scale=scale, jitter=jitter, noise=noise)
        check_flags(use_bias=use_bias)
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k
        self.scale, self.jitter, self.noise = scale, jitter, noise
        self.uses_key = bool(jitter or noise)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (d_model, num_experts), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(num_experts, jnp.float32)) if use_bias else None

    def _logits(self, x: Float[Array, "b s d_model"], context: RoutingContext) -> Float[Array, "b s experts"]:
        kernel = self.kernel[...].astype(jnp.float32)
        if self.jitter and context.training:
            x = x.astype(jnp.float32)
            x *= jax.random.uniform(jax.random.fold_in(context.key, 0), x.shape, x.dtype, -1, 1) * self.jitter + 1
        # A GPU would otherwise round to TF32, and pick other experts than a CPU.
        if x.dtype == jnp.bfloat16:
            logits = split_product(x, kernel)
        else:
            logits = jnp.matmul(x.astype(jnp.float32), kernel, precision=lax.Precision.HIGHEST)
        logits = checkpoint_names(logits)
        if self.bias is not None:
            logits += self.bias[...]
        if self.noise and context.training:
            logits += self.noise * jax.random.normal(jax.random.fold_in(context.key, 1), logits.shape, logits.dtype)
        return logits

    def _choose(
        self, logits: Array, log_scores: Array, preference: Array, normalize: bool | None, context: RoutingContext
    ) -> Routing:
        """Picks by `preference` and gates by `exp(log_scores)`. Logarithms keep tiny scores from dividing by zero."""
        preference = lax.stop_gradient(preference)
        experts = best_k(preference, self.top_k) if context.replayed is None else context.replayed
        chosen = jnp.take_along_axis(log_scores, experts, axis=-1)
        normalize = self.top_k > 1 if normalize is None else normalize
        weights = self.scale * (jax.nn.softmax(chosen) if normalize else jnp.exp(chosen))
        return Routing(experts, weights, jnp.ones(experts.shape, bool), logits, jax.nn.softmax(log_scores), preference)
