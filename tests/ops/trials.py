"""Random problems for each op, checked against the loops.

As a program, it tries the native kernels for the seeds it is given, and prints a digest of all results. That needs a
process of its own wherever the build or the number of threads is to differ.
"""

import functools
import hashlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe.model.norm import RMSNorm
from moe.ops import fused, ragged_dot, selection
from moe.ops.activations import Activation
from moe.ops.attention import cached, causal_attention
from moe.ops.attention import native as native_attention
from moe.ops.attention.operands import Inputs as AttentionInputs
from moe.ops.attention.operands import Visibility
from moe.ops.cross_entropy import logit_terms
from moe.ops.dispatch import Permutation
from moe.ops.dot import native as native_dot
from moe.ops.fused import native as native_experts
from moe.ops.fused.network import Inputs, Network, Projection
from tests.ops import loops

TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2, "float16": 4e-3}


def normal(rng, dtype, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def assert_close(got, want, dtype):
    for ours, true in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        limit = TOLERANCE[dtype] * max(1, np.abs(true).max())
        np.testing.assert_allclose(np.asarray(ours, np.float64), true, rtol=0, atol=limit, equal_nan=False)
    return got


def with_gradients(f, grad, *inputs):
    def run(grad, *inputs):
        out, pull_back = jax.vjp(f, *inputs)
        return out, *pull_back(grad)

    return jax.jit(run)(grad, *inputs)


def dot_trial(rng, implementation, dtype, rows, k, n, groups):
    sizes = rng.multinomial(rows, rng.dirichlet([*[0.5] * groups, 0.1]))[:-1]
    lhs, rhs, grad = (normal(rng, dtype, *shape) for shape in [(rows, k), (groups, k, n), (rows, n)])
    got = with_gradients(lambda lhs, rhs: ragged_dot(lhs, rhs, sizes, implementation), grad, lhs, rhs)
    return assert_close(got, loops.ragged_dot(lhs, rhs, grad, sizes), dtype)


def make_network(activation, kernels, biases=None):
    *inner, down = map(Projection, kernels, biases or [None] * len(kernels))
    options = {"limit": loops.LIMIT, "alpha": loops.ALPHA} if activation == "clamped_swiglu" else None
    return Network(tuple(inner), down, Activation.checked(activation, options))


def make_plan(chosen, kept, experts, is_sparse=False):
    order = np.argsort(np.where(kept, chosen, experts).ravel(), stable=True)
    sizes = np.bincount(chosen[kept], minlength=experts)
    order, sizes = (jnp.asarray(x, jnp.int32) for x in (order, sizes))
    return Permutation.from_order(order, sizes, jnp.asarray(kept), rows=kept.size, is_sparse=is_sparse)


def experts_trial(
    rng, implementation, dtype, tokens, width, hidden, experts, slots, activation, use_bias, sparse=False
):
    """The load is uneven. A token that keeps nothing holds NaN, and so does its gradient."""
    chosen = rng.choice(experts, (tokens, slots), p=rng.dirichlet([0.5] * experts))
    kept = rng.random((tokens, slots)) < 0.8
    shapes = [(width, hidden)] * (2 if activation.endswith("glu") else 1) + [(hidden, width)]
    kernels = [normal(rng, dtype, experts, *shape, scale=shape[0] ** -0.5) for shape in shapes]
    biases = [normal(rng, dtype, experts, shape[1], scale=0.5 * use_bias) for shape in shapes]
    x, grad, gates = normal(rng, dtype, tokens, width), normal(rng, dtype, tokens, width), rng.random(kept.shape, "f")
    x[~kept.any(1)] = grad[~kept.any(1)] = np.nan
    plan = make_plan(chosen, kept, experts, sparse)

    def mix(kernels, biases, x, gates):
        return fused.mix(make_network(activation, kernels, biases), x, gates, plan, implementation)

    given_biases = biases if use_bias else None
    got = with_gradients(mix, grad, kernels, given_biases, x, gates)
    y, kernel_grads, bias_grads, *others = loops.experts(activation, kernels, biases, x, gates, chosen, kept, grad)
    assert_close(jax.jit(mix)(kernels, given_biases, x, gates), y, dtype)  # This saves nothing for a backward pass.
    return assert_close(got, (y, kernel_grads, bias_grads if use_bias else None, *others), dtype)


def attention_trial(rng, implementation, dtype, batch, seq, kv_heads, share, dim):
    heads = kv_heads * share
    grad, query, key, value = (normal(rng, dtype, batch, seq, n, dim) for n in (heads, heads, kv_heads, kv_heads))
    mask = rng.random((batch, seq)) < rng.choice([0.5, 1])
    segments = np.cumsum(rng.random((batch, seq)) < rng.choice([0, 0.01, 0.3]), 1)
    window = int(rng.choice([seq, rng.integers(1, seq + 1)]))

    def attend(*inputs):
        return causal_attention(*inputs, mask, segments, window=window, implementation=implementation)

    want = loops.attention(query, key, value, grad, mask, segments, window)
    return assert_close(with_gradients(attend, grad, query, key, value), want, dtype)


def cached_trial(rng, dtype, batch, new, used, kv_heads, share, dim):
    """What lies in the cache past the new tokens must not matter."""
    seq, window = used + new, int(rng.integers(1, used + new + 5))
    query, key, value = (normal(rng, dtype, batch, seq, n, dim) for n in (kv_heads * share, kv_heads, kv_heads))
    positions = np.arange(seq, dtype=np.int32) - rng.integers(0, seq, (batch, 1), np.int32)
    want = loops.attention(query, key, value, query, positions >= 0, 0 * positions, window)[0]
    keys, values = (np.concatenate([x, normal(rng, dtype, batch, 3, kv_heads, dim)], 1) for x in (key, value))
    got = jax.jit(cached.attend)(query[:, used:], keys, values, positions[:, used:].clip(0, window - 1), np.int32(used))
    return assert_close(got.out, want[:, used:], dtype)


def cross_entropy_trial(rng, tokens, width, vocab):
    """Some targets are no ids, as on a device that holds a part of the vocabulary."""
    head, hidden, grad = (
        normal(rng, "float32", *shape) for shape in [(width, vocab), (1, tokens, width), (1, tokens, 2)]
    )
    targets = rng.integers(-1, vocab + 1, (1, tokens))
    got = with_gradients(lambda *inputs: logit_terms(*inputs, targets), grad, head, hidden)
    logits, is_target = np.float64(hidden[0]) @ head, targets[0, :, None] == np.arange(vocab)
    log_totals = np.logaddexp.reduce(logits, 1)
    slopes = grad[0, :, :1] * np.exp(logits - log_totals[:, None]) + grad[0, :, 1:] * is_target
    terms = np.stack([log_totals, (logits * is_target).sum(1)], 1)
    return assert_close(got, (terms[None], hidden[0].T @ slopes, (slopes @ head.T)[None]), "float32")


def norm_trial(rng, tokens, width):
    x, grad, scale = (normal(rng, "float32", *shape) for shape in [(tokens, width), (tokens, width), (width,)])

    def norm(kind, x, scale):
        module = kind(width, epsilon=0.1, dtype="float32", rngs=nnx.Rngs(0))
        module.scale = nnx.Param(scale)
        return module(x)

    ours, flaxs = (with_gradients(functools.partial(norm, kind), grad, x, scale) for kind in (RMSNorm, nnx.RMSNorm))
    return assert_close(ours, jax.device_get(flaxs), "float32")


def selection_trial(rng, rows, columns, k):
    """With ties, zeros of both signs, infinities and NaN."""
    odd = rng.choice(np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan]), (rows, columns))
    scores, k = np.where(rng.random(odd.shape) < 0.3, odd, normal(rng, "float32", rows, columns)), min(k, columns)
    keys = rng.integers(0, columns, rows, np.int32)
    got = jax.jit(lambda scores, keys: (selection.top_k(scores, k), *selection.sort(keys, columns)))(scores, keys)
    want = jax.lax.top_k(scores, k)[1], np.argsort(keys, stable=True), np.searchsorted(np.sort(keys), range(columns))
    jax.tree.map(np.testing.assert_array_equal, got, want)
    return got


