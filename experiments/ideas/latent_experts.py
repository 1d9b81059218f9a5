"""Experts that work in a narrow space, between two projections that all of them share."""

from flax import nnx
from jaxtyping import Array, Float, Int

import moe


class LatentExperts(nnx.Module):
    def __init__(self, d_model: int, d_hidden: int, num_experts: int, *, d_latent: int, rngs: nnx.Rngs) -> None:
        self.narrow = nnx.Linear(d_model, d_latent, use_bias=False, rngs=rngs)
        self.networks = moe.Experts(d_latent, d_hidden, num_experts, rngs=rngs)
        self.widen = nnx.Linear(d_latent, d_model, use_bias=False, rngs=rngs)

    def __call__(self, rows: Float[Array, "m d"], group_sizes: Int[Array, " experts"]) -> Float[Array, "m d"]:
        return self.widen(self.networks(self.narrow(rows), group_sizes))
