"""What the experts of one device get in one call, made up for `moe tune`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe.ops.dispatch import Permutation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Load:
    tokens: int
    slots: int  # Of each token.
    groups: int
    d_model: int
    d_hidden: int
    dtype: str
    interpret: bool = False

    @property
    def rows(self) -> int:
        return self.tokens * self.slots

    def group_sizes(self) -> Int[Array, " groups"]:
        rng = np.random.default_rng(0)
        return jnp.asarray(rng.multinomial(self.rows, rng.dirichlet(np.full(self.groups, 20.0))), jnp.int32)

    def plan(self) -> Permutation:
        sizes = self.group_sizes()
        experts = np.random.default_rng(0).permutation(np.repeat(np.arange(self.groups), np.asarray(sizes)))
        order = jnp.asarray(np.argsort(experts, stable=True), jnp.int32)
        return Permutation.from_order(order, sizes, jnp.ones((self.tokens, self.slots), bool), rows=self.rows)

    def normal(self, seed: int, *shape: int) -> Float[Array, "..."]:
        return jax.random.normal(jax.random.key(seed), shape, self.dtype)
