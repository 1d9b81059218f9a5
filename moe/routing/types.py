"""What routers and drop rules are given, and what they return."""

import dataclasses
from typing import TYPE_CHECKING, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from moe.errors import UsageError

if TYPE_CHECKING:
    from moe.routing.paced import Stretch


class NoRouterInputError(UsageError):
    """The layer cannot be called apart from the block that feeds its router."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Each token's assignments to experts. The first two axes are `[batch, seq]`, or in a drop rule `[group, token]`.

    Attributes:
      experts: The expert of each assignment.
      weights: The gate of each assignment, in float32. A dropped assignment keeps its gate, and adds nothing.
      kept: Whether each assignment is carried out.
      logits: The router's logits. Without them, the z-loss is zero.
      probs: Probabilities that sum to one over the experts. Without them, the balance loss and the entropy are zero.
      preference: The scores that experts were picked by; -inf forbids one. The `reroute` rule needs it.
      margins: How far each expert's score lies above what it needed to be picked. Quantile balancing uses it.
      aux_loss: The router's own loss for each token. Its mean over the real tokens is added to `Stats.aux_loss`.
      null: Where the choice is a null expert, which is neither kept nor dropped. The layer sets it.
      rerouted_from: The experts that were asked for, if the `reroute` rule has run.
      requested: Where the router asked for a slot, so that what is not `kept` was dropped. `route` sets it.

    Example:
      routing = layer.route(x)
      strong = routing.replace(kept=routing.kept & (routing.weights > 0.4))
    """

    experts: Int[Array, "batch seq top_k"]
    weights: Float[Array, "batch seq top_k"]
    kept: Bool[Array, "batch seq top_k"]
    logits: Float[Array, "batch seq experts"] | None = None
    probs: Float[Array, "batch seq experts"] | None = None
    preference: Float[Array, "batch seq experts"] | None = None
    margins: Float[Array, "batch seq experts"] | None = None
    null: Bool[Array, "batch seq top_k"] | None = None
    rerouted_from: Int[Array, "batch seq top_k"] | None = None
    requested: Bool[Array, "batch seq top_k"] | None = None
    aux_loss: Float[Array, "batch seq"] | None = None

    def replace(self, **changes: Array | None) -> Self:
        """Returns a copy with these fields changed."""
        if "experts" in changes:  # They were not rerouted from where the old ones were.
            changes.setdefault("rerouted_from", None)
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingContext:
    """The second argument of a router or a drop rule, which describes the call.

    Attributes:
      num_experts: How many experts there are. For a router, this includes the null experts, which come last.
      top_k: How many experts each token is sent to.
      capacity: Slots per expert in a group without padding. When dropless, it is the number of assignments in a group.
      sequences_per_group: How many consecutive sequences compete for the same slots.
      training: False after `eval()`.
      mask: False at padding.
      capacity_pool: How many neighbouring experts share their slots.
      replayed: In a replay, the experts that the router is to gate in place of its own choice.

    Example:
      def first_half_only(routing, context):
          return routing.replace(kept=routing.kept & (routing.experts < context.num_experts // 2))
    """

    num_experts: int
    top_k: int
    capacity: int
    sequences_per_group: int
    training: bool
    mask: Bool[Array, "batch seq"]
    capacity_pool: int = 1
    replayed: Int[Array, "batch seq top_k"] | None = None
    _null_experts: int = 0  # Those that `num_experts` leaves out.
    _count_padding: bool = True
    _slots: Int[Array, "groups #pools"] | None = None
    _token_ids: Int[Array, "batch seq"] | None = None
    _router_input: Shaped[Array, "batch seq ..."] | None = None
    _stretch: "Stretch | None" = None  # In generation, what `paced` knows of the tokens before.
    _key: PRNGKeyArray | None = None

    @property
    def pools(self) -> int:
        return -(-self.num_experts // self.capacity_pool)

    @property
    def slots(self) -> Int[Array, "#groups pools"]:
        """The free slots of each pool. Padding that does not count leaves fewer than `capacity`, as does generation."""
        slots = jnp.full((1, 1), self.capacity * self.capacity_pool) if self._slots is None else self._slots
        return jnp.broadcast_to(slots, (len(slots), self.pools))

    @property
    def token_ids(self) -> Int[Array, "batch seq"]:
        """The ids that the layer's caller passed as `token_ids=`."""
        if self._token_ids is None:
            raise UsageError("This layer routes by token id. Call it as layer(x, token_ids=ids).")
        return self._token_ids

    @property
    def router_input(self) -> Shaped[Array, "batch seq ..."]:
        """The array that the layer's caller passed as `router_input=`, with ones at padding."""
        if self._router_input is None:
            raise NoRouterInputError("This layer reads context.router_input. Call it as layer(x, router_input=array).")
        return self._router_input

    @property
    def key(self) -> PRNGKeyArray:
        """A fresh key per call, the same on every mesh."""
        if self._key is None:
            raise UsageError("To get context.key, set `uses_key = True` on your router or drop rule.")
        return self._key

    def group(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "groups tokens ..."]:
        """Gathers sequences into groups. Tokens are ordered by position first, so that token order stays causal."""
        batch, seq, *rest = x.shape
        groups = batch // self.sequences_per_group
        return x.reshape(groups, self.sequences_per_group, seq, *rest).swapaxes(1, 2).reshape(groups, -1, *rest)

    def ungroup(self, x: Shaped[Array, "groups tokens ..."]) -> Shaped[Array, "batch seq ..."]:
        """Undoes `group`."""
        groups, _, *rest = x.shape
        return x.reshape(groups, -1, self.sequences_per_group, *rest).swapaxes(1, 2).reshape(*self.mask.shape, *rest)


class Router(Protocol):
    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext, /) -> Routing: ...


class DropRule(Protocol):
    def __call__(self, routing: Routing, context: RoutingContext, /) -> Routing: ...
