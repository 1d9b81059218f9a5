"""What a researcher might write, in plain Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import moe


class Net(nnx.Module):
    """Its layers are made, named and stacked in three different orders. It has dropout, and a mask of infinities."""

    def __init__(self, vocab_size, d_model, *, moe, peeks=False, rngs):
        self.embed = nnx.Embed(vocab_size, d_model, rngs=rngs)
        self.positions = nnx.Param(jax.random.normal(rngs.params(), (16, d_model)))
        self.mask = np.where(np.tri(16, k=int(peeks)), 0, -np.inf).astype(np.float32)
        self.dropout = nnx.Dropout(0.1, deterministic=None, rngs=rngs)
        self.up = moe(d_model=d_model, rngs=rngs)
        self.down = moe(d_model=d_model, rngs=rngs)
        self.head = nnx.Linear(d_model, vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens, mask=None, *, segment_ids=None):
        seq = tokens.shape[1]
        x = self.dropout(self.embed(tokens) + self.positions[:seq])
        x += jax.nn.softmax(self.mask[:seq, :seq]) @ x
        y, first = self.up(x, mask)
        z, second = self.down(x + y, mask)
        return self.head(x + y + z), moe.stack_stats([second, first])


class Forgetful(Net):
    def __call__(self, tokens, mask=None, *, segment_ids=None):
        y, stats = self.up(self.embed(tokens))
        return self.head(y), stats


class Bigram(nnx.Module):
    def __init__(self, vocab_size, d_model, rngs):
        self.embed = nnx.Embed(vocab_size, d_model, rngs=rngs)

    def __call__(self, tokens, mask=None, *, segment_ids=None):
        return self.embed.attend(self.embed(tokens))


class WithoutMask(Bigram):
    def __call__(self, tokens):
        return self.embed(tokens)


class Narrow(Bigram):
    def __call__(self, tokens, mask=None, *, segment_ids=None):
        return self.embed(tokens)


class Capped(moe.Transformer):
    def __call__(self, tokens, mask=None, *, segment_ids=None):
        logits, stats = super().__call__(tokens, mask, segment_ids=segment_ids)
        return jnp.tanh(logits), stats


class CappedHead(moe.Transformer):
    def logits(self, x):
        return jnp.tanh(super().logits(x))


class Shift(nnx.Module):
    """A mixer whose gain starts at zero, so that a peek shows only after training."""

    def __init__(self, d_model, *, by=1, rngs):
        self.by = by
        self.linear = nnx.Linear(d_model, d_model, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x, mask, segment_ids):
        is_there = (jnp.arange(x.shape[1]) >= self.by)[:, None]
        return self.linear(jnp.roll(x, self.by, 1) * is_there)


class Dropping(nnx.Module):
    def __init__(self, d_model, *, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, mask, segment_ids):
        return self.dropout(x)


class Gained(nnx.Module):
    """A gain for each expert, and a matrix that all share."""

    def __init__(self, d_model, d_hidden, num_experts, *, rngs):
        self.gain = nnx.Param(jax.random.normal(rngs.params(), (num_experts, d_model)))
        self.shared = nnx.Linear(d_model, d_model, use_bias=False, rngs=rngs)

    def __call__(self, rows, group_sizes):
        return self.shared(rows) * jnp.repeat(self.gain[...], group_sizes, 0, total_repeat_length=len(rows))


def scaled(model, batch, factor=1.0):
    logits, stats = model(batch.tokens, segment_ids=batch.segment_ids)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()
    return factor * loss, stats, {"plain": loss, "mean_id": batch.tokens.mean()}


def taught(model, batch, teacher):
    logits, stats = model(batch.tokens)
    return ((logits - moe.load(teacher)(batch.tokens)[0]) ** 2).mean(), stats, {}


def loss_alone(model, batch):
    return scaled(model, batch)[0]


def takes_a_name(model, batch):
    loss, stats, _ = scaled(model, batch)
    return loss, stats, {"val_loss": loss}


def per_token(model, batch):
    return (*model.token_losses(batch.tokens, batch.targets), {})


LAYER = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, capacity_factor=None)
