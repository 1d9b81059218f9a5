"""LOMO (Lv et al., arXiv 2306.09782): each block is updated during the backward pass, and its gradient forgotten.

Clipping needs the whole gradient's norm before the first update, so as in the paper it costs a second backward pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from moe.model.block import Batch, Block
from moe.model.transformer import Transformer, enter, leave
from moe.ops.remat import recomputed
from moe.routing.stats import Stats, stack_layers

# From a module's parameters and their gradient, to the new parameters.
Descend = Callable[[nnx.State, nnx.State], nnx.State]

_AT_THE_ENTRY = nnx.All(nnx.Param, nnx.PathContains("embed"))
_AT_THE_EXIT = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embed")), nnx.Not(nnx.PathContains("blocks")))


def _forward(model: Transformer, batch: Batch) -> tuple[Array, Stats, list[Any]]:
    """The loss, the stats, and each stage's pull-back: the entry's, the blocks' and the exit's."""

    def apply(block: Block, x: Array, key: Array | None) -> Any:
        x, stats = block(x, batch, key)
        return (x, jnp.zeros(()) if not isinstance(stats, Stats) else stats.aux_loss / len(model.moe_layers)), stats

    ends = nnx.clone(model)
    ends.blocks = nnx.List()
    x, entry = jax.vjp(lambda ends: enter(ends, batch), ends)
    pull_backs, reports = [entry], []
    for block, key in zip(model.blocks, batch.keys, strict=True):
        run = recomputed(apply, model.remat)
        (x, _), pull_back, stats = jax.vjp(
            lambda block, x, run=run, key=key: run(block, x, key), block, x, has_aux=True
        )
        pull_backs.append(pull_back)
        reports += [] if stats is None else [stats]
    loss, exit_ = jax.vjp(lambda ends, x: leave(ends, x, batch).mean(), ends, x)
    return loss, stack_layers(reports), [*pull_backs, exit_]


def _backward(
    model: Transformer, pull_backs: list[Any], scale: Array, finite: Array, descend: Descend | None
) -> tuple[Array, Array]:
    """The norm of `scale` times the gradient. With `descend`, it updates `model` for as long as all is finite."""

    def spend(old: nnx.State, grads: nnx.State, square: Array) -> tuple[Any, Array]:
        square += optax.tree.norm(grads, squared=True)
        return {} if descend is None else optax.tree.where(jnp.isfinite(square), descend(old, grads), old), square

    def through(pull_back: Any, old: nnx.State, x_grad: Array, square: Array) -> tuple[Any, Array, Array]:
        block_grad, x_grad = pull_back((x_grad, scale))
        return *spend(old, nnx.state(block_grad, nnx.Param), square), x_grad

    def past(_: Any, old: nnx.State, x_grad: Array, square: Array) -> tuple[Any, Array, Array]:
        return {} if descend is None else old, square, x_grad

    entry, *blocks, exit_ = pull_backs
    exit_grad, x_grad = exit_(scale)
    new, square = spend(
        nnx.state(model, _AT_THE_EXIT), nnx.state(exit_grad, _AT_THE_EXIT), jnp.where(finite, 0.0, jnp.nan)
    )
    nnx.update(model, new)
    for block, pull_back in zip(reversed(model.blocks), reversed(blocks), strict=True):
        # XLA moves nothing out of a branch. Otherwise it may make room for every block's gradient at the start.
        new, square, x_grad = lax.cond(
            jnp.isfinite(square), through, past, pull_back, nnx.state(block, nnx.Param), x_grad, square
        )
        nnx.update(block, new)
    ends_grad = optax.tree.add(entry(x_grad)[0], exit_grad)  # A tied embedding has a gradient at both ends.
    new, square = spend(nnx.state(model, _AT_THE_ENTRY), nnx.state(ends_grad, _AT_THE_ENTRY), square)
    nnx.update(model, new)
    return jnp.sqrt(square), jnp.isfinite(square)


def update_in_place(
    model: Transformer, batch: Batch, descend: Descend, clip_norm: float | None
) -> tuple[Float[Array, ""], Float[Array, ""], Bool[Array, ""], Stats]:
    """One step on `model`, under Auto axes. Gives the loss, the gradient's norm, whether both are finite, and stats."""
    loss, stats, pull_backs = _forward(model, batch)
    finite, one = jnp.isfinite(loss + stats.aux_loss), jnp.ones(())
    if clip_norm is None:
        return loss, *_backward(model, pull_backs, one, finite, descend), stats
    norm, finite = _backward(model, pull_backs, one, finite, None)
    _backward(model, pull_backs, clip_norm / jnp.maximum(norm, clip_norm), finite, descend)
    return loss, norm, finite, stats
