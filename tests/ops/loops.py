"""The three ops and their gradients as NumPy loops in float64. It imports nothing of `moe`."""

import numpy as np
from scipy.special import erf, expit


def ragged_dot(lhs, rhs, grad, sizes):
    lhs, rhs, grad = (np.asarray(x, np.float64) for x in (lhs, rhs, grad))
    out, lhs_grad, rhs_grad = np.zeros(grad.shape), np.zeros(lhs.shape), np.zeros(rhs.shape)
    for row, group in enumerate(np.repeat(range(len(sizes)), sizes)):
        out[row], lhs_grad[row] = lhs[row] @ rhs[group], rhs[group] @ grad[row]
        rhs_grad[group] += np.outer(lhs[row], grad[row])
    return out, lhs_grad, rhs_grad


LIMIT, ALPHA = 0.9, 1.3


def _gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def _clamped_swiglu(up, gate):
    gate = np.minimum(gate, LIMIT)
    return gate * expit(ALPHA * gate) * (np.clip(up, -LIMIT, LIMIT) + 1)


ACTIVATIONS = {
    "swiglu": lambda up, gate: up * gate * expit(gate),
    "clamped_swiglu": _clamped_swiglu,
    "geglu": lambda up, gate: up * _gelu(gate),
    "gelu": _gelu,
    "relu": lambda up: np.maximum(up, 0),
    "relu2": lambda up: np.maximum(up, 0) ** 2,
}


def _slope(f, arguments, index, step=1e-9):
    above, below = ([x + sign * step * (i == index) for i, x in enumerate(arguments)] for sign in (1, -1))
    return (f(*above) - f(*below)) / (2 * step)


def experts(activation, kernels, biases, x, gates, chosen, kept, grad):
    """`kernels` and `biases` end with the down projection's. Gives y, then the gradients of the next four arguments."""
    f = ACTIVATIONS[activation]
    kernels, biases = ([np.asarray(w, np.float64) for w in weights] for weights in (kernels, biases))
    x, gates, grad = (np.asarray(array, np.float64) for array in (x, gates, grad))
    y, x_grad, gates_grad = np.zeros(x.shape), np.zeros(x.shape), np.zeros(gates.shape)
    kernel_grads, bias_grads = ([np.zeros(w.shape) for w in weights] for weights in (kernels, biases))
    for e, slot in np.ndindex(len(kernels[0]), gates.shape[1]):
        own = kept[:, slot] & (chosen[:, slot] == e)
        projections = [x[own] @ kernel[e] + bias[e] for kernel, bias in zip(kernels[:-1], biases[:-1], strict=True)]
        out = f(*projections) @ kernels[-1][e] + biases[-1][e]
        y[own] += gates[own, slot, None] * out
        gates_grad[own, slot] = (out * grad[own]).sum(1)
        out_grad = gates[own, slot, None] * grad[own]
        kernel_grads[-1][e] += f(*projections).T @ out_grad
        bias_grads[-1][e] += out_grad.sum(0)
        for index in range(len(projections)):
            part = out_grad @ kernels[-1][e].T * _slope(f, projections, index)
            kernel_grads[index][e] += x[own].T @ part
            bias_grads[index][e] += part.sum(0)
            x_grad[own] += part @ kernels[index][e].T
    return y, kernel_grads, bias_grads, x_grad, gates_grad


def attention(query, key, value, grad, mask, segments, window):
    """The output and the gradients of the first three."""
    query, key, value, grad = (np.asarray(x, np.float64) for x in (query, key, value, grad))
    batch, seq, heads, dim = query.shape
    out, query_grad, key_grad, value_grad = (np.zeros(x.shape) for x in (query, query, key, value))
    distance = np.arange(seq)[:, None] - np.arange(seq)
    for b, head in np.ndindex(batch, heads):
        kv = head // (heads // key.shape[2])
        q, k, v, g = query[b, :, head], key[b, :, kv], value[b, :, kv], grad[b, :, head]
        earlier = (distance > 0) & (distance < window) & mask[b] & (segments[b, :, None] == segments[b])
        probs = np.exp(q @ k.T / np.sqrt(dim)) * (earlier | (distance == 0))
        probs /= probs.sum(1, keepdims=True)
        score_grad = probs * (g @ v.T - (g * (probs @ v)).sum(1, keepdims=True)) / np.sqrt(dim)
        out[b, :, head], query_grad[b, :, head] = probs @ v, score_grad @ k
        key_grad[b, :, kv] += score_grad.T @ q
        value_grad[b, :, kv] += probs.T @ g
    return out, query_grad, key_grad, value_grad
