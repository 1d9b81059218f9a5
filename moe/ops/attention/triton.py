"""FlashAttention as Pallas Triton kernels, for what cuDNN does not take: padding, segments and sinks.

Each program owns a block of one head, and loops over only those blocks on the other side that it can see.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, PyTree

from moe.ops.attention.operands import MASKED, Gradients, Inputs, Results, is_visible
from moe.ops.tiling import Carry
from moe.ops.triton import Ref
from moe.ops.varying import shaped_like


class _Setup(NamedTuple):
    block: int
    scale: float
    interpret: bool


class _Operands(NamedTuple):
    """Arrays outside a kernel, and references inside. Lengths are whole blocks, and head sizes powers of two."""

    query: Array
    key: Array
    value: Array
    real: Array
    reach: Array
    first_keys: Array  # [batch, blocks]: the first block of keys that each block of queries sees.
    query_ends: Array  # [batch, blocks]: the end of the blocks of queries that see each block of keys.


def _dot(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    contraction = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(left.astype(right.dtype), right, contraction, preferred_element_type=jnp.float32)


class _Program:
    """One program of any of the three kernels: its position in the grid, and how to read blocks there."""

    def __init__(self, refs: _Operands, setup: _Setup) -> None:
        self.refs, self.setup, self.share = refs, setup, jnp.int32(refs.query.shape[2] // refs.key.shape[2])
        self.index, self.head, self.sequence = (pl.program_id(axis) for axis in range(3))

    def at(self, index: Array, *head: Array) -> tuple[Array | slice | pl.Slice, ...]:
        return self.sequence, pl.ds(index * self.setup.block, self.setup.block), *head

    def scores(self, i: Array, j: Array, query: Array, key: Array) -> Array:
        positions = jnp.arange(self.setup.block, dtype=jnp.int32)
        distance = (i - j) * self.setup.block + positions[:, None] - positions[None, :]
        real, reach = self.refs.real[self.at(j)][None, :] != 0, self.refs.reach[self.at(i)][:, None]
        return jnp.where(is_visible(distance, real, reach), _dot(query, key, (1, 1)) * self.setup.scale, MASKED)

    def over_keys(self, visit: Callable[..., Carry], carry: Carry) -> Carry:
        """Folds `visit(carry, scores, key, value)` over the keys that this program's queries see."""
        query, kv_head = self.refs.query[self.at(self.index, self.head)], lax.div(self.head, self.share)

        def step(j: Array, carry: Carry) -> Carry:
            key, value = self.refs.key[self.at(j, kv_head)], self.refs.value[self.at(j, kv_head)]
            return visit(carry, self.scores(self.index, j, query, key), key, value)

        return lax.fori_loop(self.refs.first_keys[self.sequence, self.index], self.index + 1, step, carry)

    def zeros(self) -> Array:
        return jnp.zeros((self.setup.block, self.refs.query.shape[3]), jnp.float32)


def _forward_kernel(refs: _Operands, out: Ref, log_total: Ref, *, setup: _Setup) -> None:
    def visit(carry: tuple[Array, Array, Array], scores: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        new_peak = jnp.maximum(peak, scores.max(1))
        fade, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak[:, None])
        return new_peak, fade * total + weights.sum(1), fade[:, None] * mixed + _dot(weights, value, (1, 0))

    program, nothing = _Program(refs, setup), jnp.zeros(setup.block, jnp.float32)
    peak, total, mixed = program.over_keys(visit, (nothing + MASKED, nothing, program.zeros()))
    own = program.at(program.index, program.head)
    out[own], log_total[own] = (mixed / total[:, None]).astype(out.dtype), peak + jnp.log(total)


def _query_grad_kernel(refs: _Operands, incoming: tuple[Ref, ...], query_grad: Ref, *, setup: _Setup) -> None:
    program = _Program(refs, setup)
    own = program.at(program.index, program.head)
    grad, log_total, expected = (ref[own] for ref in incoming)

    def visit(total: Array, scores: Array, key: Array, value: Array) -> Array:
        probs = jnp.exp(scores - log_total[:, None])
        return total + _dot(probs * (_dot(grad, value, (1, 1)) - expected[:, None]), key, (1, 0))

    query_grad[own] = (program.over_keys(visit, program.zeros()) * setup.scale).astype(query_grad.dtype)


