"""The router in which each token picks its best experts."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe.errors import UsageError, check_choice, check_counts, check_flags, check_non_negative
from moe.routing.routers.linear import LINEAR_TRAITS, LinearRouter, SelectionBias, best_k, check_decay
from moe.routing.stats import Stats, all_requests
from moe.routing.traits import RouterTraits
from moe.routing.types import Routing, RoutingContext


class TopKRouter(LinearRouter):
    """Each token picks its `top_k` best experts. Also takes `scale`, `use_bias`, `jitter` and `noise`.

    After Shazeer et al. (arXiv 1701.06538). The selection bias is the loss-free balancing of Wang et al. (arXiv
    2408.15664).

    Args:
      score: "softmax" over all experts, "softmax_after_top_k" over the chosen ones, or "sigmoid".
      normalize: Whether a token's gates sum to one. By default they do when `top_k > 1`: a lone gate that is always
        1 would give the router no gradient.
      expert_groups: With `top_groups`, limits the choice as DeepSeek-V3 does. Experts form this many equal groups.
      top_groups: A token picks within this many groups, those whose `scores_per_group` best scores sum highest.
      selection_bias: Holds a selection bias even if nothing moves it, as an imported model's is kept.
      bias_update_rate: The step of loss-free balancing; see `update_balance`.
      quantile_balancing: Loss-free balancing without a step size.
      quantile_decay: With that, the share of its old value that the bias keeps at each step.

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
