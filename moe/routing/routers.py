"""Routers: each maps tokens [batch, seq, d_model] to a `Routing`, in float32."""

import dataclasses
import functools
import statistics
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe import sharding
from moe.errors import UsageError, check_choice, check_counts, check_flags, check_non_negative
from moe.ops import selection
from moe.ops.hashing import mix
from moe.ops.remat import checkpoint_names
from moe.ops.split_product import split_product
from moe.routing.capacity import keep_highest
from moe.routing.stats import Stats, all_requests
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext

LINEAR_TRAITS = RouterTraits(
    distinct_experts=True, leaks="never", per_token=True, draws_in_evaluation=False, prune=True
)


def best_k(scores: Float[Array, "batch ... n"], k: int) -> Int[Array, "batch ... k"]:
    """Returns the indices of the `k` highest scores. XLA's own `top_k` gathers the batch on every device."""
    best, batch = functools.partial(selection.top_k, k=k), sharding.spec("batch")
    if sharding.is_split():
        best = jax.shard_map(best, in_specs=batch, out_specs=batch)
    return checkpoint_names(best(scores))


def check_decay(quantile_decay: float) -> None:
    check_non_negative(quantile_decay=quantile_decay)
    if quantile_decay >= 1:
        raise UsageError(f"quantile_decay must be below 1, got {quantile_decay!r}.")


class SelectionBias(nnx.Variable):
    """A bias on the choice of experts. It is no `Param`, so no optimizer or weight decay touches it."""


