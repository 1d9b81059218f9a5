"""Continuing prompts, with a cache of keys and values, and of the experts' loads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moe import sharding
from moe.errors import UsageError, check_counts, check_non_negative, check_positive
from moe.layers.assignment import capacity
from moe.layers.moe import MoE
from moe.model import forward
from moe.model.attention import Cache
from moe.model.block import Decoding
from moe.model.transformer import Transformer
from moe.routing.capacity import Capacity
from moe.routing.ledger import Ledger, empty_ledger

CHUNK = 32  # Prompt tokens per pass.


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    vocab_size: int
    repetition_penalty: float = 1

    @classmethod
    def checked(
        cls, temperature: float, top_k: int | None, top_p: float | None, vocab_size: int, penalty: float
    ) -> "Sampling":
        check_counts(vocab_size=vocab_size, top_k=1 if top_k is None else top_k)
        check_non_negative(temperature=temperature)
        check_positive(top_p=1 if top_p is None else top_p, repetition_penalty=penalty)
        if (top_p or 0) > 1:
            raise UsageError(f"top_p must be at most 1, got {top_p}.")
        cuts = (top_k, top_p) if temperature else (None, None)
        return cls(temperature, *cuts, vocab_size, penalty)

    def penalised(self, logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"]) -> Array:
        """As in CTRL (Keskar et al., arXiv 1909.05858), and so that a negative logit falls too."""
        penalty = self.repetition_penalty
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def allowed(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        """The logits to draw from: over the temperature, then cut to the top k, then to the top p."""
        logits = logits[:, : self.vocab_size] / (self.temperature or 1)
        if self.top_k is None and self.top_p is None:
            return logits
        ranked = -jnp.sort(-logits)[:, : self.top_k]
        if self.top_p is not None and self.top_p < 1:
            probs = jax.nn.softmax(ranked)
            ranked = jnp.where(probs.cumsum(1) - probs < self.top_p, ranked, jnp.inf)
        return jnp.where(logits >= ranked.min(1, keepdims=True), logits, -jnp.inf)


class Prompt(NamedTuple):
    ids: Int[np.ndarray, " _"]
    group_length: int  # Unused when dropless.
    is_complete: Callable[[list[int]], bool]  # Given the new tokens so far.


class Caches(NamedTuple):
    attention: list[Cache]  # By block.
    ledgers: list[Ledger | None]  # Only where a capacity is in force.
    seen: Bool[Array, "batch vocab"] | None  # Only under a repetition penalty.


@functools.partial(jax.jit, static_argnames="sampling", donate_argnames="caches")
def _advance(
    model: Transformer,
    caches: Caches,
    tokens: Int[Array, "batch new"],
    start: Int[Array, ""],
    padding: Int[Array, " batch"],
    draws: Int[Array, "batch 3"],
    sampling: Sampling,
) -> tuple[Int[Array, " batch"], Caches]:
    """Takes tokens in, and picks the one after them. Each row of `draws` names its own random numbers."""

    def advance(model: Transformer, caches: Caches, tokens: Array, padding: Array, draws: Array) -> tuple:
        is_real = start + jnp.arange(tokens.shape[1]) >= padding[:, None]
        batch = forward.make_batch(nnx.clone(model), tokens, mask=is_real)
        by_block = [
            own._replace(cache=cache, ledger=ledger)
            for own, cache, ledger in zip(batch.by_block, caches.attention, caches.ledgers, strict=True)
        ]
        batch = batch._replace(by_block=by_block, decoding=Decoding(start, padding))
        x, outputs = forward.through_blocks(model, forward.embed(model, batch), batch)
        logits, seen = forward.read_out(model, x[:, -1:], batch)[:, 0], caches.seen
        if seen is not None:
            seen = seen.at[jnp.arange(len(tokens))[:, None], tokens].max(is_real)
            logits = sampling.penalised(logits, seen)
        logits = sampling.allowed(logits)
        if sampling.temperature:
            keys = jax.vmap(lambda draw: functools.reduce(jax.random.fold_in, draw, jax.random.key(0)))(draws)
            logits += jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        picked = jnp.where(jnp.isnan(logits).any(1), -1, logits.argmax(1))
        caches = Caches([output.cache for output in outputs], [output.ledger for output in outputs], seen)  # type: ignore[misc]
        return sharding.replicate(picked), caches

    by_row = sharding.spec("batch")
    specs = jax.P(), Caches(sharding.spec("batch", "whole", "heads"), by_row, by_row)  # type: ignore[arg-type]
    return sharding.with_auto_axes(advance, specs)(model, caches, tokens, padding, draws)


def can_generate(model: Transformer) -> bool:
    return not any(layer.router_traits.experts_choose for layer in model.moe_layers)


def _check_rule(layer: MoE) -> None:
    name = getattr(layer.drop, "__name__", type(layer.drop).__name__)
    if not layer.rule_traits.trusted:
        raise UsageError(f"Generation carries the loads of the built-in rules only, so drop={name} must run dropless.")
    if layer.rule_traits.leaks(layer.slots_per_token):
        raise UsageError(
            f"drop={name} weighs each token against later ones, so it generates only dropless. With a capacity, use "
            "position, paced or reroute."
        )


def for_decoding(model: Transformer, capacity_factor: Capacity) -> Transformer:
    """A copy that takes a token at a time, in a batch of any size."""
    if not can_generate(model):
        raise UsageError("router='expert_choice' weighs each token against later ones, so it cannot generate.")
    model = nnx.clone(model)
    model.eval()
    model.remat = False
    model.scan_blocks = False  # A loop would copy the weights and the caches at each token.
    if capacity_factor is not None:
        model.set_capacity(capacity_factor)
    for layer in model.moe_layers:
        if (factor := layer.factor_in_force) is not None:
            if capacity_factor is None:
                raise UsageError(
                    f"Generation is dropless by default, and this model has eval_capacity_factor={factor}. Pass "
                    "capacity_factor= and group_length=, or call model.set_capacity(None) first."
                )
            _check_rule(layer)
        layer.sequences_per_group = 1
    model.set_attributes(sequence_parallel=False)
    return model


def _empty_caches(model: Transformer, group_lengths: Sequence[int], length: int, sampling: Sampling) -> Caches:
    batch = len(group_lengths)

    def zeros(heads: int, dim: int) -> Array:
        return sharding.zeros((batch, length, heads, dim), model.dtype, "batch", "whole", "heads")

    def ledger(network: object) -> Ledger | None:
        if not isinstance(network, MoE) or network.factor_in_force is None:
            return None
        slots = [network.capacity_pool * capacity(network, own, network.factor_in_force) for own in group_lengths]
        return empty_ledger(group_lengths, slots, network.num_experts // network.capacity_pool)

    shapes = [(block.attention.num_kv_heads, block.attention.head_dim) for block in model.blocks]
    return Caches(
        [Cache(zeros(*shape), zeros(*shape)) for shape in shapes],
        [ledger(block.feed_forward) for block in model.blocks],
        sharding.zeros((batch, model.vocab_size), bool, "batch") if sampling.repetition_penalty != 1 else None,
    )


def checked_ids(prompts: Sequence[Sequence[int]], vocab_size: int) -> list[Int[np.ndarray, " _"]]:
    arrays = [np.asarray(prompt) for prompt in prompts]
    for index, ids in enumerate(arrays):
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise UsageError(f"prompts must be lists of token ids, none empty, and prompt {index} is {ids!r:.60}.")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise UsageError(f"Prompt {index} holds the id {outside[0]}, outside the vocabulary of {vocab_size}.")
    return arrays


def _continue(
    model: Transformer, prompts: Sequence[Prompt], streams: Int[np.ndarray, "batch 2"], count: int, sampling: Sampling
) -> list[list[int]]:
    """One batch. Prompts are padded on the left, so that all of them end at one place in the cache."""
    width = -(-max(len(prompt.ids) for prompt in prompts) // CHUNK) * CHUNK
    padding = np.array([width - len(prompt.ids) for prompt in prompts], np.int32)
    # A power of two, since each length is compiled.
    tokens = np.zeros((len(prompts), 1 << (width + count - 1).bit_length()), np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[width - len(prompt.ids) : width] = prompt.ids
    caches = _empty_caches(model, [prompt.group_length for prompt in prompts], tokens.shape[1], sampling)

    def advance(start: int, end: int) -> np.ndarray:
        nonlocal caches
        draws = np.pad(streams, ((0, 0), (0, 1)), constant_values=max(0, end - width))
        picked, caches = jax.block_until_ready(
            _advance(model, caches, tokens[:, start:end], start, padding, draws, sampling)
        )
        return np.asarray(picked)

    new: list[list[int]] = [[] for _ in prompts]
    going_on = list(range(len(prompts)))
    picked = [advance(start, start + CHUNK) for start in range(0, width, CHUNK)][-1]
    for done in range(1, count + 1):
        if (picked < 0).any():
            raise UsageError("The model's logits hold NaN, so there is nothing to draw from.")
        tokens[:, width + done - 1] = picked
        for index in going_on:
            new[index].append(int(picked[index]))
        going_on = [index for index in going_on if not prompts[index].is_complete(new[index])]
        if not going_on or done == count:
            break
        picked = advance(width + done - 1, width + done)
    return new


def continuations(
    model: Transformer, prompts: Sequence[Prompt], count: int, sampling: Sampling, seed: int, batch_size: int
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's index and up to `count` tokens, as they are done, from a model that `for_decoding` gave."""
    devices = sharding.shard_count("batch")
    size = -(-min(batch_size, max(1, len(prompts))) // devices) * devices
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    for first in range(0, len(order), size):
        own = order[first : first + size]
        indices = np.resize(own, size).tolist()  # A short batch repeats its prompts.
        streams = np.array([(seed, index) for index in indices], np.uint32)
        new = _continue(model, [prompts[index] for index in indices], streams, count, sampling)
        yield from zip(own, new, strict=False)
