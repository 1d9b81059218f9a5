"""Sparse upcycling (Komatsuzaki et al., arXiv 2212.05055): each expert starts as a copy of the dense network."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe import sharding
from moe.errors import UsageError, check_counts
from moe.layers.experts.networks import MLP
from moe.layers.moe import MoE
from moe.model import weights
from moe.model.lora import merge_lora
from moe.model.transformer import Transformer
from moe.routing.routers.top_k import TopKRouter


def copied(dense: Float[Array, "..."], like: Any) -> Float[Array, "experts ..."]:
    """With the shape and layout of `like`. Each device makes only its own experts."""
    if not sharding.is_split():
        return jnp.broadcast_to(dense, like.shape)
    return jax.jit(jnp.broadcast_to, static_argnums=1, out_shardings=like.sharding)(dense, like.shape)


def upcycle(
    model: Transformer,
    num_experts: int,
    top_k: int,
    *,
    moe_every: int = 1,
    capacity_factor: float | None = None,
    rngs: nnx.Rngs,
    **options: Any,
) -> Transformer:
    """A copy of a dense model with experts in every `moe_every`-th block. While nothing drops, the logits are equal.

    Any adapters are merged in first.

    After Komatsuzaki et al. (arXiv 2212.05055).

    Args:
      options: Further arguments of `MoE`. The default router's gates sum to one, even at `top_k=1`.

    Returns:
      The copy. Each expert starts as its block's dense network.

    Example:
      dense = moe.Transformer(256, 32, 1, 2, rngs=nnx.Rngs(0))
      sparse = moe.upcycle(dense, num_experts=4, top_k=2, rngs=nnx.Rngs(1))
    """
    check_counts(moe_every=moe_every)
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
    options.setdefault("router", functools.partial(TopKRouter, normalize=True))
    for block in list(model.blocks)[moe_every - 1 :: moe_every]:
        dense = block.feed_forward
        if type(dense) is not MLP:
            raise UsageError(f"upcycle cannot make experts of a {type(dense).__name__}.")
        options |= {"use_bias": dense.up.bias is not None, "sequence_parallel": model.sequence_parallel}
        options |= {"activation": dense.activation.name, "activation_options": dict(dense.activation.options)}
        d_model, d_hidden = dense.up.kernel.shape
        layer = MoE(d_model, d_hidden, num_experts, top_k, capacity_factor, **options, rngs=rngs)
        originals = weights.named(dense)
        copies = {name: copied(originals[name], like) for name, like in weights.named(layer.experts).items()}
        weights.assign(layer.experts, copies)
        block.feed_forward = layer
    return model
