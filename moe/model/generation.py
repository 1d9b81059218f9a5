"""Continuing prompts: with the cache that a model keeps, or else by reading the whole text again for each token."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from moe import sharding
from moe.errors import UsageError, check_counts, check_non_negative, check_positive
from moe.layers import finding, parts
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.interface import Model
from moe.model.transformer import Transformer
from moe.routing.capacity import Capacity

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

    def pick(
        self, logits: Float[Array, "batch vocab"], text: Int[Array, "batch length"], draws: Int[Array, "batch 3"]
    ) -> Int[Array, " batch"]:
        """-1 after a NaN, as `text` has at padding. Each row of `draws` names its own random numbers."""
        if self.repetition_penalty != 1:
            seen = jnp.zeros(logits.shape, bool).at[jnp.arange(len(text))[:, None], text].max(text >= 0)
            logits = self.penalised(logits, seen)
        logits = self.allowed(logits)
        if self.temperature:
            keys = jax.vmap(lambda draw: functools.reduce(jax.random.fold_in, draw, jax.random.key(0)))(draws)
            logits += jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        return sharding.replicate(jnp.where(jnp.isnan(logits).any(1), -1, logits.argmax(1)))


class Prompt(NamedTuple):
    ids: Int[np.ndarray, " _"]
    group_length: int  # Unused when dropless.
    is_complete: Callable[[list[int]], bool]  # Given the new tokens so far.


@functools.partial(jax.jit, static_argnames="sampling", donate_argnames="cache")
def _pick_with_cache(
    model: Model,
    cache: PyTree,
    new: Int[Array, "batch new"],
    positions: Int[Array, "batch new"],
    text: Int[Array, "batch length"],
    draws: Int[Array, "batch 3"],
    sampling: Sampling,
) -> tuple[Int[Array, " batch"], PyTree]:
    def pick(model: Model, cache: PyTree, new: Array, positions: Array, text: Array, draws: Array) -> tuple:
        logits, cache = nnx.clone(model).extend(jnp.maximum(new, 0), cache, positions)  # type: ignore[attr-defined]
        return sampling.pick(logits, text, draws), cache

    layout = jax.P(), jax.tree.map(lambda x: jax.typeof(x).sharding.spec, cache)
    return sharding.with_auto_axes(pick, layout)(model, cache, new, positions, text, draws)


@functools.partial(jax.jit, static_argnames="sampling")
def _pick_without_cache(
    model: Model, text: Int[Array, "batch length"], draws: Int[Array, "batch 3"], sampling: Sampling
) -> Int[Array, " batch"]:
    def pick(model: Model, text: Array, draws: Array) -> Array:
        is_real = text >= 0
        x, to_logits = interface.before_logits(nnx.clone(model), jnp.maximum(text, 0), is_real)
        last = jnp.take_along_axis(x, is_real.sum(1)[:, None, None] - 1, axis=1)
        return sampling.pick(to_logits(last)[:, 0], text, draws)

    return sharding.with_auto_axes(pick, jax.P())(model, text, draws)


def can_generate(model: Model) -> bool:
    return not any(layer.router_traits.experts_choose for layer in finding.moe_layers(model))


def _empty_cache(model: Model, group_lengths: Sequence[int], length: int) -> PyTree:
    """None for a model that keeps none."""
    if not parts.is_in_force(model, "extend", "hidden_states"):
        return None
    groups = [group_lengths] if type(model).empty_cache is Transformer.empty_cache else []  # type: ignore[attr-defined]
    return model.empty_cache(len(group_lengths), length, *groups)  # type: ignore[attr-defined]


def _check_rule(layer: MoE) -> None:
    name = getattr(layer.drop, "__name__", type(layer.drop).__name__)
    if not layer.rule_traits.trusted:
        raise UsageError(f"Generation carries the loads of the built-in rules only, so drop={name} must run dropless.")
    if layer.rule_traits.leaks(layer.slots_per_token):
        raise UsageError(
            f"drop={name} weighs each token against later ones, so it generates only dropless. With a capacity, use "
            "position, paced or reroute."
        )


def for_decoding(model: Model, capacity_factor: Capacity) -> Model:
    """A copy that takes a token at a time, in a batch of any size."""
    if not can_generate(model):
        raise UsageError("router='expert_choice' weighs each token against later ones, so it cannot generate.")
    model = nnx.clone(model)
    model.eval()
    if capacity_factor is not None:
        finding.set_capacity(model, capacity_factor)
    for layer in finding.moe_layers(model):
        if (factor := layer.factor_in_force) is not None:
            if capacity_factor is None:
                raise UsageError(
                    f"Generation is dropless by default, and this model has eval_capacity_factor={factor}. Pass "
                    "capacity_factor= and group_length=, or call model.set_capacity(None) first."
                )
            _check_rule(layer)
    interface.for_single_sequences(model)
    if capacity_factor is not None:
        is_ours = getattr(type(model), "extend", None) is Transformer.extend
        if not is_ours or _empty_cache(model, [1] * sharding.shard_count("batch"), 1) is None:
            raise UsageError(
                f"The experts' loads are carried in the cache of moe.Transformer, which this {type(model).__name__} "
                "does not use. So it generates only dropless."
            )
    return model


def checked_ids(prompts: Sequence[Sequence[int]], vocab_size: int) -> list[Int[np.ndarray, " _"]]:
    arrays = [np.asarray(prompt) for prompt in prompts]
    for index, ids in enumerate(arrays):
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise UsageError(f"prompts must be lists of token ids, none empty, and prompt {index} is {ids!r:.60}.")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise UsageError(f"Prompt {index} holds the id {outside[0]}, outside the vocabulary of {vocab_size}.")
    return arrays


def _picks(
    model: Model, prompts: Sequence[Prompt], streams: Int[np.ndarray, "batch 2"], count: int, sampling: Sampling
) -> Iterator[Int[np.ndarray, " batch"]]:
    """A token for each prompt at a time. For a cache they are padded on the left, so that all end at one place."""
    lengths = np.array([len(prompt.ids) for prompt in prompts], np.int32)
    width = -(-int(lengths.max()) // CHUNK) * CHUNK
    length = 1 << (width + count - 1).bit_length()  # A power of two, since each length is compiled.
    cache = _empty_cache(model, [prompt.group_length for prompt in prompts], length)
    if cache is None:
        length = interface.padded_length(model, int(lengths.max()) + count - 1)
    ends = lengths if cache is None else np.full_like(lengths, width)
    text = np.full((len(prompts), length), -1, np.int32)
    for row, prompt, end in zip(text, prompts, ends, strict=True):
        row[end - len(prompt.ids) : end] = prompt.ids
    positions = np.arange(length, dtype=np.int32) - (ends - lengths)[:, None]

    unread = [slice(start, start + CHUNK) for start in range(0, width, CHUNK)]
    for done in range(count):
        draws = np.pad(streams, ((0, 0), (0, 1)), constant_values=done)
        if cache is None:
            picked = _pick_without_cache(model, text, draws, sampling)
        for new in unread if cache is not None else ():
            results = _pick_with_cache(model, cache, text[:, new], positions[:, new], text, draws, sampling)
            picked, cache = jax.block_until_ready(results)
        yield np.asarray(picked)
        text[np.arange(len(text)), ends + done] = picked
        unread = [slice(width + done, width + done + 1)]


def _continue(
    model: Model, prompts: Sequence[Prompt], streams: Int[np.ndarray, "batch 2"], count: int, sampling: Sampling
) -> list[list[int]]:
    """One batch."""
    new: list[list[int]] = [[] for _ in prompts]
    going_on = list(range(len(prompts)))
    for picked in itertools.islice(_picks(model, prompts, streams, count, sampling), count):
        if (picked < 0).any():
            raise UsageError("The model's logits hold NaN, so there is nothing to draw from.")
        for index in going_on:
            new[index].append(int(picked[index]))
        if not (going_on := [index for index in going_on if not prompts[index].is_complete(new[index])]):
            break
    return new


def continuations(
    model: Model, prompts: Sequence[Prompt], count: int, sampling: Sampling, seed: int, batch_size: int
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