def _key_grad_kernel(
    refs: _Operands, incoming: tuple[Ref, ...], key_grad: Ref, value_grad: Ref, *, setup: _Setup
) -> None:
    """Computes the gradients of one head of keys and values, over each head of queries that shares it.

    Its two totals take half the registers. So it takes a strip of a block's queries at a time, and has its scores by
    key, as the products want them.
    """
    program = _Program(refs, setup)
    j, share, own = program.index, program.share, program.at(program.index, program.head)
    key, value, real = refs.key[own], refs.value[own], refs.real[program.at(j)][:, None] != 0
    strip = max(16, setup.block // 2) if key.shape[1] > 64 else setup.block
    apart = jnp.arange(strip, dtype=jnp.int32)[None, :] - jnp.arange(setup.block, dtype=jnp.int32)[:, None]

    def step(count: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        offset = lax.div(count, share) * strip
        positions = program.sequence, pl.ds(j * setup.block + offset, strip)
        theirs = *positions, program.head * share + lax.rem(count, share)
        query, grad, log_total, expected = (ref[theirs] for ref in (refs.query, *incoming))
        is_seen = is_visible(offset + apart, real, refs.reach[positions][None, :])
        probs = jnp.exp(jnp.where(is_seen, _dot(key, query, (1, 1)) * setup.scale, MASKED) - log_total[None, :])
        score_grad = probs * (_dot(value, grad, (1, 1)) - expected[None, :])
        return totals[0] + _dot(score_grad, query, (1, 0)), totals[1] + _dot(probs, grad, (1, 0))

    steps = (refs.query_ends[program.sequence, j] - j) * share * (setup.block // strip)
    for_key, for_value = lax.fori_loop(jnp.int32(0), steps, step, (program.zeros(), program.zeros()))
    key_grad[own], value_grad[own] = (for_key * setup.scale).astype(key.dtype), for_value.astype(value.dtype)


def _launch(kernel: Callable[..., None], setup: _Setup, like: Array, outs: PyTree, *inputs: PyTree) -> list[Array]:
    """Runs a program for each block, head and sequence of `like`."""
    batch, seq, heads, _ = like.shape
    return pl.pallas_call(
        functools.partial(kernel, setup=setup),
        outs,
        grid=(seq // setup.block, heads, batch),
        # A warpgroup takes 64 rows, so a second one on the same block would compute its scores again.
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=2),
        interpret=setup.interpret,
        name=f"attention{kernel.__name__.removesuffix('_kernel')}",
    )(*inputs)


def _padded(x: Array, like: Array) -> Array:
    return jnp.pad(x, [(0, size - own) for own, size in zip(x.shape, like.shape, strict=False)])


def _prepare(inputs: Inputs, interpret: bool) -> tuple[_Setup, _Operands]:
    batch, seq, _, dim = inputs.query.shape
    width = max(16, pl.next_power_of_2(dim))
    # The largest that compile without spilling registers.
    block = 64 if inputs.query.dtype.itemsize == 2 else 32 if width <= 64 else 16
    spare, starts = -seq % block, jnp.arange(0, seq, block, dtype=jnp.int32)

    def per_token(x: Array | None, default: int) -> Array:
        whole = jnp.broadcast_to(default if x is None else x, (batch, seq))
        return jnp.pad(whole.astype(jnp.int32), ((0, 0), (0, spare)))

    real, reach = per_token(inputs.seen.real, True), per_token(inputs.seen.reach, seq)
    first_keys = jnp.maximum(starts - reach[:, ::block], 0) // block
    query_ends = (first_keys[:, None] <= starts[:, None] // block).sum(2, dtype=jnp.int32)
    query, key, value = (jnp.pad(x, ((0, 0), (0, spare), (0, 0), (0, width - dim))) for x in inputs[:3])
    return _Setup(block, dim**-0.5, interpret), _Operands(query, key, value, real, reach, first_keys, query_ends)


def forward(inputs: Inputs, *, interpret: bool = False) -> Results:
    _, seq, _, dim = inputs.query.shape
    setup, operands = _prepare(inputs, interpret)
    query = operands.query
    outs = [shaped_like(query, query.shape), shaped_like(query, query.shape[:3], jnp.float32)]
    out, log_total = _launch(_forward_kernel, setup, query, outs, operands)
    return Results(out[:, :seq, :, :dim], log_total[:, :seq, :, None])


def backward(inputs: Inputs, results: Results, result_grads: Results, *, interpret: bool = False) -> Gradients:
    _, seq, _, dim = inputs.query.shape
    setup, operands = _prepare(inputs, interpret)
    expected = (result_grads.out.astype(jnp.float32) * results.out).sum(-1) - result_grads.log_total[..., 0]
    incoming = tuple(_padded(x, operands.query) for x in (result_grads.out, results.log_total[..., 0], expected))
    query, key = (shaped_like(x, x.shape) for x in operands[:2])
    (query_grad,) = _launch(_query_grad_kernel, setup, operands.query, [query], operands, incoming)
    key_grad, value_grad = _launch(_key_grad_kernel, setup, operands.key, [key, key], operands, incoming)
    return query_grad[:, :seq, :, :dim], key_grad[:, :seq, :, :dim], value_grad[:, :seq, :, :dim]
