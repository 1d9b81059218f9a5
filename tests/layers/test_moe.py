import dataclasses
import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from tests.layers.cases import D_MODEL, KEY, make_inputs, make_layer


def layer_with_logits_as_input(experts, top_k, capacity_factor, **settings):
    layer = moe.MoE(experts, 4, experts, top_k, capacity_factor, **settings, rngs=nnx.Rngs(0))
    layer.router.kernel[...] = jnp.eye(experts)
    return layer


def test_padding_takes_no_slot():
    layer, x = layer_with_logits_as_input(2, 1, 1.0), jnp.tile(jnp.array([5.0, 0.0]), (1, 4, 1))
    assert layer.route(x).kept.ravel().tolist() == [True, True, False, False]
    assert layer.route(x, [[False, False, True, True]]).kept.ravel().tolist() == [False, False, True, True]


def test_top_1_gives_the_router_a_gradient():
    grads = nnx.grad(lambda layer: (layer(make_inputs()[0])[0] ** 2).sum())(make_layer(top_k=1))
    assert jnp.abs(grads.router.kernel[...]).max() > 1e-2


def test_worked_stats():
    # Three tokens want expert 0, which has one slot, and one wants expert 1.
    layer = layer_with_logits_as_input(4, 1, 1.0)
    probs = np.array([[0.7, 0.1, 0.1, 0.1]] * 3 + [[0.1, 0.7, 0.1, 0.1]], np.float32)
    _, stats = layer(np.log(2 * probs)[None])
    assert stats.balance_loss == pytest.approx(4 * (0.75 * 0.55 + 0.25 * 0.25))
    assert stats.z_loss == pytest.approx(np.log(2) ** 2, rel=1e-5)
    assert stats.entropy == pytest.approx(0.940448, rel=1e-5)
    assert (stats.drop_rate, stats.token_drop_rate, stats.max_violation, stats.dead_experts) == (0.5, 0.5, 2, 2)
    assert stats.tokens_dropped.tolist() == [2, 0, 0, 0]
    assert layer(10 * jnp.eye(4)[None])[1].balance_loss == pytest.approx(1)


def test_nothing_but_padding():
    x = make_inputs()[0]

    def loss(layer):
        y, stats = layer(x, np.zeros(x.shape[:2], bool))
        return y.sum() + stats.aux_loss, (y, stats)

    results = nnx.grad(loss, has_aux=True)(make_layer())
    assert not any(leaf.any() for leaf in jax.tree.leaves(results))


def test_evaluation_is_dropless_unless_it_has_a_factor():
    x = make_inputs()[0]
    dropless, capped = make_layer(capacity_factor=0.5), make_layer(capacity_factor=None, eval_capacity_factor=0.5)
    in_training = dropless(x)[1].drop_rate
    assert (in_training > 0, capped(x)[1].drop_rate) == (True, 0)
    assert nnx.view(dropless, deterministic=True)(x)[1].drop_rate == 0
    dropless.eval()
    capped.eval()
    assert (dropless(x)[1].drop_rate, capped(x)[1].drop_rate) == (0, in_training)