def any_shapes(seed):
    """Sizes are spread by their logarithm, from 1 to past the kernels' blocks."""
    rng = np.random.default_rng(seed)

    def sizes(*largest):
        return [int(np.exp(rng.uniform(0, np.log(limit + 1)))) for limit in largest]

    dtype = ("float32", "bfloat16", "float32", "float16")[seed % 4]
    # Half precision can put a projection on the other side of a kink.
    activation = list(loops.ACTIVATIONS)[seed % 6] if dtype == "float32" else "swiglu"
    return [
        dot_trial(rng, "native", dtype, *sizes(1500, 300, 300, 9)),
        experts_trial(rng, "native", dtype, *sizes(700, 100, 600, 9, 4), activation, seed % 3 == 0),
        attention_trial(rng, "native", dtype, *sizes(3, 400, 3, 3, 140)),
        cached_trial(rng, dtype, *sizes(3, 1 if seed % 4 < 2 else 150, 250, 3, 3, 70)),
        cross_entropy_trial(rng, *sizes(1500, 70, 700)),
        norm_trial(rng, *sizes(700, 100)),
        selection_trial(rng, *sizes(700, 70, 9)),
    ]


def overloaded():
    """Jobs so few and large that threads share each, over several blocks."""
    rng = np.random.default_rng(0)
    return [
        dot_trial(rng, "native", "float32", 1700, 270, 75, 2),
        experts_trial(rng, "native", "float32", 1500, 35, 300, 2, 2, "swiglu", True),
        attention_trial(rng, "native", "float32", 1, 450, 1, 2, 20),
        cached_trial(rng, "float32", 1, 150, 130, 1, 2, 20),
        cross_entropy_trial(rng, 700, 180, 600),
        cross_entropy_trial(rng, 1600, 20, 300),
    ]


