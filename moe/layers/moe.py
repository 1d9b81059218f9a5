"""The mixture-of-experts layer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from moe import sharding
from moe.errors import UsageError, check_choice, check_counts, check_flags, check_non_negative
from moe.layers import exchange, parallel, parts
from moe.layers.experts import MLP, Experts, traits_of
from moe.layers.mixture import mix_on_device
from moe.layers.tensor_train import TensorTrainExperts
from moe.ops.remat import spare
from moe.routing import drop as drop_rules
from moe.routing.capacity import check_capacity_factor, expert_capacity
from moe.routing.routers import ROUTERS, ExpertChoiceRouter
from moe.routing.stats import Stats, measure
from moe.routing.types import DropRule, Router, Routing, RoutingContext

EXPERTS = {"tensor_train": TensorTrainExperts}


class MoE(nnx.Module):
    """Sends each token to `top_k` of `num_experts` feed-forward networks, and drops what exceeds their capacity.

    Returns the mixture alone: add the residual yourself. Under `jax.set_mesh` it uses the axes `data`, `fsdp`,
    `expert` and `tensor`; for equal router scores, the result is the same on any mesh.

    Args:
      capacity_factor: Slots per expert, as a multiple of an even share. `None` is dropless.
      drop: "position", "first_choice", "priority", "random", "reroute", or a function `(routing, context) -> routing`.
      dtype: The type the experts compute in; by default that of the input. Routing is always in float32.
      eval_capacity_factor: Applies after `eval()`. With expert choice, `None` means the training factor.
      sequences_per_group: How many consecutive sequences compete for the same slots, or "batch" for all.
      renormalize_kept: After dropping, scale each token's kept gates up to the sum that all its gates had.
      router: "top_k", "sinkhorn", "expert_choice", "hash", or an object `(x, context) -> routing`. A class, or a
        `functools.partial` of one, is built with `(d_model, num_experts, top_k, rngs=)`.
      experts: "tensor_train", or a module `(rows, group_sizes) -> rows`, in place of `Experts`. A class or partial is
        built with `(d_model, d_hidden, num_experts, rngs=)`. If it has a `penalty()`, that joins `aux_loss`.
      shared_experts: How many further experts see every token.
      activation: With its options, `use_bias` and `implementation`, sets up the default `Experts` and the shared ones.
      balance_scope: Whether the balance loss looks at the whole "batch" or at each "sequence".
      transport: A "ragged" all-to-all between devices, a "padded" dense one, or ragged ones in "rounds" through a
        buffer of about an even load. The results are equal.
      sequence_parallel: The input and output are split along the sequence over the `tensor` axis.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int,
        capacity_factor: float | None = 1.25,
        drop: str | DropRule = "position",
        dtype: DTypeLike | None = None,
        *,
        eval_capacity_factor: float | None = None,
        sequences_per_group: int | Literal["batch"] = 1,
        renormalize_kept: bool = False,
        router: str | Router | Any = "top_k",
        experts: Any = None,
        shared_experts: int = 0,
        activation: str = "swiglu",
        activation_options: Mapping[str, float] | None = None,
        use_bias: bool = False,
        balance_weight: float = 0.01,
        balance_scope: str = "batch",
        z_weight: float = 0.001,
        implementation: str | None = None,
        transport: str = "ragged",
        sequence_parallel: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(d_model=d_model, d_hidden=d_hidden, num_experts=num_experts, top_k=top_k)
        check_counts(0, shared_experts=shared_experts)
        check_capacity_factor("capacity_factor", capacity_factor)
        check_capacity_factor("eval_capacity_factor", eval_capacity_factor)
        check_non_negative(balance_weight=balance_weight, z_weight=z_weight)
        check_flags(renormalize_kept=renormalize_kept, sequence_parallel=sequence_parallel)
        check_choice("balance_scope", balance_scope, ("batch", "sequence"))
        check_choice("transport", transport, exchange.TRANSPORTS)
        if sequences_per_group != "batch":
            check_counts(**{"sequences_per_group, unless 'batch',": sequences_per_group})
        if top_k > num_experts:
            raise UsageError(f"top_k={top_k} exceeds num_experts={num_experts}.")
        sharding.check_divides("num_experts", num_experts, "num_experts")

        self.d_model, self.d_hidden, self.num_experts, self.top_k = d_model, d_hidden, num_experts, top_k
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.sequences_per_group, self.renormalize_kept = sequences_per_group, renormalize_kept
        self.balance_weight, self.balance_scope, self.z_weight = balance_weight, balance_scope, z_weight
        self.dtype, self.transport, self.sequence_parallel = parts.compute_type(dtype), transport, sequence_parallel
        self.deterministic = False  # The flag that `train()` and `eval()` set.

        # A stream each, so that changing one part leaves the others' initial weights as they were.
        router_rngs, expert_rngs, shared_rngs, noise_rngs = map(nnx.Rngs, jax.random.split(rngs.params(), 4))
        self.drop = parts.build("drop", drop, drop_rules.DROP_RULES)
        self.router = parts.build("router", router, ROUTERS, d_model, num_experts, top_k, rngs=router_rngs)
        self._check_router()

        network: dict[str, Any] = {
            "activation": activation,
            "activation_options": activation_options,
            "use_bias": use_bias,
        }
        if experts is None:
            experts = functools.partial(Experts, implementation=implementation, dtype=self.dtype, **network)
        elif implementation is not None or (
            not shared_experts and (activation != "swiglu" or activation_options or use_bias)
        ):
            raise UsageError("activation, use_bias and implementation set up the default experts, not experts=.")
        self.experts = parts.build("experts", experts, EXPERTS, d_model, d_hidden, num_experts, rngs=expert_rngs)
        parts.check_expert_module(self.experts, num_experts)
        traits_of(self.experts)  # Refuses those that the module cannot have.
        sharding.shard_experts(self.experts, d_model)
        self.shared = MLP(d_model, shared_experts * d_hidden, **network, rngs=shared_rngs) if shared_experts else None

        # Only a layer that draws holds a stream, so that any other passes through `jax.jit` and `jax.grad` freely.
        draws = self.drop is drop_rules.random or any(getattr(p, "uses_key", False) for p in (self.router, self.drop))
        self.noise = noise_rngs.default if draws else None

    def _check_router(self) -> None:
        for size in ("d_model", "num_experts", "top_k"):
            if (theirs := getattr(self.router, size, getattr(self, size))) != getattr(self, size):
                raise UsageError(f"The router has {size}={theirs}, but the layer has {size}={getattr(self, size)}.")
        if self._experts_choose:
            if self.capacity_factor is None:
                raise UsageError("router='expert_choice' fills a capacity, which contradicts capacity_factor=None.")
            if self.drop is not drop_rules.position or self.renormalize_kept:
                raise UsageError(
                    "router='expert_choice' never overflows, so it takes neither drop= nor renormalize_kept=."
                )

    @property
    def _experts_choose(self) -> bool:
        return isinstance(self.router, ExpertChoiceRouter)

    def __call__(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        token_ids: Int[ArrayLike, "batch seq"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], Stats]:
        """The mixture for each token, and the losses and counts.

        Args:
          mask: False at padding, which takes no slot, enters no loss or count, and gives zero.
          token_ids: For routers that need them, such as "hash".
          key: Randomness for this call, in place of the layer's own stream.
        """
        return _forward(self, *self._inputs(x, mask, token_ids, key))

    def route(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        *,
        token_ids: Int[ArrayLike, "batch seq"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Routing:
        """The routing that a call would use, after dropping."""
        return _route_only(self, *self._inputs(x, mask, token_ids, key))

    def update_balance(self, stats: Stats) -> None:
        """Moves the router's selection bias, if it has one. Call it once per optimizer step, with that step's stats."""
        if hasattr(self.router, "update_balance"):
            self.router.update_balance(stats.requested)

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view(layer, deterministic=True)` calls."""
        if deterministic is not None:
            self.deterministic = deterministic

    def draw_key(self) -> PRNGKeyArray | None:
        """Advances the layer's stream. Drawing first and passing `key=` keeps a recomputed call identical."""
        drops_at_random = self.drop is drop_rules.random and self.eval_capacity_factor is not None
        is_quiet = self.deterministic and not drops_at_random and not self._has_user_routing
        return None if self.noise is None or is_quiet else self.noise()

    def _inputs(self, x: Any, mask: Any, token_ids: Any, key: Any) -> tuple[Any, ...]:
        x, mask, token_ids = (None if value is None else jnp.asarray(value) for value in (x, mask, token_ids))
        if x.ndim != 3 or x.shape[2] != self.d_model or not x.size:
            raise UsageError(f"x must be [batch, seq, d_model={self.d_model}] and not empty, got {list(x.shape)}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UsageError(f"x must hold floating-point activations, got {x.dtype}.")
        for name, value in (("mask", mask), ("token_ids", token_ids)):
            parts.check_per_token(name, value, x.shape[:2])
        if self.sequences_per_group != "batch" and len(x) % self.sequences_per_group:
            raise UsageError(
                f"A batch of {len(x)} does not divide into groups of sequences_per_group={self.sequences_per_group}."
            )
        sharding.check_mesh_is_set(self.experts)
        sharding.check_activations(x.shape, self.sequence_parallel)
        sharding.check_layout(self.experts)
        return x, mask, token_ids, self.draw_key() if key is None else key

    def _context(self, x: Array, mask: Array | None, token_ids: Array | None) -> RoutingContext:
        sequences_per_group = len(x) if self.sequences_per_group == "batch" else self.sequences_per_group
        tokens = sequences_per_group * x.shape[1]
        factor = self.eval_capacity_factor if self.deterministic else self.capacity_factor
        if factor is None and self._experts_choose:
            factor = self.capacity_factor
        capacity = tokens * self.top_k
        if factor is not None:
            capacity = min(capacity, expert_capacity(tokens, self.num_experts, self.top_k, factor))
        return RoutingContext(
            num_experts=self.num_experts,
            top_k=self.top_k,
            capacity=capacity,
            sequences_per_group=sequences_per_group,
            training=not self.deterministic,
            mask=jnp.ones(x.shape[:2], bool) if mask is None else mask.astype(bool),
            _token_ids=token_ids,
        )

    @jax.named_scope("route")
    def _route(self, x: Array, context: RoutingContext, key: Array | None) -> tuple[Routing, Routing]:
        """The routing before and after the drop rule."""
        keys = (None, None) if key is None else jax.random.split(key)
        router_context, rule_context = (dataclasses.replace(context, _key=key) for key in keys)
        slots = self.num_experts if self._experts_choose else self.top_k
        requested = parts.call("router", self.router, x, router_context)
        requested = parts.checked_routing("router", requested, (*x.shape[:2], slots), context)
        requested = requested.replace(kept=requested.kept & context.mask[..., None])
        if self.sequence_parallel:
            # The router works where its input lies. Only its far smaller output is gathered, once, for the drop rule.
            split = jax.tree.map(lambda x: sharding.constrain(x, "batch", "seq"), (requested.logits, requested.probs))
            requested = requested.replace(logits=split[0], probs=split[1])
            requested = jax.tree.map(lambda x: sharding.constrain(x, "batch"), requested)

        built_in = self.drop in drop_rules.DROP_RULES.values()
        dropless = context.capacity == context.sequences_per_group * x.shape[1] * self.top_k
        if self._experts_choose or (built_in and dropless):
            return requested, requested
        before = jax.tree.map(context.group, requested)
        after = parts.call("drop rule", self.drop, before, rule_context)
        if self._has_user_routing:
            # Buffer sizes rest on capacity, so it holds whatever a user's code did.
            after = parts.checked_routing("drop rule", after, before.kept.shape, context)
            after = drop_rules.position(after.replace(kept=after.kept & before.kept), context)
        if self.renormalize_kept:
            after = drop_rules.renormalize_kept(after)
        return requested, jax.tree.map(context.ungroup, after)

    @property
    def _has_user_routing(self) -> bool:
        """Such code may ignore capacity, or send a token to one expert twice."""
        return type(self.router) not in ROUTERS.values() or self.drop not in drop_rules.DROP_RULES.values()

    def _mix(self, x: Array, routing: Routing, context: RoutingContext) -> Array:
        peers, slots = sharding.shard_count("num_experts"), routing.kept.shape[-1]
        buffers = exchange.buffer_rows(
            batch=len(x) // sharding.shard_count("batch"),
            seq=x.shape[1],
            sequences_per_group=context.sequences_per_group,
            capacity=context.capacity,
            num_experts=self.num_experts,
            slots=slots,
            repeats=slots if self._has_user_routing else 1,
            peers=peers,
        )
        sizes: dict[str, Any] = {"num_experts": self.num_experts, "peers": peers, "buffers": buffers}
        on_device = functools.partial(mix_on_device, **sizes, transport=self.transport, sparse=self._experts_choose)
        choices = spare((routing.experts, routing.weights, routing.kept))
        layout = {"sequence_parallel": self.sequence_parallel, "splits": traits_of(self.experts).splits}
        return parallel.apply(on_device, self.experts, x, *choices, **layout)

    def _without_padding(self, x: Array, mask: Array | None, fill: int = 1) -> Array:
        # Whatever padding holds, a NaN included, must reach no gradient. Ones, since a router may divide by the norm.
        x = x if mask is None else jnp.where(mask[..., None], x, fill)
        return sharding.constrain(x, *sharding.activations(self.sequence_parallel))


# Jitted here, so that a notebook's second call compiles nothing.
@jax.jit
def _forward(layer: MoE, x: Array, mask: Array | None, token_ids: Array | None, key: Array | None) -> Any:
    def forward(layer: MoE, x: Array, mask: Array | None, token_ids: Array | None, key: Array | None) -> Any:
        x, context = layer._without_padding(x, mask), layer._context(x, mask, token_ids)
        requested, final = layer._route(x, context, key)
        x = x.astype(layer.dtype or x.dtype)
        y = layer._mix(x, final, context)
        if layer.shared is not None:
            shared = parallel.apply(MLP.__call__, layer.shared, x, sequence_parallel=layer.sequence_parallel)
            y += layer._without_padding(shared, mask, fill=0)
        weights = {"balance_weight": layer.balance_weight, "z_weight": layer.z_weight}
        stats = measure(requested, final, context, **weights, per_sequence=layer.balance_scope == "sequence")
        if hasattr(layer.experts, "penalty"):
            stats = dataclasses.replace(stats, aux_loss=stats.aux_loss + layer.experts.penalty())
        return y, stats

    return sharding.with_auto_axes(forward, (jax.typeof(x).sharding.spec, P()))(layer, x, mask, token_ids, key)


@jax.jit
def _route_only(layer: MoE, x: Array, mask: Array | None, token_ids: Array | None, key: Array | None) -> Routing:
    def route(layer: MoE, x: Array, mask: Array | None, token_ids: Array | None, key: Array | None) -> Routing:
        return layer._route(layer._without_padding(x, mask), layer._context(x, mask, token_ids), key)[1]

    return sharding.with_auto_axes(route, P(*jax.typeof(x).sharding.spec[:2]))(layer, x, mask, token_ids, key)