class LinearRouter(nnx.Module):
    """The abstract base of the learned routers. Its keyword options are those of them all.

    Args:
      scale: Multiplies the gates.
      use_bias: Adds a learned bias to the logits.
      jitter: In training, multiplies the router's input by uniform noise in `[1 - jitter, 1 + jitter]`.
      noise: In training, the standard deviation of Gaussian noise on the logits.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        scale: float = 1.0,
        use_bias: bool = False,
        jitter: float = 0.0,
        noise: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, num_experts=num_experts, top_k=top_k)
        check_non_negative(scale=scale, jitter=jitter, noise=noise)
        check_flags(use_bias=use_bias)
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k
        self.scale, self.jitter, self.noise = scale, jitter, noise
        self.uses_key = bool(jitter or noise)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (d_model, num_experts), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(num_experts, jnp.float32)) if use_bias else None

    def _logits(self, x: Float[Array, "b s d_model"], context: RoutingContext) -> Float[Array, "b s experts"]:
        kernel = self.kernel[...].astype(jnp.float32)
        if self.jitter and context.training:
            x = x.astype(jnp.float32)
            x *= jax.random.uniform(jax.random.fold_in(context.key, 0), x.shape, x.dtype, -1, 1) * self.jitter + 1
        # A GPU would otherwise round to TF32, and pick other experts than a CPU.
        if x.dtype == jnp.bfloat16:
            logits = split_product(x, kernel)
        else:
            logits = jnp.matmul(x.astype(jnp.float32), kernel, precision=lax.Precision.HIGHEST)
        logits = checkpoint_names(logits)
        if self.bias is not None:
            logits += self.bias[...]
        if self.noise and context.training:
            logits += self.noise * jax.random.normal(jax.random.fold_in(context.key, 1), logits.shape, logits.dtype)
        return logits

    def _choose(
        self, logits: Array, log_scores: Array, preference: Array, normalize: bool | None, context: RoutingContext
    ) -> Routing:
        """Picks by `preference` and gates by `exp(log_scores)`. Logarithms keep tiny scores from dividing by zero."""
        preference = lax.stop_gradient(preference)
        experts = best_k(preference, self.top_k) if context.replayed is None else context.replayed
        chosen = jnp.take_along_axis(log_scores, experts, axis=-1)
        normalize = self.top_k > 1 if normalize is None else normalize
        weights = self.scale * (jax.nn.softmax(chosen) if normalize else jnp.exp(chosen))
        return Routing(experts, weights, jnp.ones(experts.shape, bool), logits, jax.nn.softmax(log_scores), preference)


class TopKRouter(LinearRouter):
    """The default router: each token picks its `top_k` best experts.

    After Shazeer et al. (arXiv 1701.06538). The selection bias is the loss-free balancing of Wang et al. (arXiv
    2408.15664).

    Args:
      score: "softmax" over all experts, "softmax_after_top_k" over the chosen ones, or "sigmoid".
      normalize: Whether a token's gates sum to one. By default they do when `top_k > 1`: a lone gate that is always
        1 would give the router no gradient.
      expert_groups: With `top_groups`, limits the choice as DeepSeek-V3 does. Experts form this many equal groups.
      top_groups: A token picks within this many groups, those whose `scores_per_group` best scores sum highest.
      selection_bias: Holds a selection bias even if training does not move it, as in an imported model.
      bias_update_rate: The step of loss-free balancing; see `update_balance`.
      quantile_balancing: Loss-free balancing without a step size.
      quantile_decay: With quantile balancing, the share of its old value that the bias keeps at each step.
      scale: Multiplies the gates.
      use_bias: Adds a learned bias to the logits.
      jitter: In training, multiplies the router's input by uniform noise in `[1 - jitter, 1 + jitter]`.
      noise: In training, the standard deviation of Gaussian noise on the logits.

    Example:
      router = functools.partial(moe.TopKRouter, score="sigmoid", bias_update_rate=1e-3)
      layer = moe.MoE(32, 16, 4, 2, router=router, rngs=nnx.Rngs(0))
    """

    traits: ClassVar[RouterTraits] = dataclasses.replace(LINEAR_TRAITS, export=True)

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        normalize: bool | None = None,
        expert_groups: int | None = None,
        top_groups: int | None = None,
        scores_per_group: int = 2,
        selection_bias: bool = False,
        bias_update_rate: float = 0.0,
        quantile_balancing: bool = False,
        quantile_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(d_model, num_experts, top_k, **options)
        check_choice("score", score, ("softmax", "softmax_after_top_k", "sigmoid"))
        check_flags(normalize=False if normalize is None else normalize)
        check_non_negative(bias_update_rate=bias_update_rate)
        if score == "softmax_after_top_k" and normalize is False:
            raise UsageError("score='softmax_after_top_k' always sums to one, which contradicts normalize=False.")
        if expert_groups is not None or top_groups is not None:
            _check_groups(num_experts, top_k, expert_groups, top_groups)
        check_counts(scores_per_group=scores_per_group)
        check_flags(selection_bias=selection_bias, quantile_balancing=quantile_balancing)
        check_decay(quantile_decay)
        if quantile_decay and not quantile_balancing:
            raise UsageError("quantile_decay needs quantile_balancing=True.")
        if quantile_balancing and (bias_update_rate or expert_groups or top_k >= num_experts):
            raise UsageError(
                "quantile_balancing needs top_k below num_experts, and neither bias_update_rate nor expert_groups."
            )
        self.score = score
        self.normalize = score == "softmax_after_top_k" or normalize
        self.expert_groups = expert_groups
        self.top_groups = top_groups
        self.scores_per_group = scores_per_group
        self.bias_update_rate = bias_update_rate
        self.quantile_balancing = quantile_balancing
        self.quantile_decay = quantile_decay
        has_bias = selection_bias or bias_update_rate or quantile_balancing
        self.selection_bias = SelectionBias(jnp.zeros(num_experts, jnp.float32)) if has_bias else None

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        logits = self._logits(x, context)
        log_scores = jax.nn.log_sigmoid(logits) if self.score == "sigmoid" else jax.nn.log_softmax(logits)
        # Logits rank as scores do, and never tie by underflow. A bias or a sum needs the scores themselves.
        preference = logits
        if self.score != "softmax_after_top_k" and (self.selection_bias is not None or self.expert_groups):
            preference = jnp.exp(log_scores)
        if self.selection_bias is not None:
            preference += self.selection_bias[...]
        if self.expert_groups and self.top_groups:
            preference = _limit_to_groups(preference, self.expert_groups, self.top_groups, self.scores_per_group)
        routing = self._choose(logits, log_scores, preference, self.normalize, context)
        if not self.quantile_balancing:
            return routing
        preference = lax.stop_gradient(preference)
        best_unchosen = jnp.take_along_axis(preference, best_k(preference, self.top_k + 1)[..., -1:], -1)
        return routing.replace(margins=preference - best_unchosen)

    def update_balance(self, stats: Stats) -> None:
        """Moves the selection bias, if there is one, towards an even load. It steers the choice, not the gates."""
        if self.selection_bias is None:
            return
        if self.quantile_balancing:  # To where each expert would have won an even share, all else being equal.
            excess = stats.margin_exceeded_by(self.top_k / self.num_experts)
            self.selection_bias[...] -= (1 - self.quantile_decay) * (excess - excess.mean(-1, keepdims=True))
        else:  # By the sign of the mean load minus the expert's, compared in integers.
            requested = all_requests(stats)
            floor, remainder = jnp.divmod(requested.sum(-1, keepdims=True), self.num_experts)
            direction = jnp.where(requested == floor, jnp.sign(remainder), jnp.sign(floor - requested))
            self.selection_bias[...] += self.bias_update_rate * direction.astype(jnp.float32)


def _check_groups(num_experts: int, top_k: int, expert_groups: Any, top_groups: Any) -> None:
    if expert_groups is None or top_groups is None:
        raise UsageError("expert_groups and top_groups go together: set both or neither.")
    check_counts(expert_groups=expert_groups, top_groups=top_groups)
    if num_experts % expert_groups:
        raise UsageError(f"expert_groups={expert_groups} does not divide num_experts={num_experts}.")
    if top_groups > expert_groups:
        raise UsageError(f"top_groups={top_groups} exceeds expert_groups={expert_groups}.")
    if top_k > (allowed := top_groups * num_experts // expert_groups):
        raise UsageError(f"top_groups={top_groups} leaves {allowed} experts to choose from, fewer than top_k={top_k}.")


def _limit_to_groups(scores: Float[Array, "b s e"], groups: int, top_groups: int, summed: int) -> Float[Array, "b s e"]:
    grouped = lax.stop_gradient(scores).reshape(*scores.shape[:-1], groups, -1)
    highest = jnp.take_along_axis(grouped, best_k(grouped, min(summed, grouped.shape[-1])), -1)
    best = best_k(highest.sum(-1), top_groups)
    allowed = (best[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)


class SinkhornRouter(LinearRouter):
    """In training, picks the top experts after Sinkhorn's iteration has balanced each group. That is not causal.

    Gates are the plain softmax probabilities, and evaluation is plain top-k. `normalize`, `scale`, `use_bias`,
    `jitter` and `noise` are as in `TopKRouter`.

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


