"""The reference of attention, and its sample operands."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from moe.ops import attention
from moe.ops.sample import Sample, normal

_SEQ, _HEADS, _KV_HEADS, _WINDOW = 640, 4, 2, 300


class Features(NamedTuple):
    """The options that each take a path of their own through a kernel."""

    odd_length: bool = False
    window: bool = False
    segments: bool = False
    padding: bool = False
    sinks: bool = False

    def __str__(self) -> str:
        return ", ".join(name.replace("_", " ") for name, is_on in self._asdict().items() if is_on)


def _reference(visible: Bool[np.ndarray, "seq seq"], _: PyTree, grad: np.ndarray, *inputs: PyTree) -> list[PyTree]:
    query, key, value, sinks = inputs
    scale = 1 / math.sqrt(query.shape[3])
    out, query_grad, key_grad, value_grad = (np.zeros(x.shape) for x in (query, query, key, value))
    sinks_grad = np.zeros(_HEADS)
    for head in range(_HEADS):
        shared = head * _KV_HEADS // _HEADS
        g, q, k, v = grad[0, :, head], query[0, :, head], key[0, :, shared], value[0, :, shared]
        probs = np.exp(q @ k.T * scale) * visible
        probs /= probs.sum(1, keepdims=True) + (0 if sinks is None else np.exp(sinks[head]))
        out[0, :, head] = probs @ v
        mean = (g * out[0, :, head]).sum(1, keepdims=True)
        score_grad = probs * (g @ v.T - mean) * scale
        query_grad[0, :, head] = score_grad @ k
        key_grad[0, :, shared] += score_grad.T @ q
        value_grad[0, :, shared] += probs.T @ g
        sinks_grad[head] = -((1 - probs.sum(1)) * mean[:, 0]).sum()
    return [out, query_grad, key_grad, value_grad, None if sinks is None else sinks_grad]


def sample(dtype: str, head_dim: int, features: Features) -> Sample:
    seq, window = _SEQ - features.odd_length, _WINDOW if features.window else None
    position = np.arange(seq)
    segments = np.searchsorted([1, 200], position, side="right") if features.segments else 0 * position
    real = (position % 211 > 20) | (not features.padding)
    distance = position[:, None] - position
    earlier = (distance > 0) & (distance < (window or seq)) & real & (segments[:, None] == segments)

    def op(implementation: str, masks: dict[str, Array | None], *inputs: Array) -> Array:
        query, key, value, sinks = inputs
        return attention.causal_attention(
            query, key, value, **masks, sinks=sinks, window=window, implementation=implementation
        )

    masks = {
        "mask": real[None] if features.padding else None,
        "segment_ids": segments[None] if features.segments else None,
    }
    shapes = [(1, seq, heads, head_dim) for heads in (_HEADS, _HEADS, _KV_HEADS, _KV_HEADS)]
    grad, query, key, value = normal(dtype, *shapes)
    sinks = np.arange(_HEADS).astype(jnp.dtype(dtype)) if features.sinks else None
    inputs = {"query": query, "key": key, "value": value, "sinks": sinks}
    return Sample(op, functools.partial(_reference, earlier | (distance == 0)), masks, grad, inputs)
