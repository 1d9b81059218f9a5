"""ReLU routing (ReMoE, arXiv 2412.14711): a token goes to every expert that gives it a positive score.

An L1 penalty on the gates keeps that sparse. Its weight rises after a step in which tokens took more than `top_k`
experts on average, and falls after one in which they took fewer. The paper has one weight for all layers.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import moe


class ReLURouter(nnx.Module):
    traits = moe.RouterTraits(slot_per_expert=True, distinct_experts=True)

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        first_weight: float = 1e-3,
        growth: float = 1.2,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (d_model, num_experts)))
        self.weight = nnx.Variable(jnp.float32(first_weight))  # No `Param`, so the optimizer leaves it alone.
        self.top_k, self.growth = top_k, growth

    def __call__(self, x: Float[Array, "batch seq d_model"], context: moe.RoutingContext) -> moe.Routing:
        gates = jax.nn.relu(x.astype(jnp.float32) @ self.kernel[...])
        kept = gates > 0
        experts = jnp.broadcast_to(jnp.arange(context.num_experts), gates.shape)

        # A busy expert's gates cost more, so the one penalty also balances the load.
        share = (kept & context.mask[..., None]).sum((0, 1)) / jnp.maximum(context.mask.sum(), 1)
        busyness = share * context.num_experts / self.top_k
        return moe.Routing(experts, gates, kept, aux_loss=self.weight[...] * (gates * busyness).sum(-1))

    def update_balance(self, stats: moe.Stats) -> None:
        excess = stats.requested.sum() - self.top_k * stats.tokens_by_position.sum()
        self.weight[...] *= self.growth ** jnp.sign(excess)