class ExpertChoiceRouter(LinearRouter):
    """Each expert takes the `capacity` tokens of a group that give it the highest probability. It is not causal.

    A token may get any number of experts, so its `Routing` has one slot per expert, and `top_k` only enters the
    capacity. `scale`, `use_bias`, `jitter` and `noise` are as in `TopKRouter`.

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


class ThresholdRouter(LinearRouter):
    """Each expert takes every token whose logit is above its threshold, and gates it by the logit's sigmoid.

    `update_balance` moves each threshold towards the value at which tokens get `top_k` experts on average, so there is
    no balance loss. The `Routing` has one slot per expert. `scale`, `use_bias`, `jitter` and `noise` are as in
    `TopKRouter`.

    After expert-threshold routing (arXiv 2603.11535).

    Args:
      quantile_decay: The share of its old value that a threshold keeps at each step.

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=moe.ThresholdRouter, rngs=nnx.Rngs(0))
    """

    traits: ClassVar[RouterTraits] = dataclasses.replace(LINEAR_TRAITS, slot_per_expert=True)

    def __init__(
        self, d_model: int, num_experts: int, top_k: int, *, quantile_decay: float = 0.5, **options: Any
    ) -> None:
        super().__init__(d_model, num_experts, top_k, **options)
        check_decay(quantile_decay)
        if top_k >= num_experts:
            raise UsageError(f"router='threshold' needs top_k={top_k} to be below num_experts={num_experts}.")
        self.quantile_decay = quantile_decay
        # Minus the thresholds. At first, the logits of a normalised input are about standard normal.
        even = statistics.NormalDist().inv_cdf(top_k / num_experts)
        self.selection_bias = SelectionBias(jnp.full(num_experts, even, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        logits = self._logits(x, context)
        above = lax.stop_gradient(logits) + self.selection_bias[...]
        experts = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
        return Routing(experts, self.scale * jax.nn.sigmoid(logits), above > 0, logits, margins=above)

    def update_balance(self, stats: Stats) -> None:
        """Moves each threshold towards the value that would have given its expert an even share of the tokens."""
        excess = stats.margin_exceeded_by(self.top_k / self.num_experts)
        self.selection_bias[...] -= (1 - self.quantile_decay) * excess


class HashRouter(nnx.Module):
    """The baseline that does not learn: a fixed hash of the token id picks `top_k` experts, with equal gates.

    After Hash Layers (Roller et al., arXiv 2106.04426).

    Example:
      layer = moe.MoE(32, 16, 4, 2, router=moe.HashRouter, rngs=nnx.Rngs(0))
      routing = layer.route(x, token_ids=tokens)
    """

    traits: ClassVar[RouterTraits] = RouterTraits(distinct_experts=True, leaks="never", per_token=True)

    def __init__(self, d_model: int, num_experts: int, top_k: int, *, rngs: nnx.Rngs | None = None) -> None:
        check_counts(d_model=d_model, num_experts=num_experts, top_k=top_k)
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k

    def __call__(self, x: Float[Array, "batch seq d_model"], context: RoutingContext) -> Routing:
        # Ranking a hash of each (token, expert) pair gives distinct experts.
        bits = context.token_ids.astype(jnp.uint32)[..., None] * self.num_experts
        bits += jnp.arange(self.num_experts, dtype=jnp.uint32)
        preference = (mix(bits) >> 8).astype(jnp.float32)
        experts = best_k(preference, self.top_k) if context.replayed is None else context.replayed
        weights = jnp.full(experts.shape, 1 / self.top_k, jnp.float32)
        return Routing(experts, weights, jnp.ones(experts.shape, bool), preference=preference)


ROUTERS: dict[str, type[nnx.Module]] = {
    "top_k": TopKRouter,
    "sinkhorn": SinkhornRouter,
    "expert_choice": ExpertChoiceRouter,
    "threshold": ThresholdRouter,
    "hash": HashRouter,
}
