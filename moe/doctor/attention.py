"""The check of attention."""

import math
from typing import NamedTuple

import jax
import numpy as np

from moe.doctor.check import Check, Pairs, draw, pairs, with_gradients
from moe.ops import attention
from moe.ops.table import ATTENTION

_HEADS, _KV_HEADS, _WINDOW = 4, 2, 300


class Features(NamedTuple):
    """Each takes a path of its own through a kernel."""

    odd_length: bool = False
    window: bool = False
    segments: bool = False
    padding: bool = False
    sinks: bool = False

    def __str__(self) -> str:
        return ", ".join(name.replace("_", " ") for name, is_on in self._asdict().items() if is_on)


PLAIN = Features()


def _truth(visible: np.ndarray, grad: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
    query, key, value, sinks = inputs
    scale = 1 / math.sqrt(query.shape[3])
    out, query_grad, key_grad, value_grad, sinks_grad = want = [np.zeros(x.shape) for x in (query, *inputs)]
    for head in range(_HEADS):
        shared = head * _KV_HEADS // _HEADS
        g, q, k, v = grad[0, :, head], query[0, :, head], key[0, :, shared], value[0, :, shared]
        probs = np.exp(q @ k.T * scale) * visible
        probs /= probs.sum(1, keepdims=True) + np.exp(sinks[head])
        out[0, :, head] = probs @ v
        mean = (g * out[0, :, head]).sum(1, keepdims=True)
        score_grad = probs * (g @ v.T - mean) * scale
        query_grad[0, :, head] = score_grad @ k
        key_grad[0, :, shared] += score_grad.T @ q
        value_grad[0, :, shared] += probs.T @ g
        sinks_grad[head] = -((1 - probs.sum(1)) * mean[:, 0]).sum()
    return want


def attention_check(implementation: str, dtype: str, head_dim: int = 64, features: Features = PLAIN) -> Check:
    def compute() -> Pairs:
        seq = 640 - features.odd_length
        place = np.arange(seq)
        segments = np.searchsorted([1, 200], place, side="right") if features.segments else 0 * place
        real = (place % 211 > 20) | (not features.padding)
        window = _WINDOW if features.window else None
        distance = place[:, None] - place
        earlier = (distance > 0) & (distance < (window or seq)) & real & (segments[:, None] == segments)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array) -> jax.Array:
            return attention.causal_attention(
                query,
                key,
                value,
                mask=real[None] if features.padding else None,
                segment_ids=segments[None] if features.segments else None,
                sinks=sinks if features.sinks else None,
                window=window,
                implementation=implementation,
            )

        shapes = [(1, seq, heads, head_dim) for heads in (_HEADS, _HEADS, _KV_HEADS, _KV_HEADS)]
        arrays = [*draw(dtype, *shapes), np.arange(_HEADS, dtype=float) if features.sinks else np.full(_HEADS, -np.inf)]
        want = _truth(earlier | (distance == 0), *arrays)
        found = pairs(("query", "key", "value", "sinks'"), with_gradients(attend, dtype, *arrays), want)
        if not features.sinks:
            del found["the sinks' gradient"]
        return found

    name = f"attention {implementation}, heads of {head_dim}"
    if any(features):
        name += f" ({features})"
    return Check(name, dtype, compute, f"model.attention={ATTENTION[implementation].instead}")
