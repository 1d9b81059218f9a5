"""What holds for any input and any rule."""

import functools

import jax
import numpy as np
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.routing.drop import DROP_RULES


@functools.cache
def routed(rule):
    layer = moe.MoE(4, 4, 5, 2, 0.7, rule, rngs=nnx.Rngs(0))
    call = jax.jit(lambda layer, x, mask, key: (layer.route(x, mask, key=key), layer(x, mask, key=key)[1]))
    return functools.partial(call, layer)


@given(st.sampled_from(sorted(DROP_RULES)), st.integers(0, 2**16), st.sampled_from([0, 1, 50]))
def test_no_expert_exceeds_capacity_and_every_assignment_is_counted(rule, seed, skew):
    rng = np.random.default_rng(seed)
    x, mask = np.float32(rng.normal(size=(3, 11, 4)) + skew * rng.normal(size=4)), rng.random((3, 11)) < 0.8
    routing, stats = jax.device_get(routed(rule)(x, mask, jax.random.key(seed)))
    load = np.array([np.bincount(e[kept], minlength=5) for e, kept in zip(routing.experts, routing.kept, strict=True)])
    assert load.max() <= 4  # ceil(0.7 * 11 * 2 / 5)
    assert (load.sum(0).tolist(), routing.kept[~mask].any()) == (stats.kept.tolist(), False)
    assert stats.kept.sum() + stats.dropped.sum() == stats.requested.sum() == 2 * mask.sum()
    assert rule == "reroute" or (stats.kept + stats.dropped == stats.requested).all()
