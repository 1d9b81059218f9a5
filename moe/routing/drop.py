"""Drop rules: which assignments an over-subscribed expert keeps. Each sees a `Routing` of [group, token, choice]."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe.errors import UsageError, check_choice
from moe.routing import spanning
from moe.routing.capacity import first_come, first_refused, keep_highest
from moe.routing.paced import paced
from moe.routing.traits import RuleTraits
from moe.routing.types import DropRule, Routing, RoutingContext


def position(routing: Routing, context: RoutingContext) -> Routing:
    """Tokens claim slots in order, each with all of its choices. Causal."""
    return routing.replace(kept=spanning.in_token_order(routing.experts, routing.kept, context))


def first_choice(routing: Routing, context: RoutingContext) -> Routing:
    """GShard's order: all first choices, then all second ones."""
    return routing.replace(kept=first_come(routing.experts.mT, routing.kept.mT, context).mT)


def priority(routing: Routing, context: RoutingContext) -> Routing:
    """Each expert keeps its highest gates."""
    return keep_highest(routing, routing.weights, context)


def random(routing: Routing, context: RoutingContext) -> Routing:
    """Each expert keeps a uniform sample."""
    return keep_highest(routing, jax.random.uniform(context.key, routing.kept.shape), context)


def reroute(routing: Routing, context: RoutingContext) -> Routing:
    """In token order, an overflowing assignment goes to the token's best unchosen expert with room. Causal."""
    if routing.preference is None:
        raise UsageError("drop='reroute' needs a router that sets Routing.preference.")
    preference = lax.stop_gradient(routing.preference[..., : context.num_experts])
    is_chosen = (routing.experts[..., None] == jnp.arange(context.num_experts)).any(-2)
    preference = jnp.where(is_chosen, -jnp.inf, preference)
    spares = jnp.argsort(-preference)  # XLA splits a sort over devices, but not `top_k`.
    candidates = jnp.concatenate([routing.experts, spares], axis=-1)
    is_allowed = jnp.concatenate([routing.kept, jnp.take_along_axis(preference, spares, -1) > -jnp.inf], axis=-1)

    slots = jnp.broadcast_to(context.slots, (len(candidates), context.pools))
    is_taken = jax.vmap(_serve)(candidates // context.capacity_pool, is_allowed, routing.kept, slots)

    top_k = routing.kept.shape[-1]
    stays = is_taken[..., :top_k]
    overflows = routing.kept & ~stays
    spare, has_spare = _nth_true(is_taken[..., top_k:], overflows.cumsum(-1))
    moves = overflows & has_spare
    experts = jnp.where(moves, jnp.take_along_axis(spares, spare, -1), routing.experts)
    return moved_to(routing, experts).replace(kept=stays | moves, rerouted_from=routing.experts)


def _serve(
    pools: Int[Array, "tokens candidates"],
    is_allowed: Bool[Array, "tokens candidates"],
    wanted: Bool[Array, "tokens top_k"],
    slots: Int[Array, " pools"],
) -> Bool[Array, "tokens candidates"]:
    """Each token in turn takes its first candidates that have room, as many as it wants.

    All follows from the moment at which each pool closes. Guess that none does, let all tokens choose at once, and
    close each pool where it overflows. Closing one can only fill the others sooner, and each round gets at least one
    more of them right, so the rounds are bounded by the pools and not by the tokens.
    """
    moments = jnp.arange(pools.size).reshape(pools.shape)

    def choose(closes: Int[Array, " pools"]) -> Bool[Array, "tokens candidates"]:
        is_open = is_allowed & (moments < closes[pools])
        return is_open & (is_open.cumsum(-1) <= wanted.sum(-1, keepdims=True))

    def close(state: tuple[Array, Array]) -> tuple[Array, Array]:
        closes, _ = state
        picks, is_picked = _nth_true(choose(closes), jnp.arange(wanted.shape[1]) + 1)
        refused = first_refused(jnp.take_along_axis(pools, picks, -1).ravel(), is_picked.ravel(), slots)
        when = jnp.append(jnp.take_along_axis(moments, picks, -1), pools.size)[refused]
        return jnp.minimum(closes, when), (when < closes).any()

    never = jnp.full(slots.shape, pools.size)
    closes, _ = lax.while_loop(lambda state: state[1], close, (never, jnp.array(True)))
    return choose(closes)


def _nth_true(flags: Bool[Array, "... n"], nth: Int[Array, "*#lead k"]) -> tuple[Int[Array, "... k"], Array]:
    """Returns where along the last axis the `nth` true flag is, counted from 1, and whether there is one."""
    index = (flags.cumsum(-1)[..., None, :] < nth[..., None]).sum(-1)
    return jnp.minimum(index, flags.shape[-1] - 1), index < flags.shape[-1]


def moved_to(routing: Routing, experts: Int[Array, "... top_k"]) -> Routing:
    """Returns `routing` with these experts. A new one is gated by its probability, scaled as the other gates are."""
    if routing.probs is None:
        return routing.replace(experts=experts)
    before = jnp.take_along_axis(routing.probs, routing.experts, axis=-1, mode="clip")
    after = jnp.take_along_axis(routing.probs, experts, axis=-1, mode="clip")
    weights = jnp.where(experts == routing.experts, routing.weights, after * _ratio_of_sums(routing.weights, before))
    return routing.replace(experts=experts, weights=weights)


def renormalize_kept(routing: Routing) -> Routing:
    """Scales each token's kept gates up to the sum that all its gates had."""
    scale = _ratio_of_sums(routing.weights, jnp.where(routing.kept, routing.weights, 0))
    return routing.replace(weights=jnp.where(routing.kept, routing.weights * scale, routing.weights))


def _ratio_of_sums(top: Float[Array, "... k"], bottom: Float[Array, "... k"]) -> Float[Array, "... 1"]:
    # The floor keeps the gradient, which divides by the square, finite.
    return top.sum(-1, keepdims=True) / jnp.maximum(bottom.sum(-1, keepdims=True), 1e-15)


def _declare(rule: DropRule, **traits: str | bool) -> DropRule:
    rule.traits = RuleTraits(distinct_experts=True, overflow_only=True, **traits)  # type: ignore[attr-defined, arg-type]
    return rule


random.uses_key = True  # type: ignore[attr-defined]
DROP_RULES: dict[str, DropRule] = {
    "position": _declare(position, leaks="never", generates=True),
    "paced": _declare(paced, leaks="never", generates=True),
    "first_choice": _declare(first_choice, leaks="above_top_1", generates=True),
    "priority": _declare(priority, leaks="always"),
    "random": _declare(random, leaks="always"),
    "reroute": _declare(reroute, leaks="never", generates=True),
}


def drop_rule(name: str) -> DropRule:
    """Looks up a built-in drop rule, for a rule of your own to call.

    Returns:
      The function `(routing, context) -> routing`, which has its `traits` as an attribute.

    Example:
      def strong_only(routing, context):
          strong = routing.replace(kept=routing.kept & (routing.weights > 0.1))
          return moe.drop_rule("position")(strong, context)
    """
    check_choice("The drop rule", name, DROP_RULES)
    return DROP_RULES[name]