@pytest.mark.parametrize("implementation", [None, "tiled"])
def test_bfloat16_compute_keeps_float32_routing_and_weights(implementation):
    x = make_inputs()[0]
    half, full = make_layer(dtype=jnp.bfloat16, implementation=implementation), make_layer()
    chex.assert_trees_all_equal(half.route(x), full.route(x))
    assert half(x)[0].dtype == jnp.bfloat16
    got, want = (nnx.grad(lambda m: (m(x)[0].astype("float32") ** 2).sum())(layer) for layer in (half, full))
    chex.assert_trees_all_equal_dtypes(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jnp.abs(a - b).max() < 0.04 * jnp.abs(b).max()


@pytest.mark.parametrize("implementation", [None, "tiled"])
def test_the_fused_operation_equals_the_separate_steps_over_many_tiles(implementation):
    x = np.random.default_rng(0).normal(size=(2, 900, D_MODEL)).astype(np.float32)
    fused, separate = (
        nnx.value_and_grad(lambda m, x: (m(x)[0] ** 2).mean(), argnums=(0, 1))(make_layer(implementation=name), x)
        for name in (implementation, "xla")
    )
    chex.assert_trees_all_close(fused, separate, rtol=1e-4, atol=1e-6)


def test_vmap_over_inputs_with_shared_weights():
    layer, inputs = make_layer(), np.stack([make_inputs()[0], -make_inputs()[0]])
    gradient = jax.grad(lambda layer, x: (layer(x)[0] ** 2).sum())
    want = jax.tree.map(lambda *leaves: np.stack(leaves), *(gradient(layer, x) for x in inputs))
    chex.assert_trees_all_close(jax.vmap(gradient, (None, 0))(layer, inputs), want, rtol=1e-4, atol=1e-4)


def test_a_second_call_compiles_nothing(count_compiles):
    layer, (x, mask, _) = make_layer(options={"noise": 1.0}), make_inputs(seq=7)
    count_compiles.clear()
    first = layer(x, mask)[0], layer.route(x, mask)
    assert count_compiles
    count_compiles.clear()
    second = layer(x, mask)[0], layer.route(x, mask)
    assert not count_compiles
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize(
    "settings", [{"options": {"noise": 1.0}}, {"options": {"jitter": 0.5}}, {"router": "sinkhorn"}]
)
def test_evaluation_routes_plainly(settings):
    layer, x = make_layer(**settings, capacity_factor=None), make_inputs()[0]
    plain = make_layer(capacity_factor=None).route(x)
    assert not np.array_equal(layer.route(x, key=KEY).experts, plain.experts)
    layer.eval()
    np.testing.assert_array_equal(jax.jit(lambda x: layer.route(x))(x).experts, plain.experts)


def test_only_kept_rows_reach_the_experts():
    seen = []

    class Recorder(nnx.Module):
        def __call__(self, rows, group_sizes):
            jax.debug.callback(lambda sizes: seen.append((len(rows), sizes.tolist())), group_sizes)
            return rows

    _, stats = make_layer(capacity_factor=0.5, experts=Recorder())(make_inputs()[0])
    jax.effects_barrier()
    assert seen == [(4 * 8 * 1, stats.kept.tolist())]
    assert stats.kept.sum() < stats.requested.sum()


def test_experts_leave_dead_rows_zero_despite_biases():
    out = make_layer(use_bias=True).experts(jnp.ones((5, D_MODEL)), jnp.array([1, 0, 2, 0, 0, 0, 0, 0]))
    assert out.any(axis=1).tolist() == [True, True, True, False, False]


def test_stacked_routers_each_balance_by_their_own_counts():
    keys = jax.random.split(jax.random.key(0))
    routers = nnx.vmap(lambda key: moe.TopKRouter(4, 4, 1, bias_update_rate=0.01, rngs=nnx.Rngs(key)))(keys)
    routers.update_balance(
        dataclasses.replace(moe.stack_stats([]), requested=jnp.array([[17, 18, 17, 12], [1, 2, 3, 2]]))
    )
    np.testing.assert_allclose(routers.selection_bias[...], 0.01 * np.array([[-1, -1, -1, 1], [1, 0, -1, 0]]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bias_balancing_compares_counts_exactly(dtype):
    router = functools.partial(moe.TopKRouter, bias_update_rate=0.001)
    layer = layer_with_logits_as_input(2, 1, 0.5, router=router, dtype=dtype)
    x = jnp.eye(2, dtype=dtype)[jnp.arange(513) % 2][None]
    stats = layer(x)[1]
    assert stats.requested.tolist() == [257, 256]
    assert not layer.router.selection_bias[...].any()
    layer.update_balance(stats)
    np.testing.assert_array_equal(layer.router.selection_bias[...], np.float32([-0.001, 0.001]))
    layer.update_balance(layer(x[:, :512])[1])
    np.testing.assert_array_equal(layer.router.selection_bias[...], np.float32([-0.001, 0.001]))
    assert "selection_bias" not in nnx.state(layer, nnx.Param)["router"]


def test_changing_one_part_leaves_the_other_initial_weights():
    plain, other = make_layer(), make_layer(router="hash", drop="random", shared_experts=1)
    chex.assert_trees_all_equal(nnx.state(plain.experts), nnx.state(other.experts))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 9}, "top_k=9 exceeds num_experts=8"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"capacity_factor": 0}, "capacity_factor must be .* above 0"),
        ({"eval_capacity_factor": -1}, "eval_capacity_factor"),
        ({"drop": "postion"}, "Did you mean 'position'"),
        ({"dtype": "int8"}, "dtype must be a floating-point"),
        ({"sequences_per_group": "all"}, "sequences_per_group"),
        ({"param_dtype": "int8"}, "param_dtype must be a floating-point"),
        ({"kernel_init": 0.02}, "kernel_init must be a function"),
        ({"experts": "tensor_train", "kernel_init": nnx.initializers.zeros}, "kernel_init.*not experts="),
        ({"activation": "tanh"}, "activation='tanh' is unknown"),
        ({"router": "expert_choice", "capacity_factor": None}, "expert_choice.*contradicts capacity_factor=None"),
        ({"router": "expert_choice", "drop": "priority"}, "expert_choice.*drop="),
        ({"options": {"score": "softmax_after_top_k", "normalize": False}}, "contradicts normalize=False"),
        ({"options": {"top_groups": 2}}, "expert_groups and top_groups go together"),
        ({"options": {"expert_groups": 3, "top_groups": 1}}, "expert_groups=3 does not divide"),
        ({"options": {"expert_groups": 8, "top_groups": 1}}, "top_groups=1 leaves 1 experts.*top_k=2"),
        ({"router": moe.HashRouter(D_MODEL, 4, 2)}, "router has num_experts=4, but the layer has num_experts=8"),
        ({"experts": moe.Experts, "activation": "gelu"}, "activation.*not experts="),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, message):
    with pytest.raises(moe.UsageError, match=message):
        make_layer(**settings)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, [jnp.ones(D_MODEL)], r"x must be \[batch, seq, d_model=6\].*got \[6\]"),
        ({}, [jnp.ones((2, 3, 5))], r"d_model=6\].*got \[2, 3, 5\]"),
        ({}, [jnp.ones((2, 3, D_MODEL), int)], "floating-point"),
        ({}, [jnp.ones((2, 3, D_MODEL)), jnp.ones(3, bool)], r"mask must have an entry per token, \[2, 3\]"),
        ({"sequences_per_group": 4}, [jnp.ones((2, 3, D_MODEL))], "batch of 2 .* sequences_per_group=4"),
        ({"router": "hash"}, [jnp.ones((2, 3, D_MODEL))], "token_ids="),
    ],
)
def test_bad_inputs_are_named(settings, arguments, message):
    with pytest.raises(moe.UsageError, match=message):
        make_layer(**settings)(*arguments)


def test_importing_touches_no_device_and_loads_no_trainer():
    program = """
import sys, moe
from jax._src import xla_bridge
heavy = {"orbax.checkpoint", "matplotlib", "pydantic", "tensorboardX", "transformers", "moe.training.loop"}
print(xla_bridge.backends_are_initialized(), sorted(heavy & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False []\n"
