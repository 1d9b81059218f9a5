"""The layer in someone else's model: other shapes, other types of weights, Linen, and settings changed later."""

import contextlib
import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import moe
from tests.helpers import make_mesh
from tests.layers.cases import D_HIDDEN, D_MODEL, KEY, make_inputs, make_layer
from tests.my_parts import CosineRouter, LinearExperts

X, MASK, IDS = make_inputs()


def everything(layer, shape):
    x, mask, ids = X.reshape(*shape, D_MODEL), MASK.reshape(shape), IDS.reshape(shape)
    y, stats = layer(x, mask, token_ids=ids, key=KEY)
    routing = layer.route(x, mask, token_ids=ids, key=KEY)
    assert (y.shape, routing.kept.shape[:-1]) == (x.shape, shape)
    return jax.device_get((stats, jax.tree.map(jnp.ravel, (y, routing))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        ({"balance_scope": "sequence", "options": {"noise": 0.3}, "shared_experts": 1}, None),
        ({"drop": "first_choice"}, {"data": 2, "expert": 4}),
        ({"router": "expert_choice"}, {"explicit": True, "expert": 2}),
    ],
)
def test_a_list_of_tokens_is_one_sequence_on_any_mesh(settings, mesh):
    want = everything(make_layer(capacity_factor=0.5, **settings), (1, 24))
    with jax.set_mesh(make_mesh(**mesh)) if mesh else contextlib.nullcontext():
        got = everything(make_layer(capacity_factor=0.5, **settings), (24,))
    chex.assert_trees_all_close(got, want, atol=1e-5)
    assert want[0].kept.sum() < 2 * MASK.sum()


def test_an_image_is_a_sequence_row_by_row():
    layer = make_layer(capacity_factor=0.5)
    chex.assert_trees_all_equal(everything(layer, (4, 2, 3)), everything(layer, (4, 6)))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_bias": True, "shared_experts": 1, "router": functools.partial(moe.TopKRouter, bias_update_rate=0.1)},
        {"router": CosineRouter, "experts": LinearExperts},
    ],
)
def test_parameters_and_their_gradients_have_param_dtype(settings):
    wide, narrow = (
        moe.MoE(D_MODEL, D_HIDDEN, 8, 2, param_dtype=dtype, **settings, rngs=nnx.Rngs(0))
        for dtype in ("float32", jnp.bfloat16)
    )
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(wide, nnx.Param))
    chex.assert_trees_all_equal(nnx.state(narrow, nnx.Param), rounded, strict=True)
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(nnx.state(narrow, nnx.Not(nnx.Param))))
    if "experts" not in settings:
        grads = nnx.grad(lambda layer: layer(X)[0].sum())(narrow)
        assert {x.dtype.name for x in jax.tree.leaves(grads)} == {"bfloat16"}


def test_kernel_init_sees_one_matrix_at_a_time():
    layer = moe.MoE(4, 16, 8, 2, shared_experts=1, kernel_init=nnx.initializers.orthogonal(3.0), rngs=nnx.Rngs(0))
    matrices = [*layer.experts.up.kernel[...], layer.router.kernel[...], layer.shared.gate.kernel[...]]
    for matrix in matrices:
        np.testing.assert_allclose(matrix @ matrix.T, 9 * np.eye(4), atol=1e-4)
    assert not np.allclose(matrices[0], matrices[1])


def test_linen_sets_the_mode_and_moves_the_selection_bias():
    router = functools.partial(moe.TopKRouter, bias_update_rate=0.5)
    wrap = functools.partial(nnx.bridge.to_linen, moe.MoE, D_MODEL, D_HIDDEN, 8, 2, 0.5, router=router)

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            layer = wrap(deterministic=not train)
            _, stats = layer(x)
            if train and not self.is_initializing():
                layer(stats, nnx_method="update_balance")
            return stats

    variables = Block().init(jax.random.key(0), X, train=True)
    assert Block().apply(variables, X, train=False).drop_rate == 0
    stats, changed = Block().apply(variables, X, train=True, mutable="SelectionBias")
    assert stats.drop_rate > 0.3
    (bias,) = jax.tree.leaves(changed)
    np.testing.assert_array_equal(bias, 0.5 * np.sign(stats.requested.mean() - stats.requested))


@contextlib.contextmanager
def no_warning_of_the_mode():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*evaluation mode")
        yield


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_set_capacity_applies_in_either_mode(mode):
    layer = make_layer(capacity_factor=None)
    getattr(layer, mode)()
    with no_warning_of_the_mode():
        layer.set_capacity(0.5)
    chex.assert_trees_all_close(layer(X), make_layer(capacity_factor=0.5)(X))
    layer.set_capacity(None)
    assert layer(X)[1].drop_rate == 0


def test_a_capacity_that_is_not_in_force_warns():
    layer = make_layer(deterministic=True)
    with no_warning_of_the_mode():
        nnx.jit(lambda layer: layer.capacity_factor)(nnx.clone(layer))
        make_layer().capacity_factor = 0.5
        make_layer(router="expert_choice", deterministic=True).capacity_factor = 0.5
    with pytest.warns(match=r"evaluation mode.*set_capacity\(0.5\)") as caught:
        layer.capacity_factor = 0.5
    assert caught[0].filename == __file__


def test_a_rule_may_be_set_by_name():
    layer = make_layer(capacity_factor=0.5)
    layer.drop = "priority"
    chex.assert_trees_all_equal(layer(X), make_layer(capacity_factor=0.5, drop="priority")(X))


@pytest.mark.parametrize(
    ("router", "name", "value", "message"),
    [
        ("top_k", "drop", "priorty", "Did you mean 'priority'"),
        ("top_k", "drop", "random", "has no stream"),
        ("top_k", "capacity_factor", 0, "above 0"),
        ("top_k", "eval_capacity_factor", "1.0", "eval_capacity_factor must be"),
        ("expert_choice", "drop", "priority", "never overflows"),
        ("expert_choice", "capacity_factor", None, "fills a capacity"),
    ],
)
def test_a_bad_change_is_refused_at_once_and_changes_nothing(router, name, value, message):
    layer = make_layer(router=router)
    before = getattr(layer, name)
    with pytest.raises(moe.UsageError, match=message):
        setattr(layer, name, value)
    assert getattr(layer, name) is before
