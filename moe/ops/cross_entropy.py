"""Cross-entropy from hidden states, without the float32 logits of the whole batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float, Int

from moe.ops import native
from moe.ops.blank import blank
from moe.ops.counting import counted_as
from moe.ops.derivatives import with_kernels
from moe.ops.native import shortcuts
from moe.ops.precision import wide_dot, wide_type
from moe.ops.primitive import Target
from moe.ops.varying import match_varying, zeros_like

CHUNK_LOGITS = 1 << 26  # 256 MiB in float32.
KEPT_LOGITS = 1 << 32  # The most that one device keeps for the backward pass: 8 GiB in bfloat16.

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


class _Saved(NamedTuple):
    terms: Terms
    # Rounding a probability changes it by up to 0.4%. Rounding a logit of 20 would change it by 6%.
    probs: BFloat16[Array, "chunks*tokens vocab"] | None


def _log_total_in_one_pass(logits: Float[Array, "tokens vocab"]) -> Float[Array, " tokens"]:
    """Returns `logsumexp` in one pass over the logits, by summing relative to the highest so far."""

    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        gap = left[0] - right[0]
        fade = jnp.exp(-jnp.abs(gap))
        return jnp.maximum(left[0], right[0]), jnp.where(gap > 0, left[1] + fade * right[1], fade * left[1] + right[1])

    nothing = jnp.finfo(logits.dtype).min, logits.dtype.type(0)
    highest, total = lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, (1,))
    return highest + jnp.log(total)


def _forward(keeps: bool, target: Target, inputs: _Chunks, saves: bool) -> tuple[Terms, _Saved]:
    head, (chunks, tokens) = inputs.head.astype(inputs.hidden.dtype), inputs.targets.shape

    def of_chunk(probs: Array | None, chunk: tuple[Array, Array, Array]) -> tuple[Array | None, Array]:
        number, hidden, targets = chunk
        logits = wide_dot("td,dv->tv", hidden, head)
        # Picking spares a pass over the logits. `_terms` masks them instead, which has the cheaper gradient.
        picked = logits.at[jnp.arange(tokens), targets].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        # XLA does not vectorise the single pass on CPU.
        log_total = jax.nn.logsumexp(logits, axis=1) if target.platform == "cpu" else _log_total_in_one_pass(logits)
        if probs is not None:
            own = jnp.exp(logits - log_total[:, None]).astype(probs.dtype)
            probs = lax.dynamic_update_slice_in_dim(probs, own, number * tokens, 0)
        return probs, jnp.stack([log_total, picked], axis=1)

    buffer = blank(chunks * tokens, after=head) if keeps and saves else None
    probs, terms = lax.scan(of_chunk, buffer, (jnp.arange(chunks), inputs.hidden, inputs.targets))
    return terms, _Saved(terms, probs)


def _logits_grad(
    probs: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"], terms: Array, terms_grad: Array
) -> Float[Array, "tokens vocab"]:
    # The target's comes from the terms, since its two parts nearly cancel where it is likely.
    of_target = terms_grad[:, :1] * jnp.exp(terms[:, 1:] - terms[:, :1]) + terms_grad[:, 1:]
    return jnp.where(targets[:, None] == jnp.arange(probs.shape[1]), of_target, terms_grad[:, :1] * probs)


def _input_grads(head: Array, hidden: Float[Array, "tokens d"], logits_grad: Array) -> tuple[Array, Array]:
    return wide_dot("td,tv->dv", hidden, logits_grad), jnp.einsum("tv,dv->td", logits_grad, head).astype(hidden.dtype)


def _backward(_: Target, inputs: _Chunks, saved: _Saved, terms_grad: Terms, wanted: _Chunks) -> _Chunks:
    """Takes one pass over the logits, which leaves their gradient in the type that tensor cores take."""
    head, (chunks, tokens) = inputs.head.astype(inputs.hidden.dtype), inputs.targets.shape
    # In float16, the gradient of a mean over many tokens would underflow.
    narrow = jnp.bfloat16 if head.dtype == jnp.bfloat16 else wide_type(head)

    def from_logits(head_grad: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        hidden, targets, terms, grad = chunk
        probs = jnp.exp(wide_dot("td,dv->tv", hidden, head) - terms[:, :1])
        # Or XLA computes it inside both products, from the float32 logits.
        logits_grad = lax.optimization_barrier(_logits_grad(probs, targets, terms, grad).astype(narrow))
        own, hidden_grad = _input_grads(head, hidden, logits_grad)
        return head_grad + own, hidden_grad

    def overwrite(number: Array, kept: Array) -> Array:
        """Replaces a chunk's softmax by its gradient. XLA reuses the memory only for such updates of a slice."""
        probs = lax.dynamic_slice_in_dim(kept, number * tokens, tokens)
        own = _logits_grad(probs, inputs.targets[number], saved.terms[number], terms_grad[number])
        return lax.dynamic_update_slice_in_dim(kept, own.astype(narrow), number * tokens, 0)

    if saved.probs is None:
        start = zeros_like(head, head.shape, wide_type(head))
        head_grad, hidden_grad = lax.scan(from_logits, start, (inputs.hidden, inputs.targets, saved.terms, terms_grad))
    else:
        logits_grad = lax.fori_loop(0, chunks, overwrite, saved.probs)
        head_grad, hidden_grad = _input_grads(head, inputs.hidden.reshape(chunks * tokens, -1), logits_grad)
    return _Chunks(head_grad.astype(inputs.head.dtype), hidden_grad.reshape(inputs.hidden.shape), inputs.targets)


