"""Who goes where in a call of the layer: ask the router, then drop, replay or go on from a ledger."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe import sharding
from moe.errors import UsageError
from moe.layers import parts
from moe.layers.call import Recorded
from moe.routing import gates
from moe.routing.drop import position, rule_traits, without_options
from moe.routing.ledger import Ledger, serve_in_turn
from moe.routing.spanning import spans_devices
from moe.routing.traits import router_traits
from moe.routing.types import DropRule, Router, Routing, RoutingContext


class Assignment(NamedTuple):
    requested: Routing
    final: Routing


@dataclasses.dataclass(frozen=True)
class Assigner:
    """A router and a drop rule, for one call."""

    router: Router
    rule: DropRule
    context: RoutingContext
    slots_per_token: int
    renormalize_kept: bool
    sequence_parallel: bool

    @jax.named_scope("route")
    def assign(self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, recorded: Recorded | None) -> Assignment:
        router_key, rule_key = (None, None) if key is None else jax.random.split(key)
        if recorded is not None:
            return self._replay(x, recorded, router_key)
        requested, context = self._requested(self._ask(x, router_key)), self.context
        has_room_for_all = context.capacity == context.sequences_per_group * x.shape[1] * context.top_k
        if router_traits(self.router).experts_choose or (rule_traits(self.rule).trusted and has_room_for_all):
            return Assignment(requested, self._renormalized(requested) if context._null_experts else requested)
        return Assignment(requested, self._renormalized(self._drop(requested, rule_key)))

    @jax.named_scope("route")
    def assign_in_turn(
        self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, ledger: Ledger, positions: Int[Array, "b s"]
    ) -> tuple[Routing, Ledger]:
        """For the tokens at `positions` of longer sequences."""
        requested = self._requested(self._ask(x, key))
        final, ledger = serve_in_turn(self.rule, requested, ledger, positions, self.context)
        return self._renormalized(final), ledger

    def _renormalized(self, final: Routing) -> Routing:
        return gates.renormalize_kept(final) if self.renormalize_kept else final

    def _ask(
        self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, replayed: Int[Array, "b s slots"] | None = None
    ) -> Routing:
        choices = self.context.num_experts + self.context._null_experts
        context = dataclasses.replace(self.context, num_experts=choices, replayed=replayed, _null_experts=0, _key=key)
        answer = parts.call("router", self.router, x, context)
        routing = parts.checked_routing("router", answer, (*x.shape[:2], self.slots_per_token), context)
        can_gate_others = router_traits(self.router).trusted or routing.probs is not None or answer.experts is replayed
        if replayed is not None and not can_gate_others:
            raise UsageError(
                "To replay, a router must give Routing.probs, or gate context.replayed and return it as experts."
            )
        return routing

    def _requested(self, routing: Routing) -> Routing:
        """Without padding and null experts. What is left as kept asks for a slot."""
        routing = routing.replace(kept=routing.kept & self.context.mask[..., None])
        if self.context._null_experts:
            is_null = routing.experts >= self.context.num_experts
            routing = routing.replace(kept=routing.kept & ~is_null, null=routing.kept & is_null)
        if not self.sequence_parallel:
            return routing
        # The router works where its input lies. Only its far smaller output is gathered, once, for the drop rule.
        logits, probs = jax.tree.map(lambda x: sharding.constrain(x, "batch", "seq"), (routing.logits, routing.probs))
        return jax.tree.map(lambda x: sharding.constrain(x, "batch"), routing.replace(logits=logits, probs=probs))

    def _drop(self, requested: Routing, key: PRNGKeyArray | None) -> Routing:
        context = dataclasses.replace(self.context, _key=key)
        final = _by_group(self.rule, requested, context)
        if router_traits(self.router).trusted and rule_traits(self.rule).trusted:
            return final
        # Buffer sizes rest on capacity, so it holds whatever a user's code did.
        return _by_group(position, final.replace(kept=final.kept & requested.kept, null=requested.null), context)

    def _replay(self, x: Float[Array, "b s d"], recorded: Recorded, key: PRNGKeyArray | None) -> Assignment:
        """The recorded choices and drops, with the gates that the router gives them now."""
        context = self.context
        last = context.num_experts + context._null_experts - 1
        asked_for = jnp.clip(recorded.asked_for, 0, last)
        routing = self._ask(x, key, replayed=asked_for)
        # With a slot per expert, the record does not tell a drop from a slot that nobody wanted.
        wanted = recorded.kept if router_traits(self.router).slot_per_expert else routing.kept | recorded.kept
        requested = self._requested(gates.moved_to(routing, asked_for).replace(kept=wanted))

        exists = (recorded.experts >= 0) & (recorded.experts < context.num_experts)
        final = gates.moved_to(requested, jnp.clip(recorded.experts, 0, last))
        final = final.replace(kept=recorded.kept & requested.kept & exists, rerouted_from=asked_for)
        return Assignment(requested, self._renormalized(_by_group(position, final, context)))


def _by_group(rule: DropRule, routing: Routing, context: RoutingContext) -> Routing:
    """Applies `rule` to each group of a routing that lies by sequence."""
    traits = rule_traits(rule)
    if traits.across_devices is not None and spans_devices(context):
        return traits.across_devices(routing, context, **without_options(rule)[1])
    before = jax.tree.map(context.group, routing)
    after = parts.call("drop rule", rule, before, context)
    if not traits.trusted:
        after = parts.checked_routing("drop rule", after, before.kept.shape, context)
    return jax.tree.map(context.ungroup, after)
