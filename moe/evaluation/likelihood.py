"""How likely a model finds a continuation. Each has a row and a group to itself, so no other can change its score."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from tqdm import tqdm

from moe import sharding
from moe.evaluation.scoring import at_capacity, placed
from moe.files import progress_pace
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.runtime import processes

SHORTEST = 32
_LOGITS_AT_ONCE = 64  # Positions.


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool


class Request(NamedTuple):
    tokens: list[int]  # The context, then the continuation.
    scored: int  # How many of the last are the continuation.


def for_requests(model: Model, capacity: Capacity) -> Model:
    model = at_capacity(model, capacity)
    interface.for_single_sequences(model)
    return model


@jax.jit
def _scores(
    model: Model, tokens: Int[Array, "batch seq+1"], lengths: Int[Array, " batch"], scored: Int[Array, " batch"]
) -> tuple[Float[Array, " batch"], Bool[Array, " batch"]]:
    def scores(model: Model, tokens: Array, lengths: Array, scored: Array) -> tuple[Array, Array]:
        is_real = jnp.arange(tokens.shape[1] - 1) < lengths[:, None]
        x, to_logits = interface.before_logits(nnx.clone(model), tokens[:, :-1], is_real)
        step = min(_LOGITS_AT_ONCE, max(tokens.shape[1] // 4, 1))

        def add(part: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            """Adds a stretch of positions. Logits are made only where they are scored, from the end back."""
            back = part * step + jnp.arange(step)
            counts = back < scored[:, None]
            places = jnp.maximum(lengths[:, None] - 1 - back, 0)
            logits = to_logits(jnp.take_along_axis(x, places[..., None], axis=1))
            targets = jnp.take_along_axis(tokens, places + 1, axis=1)
            own = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=-1)[..., 0]
            is_best = (logits.argmax(-1) == targets) | ~counts
            return totals[0] + jnp.where(counts, own, 0).sum(1), totals[1] & is_best.all(1)

        start = jnp.zeros(len(tokens)), jnp.ones(len(tokens), bool)
        return sharding.replicate(jax.lax.fori_loop(0, -(-scored.max() // step), add, start))

    return sharding.with_auto_axes(scores, jax.P())(model, tokens, lengths, scored)


def likelihoods(model: Model, requests: Sequence[Request], batch_size: int) -> Iterator[tuple[int, Likelihood]]:
    """Yields each request's index and likelihood when it is done. `model` comes from `for_requests`."""

    def width(index: int) -> int:
        return interface.padded_length(model, len(requests[index].tokens) - 1, SHORTEST)

    devices = sharding.shard_count("batch")
    size = -(-batch_size // devices) * devices
    order = sorted(range(len(requests)), key=width, reverse=True)  # Whatever does not fit in memory shows at once.
    with tqdm(
        total=len(order), unit=" requests", delay=2, mininterval=progress_pace(), disable=not processes.is_leader()
    ) as bar:
        for length, alike in itertools.groupby(order, width):
            while indices := list(itertools.islice(alike, size)):
                tokens = np.zeros((size, length + 1), np.int32)
                lengths, scored = np.zeros((2, size), np.int32)
                for row, index in enumerate(indices):
                    own, scored[row] = requests[index]
                    tokens[row, : len(own)] = own
                    lengths[row] = len(own) - 1
                totals, are_greedy = jax.device_get(_scores(model, *placed((tokens, lengths, scored))))
                for row, index in enumerate(indices):
                    yield index, Likelihood(float(totals[row]), bool(are_greedy[row]))
                bar.update(len(indices))
