"""Continuing prompts: with the cache that a model keeps, or else by reading the whole text again for each token."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from moe import sharding
from moe.errors import UsageError, check_counts, check_non_negative, check_positive
from moe.layers import finding, parts
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.interface import Model
from moe.model.transformer import Transformer
from moe.ops import cards
from moe.routing.capacity import Capacity
from moe.routing.ledger import Ledger
from moe.routing.traits import behaves_as, name_of
from moe.routing.types import NoRouterInputError

# Prompt tokens in a pass. Each size is a program, so there are two.
SHORT_PASS, LONG_PASS = 32, 256
_MOST_SHORT_PASSES = 4  # Each reads all weights, so padding up to a long one is faster than more.
_SHORTEST_CACHE = 1024  # Each length is a program too.
_TRIAL_LENGTH = 80  # Of the text on which a router or drop rule is tried out.
_SMALL_CACHE = 2048  # Tokens in all. A large batch gets no more than it needs.

Seen: TypeAlias = Bool[Array, "batch vocab"] | None  # The tokens so far, if repeating them has a penalty.
Streams: TypeAlias = Int[np.ndarray, "batch 2"]  # Each prompt's seed and index.


class Picked(NamedTuple):
    """The next tokens, with the model's own log-probabilities: before any penalty, temperature or cut."""

    tokens: Int[Array, "batch 1"]  # -1 after a NaN.
    log_probs: Float[Array, "batch 1"]


