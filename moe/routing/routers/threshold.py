"""Expert-threshold routing: the causal form of expert choice (arXiv 2603.11535)."""

import dataclasses
import statistics
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.errors import UsageError
from moe.routing.routers.linear import LINEAR_TRAITS, LinearRouter, SelectionBias, check_decay
from moe.routing.stats import Stats
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext


class ThresholdRouter(LinearRouter):
    """Each expert takes every token whose logit is above its threshold, and gates it by the logit's sigmoid.

    `update_balance` moves each threshold towards the value at which tokens get `top_k` experts on average, so there is
    no balance loss. The `Routing` has one slot per expert. Also takes `scale`, `use_bias`, `jitter` and `noise`.

    After expert-threshold routing (arXiv 2603.11535).

    Args:
      quantile_decay: The share of its old value that a threshold keeps at each step.

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=moe.ThresholdRouter, rngs=nnx.Rngs(0))
    """

    traits: ClassVar[RouterTraits] = dataclasses.replace(LINEAR_TRAITS, slot_per_expert=True)

    def __init__(
        self, d_model: int, num_experts: int, top_k: int, *, quantile_decay: float = 0.5, **options: Any
    ) -> None:
        super().__init__(d_model, num_experts, top_k, **options)
        check_decay(quantile_decay)
        if top_k >= num_experts:
            raise UsageError(f"router='threshold' needs top_k={top_k} to be below num_experts={num_experts}.")
        self.quantile_decay = quantile_decay
        # Minus the thresholds. At first, the logits of a normalised input are about standard normal.
        even = statistics.NormalDist().inv_cdf(top_k / num_experts)
        self.selection_bias = SelectionBias(jnp.full(num_experts, even, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        logits = self._logits(x, context)
        above = lax.stop_gradient(logits) + self.selection_bias[...]
        experts = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
        return Routing(experts, self.scale * jax.nn.sigmoid(logits), above > 0, logits, margins=above)

    def update_balance(self, stats: Stats) -> None:
        excess = stats.margin_exceeded_by(self.top_k / self.num_experts)
        self.selection_bias[...] -= (1 - self.quantile_decay) * excess