def wild_indices(seed):
    """Straight to the kernels, past Python's own clipping. The results mean nothing, and must still be finite."""
    rng = np.random.default_rng(seed)

    def wild(*shape):
        return rng.choice(np.int32([-(2**31), -1, 0, 1, 7, 23, 24, 46, 100, 2**31 - 1]), shape)

    x, weights, heads = (normal(rng, "float32", *shape) for shape in [(23, 5), (4, 5, 5), (2, 70, 2, 3)])
    plan = Permutation(wild(4), wild(46), wild(23, 2), np.ones((23, 2), bool))
    inputs = Inputs(make_network("swiglu", [weights] * 3), x, x[:, :2], plan)
    y, saved = native_experts.forward(inputs, True)
    grads = native_experts.backward(inputs, saved, x, jax.tree.map(lambda _: True, inputs))
    operands = AttentionInputs(heads, heads, heads, Visibility(None, wild(2, 70)))
    results = native_attention.forward(operands)
    return [
        native_dot.matmul(x, weights, wild(4), transpose_rhs=False),
        native_dot.outer(x, x, wild(4)),
        (y, grads[:3]),
        (results, native_attention.backward(operands, results, results)),
        [cached.attend(heads[:, :new], heads, heads, wild(2, new), wild(1)[0]) for new in (1, 5)],
        logit_terms(x.T, x[None], wild(1, 23)),
        selection.sort(wild(9), 4),
    ]


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    arrays = jax.tree.leaves([overloaded(), *map(any_shapes, seeds), *map(wild_indices, seeds)])
    assert all(np.isfinite(array).all() for array in arrays)
    threads = sum("XLAEigen" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    print(threads, hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest())
