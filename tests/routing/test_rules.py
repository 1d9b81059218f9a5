"""The rules that avoid a step per token, against the plain loop that takes one, on groups of many stretches."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import moe
from tests.helpers import make_mesh
from tests.layers.cases import D_MODEL, KEY, make_layer
from tests.reference import Reference

SETTINGS = {
    "paced": {"drop": "paced", "top_k": 2, "capacity_factor": 0.75},
    "paced, all options": {
        "drop": "paced",
        "top_k": 3,
        "capacity_factor": 1.0,
        "capacity_pool": 2,
        "null_experts": 2,
        "count_padding": False,
        "sequences_per_group": 2,
        "options": {"score": "sigmoid", "scale": 2.5},
    },
    "reroute": {"drop": "reroute", "top_k": 3, "capacity_factor": 0.9, "capacity_pool": 2, "count_padding": False},
}


@functools.cache
def layer_of(name):
    return make_layer(**SETTINGS[name])


@settings(max_examples=12)
@given(st.sampled_from(sorted(SETTINGS)), st.integers(0, 2**16))
def test_long_groups_against_the_loop(name, seed):
    rng, layer = np.random.default_rng(seed), layer_of(name)
    x = np.float32(rng.normal(size=(2, 75, D_MODEL)) + rng.normal(size=D_MODEL) / 2)
    mask = rng.random((2, 75)) < rng.choice([0.3, 0.9, 1])
    routing = jax.device_get(layer.route(x, mask))
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    _, got = Reference(8, **SETTINGS[name]).decide(params, x, mask, None, KEY)
    for token in np.ndindex(mask.shape):
        assert routing.experts[token][routing.kept[token]].tolist() == [e for e in got.get(token, []) if e is not None]


def routed(drop, factor, top_k=2, **options):
    router = functools.partial(moe.TopKRouter, **options)
    layer = moe.MoE(64, 4, 16, top_k, factor, drop, router=router, rngs=nnx.Rngs(0))
    return jax.device_get(layer.route(np.float32(np.random.default_rng(0).normal(size=(4, 512, 64)))))


@pytest.mark.parametrize(
    ("top_k", "options"),
    [(1, {}), (2, {}), (4, {"normalize": False}), (6, {"score": "sigmoid", "scale": 2.5})],
    ids=str,
)
def test_pacing_keeps_higher_gates_than_position_and_spares_the_end(top_k, options):
    pacing, position = (routed(rule, 0.6, top_k, **options) for rule in ("paced", "position"))
    assert pacing.weights[pacing.kept].mean() > 1.05 * position.weights[position.kept].mean()
    assert pacing.kept.sum() > 0.9 * position.kept.sum()
    assert position.kept[:, -128:].mean() < 0.15
    assert pacing.kept[:, -128:].mean() > 0.45


def test_pacing_drops_nothing_where_capacity_is_ample():
    assert routed("paced", 2.0).kept.all()
    # Every token asks for the same two experts, which have a slot for each.
    layer = moe.MoE(4, 4, 8, 2, 4.0, "paced", rngs=nnx.Rngs(0))
    x = np.float32(np.linspace(1, 2, 300)[None, :, None] * np.arange(1, 5))
    assert layer.route(x).kept.all()
    # One pool of all experts cannot overflow at factor 1.
    layer.capacity_pool = 8
    layer.set_capacity(1.0)
    assert layer.route(np.float32(np.random.default_rng(0).normal(size=x.shape))).kept.all()


def test_with_equal_gates_pacing_is_position():
    ids, x = np.random.default_rng(0).integers(0, 50, (2, 100)), np.ones((2, 100, 4), np.float32)
    layers = (moe.MoE(4, 4, 8, 2, 0.75, rule, router="hash", rngs=nnx.Rngs(0)) for rule in ("paced", "position"))
    np.testing.assert_array_equal(*(layer.route(x, token_ids=ids).kept for layer in layers))


@pytest.mark.parametrize(("rule", "lengths"), [("paced", [32]), ("reroute", [])])
def test_no_loop_takes_a_step_per_token(rule, lengths):
    def scans(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan" and equation.params["length"] > 16:  # Shorter ones are searches.
                yield equation.params["length"]
            for inner in equation.params.values():
                yield from scans(getattr(inner, "jaxpr", inner)) if hasattr(inner, "eqns") else ()

    layer = moe.MoE(4, 4, 8, 2, 1.0, rule, rngs=nnx.Rngs(0))
    assert list(scans(jax.make_jaxpr(layer.route)(np.ones((1, 4096, 4), np.float32)))) == lengths


@functools.cache
def on_devices(group, count_padding, devices):
    options = {"sequences_per_group": group, "count_padding": count_padding, "capacity_pool": 2, "null_experts": 1}
    with jax.set_mesh(mesh := make_mesh(data=devices)):
        return mesh, make_layer(
            drop=functools.partial(moe.drop_rule("paced"), reserve=0.1), top_k=3, capacity_factor=0.7, **options
        )


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 2**16))
@pytest.mark.parametrize(("group", "count_padding"), [("batch", True), (3, False)])
def test_a_group_that_spans_devices_keeps_what_it_does_on_one(group, count_padding, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(12, 37, D_MODEL)) + rng.normal(size=D_MODEL)).astype(np.float32)
    mask = rng.random((12, 37)) < rng.choice([0.2, 0.9, 1])

    def kept(devices):
        mesh, layer = on_devices(group, count_padding, devices)
        with jax.set_mesh(mesh):
            return jax.device_get(layer.route(x, mask).kept)

    np.testing.assert_array_equal(kept(6), kept(1))


def test_a_smaller_reserve_drops_less_of_an_even_load():
    def drop_rate(reserve):
        layer = moe.MoE(4, 4, 8, 2, 1.0, functools.partial(moe.drop_rule("paced"), reserve=reserve), rngs=nnx.Rngs(0))
        layer.router.kernel.set_value(np.hstack([np.eye(4), -np.eye(4)], dtype=np.float32))
        return 1 - layer.route(np.float32(np.random.default_rng(0).normal(size=(1, 32768, 4)))).kept.mean()

    assert drop_rate(0.0) < 0.02 < 0.08 < drop_rate(0.35)
    with pytest.raises(moe.UsageError, match="reserve"):
        drop_rate(-1)
