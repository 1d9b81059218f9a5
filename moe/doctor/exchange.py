"""The exchange's sample and reference: tokens travel to experts that multiply by their own number, and come back."""

import functools
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from moe.layers import exchange
from moe.layers.buffers import buffer_rows
from moe.ops.dispatch import Choices
from moe.ops.sample import astype, normal, with_gradients
from moe.sharding import EXPERT_AXIS, declare, name_of

_LOCAL_EXPERTS, _SLOTS, _WIDTH = 2, 2, 128
_TRAINING_TOKENS, _EVALUATION_TOKENS = 128, 192  # On each device. They differ, and so then do the programs' buffers.


class _Multiples(nnx.Module):
    """Stand-in experts, each of which multiplies by a number."""

    def __init__(self, numbers: Float[Array, " experts"]) -> None:
        self.numbers = declare(nnx.Param(numbers), "num_experts")

    def __call__(self, x: Float[Array, "tokens d"], choices: Choices) -> Float[Array, "tokens d"]:
        gates = jnp.where(choices.kept, choices.gates.astype(jnp.float32), 0)
        factor = (self.numbers[...][choices.experts] * gates).sum(1, keepdims=True)
        return (jnp.where(choices.kept.any(1, keepdims=True), x, 0) * factor).astype(x.dtype)


def _trip(
    transport: str, guests: int, numbers: Float[Array, " local"], x: Float[Array, "tokens d"], choices: Choices
) -> Float[Array, "tokens d"]:
    peers, tokens = jax.lax.axis_size(name_of(EXPERT_AXIS)), len(x)
    buffers = buffer_rows(
        batch=1,
        seq=tokens,
        sequences_per_group=1,
        capacity=tokens * _SLOTS,
        num_experts=peers * _LOCAL_EXPERTS,
        slots=_SLOTS,
        repeats=_SLOTS,
        peers=peers,
        guests=guests,
        in_rounds=transport == "rounds",
    )
    return exchange.apply_across_devices(
        operator.call, _Multiples(numbers), x, choices, local=_LOCAL_EXPERTS, buffers=buffers, transport=transport
    )


def _case(dtype: str, peers: int, tokens: int, seed: int) -> tuple[list[np.ndarray], Choices, list[np.ndarray]]:
    """Returns the input and the output's gradient, the choices, and the true output and gradients."""
    rng, shape = np.random.default_rng(seed), (peers * tokens, _SLOTS)
    experts = rng.integers(0, peers * _LOCAL_EXPERTS, shape, np.int32)
    # The last device gets more than fits into one round.
    experts[rng.random(shape) < 0.6] = peers * _LOCAL_EXPERTS - 1
    kept = rng.random(shape) < 0.9
    # Shuffled, so that no run passes on what an earlier one left in a buffer.
    drawn = [rng.permutation(x) for x in normal(dtype, (len(kept), _WIDTH), (len(kept), _WIDTH), shape)]
    x, grad, gates = astype(drawn, np.float64)
    numbers = (experts + 1) * kept
    factor = (numbers * gates).sum(1, keepdims=True)
    factor_grad = (x * grad).sum(1, keepdims=True)
    numbers_grad = np.bincount(experts.ravel(), (kept * gates * factor_grad).ravel(), peers * _LOCAL_EXPERTS)
    want = [x * factor, grad * factor, numbers * factor_grad, numbers_grad]
    return drawn[:2], Choices(*map(jnp.asarray, (experts, drawn[2], kept))), want


def round_trips(
    transport: str, dtype: str, mesh: Mesh, guests: int
) -> Iterator[tuple[str, Sequence[str], list[Array], list[np.ndarray]]]:
    """Yields for each trip when it ran, the inputs that it differentiated, its results and the true ones.

    A run goes from its training step to evaluation and back, and so does this. Each compiled program registers its
    own buffers with NCCL, so the first can work where the second, or the first again, fails.
    """
    peers, split = mesh.shape[name_of(EXPERT_AXIS, mesh)], P(name_of(EXPERT_AXIS, mesh))
    trip = functools.partial(_trip, transport, guests)
    mapped = jax.shard_map(trip, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)

    def own_numbers() -> Array:
        return jnp.arange(1, peers * _LOCAL_EXPERTS + 1, dtype=jnp.float32)

    @jax.jit
    def step(x: Array, grad: Array, choices: Choices) -> list[Array]:
        def layer(x: Array, gates: Array, numbers: Array) -> Array:
            return mapped(numbers, x, choices._replace(gates=gates))

        return with_gradients(layer, grad, x, choices.gates, own_numbers())

    @jax.jit
    def evaluate(x: Array, _: Array, choices: Choices) -> list[Array]:
        return [mapped(own_numbers(), x, choices)]

    runs = {
        "": (step, _TRAINING_TOKENS),
        " of a second program": (evaluate, _EVALUATION_TOKENS),
        " after the second program": (step, _TRAINING_TOKENS),
    }
    for seed, (when, (program, tokens)) in enumerate(runs.items()):
        arrays, choices, want = _case(dtype, peers, tokens, seed)
        got = jax.block_until_ready(program(*arrays, choices))
        yield when, ("x", "gates", "experts")[: len(got) - 1], got, want[: len(got)]
