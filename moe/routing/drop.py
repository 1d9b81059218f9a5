"""Drop rules: which assignments an over-subscribed expert keeps. Each sees a `Routing` of [group, token, choice]."""

import functools

import jax

from moe.routing import spanning
from moe.routing.capacity import first_come, keep_highest
from moe.routing.paced import paced
from moe.routing.reroute import reroute
from moe.routing.traits import RuleTraits
from moe.routing.types import DropRule, Routing, RoutingContext


def position(routing: Routing, context: RoutingContext) -> Routing:
    """Tokens claim slots in order, each with all of its choices. Causal."""
    return routing.replace(kept=first_come(routing.experts, routing.kept, context))


def first_choice(routing: Routing, context: RoutingContext) -> Routing:
    """GShard's order: all first choices, then all second ones."""
    return routing.replace(kept=first_come(routing.experts.mT, routing.kept.mT, context).mT)


def priority(routing: Routing, context: RoutingContext) -> Routing:
    """Each expert keeps its highest gates."""
    return keep_highest(routing, routing.weights, context)


def random(routing: Routing, context: RoutingContext) -> Routing:
    """Each expert keeps a uniform sample."""
    return keep_highest(routing, jax.random.uniform(context.key, routing.kept.shape), context)


_TRAITS = {
    position: RuleTraits(trusted=True, across_devices=spanning.position),
    paced: RuleTraits(trusted=True, across_devices=spanning.paced),
    first_choice: RuleTraits(trusted=True, leaks_from_top_k=2),
    priority: RuleTraits(trusted=True, leaks_from_top_k=1),
    random: RuleTraits(trusted=True, leaks_from_top_k=1, uses_key=True),
    reroute: RuleTraits(trusted=True),
}
DROP_RULES: dict[str, DropRule] = {rule.__name__: rule for rule in _TRAITS}


def without_options(rule: DropRule) -> tuple[DropRule, dict[str, float]]:
    """A rule's function, and the options that a `functools.partial` has given it."""
    return (rule.func, rule.keywords) if isinstance(rule, functools.partial) else (rule, {})


def rule_traits(rule: DropRule) -> RuleTraits:
    function, _ = without_options(rule)
    for known, traits in _TRAITS.items():
        if function is known:
            return traits
    return RuleTraits(uses_key=getattr(rule, "uses_key", False))
