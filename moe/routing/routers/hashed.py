"""The router that does not learn."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe.errors import check_counts
from moe.ops.hashing import mix
from moe.routing.routers.linear import best_k
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext


class HashRouter(nnx.Module):
    """The baseline that does not learn: a fixed hash of the token id picks `top_k` experts, with equal gates.

    After Hash Layers (Roller et al., arXiv 2106.04426).

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=moe.HashRouter, rngs=nnx.Rngs(0))
      routing = layer.route(x, token_ids=tokens)
    """

    traits: ClassVar[RouterTraits] = RouterTraits(distinct_experts=True, leaks="never", per_token=True)

    def __init__(self, d_model: int, num_experts: int, top_k: int, *, rngs: nnx.Rngs | None = None) -> None:
        check_counts(d_model=d_model, num_experts=num_experts, top_k=top_k)
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        # Ranking a hash of each (token, expert) pair gives distinct experts.
        bits = context.token_ids.astype(jnp.uint32)[..., None] * self.num_experts
        bits += jnp.arange(self.num_experts, dtype=jnp.uint32)
        preference = (mix(bits) >> 8).astype(jnp.float32)
        experts = best_k(preference, self.top_k) if context.replayed is None else context.replayed
        weights = jnp.full(experts.shape, 1 / self.top_k, jnp.float32)
        return Routing(experts, weights, jnp.ones(experts.shape, bool), preference=preference)
