"""Sparse upcycling (Komatsuzaki et al., arXiv 2212.05055): experts start as copies of the dense network."""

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
from moe.errors import UsageError, check_counts, warn
from moe.layers.experts.networks import MLP
from moe.layers.moe import MoE
from moe.model import weights
from moe.model.lora import merge_lora
from moe.model.transformer import Transformer
from moe.routing.routers import ROUTERS
from moe.routing.routers.linear import LinearRouter
from moe.routing.routers.sinkhorn import SinkhornRouter
from moe.routing.routers.top_k import TopKRouter

Part = str | Callable[..., object]
_ROUNDING = 1e-4


def count_parts(dense_width: int, d_hidden: int, num_experts: int, top_k: int) -> int:
    """Into how many experts of `d_hidden` the dense network is cut."""
    parts, rest = divmod(dense_width, d_hidden)
    if rest or num_experts % parts:
        raise UsageError(
            f"To upcycle, d_hidden={d_hidden} must divide the dense network's {dense_width}, and the number of parts "
            f"must divide num_experts={num_experts}."
        )
    if top_k % parts:
        warn(f"top_k={top_k} is no multiple of the network's {parts} parts, so the model starts with other logits.")
    return parts


def hidden_axis(name: str) -> int | None:
    """Of an array of a dense network."""
    return {("down", "kernel"): 0, ("down", "bias"): None}.get(tuple(name.split(".")[-2:]), -1)  # type: ignore[arg-type]


def _stacked(dense: Float[Array, "..."], axis: int | None, shape: tuple[int, ...]) -> Float[Array, "experts ..."]:
    if axis is None or dense.shape == shape[1:]:
        return jnp.broadcast_to(dense, shape)
    parts = dense.shape[axis] // shape[1:][axis]
    # Gates that sum to one average the parts, where the dense network adds them up.
    cut = jnp.stack(jnp.split(dense * parts if axis == 0 else dense, parts, axis))
    return jnp.broadcast_to(cut, (shape[0] // parts, *cut.shape)).reshape(shape)


def as_experts(name: str, dense: Float[Array, "..."], like: Any) -> Float[Array, "experts ..."]:
    """With the shape and layout of `like`. Neighbouring experts hold the parts of one copy."""
    if not sharding.is_split():
        return _stacked(dense, hidden_axis(name), like.shape)
    return jax.jit(_stacked, static_argnums=(1, 2), out_shardings=like.sharding)(dense, hidden_axis(name), like.shape)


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


def match_dense(layer: MoE, parts: int) -> None:
    """Makes a layer whose experts are copies give what their dense network did, in place."""
    _route_parts_together(layer, parts)
    if abs((total := _sum_of_gates(layer)) - 1) > _ROUNDING:
        for variable in jax.tree.leaves(layer.experts.down, is_leaf=sharding.is_variable):
            variable[...] /= total


def _route_parts_together(layer: MoE, parts: int) -> None:
    """At first the parts of a copy score alike, and so are picked together (He et al., arXiv 2410.07524)."""
    if parts > 1 and isinstance(router := layer.router, LinearRouter):
        kernel = router.kernel[...]
        router.kernel[...] = jax.device_put(kernel[:, ::parts].repeat(parts, 1), kernel.sharding)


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
    """A copy of a dense model with experts in every `moe_every`-th block. While nothing drops, the logits are equal.

    Any adapters are merged in first.

    After Komatsuzaki et al. (arXiv 2212.05055).

    Args:
      d_hidden: Cuts the network into narrower experts. For equal logits, `top_k` must be a multiple of their number.
      options: Further arguments of `MoE`. Every token's gates must have the same sum, so the router normalises
        them, even at `top_k=1`. One that cannot is refused.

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
    for block in list(model.blocks)[moe_every - 1 :: moe_every]:
        dense = block.feed_forward
        if type(dense) is not MLP:
            raise UsageError(f"upcycle cannot make experts of a {type(dense).__name__}.")
        options |= {"use_bias": dense.up.bias is not None, "sequence_parallel": model.sequence_parallel}
        options |= {"activation": dense.activation.name, "activation_options": dict(dense.activation.options)}
        d_model, width = dense.up.kernel.shape
        layer = MoE(d_model, d_hidden or width, num_experts, top_k, capacity_factor, **options, rngs=rngs)
        parts = count_parts(width, layer.d_hidden, num_experts, top_k)
        originals = weights.named(dense)
        copies = {name: as_experts(name, originals[name], like) for name, like in weights.named(layer.experts).items()}
        weights.assign(layer.experts, copies)
        match_dense(layer, parts)
        block.feed_forward = layer
    return model
