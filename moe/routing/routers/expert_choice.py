"""The router in which each expert picks its tokens."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.routing.capacity import keep_highest
from moe.routing.routers.linear import LINEAR_TRAITS, LinearRouter
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext


class ExpertChoiceRouter(LinearRouter):
    """Each expert takes the `capacity` tokens of a group that give it the highest probability, which is not causal.

    A token may get any number of experts, so its `Routing` has one slot per expert, and `top_k` only enters the
    capacity. Takes `scale`, `use_bias`, `jitter` and `noise`.

    After Zhou et al. (arXiv 2202.09368).

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=moe.ExpertChoiceRouter, rngs=nnx.Rngs(0))
    """

    traits: ClassVar[RouterTraits] = dataclasses.replace(
        LINEAR_TRAITS, slot_per_expert=True, experts_choose=True, within_capacity=True, leaks="always", per_token=False
    )

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        logits = self._logits(x, context)
        probs = jax.nn.softmax(logits)
        experts = lax.broadcasted_iota(jnp.int32, probs.shape, 2)
        offers = Routing(experts, probs, jnp.broadcast_to(context.mask[..., None], probs.shape))
        offers = jax.tree.map(context.group, offers)
        taken = context.ungroup(keep_highest(offers, offers.weights, context).kept)
        return Routing(experts, self.scale * probs, taken, logits, probs)
