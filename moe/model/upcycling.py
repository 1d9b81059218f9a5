"""Sparse upcycling (Komatsuzaki et al., arXiv 2212.05055): experts start as copies of trained networks."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from moe import sharding
from moe.errors import UsageError, check_counts, counted, first_line, warn
from moe.layers.experts.networks import MLP
from moe.layers.moe import MoE
from moe.model import interface, weights
from moe.model.lora import merge_lora
from moe.model.transformer import Transformer
from moe.routing.routers import ROUTERS, LinearRouter, SinkhornRouter, TopKRouter
from moe.routing.traits import behaves_as, name_of

Part = str | Callable[..., object]
Shape = tuple[int, ...]

_ROUNDING = 1e-4
_SPREAD = 0.1  # Of the weights by which the copies of an expert differ, relative to their size.


@dataclasses.dataclass(frozen=True)
class Upcycling:
    """How a layer's experts come from trained networks: a dense one, or fewer experts.

    Each network is cut into `parts` along its hidden units, and then copied. Its experts are neighbours, so they stay
    in one of a router's `expert_groups`. An array is named as in its layer, such as `experts.up.kernel`.

    Attributes:
      originals: How many experts there were, or None for a dense network.
      gain: What the experts' outputs are multiplied by, so that their gates add up as the original's did.
      bias_gain: The same for the selection bias, so that it stays in proportion to the scores.
      warning: Why the layer starts with other outputs than the source's, if it does.
    """

    originals: int | None
    copies: int
    parts: int
    gain: float = 1.0
    bias_gain: float = 1.0
    warning: str | None = None

    @classmethod
    def checked(cls, layer: MoE, down: Shape, top_k: int = 1) -> "Upcycling":
        """Returns how `layer` comes from networks with this shape of `down.kernel`, of which a token had `top_k`."""
        originals, width = down[0] if len(down) == 3 else None, down[-2]
        if originals is None and layer.d_latent:
            raise UsageError("Copies of a dense network need the full width, so upcycling takes no d_latent.")
        parts, rest = divmod(width, layer.d_hidden)
        if rest or layer.num_experts % parts:
            raise UsageError(
                f"To upcycle, d_hidden={layer.d_hidden} must divide the source's {width}, and the number of parts "
                f"must divide num_experts={layer.num_experts}."
            )
        copies, rest = divmod(layer.num_experts, parts * (originals or 1))
        if originals is None:
            warning = f"top_k={layer.top_k} is no multiple of the {parts} parts, so the model starts with other logits."
            return cls(None, copies, parts, warning=warning if layer.top_k % parts else None)
        if rest:
            raise UsageError(
                f"num_experts={layer.num_experts} must be a multiple of {parts * originals}, so that each of the "
                f"source's {originals} experts has as many copies. For fewer experts, see moe.prune_experts."
            )
        if not layer.router_traits.prune:
            raise UsageError(
                f"The router {name_of(layer.router)} cannot be given more experts. If they are the last axis of its "
                "arrays, set its `traits = moe.RouterTraits(prune=True)`."
            )
        each = copies * parts
        gain = 1 if _shares_gates(layer) else 1 / each
        bias_gain = 1 / each if getattr(layer.router, "score", None) == "softmax" else 1
        warning = (
            f"The {each} experts that come from one start with equal scores. So at top_k={layer.top_k} a token first "
            f"gets those of its {counted(math.ceil(layer.top_k / each), 'best expert')}, where it had {top_k}, and the "
            f"model starts with other logits. top_k={top_k * each} keeps them."
        )
        return cls(originals, copies, parts, gain, bias_gain, None if layer.top_k == top_k * each else warning)

    def __str__(self) -> str:
        part = f"one of {self.parts} parts of " if self.parts > 1 else ""
        original = f"one of the source's {self.originals}" if self.originals else "its block's dense network"
        return f"Each expert is a copy of {part}{original}"

    def source_shape(self, name: str, shape: Shape) -> Shape:
        """Returns the shape of the array that one of `shape` is made from."""
        if name.startswith("router."):
            return (*shape[:-1], shape[-1] // (self.copies * self.parts))
        network = list(shape[1:])
        if network and (axis := _hidden_axis(name)) is not None:
            network[axis] *= self.parts
        return (self.originals, *network) if self.originals else tuple(network)

    def copied(self, name: str, source: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
        """Returns the layer's array, with the shape and the sharding of `like`. A device makes only its own shard."""
        copy = functools.partial(self._router if name.startswith("router.") else self._experts, name, like.shape)
        if not sharding.is_split():
            return copy(source)
        layout = like.sharding
        return jax.jit(sharding.with_auto_axes(copy, layout.spec), out_shardings=layout)(source)  # type: ignore[union-attr]

    def _router(self, name: str, shape: Shape, source: Float[Array, "... originals"]) -> Float[Array, "... experts"]:
        columns = source.repeat(shape[-1] // source.shape[-1], -1)
        return self.bias_gain * columns if name == "router.selection_bias" else columns

    def _experts(self, name: str, shape: Shape, source: Float[Array, "..."]) -> Float[Array, "experts ..."]:
        networks = jnp.asarray(source if self.originals else source[None])
        if name == "experts.down.kernel":
            networks *= self.parts  # Gates that sum to one average the parts, where the network adds them up.
        if name.startswith("experts.down."):
            networks *= self.gain
        axis = _hidden_axis(name)
        cut = jnp.stack([networks] if axis is None else jnp.split(networks, self.parts, axis), 1)
        copies = jnp.broadcast_to(cut[:, None], (len(networks), self.copies, self.parts, *shape[1:]))
        if self.originals and name == "experts.down.kernel":
            # Equal copies under equal gates would get equal gradients for good. These differences cancel in their sum.
            noise = _SPREAD * jax.random.normal(jax.random.key(0), copies.shape, copies.dtype)
            copies *= 1 + noise - noise.mean(1, keepdims=True)
        return copies.reshape(shape)

    def fit_new_router(self, layer: MoE) -> None:
        """Makes the copies of a dense network give what it did, under a router that was never trained."""
        if self.parts > 1 and isinstance(router := layer.router, LinearRouter):
            # At first the parts of a copy score alike, and so are picked together (He et al., arXiv 2410.07524).
            kernel = router.kernel[...]
            router.kernel[...] = jax.device_put(kernel[:, :: self.parts].repeat(self.parts, 1), kernel.sharding)
        if abs((total := _sum_of_gates(layer)) - 1) > _ROUNDING:
            for variable in jax.tree.leaves(layer.experts.down, is_leaf=sharding.is_variable):
                variable[...] /= total


def _hidden_axis(name: str) -> int | None:
    return {"experts.down.kernel": -2, "experts.down.bias": None}.get(name, -1)


def _shares_gates(layer: MoE) -> bool:
    """Returns whether copies share their original's gate, as under a softmax. Under a sigmoid each has all of it."""
    router, traits = layer.router, layer.router_traits
    if isinstance(router, TopKRouter) and router.score == "sigmoid":
        return layer.top_k > 1 if router.normalize is None else router.normalize
    return traits.experts_choose or not traits.slot_per_expert


@jax.jit
def _gate_sums(layer: MoE, x: Float[Array, "b s d"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    routing = layer.route(x, token_ids=jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]))
    sums = (routing.weights * (routing.kept if routing.null is None else routing.kept | routing.null)).sum(-1)
    return sums.min(), sums.max()


def _sum_of_gates(layer: MoE) -> float:
    """Returns what every token's gates add up to, as a trial on random tokens shows."""
    lowest, highest = 0.0, 1.0
    if not layer.router_traits.experts_choose:
        layer = nnx.clone(layer)
        layer.eval()
        layer.set_capacity(None)
        layer.renormalize_kept = False
        batch = math.lcm(sharding.shard_count("batch"), layer.group_size(1))
        x = np.random.default_rng(0).normal(size=(batch, 32 * sharding.shard_count("seq"), layer.d_model))
        lowest, highest = map(float, _gate_sums(layer, x.astype(np.float32)))
    if not 0 < highest <= lowest * (1 + _ROUNDING):
        raise UsageError(
            f"Copies add up to the dense network only if every token's gates have the same sum, and those of this "
            f"{type(layer.router).__name__} do not. Normalise them, or upcycle with the default "
            "router first and then change it."
        )
    return highest


def with_normalized_gates(router: Part) -> Part:
    """Returns the router with `normalize=True`, if it has that option and leaves it open."""
    recipe: Any = ROUTERS.get(router) if isinstance(router, str) else router
    kind = getattr(recipe, "func", recipe)
    has_option = inspect.isclass(kind) and issubclass(kind, TopKRouter | SinkhornRouter)
    is_open = has_option and getattr(recipe, "keywords", {}).get("normalize") is None
    return functools.partial(recipe, normalize=True) if is_open else router


def upcycle(
    model: Transformer,
    num_experts: int,
    top_k: int,
    *,
    d_hidden: int | None = None,
    moe_every: int = 1,
    capacity_factor: float | None = None,
    rngs: nnx.Rngs,
    **options: Any,
) -> Transformer:
    """Turns a copy of a dense model into an MoE model, with experts in every `moe_every`-th block.

    While nothing is dropped, the logits equal the dense model's. Any adapters are merged in first.

    After Komatsuzaki et al. (arXiv 2212.05055).

    Args:
      d_hidden: Cuts the network into narrower experts. For equal logits, `top_k` must be a multiple of their number.
      options: Further arguments of `MoE`. Every token's gates must have the same sum, so the router normalises
        them, even at `top_k=1`. A router that cannot do so is refused.

    Returns:
      The copy. Each expert starts as its block's dense network, or as a part of it.

    Example:
      dense = moe.Transformer(256, 32, 1, 2, rngs=nnx.Rngs(0))
      sparse = moe.upcycle(dense, num_experts=4, top_k=2, rngs=nnx.Rngs(1))
    """
    check_counts(moe_every=moe_every, d_hidden=1 if d_hidden is None else d_hidden)
    if not isinstance(model, Transformer):
        raise UsageError(f"upcycle takes a moe.Transformer, got {type(model).__name__}.")
    if model.moe_layers or moe_every > len(model.blocks):
        raise UsageError(f"upcycle needs a dense model of at least moe_every={moe_every} blocks.")
    if fixed := options.keys() & {
        "experts",
        "activation",
        "activation_options",
        "use_bias",
        "shared_experts",
        "null_experts",
    }:
        raise UsageError(f"upcycle copies the dense network, so it takes no {min(fixed)}=.")
    model = merge_lora(model)
    options["router"] = with_normalized_gates(options.get("router", "top_k"))
    for index, block in enumerate(list(model.blocks)[moe_every - 1 :: moe_every]):
        dense = getattr(block, "feed_forward", None)
        if dense is None:
            raise UsageError(f"upcycle replaces a block's feed_forward, and {type(block).__name__} has none.")
        if not behaves_as(dense, MLP) or dense.output_gate is not None:
            raise UsageError(f"upcycle cannot make experts of this {type(dense).__name__}: it is no plain moe.MLP.")
        options |= {"use_bias": dense.up.bias is not None, "sequence_parallel": model.sequence_parallel}
        options |= {"activation": dense.activation.name, "activation_options": dict(dense.activation.options)}
        d_model, width = dense.up.kernel.shape
        layer = MoE(d_model, d_hidden or width, num_experts, top_k, capacity_factor, **options, layer=index, rngs=rngs)
        upcycling, originals = Upcycling.checked(layer, dense.down.kernel.shape), weights.named(dense)
        if upcycling.warning and index == 0:
            warn(upcycling.warning)
        stacks = weights.named(layer.experts)
        copies = {name: upcycling.copied(f"experts.{name}", originals[name], like) for name, like in stacks.items()}
        weights.assign(layer.experts, copies)
        upcycling.fit_new_router(layer)
        block.feed_forward = layer
    _check_blocks_route(model)
    return model


def _check_blocks_route(model: Transformer) -> None:
    """Refuses a user's block that calls its network as only a dense one can be called."""
    if (name := interface.own_code(model)) is None:
        return
    try:
        interface.output_shapes(model, interface.batch_unit(model), 2 * sharding.shard_count("seq"))
    except (TypeError, AttributeError, UsageError) as error:
        raise UsageError(
            f"{name} fails with experts in place of its dense network. A block must call that as "
            f"context.feed_forward(self.feed_forward, x). {first_line(error)}"
        ) from error
