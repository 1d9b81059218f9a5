"""Causal attention in C++: the default on CPU."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe.ops.attention.operands import Gradients, Inputs, Results
from moe.ops.native import call


def _joined(x: Float[Array, "batch seq heads dim"]) -> Float[Array, "batch seq heads*dim"]:
    return x.reshape(*x.shape[:2], -1)


def _operands(inputs: Inputs) -> list[Array]:
    query, key, value, seen = inputs
    batch, seq = query.shape[:2]
    real = jnp.broadcast_to(True if seen.real is None else seen.real, (batch, seq))
    reach = jnp.broadcast_to(seq if seen.reach is None else seen.reach, (batch, seq))
    return [*map(_joined, (query, key, value)), real.astype(bool), reach.astype(jnp.int32)]


def _head_counts(inputs: Inputs) -> list[int]:
    return [inputs.query.shape[2], inputs.key.shape[2]]


def forward(inputs: Inputs) -> Results:
    query = inputs.query
    shapes = [_joined(query).shape, query.shape[:3]]
    out, log_total = call("attention_forward", _operands(inputs), shapes, _head_counts(inputs))
    return Results(out.reshape(query.shape).astype(query.dtype), log_total[..., None])


def backward(inputs: Inputs, results: Results, result_grads: Results) -> Gradients:
    operands = [*_operands(inputs), *map(_joined, (*results, *result_grads))]
    grads = call("attention_backward", operands, [_joined(x).shape for x in inputs[:3]], _head_counts(inputs))
    query, key, value = (grad.reshape(x.shape).astype(x.dtype) for grad, x in zip(grads, inputs[:3], strict=True))
    return query, key, value
