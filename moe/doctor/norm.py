"""The check of the norm's kernels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe.doctor.check import Check, Pairs, draw, pairs, with_gradients
from moe.ops import norm
from moe.ops.table import NORMS

_ROWS, _POSITIONS, _EPSILON = 2051, 7, 1e-3  # So many rows that a program of the backward pass takes several tiles.


def _turned(y: np.ndarray, angles: np.ndarray) -> np.ndarray:
    low, high = np.split(y, 2, -1)
    turned = (low + 1j * high) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def _truth(grad: np.ndarray, stream: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
    factor = (np.square(stream).mean(1, keepdims=True) + _EPSILON) ** -0.5
    unit = stream * factor
    stream_grad = factor * (grad * scale - unit * (grad * scale * unit).mean(1, keepdims=True))
    return [unit * scale, stream_grad, (grad * unit).sum(0)]


def norm_check(implementation: str, dtype: str, width: int, turns: bool = False) -> Check:
    """A head's norm with its rotary turn, or else the residual stream's, once with an update and once without."""

    def of_a_head() -> Pairs:
        grad, x, scale, angles = draw(dtype, (_ROWS, width), (_ROWS, width), (width,), (_POSITIONS, width // 2))
        positions = np.arange(_ROWS) % _POSITIONS
        cos, sin = (jnp.asarray(wave(angles), jnp.float32) for wave in (np.cos, np.sin))
        turn = norm.Turn(cos, sin, jnp.asarray(positions))

        def run(x: Array, scale: Array) -> Array:
            return norm.rms_norm(norm.Inputs(x, scale, turn=turn), _EPSILON, implementation).normed

        y, *grads = _truth(_turned(grad, -angles[positions]), x, scale)
        got = with_gradients(run, dtype, grad, x, scale)
        return pairs(("input", "scale"), got, [_turned(y, angles[positions]), *grads])

    def of_the_stream() -> Pairs:
        grad, x, update, scale = draw(dtype, *[(_ROWS, width)] * 3, (width,))

        def run(x: Array, update: Array, scale: Array) -> Array:
            stream, first = norm.rms_norm(norm.Inputs(x, scale, update), _EPSILON, implementation)
            stream, second = norm.rms_norm(norm.Inputs(stream, scale), _EPSILON, implementation)
            return stream + first + second

        y, stream_grad, scale_grad = _truth(2 * grad, x + update, scale)
        want = [x + update + 2 * y, grad + stream_grad, grad + stream_grad, scale_grad]
        return pairs(("input", "update", "scale"), with_gradients(run, dtype, grad, x, update, scale), want)

    name = f"norm {implementation}, {'heads' if turns else 'rows'} of {width}"
    return Check(name, dtype, of_a_head if turns else of_the_stream, f"model.norms={NORMS[implementation].instead}")
