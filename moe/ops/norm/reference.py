"""The reference of the norm, and its sample operands."""

import numpy as np
from jaxtyping import Array

from moe.ops.norm import Inputs, Turn, rms_norm
from moe.ops.sample import Sample, normal

_ROWS, _POSITIONS, _EPSILON = 2051, 7, 1e-3  # So many rows that a program of the backward pass takes several tiles.


def _reference(grad: np.ndarray, stream: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
    factor = (np.square(stream).mean(1, keepdims=True) + _EPSILON) ** -0.5
    unit = stream * factor
    stream_grad = factor * (grad * scale - unit * (grad * scale * unit).mean(1, keepdims=True))
    return [unit * scale, stream_grad, (grad * unit).sum(0)]


def _turned(y: np.ndarray, turn: Turn, direction: int) -> np.ndarray:
    low, high = np.split(y, 2, -1)
    turned = (low + 1j * high) * (turn.cos + direction * 1j * turn.sin)[turn.positions]
    return np.concatenate([turned.real, turned.imag], -1)


def head_sample(dtype: str, width: int) -> Sample:
    """Returns operands for a head's norm with its rotary turn."""

    def op(implementation: str, turn: Turn, x: Array, scale: Array) -> Array:
        return rms_norm(Inputs(x, scale, turn=turn), _EPSILON, implementation).normed

    def reference(turn: Turn, grad: np.ndarray, x: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
        y, *grads = _reference(_turned(grad, turn, -1), x, scale)
        return [_turned(y, turn, 1), *grads]

    grad, x, scale = normal(dtype, (_ROWS, width), (_ROWS, width), (width,))
    (angles,) = normal("float32", (_POSITIONS, width // 2))
    turn = Turn._make([np.cos(angles), np.sin(angles), np.arange(_ROWS) % _POSITIONS])
    return Sample(op, reference, turn, grad, {"x": x, "scale": scale})


def stream_sample(dtype: str, width: int) -> Sample:
    """Returns operands for the residual stream's norm, which runs once with an update and once without."""

    def op(implementation: str, _: None, x: Array, update: Array, scale: Array) -> Array:
        stream, first = rms_norm(Inputs(x, scale, update), _EPSILON, implementation)
        stream, second = rms_norm(Inputs(stream, scale), _EPSILON, implementation)
        return stream + first + second

    def reference(_: None, grad: np.ndarray, x: np.ndarray, update: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
        y, stream_grad, scale_grad = _reference(2 * grad, x + update, scale)
        return [x + update + 2 * y, grad + stream_grad, grad + stream_grad, scale_grad]

    grad, x, update, scale = normal(dtype, *[(_ROWS, width)] * 3, (width,))
    return Sample(op, reference, None, grad, {"x": x, "update": update, "scale": scale})
