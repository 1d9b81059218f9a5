"""Cross-entropy from hidden states, without the logits of the whole batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe.ops import native
from moe.ops.derivatives import with_kernels
from moe.ops.native import shortcuts
from moe.ops.precision import wide_dot, wide_type
from moe.ops.primitive import Target
from moe.ops.varying import match_varying, zeros_like

CHUNK_LOGITS = 1 << 26  # 256 MiB in float32.

Terms = Float[Array, "chunks tokens 2"]


class _Chunks(NamedTuple):
    head: Float[Array, "d vocab"]
    hidden: Float[Array, "chunks tokens d"]
    targets: Int[Array, "chunks tokens"]


def _terms(head: Array, hidden: Float[Array, "tokens d"], targets: Int[Array, " tokens"]) -> Float[Array, "tokens 2"]:
    logits = wide_dot("td,dv->tv", hidden, head.astype(hidden.dtype))
    is_target = targets[:, None] == jnp.arange(logits.shape[1])
    return jnp.stack([jax.nn.logsumexp(logits, axis=1), jnp.where(is_target, logits, 0).sum(1)], axis=1)


def _by_chunk(inputs: _Chunks) -> Terms:
    return lax.map(lambda chunk: jax.checkpoint(_terms)(inputs.head, *chunk), (inputs.hidden, inputs.targets))


def _forward(_: Target, inputs: _Chunks, saves: bool) -> tuple[Terms, Float[Array, "chunks tokens"]]:
    head = inputs.head.astype(inputs.hidden.dtype)

    def of_chunk(chunk: tuple[Array, Array]) -> Float[Array, "tokens 2"]:
        hidden, targets = chunk
        logits = wide_dot("td,dv->tv", hidden, head)
        # Picking spares a pass over the logits. `_terms` masks them instead, which has the cheaper gradient.
        picked = logits.at[jnp.arange(len(targets)), targets].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return jnp.stack([jax.nn.logsumexp(logits, axis=1), picked], axis=1)

    terms = lax.map(of_chunk, (inputs.hidden, inputs.targets))
    return terms, terms[..., 0]


def _backward(_: Target, inputs: _Chunks, log_totals: Array, terms_grad: Terms, wanted: _Chunks) -> _Chunks:
    """One pass over the logits, which leaves their gradient in the type that tensor cores take."""
    head = inputs.head.astype(inputs.hidden.dtype)

    def add_chunk(head_grad: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        hidden, targets, log_total, grad = chunk
        probs = jnp.exp(wide_dot("td,dv->tv", hidden, head) - log_total[:, None])
        is_target = targets[:, None] == jnp.arange(head.shape[1])
        logits_grad = (grad[:, :1] * probs + jnp.where(is_target, grad[:, 1:], 0)).astype(narrow)
        # Or XLA computes it inside both products, from the float32 logits.
        logits_grad = lax.optimization_barrier(logits_grad)
        head_grad += wide_dot("td,tv->dv", hidden, logits_grad)
        return head_grad, jnp.einsum("tv,dv->td", logits_grad, head).astype(hidden.dtype)

    # In float16, the gradient of a mean over many tokens would underflow.
    narrow = jnp.bfloat16 if head.dtype == jnp.bfloat16 else wide_type(head)
    start = zeros_like(head, head.shape, wide_type(head))
    head_grad, hidden_grad = lax.scan(add_chunk, start, (inputs.hidden, inputs.targets, log_totals, terms_grad))
    return _Chunks(head_grad.astype(inputs.head.dtype), hidden_grad, inputs.targets)


def _shapes(inputs: _Chunks) -> tuple[Terms, Float[Array, "chunks tokens"]]:
    terms = zeros_like(inputs.hidden, (*inputs.targets.shape, 2), wide_type(inputs.hidden))
    return terms, terms[..., 0]


def _in_one_chunk(head: Array, hidden: Float[Array, "tokens d"], targets: Int[Array, " tokens"]) -> Array:
    """`_terms`, natively on CPU, where XLA would take the logits through memory six times."""
    (tokens, width), vocab = hidden.shape, head.shape[1]
    results = [(tokens, 2), (tokens, vocab), (tokens, 1)]

    def shapes(inputs: _Chunks) -> tuple[Array, list[Array]]:
        terms, *saved = (zeros_like(inputs.hidden, shape) for shape in results)
        return terms, saved

    def forward(inputs: _Chunks) -> tuple[Array, list[Array]]:
        terms, *saved = native.call("cross_entropy_forward", inputs, results)
        return terms, saved

    def backward(inputs: _Chunks, saved: list[Array], grad: Array) -> _Chunks:
        # Threads take shares of the tokens, each with a head's gradient of its own, while those stay small.
        shares = max(1, min(8, tokens // 512, tokens // width // 4))
        grads = [(shares, width, vocab), (tokens, width)]
        head_grads, hidden_grad = native.call("cross_entropy_backward", [*inputs, *saved, grad], grads)
        return _Chunks(functools.reduce(jnp.add, head_grads), hidden_grad, inputs.targets)

    inputs = _Chunks(head, hidden, targets.astype(jnp.int32))
    return shortcuts.with_gradient("cross_entropy", lambda inputs: _terms(*inputs), forward, backward, shapes, inputs)


def logit_terms(
    head: Float[Array, "d vocab"], hidden: Float[Array, "batch seq d"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq 2"]:
    """Each token's log of the summed exponentials, and its target's logit, or zero if `head` lacks that id.

    The cross-entropy is their difference. Logits are made in chunks, and again for gradients.
    """
    flat = hidden.reshape(targets.size, -1), targets.ravel()
    chunks = -(-targets.size * head.shape[1] // CHUNK_LOGITS)
    if chunks == 1:
        return _in_one_chunk(head, *flat).reshape(*targets.shape, 2)

    def split(x: Array) -> Array:
        # Whole multiples of 8 rows suit tensor cores.
        return jnp.pad(x, [(0, -len(x) % (8 * chunks)), *[(0, 0)] * (x.ndim - 1)]).reshape(chunks, -1, *x.shape[1:])

    inputs = match_varying(_Chunks(head, *map(split, flat)))
    terms = with_kernels("cross_entropy", _by_chunk, _forward, _backward, _shapes, inputs)
    return terms.reshape(-1, 2)[: targets.size].reshape(*targets.shape, 2)
