import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from tests import my_parts
from tests.helpers import make_mesh
from tests.layers.cases import D_MODEL, make_inputs, make_layer, run_layer
from tests.layers.test_mesh import assert_same


@pytest.mark.slow
def test_a_users_router_rule_and_experts_on_any_mesh():
    parts = {
        "router": functools.partial(my_parts.CosineRouter, temperature=0.5),
        "drop": my_parts.latest_first,
        "experts": my_parts.LinearExperts,
    }
    (x, mask, ids), layer = make_inputs(), make_layer(**parts)
    y, _, routing, grads = want = run_layer(layer, x, mask, ids)
    chex.assert_tree_all_finite(grads)
    kernels = np.asarray(layer.experts.kernel[...])[routing.experts]
    np.testing.assert_allclose(
        y, np.einsum("bsd,bskde,bsk->bse", x, kernels, routing.weights * routing.kept), atol=1e-5
    )
    assert routing.kept[3, -1].all()
    assert not routing.kept[3, 0].all()
    for explicit in (False, True):
        with jax.set_mesh(make_mesh(explicit, expert=4)):
            layer = make_layer(**parts)
            assert layer.experts.kernel[...].addressable_shards[0].data.shape == (2, D_MODEL, D_MODEL)
            assert_same(run_layer(layer, x, mask, ids), want)


def test_capacity_and_padding_hold_against_a_rule_that_keeps_everything():
    x, mask, _ = make_inputs()
    got, want = (make_layer(drop=rule).route(x, mask).kept for rule in (my_parts.above_threshold, "position"))
    np.testing.assert_array_equal(got, want)
    assert want.sum() < 2 * mask.sum()


def test_a_users_rule_also_runs_when_dropless():
    rule = functools.partial(my_parts.above_threshold, threshold=0.5)
    assert make_layer(drop=rule, capacity_factor=None)(make_inputs()[0])[1].drop_rate == 0.5


def test_an_expert_that_does_not_exist_is_a_drop():
    layer = make_layer(drop=lambda routing, _: routing.replace(experts=routing.experts + 100))
    y, stats = layer(make_inputs()[0])
    assert (y.any(), stats.drop_rate) == (False, 1)


def test_a_rule_gets_a_key_by_asking():
    def coin(routing, context):
        return routing.replace(kept=jax.random.bernoulli(context.key, 0.5, routing.kept.shape))

    x = make_inputs()[0]
    with pytest.raises(moe.UsageError, match="uses_key = True"):
        make_layer(drop=coin)(x)
    coin.uses_key = True
    layer = make_layer(drop=coin)
    assert not np.array_equal(layer.route(x).kept, layer.route(x).kept)


class WithDropout(my_parts.CosineRouter):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, context):
        return super().__call__(self.dropout(x), context)


class Narrowing(nnx.Module):
    def __call__(self, rows, group_sizes):
        return rows[:, :2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drop": lambda routing, _: routing.kept}, "drop rule must return a moe.Routing"),
        ({"drop": lambda routing, _: routing.replace(kept=routing.kept[0])}, r"Routing.kept the shape \[6, 2\]"),
        ({"router": lambda x, _: moe.Routing(x[..., :2], x[..., :2], x[..., :2] > 0)}, "experts as integers"),
        ({"router": my_parts.CosineRouter, "drop": "reroute"}, "needs a router that sets Routing.preference"),
        ({"router": WithDropout}, "router changed its own state"),
        ({"experts": Narrowing()}, "expert module turned rows"),
        ({"experts": nnx.Linear(3, 3, rngs=nnx.Rngs(0))}, r"experts.bias has shape \[3\].*first axis"),
    ],
)
def test_mistakes_in_a_users_part_are_named(settings, message):
    with pytest.raises(moe.UsageError, match=message):
        make_layer(**settings)(jnp.ones((2, 6, D_MODEL)))