def _shapes(keeps: bool, inputs: _Chunks) -> tuple[Terms, _Saved]:
    terms = zeros_like(inputs.hidden, (*inputs.targets.shape, 2), wide_type(inputs.hidden))
    probs = zeros_like(inputs.hidden, (inputs.targets.size, inputs.head.shape[1])) if keeps else None
    return terms, _Saved(terms, probs)


def _in_one_chunk(head: Array, hidden: Float[Array, "tokens d"], targets: Int[Array, " tokens"]) -> Array:
    """Returns `_terms`, natively on CPU, where XLA would take the logits through memory six times."""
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


def _unchunked(head: Array, hidden: Float[Array, "b s d"], targets: Int[Array, "b s"], **_: bool) -> Array:
    return jax.vmap(_terms, (None, 0, 0))(head, hidden, targets)


@counted_as(_unchunked)
def logit_terms(
    head: Float[Array, "d vocab"],
    hidden: Float[Array, "batch seq d"],
    targets: Int[Array, "batch seq"],
    *,
    remat: bool = False,
) -> Float[Array, "batch seq 2"]:
    """Returns each token's log of the summed exponentials, and its target's logit, or zero if `head` lacks that id.

    The cross-entropy is their difference. Logits are made in chunks. For the gradient, a model in bfloat16
    keeps their softmax in that type, unless `remat` is set or they are too many. Any other makes them again.
    """
    flat = hidden.reshape(targets.size, -1), targets.ravel()
    chunks = -(-targets.size * head.shape[1] // CHUNK_LOGITS)
    if chunks == 1:
        return _in_one_chunk(head, *flat).reshape(*targets.shape, 2)

    def split(x: Array) -> Array:
        # Whole multiples of 8 rows suit tensor cores.
        return jnp.pad(x, [(0, -len(x) % (8 * chunks)), *[(0, 0)] * (x.ndim - 1)]).reshape(chunks, -1, *x.shape[1:])

    inputs = match_varying(_Chunks(head, *map(split, flat)))
    keeps = not remat and hidden.dtype == jnp.bfloat16 and targets.size * head.shape[1] <= KEPT_LOGITS
    forward, shapes = functools.partial(_forward, keeps), functools.partial(_shapes, keeps)
    terms = with_kernels("cross_entropy", _by_chunk, forward, _backward, shapes, inputs)
    return terms.reshape(-1, 2)[: targets.size].reshape(*targets.shape, 2)