class Continuation(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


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

    def note(self, seen: Seen, tokens: Int[Array, "batch new"]) -> Seen:
        """Adds these tokens to those that were seen. Padding is negative."""
        return None if seen is None else seen.at[jnp.arange(len(seen))[:, None], tokens].max(tokens >= 0, mode="drop")

    def nothing_seen(self, batch: int) -> Seen:
        return None if self.repetition_penalty == 1 else sharding.zeros((batch, self.vocab_size), bool, "batch")

    def penalised(self, logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"]) -> Array:
        """Lowers the logits of tokens that were seen, negative ones too, as CTRL does (arXiv 1909.05858)."""
        penalty = self.repetition_penalty
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def allowed(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        """Returns the logits to draw from: over the temperature, then cut to the top k, then to the top p."""
        logits = logits[:, : self.vocab_size] / (self.temperature or 1)
        if self.top_k is None and self.top_p is None:
            return logits
        ranked = -jnp.sort(-logits)[:, : self.top_k]
        if self.top_p is not None and self.top_p < 1:
            probs = jax.nn.softmax(ranked)
            ranked = jnp.where(probs.cumsum(1) - probs < self.top_p, ranked, jnp.inf)
        return jnp.where(logits >= ranked.min(1, keepdims=True), logits, -jnp.inf)

    def pick(self, logits: Float[Array, "batch vocab"], seen: Seen, draws: Int[Array, "batch 3"]) -> Picked:
        """Samples a token for each row. The row of `draws` seeds its random numbers."""
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
        if seen is not None:
            logits = self.penalised(logits[:, : self.vocab_size], seen)
        logits = self.allowed(logits)
        if self.temperature:
            keys = jax.vmap(lambda draw: functools.reduce(jax.random.fold_in, draw, jax.random.key(0)))(draws)
            logits += jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        tokens = jnp.where(jnp.isnan(logits).any(1), -1, logits.argmax(1))[:, None]
        return sharding.replicate(Picked(tokens, jnp.take_along_axis(log_probs, tokens, axis=1)))


class Prompt(NamedTuple):
    ids: Int[np.ndarray, " _"]
    group_length: int  # Unused when dropless.
    is_complete: Callable[[list[int]], bool]  # Given the new tokens so far.


@functools.partial(jax.jit, static_argnames=("structure", "sampling"), donate_argnames="past")
def _pick_with_cache(
    structure: jax.tree_util.PyTreeDef,
    weights: list[Array],
    past: tuple[PyTree, Seen],
    new: Int[Array, "batch new"],
    positions: Int[Array, "batch new"],
    draws: Int[Array, "batch 3"],
    sampling: Sampling,
) -> tuple[Picked, tuple[PyTree, Seen]]:
    """Extends the cache and picks. The model comes flattened, since that would take milliseconds for each token."""

    def pick(model: Model, past: tuple[PyTree, Seen], new: Array, positions: Array, draws: Array) -> tuple:
        logits, cache = nnx.clone(model).extend(jnp.maximum(new, 0), past[0], positions)  # type: ignore[attr-defined]
        seen = sampling.note(past[1], new)
        return sampling.pick(logits, seen, draws), (cache, seen)

    layout = jax.P(), jax.tree.map(lambda x: jax.typeof(x).sharding.spec, past)
    return sharding.with_auto_axes(pick, layout)(jax.tree.unflatten(structure, weights), past, new, positions, draws)


@functools.partial(jax.jit, static_argnames="sampling")
def _pick_without_cache(
    model: Model, text: Int[Array, "batch length"], seen: Seen, draws: Int[Array, "batch 3"], sampling: Sampling
) -> Picked:
    def pick(model: Model, text: Array, seen: Seen, draws: Array) -> Picked:
        is_real = text >= 0
        x, to_logits = interface.before_logits(nnx.clone(model), jnp.maximum(text, 0), is_real)
        last = jnp.take_along_axis(x, is_real.sum(1)[:, None, None] - 1, axis=1)
        return sampling.pick(to_logits(last)[:, 0], sampling.note(seen, text), draws)

    return sharding.with_auto_axes(pick, jax.P())(model, text, seen, draws)


def can_generate(model: Model) -> bool:
    return not any(layer.router_traits.experts_choose for layer in finding.moe_layers(model))


@jax.jit
def _routes_alike_alone(layer: MoE) -> Bool[Array, ""]:
    """Whether a dropless layer routes random tokens alike in a text and each as a text of its own."""
    layer = nnx.clone(layer)
    layer.set_capacity(None)
    x = jax.random.normal(jax.random.key(0), (sharding.shard_count("batch"), _TRIAL_LENGTH, layer.d_model))
    ids = jax.random.randint(jax.random.key(1), x.shape[:2], 0, 2)
    whole = layer.route(x, token_ids=ids)
    alone = layer.route(x.reshape(-1, 1, layer.d_model), token_ids=ids.reshape(-1, 1))
    first, second = (jnp.ravel(own.kept * own.weights * (own.experts + 1)) for own in (whole, alone))
    return jnp.isclose(first, second, rtol=1e-2).mean() > 0.98  # Rounding may break a tie the other way.


def _routes_per_token(model: Model) -> bool:
    """Whether the MoE layers need only the new tokens. Those whose parts do not declare it are tried out."""
    for layer in finding.moe_layers(model):
        is_declared = layer.router_traits.per_token and (layer.rule_traits.overflow_only or layer.rule_traits.generates)
        with contextlib.suppress(NoRouterInputError):
            if not (is_declared or sharding.with_auto_axes(_routes_alike_alone, jax.P())(layer)):
                return False
    return True


def _empty_cache(model: Model, group_lengths: Sequence[int], length: int) -> PyTree:
    """Returns the model's empty cache, or None if it keeps none."""
    if not parts.is_in_force(model, "extend", "hidden_states") or not _routes_per_token(model):
        return None
    groups = [group_lengths] if behaves_as(model, Transformer, ["empty_cache"]) else []
    return model.empty_cache(len(group_lengths), length, *groups)  # type: ignore[attr-defined]


@jax.jit
def _drops_alike_in_turn(layer: MoE, ledger: Ledger | None) -> Bool[Array, ""]:
    """Whether a layer gives a random text the same outputs whole as it does a token at a time."""
    layer = nnx.clone(layer)
    x = jax.random.normal(jax.random.key(0), (2, _TRIAL_LENGTH, layer.d_model))
    positions = jnp.broadcast_to(jnp.arange(_TRIAL_LENGTH), x.shape[:2])
    whole, _ = layer(x, token_ids=positions)
    in_turn, _ = layer.extend(x, ledger, positions, positions)
    return jnp.allclose(whole, in_turn, atol=1e-2)


def _check_rule(layer: MoE) -> None:
    name = name_of(layer.drop)
    if layer.rule_leaks:
        raise UsageError(
            f"drop={name} weighs each token against later ones, so it generates only dropless. With a capacity, use "
            "position, paced or reroute."
        )
    if not layer.rule_traits.generates:
        raise UsageError(
            f"drop={name} generates only dropless. If it can decide a token at a time from context.slots, set its "
            "`traits = moe.RuleTraits(generates=True)`."
        )
    with jax.set_mesh(None), contextlib.suppress(NoRouterInputError):
        trial = finding.with_same_rule(layer)
        trial.set_capacity(0.75)
        if not _drops_alike_in_turn(trial, trial.empty_cache([_TRIAL_LENGTH] * 2)):
            raise UsageError(
                f"drop={name} declares generates=True, but a token at a time it keeps other assignments than in a "
                "whole group. Generate dropless."
            )


def for_decoding(model: Model, capacity_factor: Capacity) -> Model:
    """Returns a copy of the model that takes a token at a time, in a batch of any size."""
    if not can_generate(model):
        raise UsageError("router='expert_choice' weighs each token against later ones, so it cannot generate.")
    model = nnx.clone(model)
    model.eval()
    if capacity_factor is not None:
        finding.set_capacity(model, capacity_factor)
    rules = {}
    for layer in finding.moe_layers(model):
        if layer.router_traits.leaks == "always":
            raise UsageError(
                f"router={name_of(layer.router)} weighs each token against later ones, so it cannot generate."
            )
        if (factor := layer.factor_in_force) is not None:
            if capacity_factor is None:
                raise UsageError(
                    f"Generation is dropless by default, and this model has eval_capacity_factor={factor}. Pass "
                    "capacity_factor= and group_length=, or call model.set_capacity(None) first."
                )
            rules[id(layer.drop), layer.slots_per_token] = layer
    for layer in rules.values():
        _check_rule(layer)
    interface.for_single_sequences(model)
    if capacity_factor is not None:
        is_ours = behaves_as(model, Transformer, ["extend"])
        if not is_ours or _empty_cache(model, [1] * sharding.shard_count("batch"), 1) is None:
            raise UsageError(
                f"The experts' loads are carried in the cache of moe.Transformer, which this {type(model).__name__} "
                "does not use, or cannot with a router that looks at earlier tokens. So it generates only dropless."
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


def _passes(length: int) -> list[int]:
    """Returns the sizes of the passes in which a prompt goes in. Padding fills the first up."""
    long, rest = divmod(length, LONG_PASS)
    short = -(-rest // SHORT_PASS)
    return [LONG_PASS] * (long + 1) if short > _MOST_SHORT_PASSES else [SHORT_PASS] * short + [LONG_PASS] * long


def _cache_length(needed: int, batch: int) -> int:
    """Rounds up to a power of two, so that few lengths are compiled."""
    return 1 << (max(needed, min(_SHORTEST_CACHE, _SMALL_CACHE // batch)) - 1).bit_length()


def _text(prompts: Sequence[Prompt], ends: Sequence[int], length: int) -> Int[np.ndarray, "batch length"]:
    text = np.full((len(prompts), length), -1, np.int32)
    for row, prompt, end in zip(text, prompts, ends, strict=True):
        row[end - len(prompt.ids) : end] = prompt.ids
    return text


def _draws(streams: Streams, done: int) -> Int[np.ndarray, "batch 3"]:
    return np.column_stack([streams, np.full(len(streams), done, streams.dtype)])


def _picks_without_cache(
    model: Model, prompts: Sequence[Prompt], streams: Streams, count: int, sampling: Sampling
) -> Iterator[Picked]:
    ends = [len(prompt.ids) for prompt in prompts]
    text, seen = (
        _text(prompts, ends, interface.padded_length(model, max(ends) + count - 1)),
        sampling.nothing_seen(len(ends)),
    )
    for done in range(count):
        yield (picked := jax.device_get(_pick_without_cache(model, text, seen, _draws(streams, done), sampling)))
        if done + 1 < count:
            text[np.arange(len(text)), np.add(ends, done)] = picked.tokens[:, 0]


def _picks(
    model: Model, prompts: Sequence[Prompt], streams: Streams, count: int, sampling: Sampling
) -> Iterator[Picked]:
    """Yields the next token of each prompt. Prompts are padded on the left, so all end at one place in the cache."""
    lengths = np.array([[len(prompt.ids)] for prompt in prompts], np.int32)
    passes = _passes(int(lengths.max()))
    width, groups = sum(passes), [prompt.group_length for prompt in prompts]
    cache = _empty_cache(model, groups, _cache_length(width + count - 1, len(prompts)))
    if cache is None:
        yield from _picks_without_cache(model, prompts, streams, count, sampling)
        return
    weights, structure = jax.tree.flatten(model)
    past = cache, sampling.nothing_seen(len(prompts))
    del cache
    runs_ahead = cards.runs_ahead()

    def advance(new: ArrayLike, positions: np.ndarray, done: int) -> Picked:
        nonlocal past
        results = _pick_with_cache(structure, weights, past, new, positions, _draws(streams, done), sampling)
        picked, past = results if runs_ahead else jax.block_until_ready(results)
        return picked

    text, positions = _text(prompts, [width] * len(prompts), width), np.arange(-width, 0, dtype=np.int32) + lengths
    for end, size in zip(itertools.accumulate(passes), passes, strict=True):
        picked = advance(text[:, end - size : end], positions[:, end - size : end], 0)
    for done in range(1, count):
        # A GPU works on the next token while the host looks at this one.
        following = advance(picked.tokens, lengths + done - 1, done) if runs_ahead else None
        yield jax.device_get(picked)
        picked = advance(picked.tokens, lengths + done - 1, done) if following is None else following
    yield jax.device_get(picked)


def _continue(
    model: Model, prompts: Sequence[Prompt], streams: Streams, count: int, sampling: Sampling
) -> list[Continuation]:
    """Returns the continuations of one batch of prompts."""
    new = [Continuation([], []) for _ in prompts]
    going_on = list(range(len(prompts)))
    for tokens, log_probs in _picks(model, prompts, streams, count, sampling):
        if (tokens < 0).any():
            raise UsageError("The model's logits hold NaN, so there is nothing to draw from.")
        for index in going_on:
            new[index].tokens.append(int(tokens[index, 0]))
            new[index].log_probs.append(float(log_probs[index, 0]))
        if not (going_on := [index for index in going_on if not prompts[index].is_complete(new[index].tokens)]):
            break
    return new


def continuations(
    model: Model, prompts: Sequence[Prompt], count: int, sampling: Sampling, seed: int, batch_size: int
) -> Iterator[tuple[int, Continuation]]:
    """Yields each prompt's index and up to `count` tokens, as they are done, from a model that `for_decoding` gave."""
    devices = sharding.shard_count("batch")
    size = -(-min(batch_size, max(1, len(prompts))) // devices) * devices
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    for first in range(0, len(order), size):
        own = order[first : first + size]
        indices = np.resize(own, size).tolist()  # A short batch repeats its prompts.
        streams = np.array([(seed, index) for index in indices], np.uint32)
        new = _continue(model, [prompts[index] for index in indices], streams, count, sampling)
        yield from zip(own, new, strict=False)
