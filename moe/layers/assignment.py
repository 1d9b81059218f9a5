"""The routing of one call of the layer: ask the router, then drop, replay or go on from a ledger."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe import sharding
from moe.errors import UsageError
from moe.layers import parts
from moe.layers.call import Recorded
from moe.routing.drop import moved_to, position, renormalize_kept
from moe.routing.ledger import Ledger, serve_in_turn
from moe.routing.traits import RouterTraits, RuleTraits, traits_in_force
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

    @property
    def _router_traits(self) -> RouterTraits:
        return traits_in_force(self.router, RouterTraits)

    @property
    def _rule_traits(self) -> RuleTraits:
        return traits_in_force(self.rule, RuleTraits)

    @jax.named_scope("route")
    def assign(self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, recorded: Recorded | None) -> Assignment:
        router_key, rule_key = (None, None) if key is None else jax.random.split(key)
        if recorded is not None:
            return self._replay(x, recorded, router_key)
        requested, context, router = self._requested(self._ask(x, router_key)), self.context, self._router_traits
        most_per_token = context.top_k if router.distinct_experts else self.slots_per_token
        all_fit = (
            router.within_capacity or context.capacity >= context.sequences_per_group * x.shape[1] * most_per_token
        )
        if all_fit and self._rule_traits.overflow_only:
            return Assignment(requested, self._renormalized(requested) if context._null_experts else requested)
        final = _by_group(self._drop, requested, dataclasses.replace(context, _key=rule_key))
        return Assignment(requested, self._renormalized(final))

    @jax.named_scope("route")
    def assign_in_turn(
        self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, ledger: Ledger, positions: Int[Array, "b s"]
    ) -> tuple[Routing, Ledger]:
        """Routes the tokens at `positions` of longer sequences, whose earlier tokens are in the ledger."""
        requested = self._requested(self._ask(x, key))
        final, ledger = serve_in_turn(self._drop, requested, ledger, positions, self.context)
        return self._renormalized(final), ledger

    def _renormalized(self, final: Routing) -> Routing:
        return renormalize_kept(final) if self.renormalize_kept else final

    def _ask(
        self, x: Float[Array, "b s d"], key: PRNGKeyArray | None, replayed: Int[Array, "b s slots"] | None = None
    ) -> Routing:
        choices = self.context.num_experts + self.context._null_experts
        context = dataclasses.replace(self.context, num_experts=choices, replayed=replayed, _null_experts=0, _key=key)
        answer = parts.call("router", self.router, x, context)
        routing = parts.checked_routing("router", answer, (*x.shape[:2], self.slots_per_token), context)
        can_gate_others = self._router_traits.slot_per_expert or routing.probs is not None or answer.experts is replayed
        if replayed is not None and not can_gate_others:
            raise UsageError(
                "To replay, a router must give Routing.probs, or gate context.replayed and return it as experts."
            )
        return routing

    def _requested(self, routing: Routing) -> Routing:
        """Clears `kept` at padding and null experts, so that what is left asks for a slot."""
        routing = routing.replace(kept=routing.kept & self.context.mask[..., None])
        if self.context._null_experts:
            is_null = routing.experts >= self.context.num_experts
            routing = routing.replace(kept=routing.kept & ~is_null, null=routing.kept & is_null)
        if not self.sequence_parallel:
            return routing
        # The router works where its input lies. Only its far smaller output is gathered, once, for the drop rule.
        logits, probs = jax.tree.map(lambda x: sharding.constrain(x, "batch", "seq"), (routing.logits, routing.probs))
        return jax.tree.map(lambda x: sharding.constrain(x, "batch"), routing.replace(logits=logits, probs=probs))

    def _drop(self, requested: Routing, context: RoutingContext) -> Routing:
        """Applies the drop rule to a routing that lies by group."""
        final = parts.call("drop rule", self.rule, requested, context)
        checked = parts.checked_routing("drop rule", final, requested.kept.shape, context)
        if self._rule_traits.overflow_only:
            return final
        # Buffer sizes rest on the capacity, so it must hold whatever the rule did.
        return position(checked.replace(kept=checked.kept & requested.kept, null=requested.null), context)

    def _replay(self, x: Float[Array, "b s d"], recorded: Recorded, key: PRNGKeyArray | None) -> Assignment:
        """Returns the recorded choices and drops, with the gates that the router gives them now."""
        context = self.context
        last = context.num_experts + context._null_experts - 1
        asked_for = jnp.clip(recorded.asked_for, 0, last)
        routing = self._ask(x, key, replayed=asked_for)
        # With a slot per expert, the record does not tell a drop from a slot that nobody wanted.
        wanted = recorded.kept if self._router_traits.slot_per_expert else routing.kept | recorded.kept
        requested = self._requested(moved_to(routing, asked_for).replace(kept=wanted))

        exists = (recorded.experts >= 0) & (recorded.experts < context.num_experts)
        final = moved_to(requested, jnp.clip(recorded.experts, 0, last))
        final = final.replace(kept=recorded.kept & requested.kept & exists, rerouted_from=asked_for)
        return Assignment(requested, self._renormalized(_by_group(position, final, context)))


def _by_group(rule: DropRule, routing: Routing, context: RoutingContext) -> Routing:
    """Applies `rule` to each group of a routing that lies by sequence."""
    return jax.tree.map(context.ungroup, rule(jax.tree.map(context.group, routing), context))
