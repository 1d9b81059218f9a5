"""The router that balances a group's scores before tokens pick."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.errors import check_counts, check_flags
from moe.routing.routers.linear import LINEAR_TRAITS, LinearRouter
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext


class SinkhornRouter(LinearRouter):
    """In training, picks from logits that Sinkhorn's iteration has balanced over each group, which is not causal.

    Gates are the plain softmax probabilities, and evaluation is plain top-k. `normalize` is as in `TopKRouter`.
    Also takes `scale`, `use_bias`, `jitter` and `noise`.

    After S-BASE (Clark et al., arXiv 2202.01169).

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=functools.partial(moe.SinkhornRouter, iterations=4), rngs=nnx.Rngs(0))
    """

    traits: ClassVar[RouterTraits] = dataclasses.replace(LINEAR_TRAITS, leaks="in_training")

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        iterations: int = 8,
        normalize: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(d_model, num_experts, top_k, **options)
        check_counts(iterations=iterations)
        check_flags(normalize=False if normalize is None else normalize)
        self.iterations, self.normalize = iterations, normalize

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        logits = preference = self._logits(x, context)
        if context.training:
            real = context.group(context.mask)[..., None]

            def balance(_: Array, plan: Array) -> Array:
                plan = jax.nn.log_softmax(plan)
                # A finite floor, so that a group of nothing but padding makes no NaN.
                return plan - jax.nn.logsumexp(jnp.where(real, plan, -1e9), axis=1, keepdims=True)

            plan = lax.fori_loop(0, self.iterations, balance, context.group(lax.stop_gradient(logits)))
            preference = context.ungroup(plan)
        return self._choose(logits, jax.nn.log_softmax(logits), preference, self.normalize, context)
