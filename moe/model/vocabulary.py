"""The embedding, the head and the cross-entropy. Each device of the tensor axis holds a range of the ids."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.layers import parallel
from moe.ops.cross_entropy import logit_terms
from moe.ops.precision import wide_dot

_unit_init, _head_init = nnx.initializers.normal(1.0), nnx.initializers.lecun_normal()
_tied_init = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)  # As a head, or the first logits would be huge.


def _is_id(ids: Int[Array, "..."], count: int) -> Array:
    return (ids >= 0) & (ids < count)


def cross_entropy(
    logits: Float[Array, "b s vocab"], targets: Int[Array, "b s"], mask: Bool[Array, "b s"] | None
) -> Float[Array, "b s"]:
    """Returns each target's cross-entropy in nats: zero at padding, and NaN where the target is no id."""
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1)
    losses = jnp.where(_is_id(targets, logits.shape[-1]), losses, jnp.nan)
    return losses if mask is None else jnp.where(mask, losses, 0)


class TokenAdapter(nnx.Module):
    """Trained changes to the frozen vectors of a few tokens. They start as zero."""

    def __init__(self, ids: Sequence[int], vocab_size: int, d_model: int, *, rngs: nnx.Rngs) -> None:
        self.ids, self.vocab_size = tuple(ids), vocab_size
        zeros, shape = nnx.initializers.zeros, (len(ids), d_model)
        self.rows = sharding.param(zeros, rngs.params(), shape, "whole", "d_model", kind=nnx.LoRAParam)

    def selection(self, local: int) -> Bool[Array, "tokens vocab"]:
        """Returns where each token lies among this device's `local` ids."""
        return jnp.array(self.ids)[:, None] == parallel.offset(local, self.vocab_size) + jnp.arange(local)


class Readout(nnx.Module):
    """The abstract base of what turns activations into logits."""

    adapter: TokenAdapter | None

    def frozen_matrix(self) -> Float[Array, "d vocab"]:
        """Returns the matrix without any adapter."""
        raise NotImplementedError

    def matrix(self) -> Float[Array, "d vocab"]:
        matrix = self.frozen_matrix()
        if self.adapter is None:
            return matrix
        selection = self.adapter.selection(matrix.shape[1]).astype(matrix.dtype)
        return matrix + jnp.matmul(self.adapter.rows[...].T.astype(matrix.dtype), selection, precision="highest")

    def logits(self, x: Float[Array, "b s d"], *, sequence_parallel: bool) -> Float[Array, "b s vocab"]:
        def logits(part: Readout, x: Array) -> Array:
            return wide_dot("bsd,dv->bsv", x, part.matrix().astype(x.dtype))

        shares = parallel.shares(logits, self, x, sequence_parallel=sequence_parallel)
        return jnp.moveaxis(shares, 0, 2).reshape(*x.shape[:2], -1)

    @jax.named_scope("loss")
    def losses(
        self, x: Float[Array, "b s d"], targets: Int[Array, "b s"], *, sequence_parallel: bool, remat: bool = False
    ) -> Float[Array, "b s"]:
        """Returns each target's cross-entropy in nats, or NaN where the target is no id."""
        total, targets = self.frozen_matrix().shape[1], targets.astype(jnp.int32)

        def terms(part: Readout, x: Array, targets: Array) -> Array:
            own = targets - parallel.offset(part.frozen_matrix().shape[1], total)
            return logit_terms(part.matrix(), x, own, remat=remat)

        shares = parallel.shares(terms, self, x, targets, sequence_parallel=sequence_parallel)
        losses = jax.nn.logsumexp(shares[..., 0], axis=0) - shares[..., 1].sum(0)
        return jnp.where(_is_id(targets, total), losses, jnp.nan)


class Head(Readout):
    def __init__(self, d_model: int, vocab_size: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = sharding.param(_head_init, rngs.params(), (d_model, vocab_size), "d_model", "vocab_size")
        self.adapter = nnx.data(None)

    def frozen_matrix(self) -> Float[Array, "d vocab"]:
        return self.kernel[...]


class Embedding(Readout):
    def __init__(self, vocab_size: int, d_model: int, *, tied: bool, rngs: nnx.Rngs) -> None:
        init = _tied_init if tied else _unit_init
        self.embedding = sharding.param(init, rngs.params(), (vocab_size, d_model), "vocab_size", "d_model")
        self.adapter = nnx.data(None)

    def frozen_matrix(self) -> Float[Array, "d vocab"]:
        return self.embedding[...].T

    def __call__(self, ids: Int[Array, "b s"], dtype: DTypeLike, *, sequence_parallel: bool) -> Float[Array, "b s d"]:
        """Returns each token's vector, or NaN for what is no id."""
        total = len(self.embedding)

        def look_up(part: Embedding, _: None, ids: Array) -> Array:
            table = part.embedding[...]
            own = ids - parallel.offset(len(table), total)
            missing = jnp.where(_is_id(ids, total), 0, jnp.nan)[..., None]
            rows = jnp.take(table, own, axis=0, mode="clip")
            if part.adapter is not None:
                is_adapted = (ids[..., None] == jnp.array(part.adapter.ids)).astype(rows.dtype)
                rows += jnp.matmul(is_adapted, part.adapter.rows[...].astype(rows.dtype), precision="highest")
            return jnp.where(_is_id(own, len(table))[..., None], rows, missing).astype(dtype)

        return parallel.on_shards(look_up, sequence_parallel=sequence_parallel)(self, None, ids.astype(jnp.int32))
