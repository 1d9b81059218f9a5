import functools

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe
from tests import my_parts
from tests.helpers import make_mesh
from tests.layers.cases import D_MODEL, make_layer


@pytest.mark.parametrize(
    ("settings", "causal"),
    [
        ({"drop": "position"}, True),
        ({"drop": "position", "sequences_per_group": "batch", "options": {"noise": 1.0}, "dtype": "bfloat16"}, True),
        ({"drop": "reroute", "sequences_per_group": 2}, True),
        ({"router": "hash"}, True),
        ({"drop": "paced", "sequences_per_group": 2, "capacity_pool": 2, "null_experts": 2}, True),
        ({"options": {"quantile_balancing": True}, "balance_scope": "step"}, True),
        ({"router": "threshold", "drop": "paced"}, True),
        ({"router": "threshold", "drop": "priority"}, False),
        ({"drop": "first_choice"}, False),
        ({"drop": "priority", "dtype": "bfloat16"}, False),
        ({"drop": "random"}, False),
        ({"router": "sinkhorn", "capacity_factor": None}, False),
        ({"router": "expert_choice"}, False),
        ({"drop": my_parts.latest_first}, False),
    ],
)
def test_layers(settings, causal):
    layer = make_layer(**{"capacity_factor": 0.75} | settings)
    before = jax.tree.map(lambda x: x, nnx.state(layer))
    report = moe.check_causality(layer)
    assert bool(report) is causal
    assert str(report).startswith("Causal" if causal else "Not causal")
    assert report.drop_rate > 0 if causal else report.position < report.changed_from
    chex.assert_trees_all_equal(nnx.state(layer), before)


def test_a_leaking_rule_that_never_binds_is_reported_as_untested():
    report = moe.check_causality(make_layer(drop="priority", capacity_factor=None))
    assert str(report) == "Causal: no earlier output moved. Nothing was dropped."


@pytest.mark.slow
@pytest.mark.parametrize(("drop", "causal"), [("position", True), ("priority", False)])
def test_models_on_a_mesh(drop, causal):
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, capacity_factor=0.5, drop=drop)
    with jax.set_mesh(make_mesh(True, expert=2)):
        assert moe.check_causality(moe.Transformer(50, 16, 1, 2, moe=layer, rngs=nnx.Rngs(0))).causal is causal


def test_one_position_is_too_few():
    with pytest.raises(moe.UsageError, match="at least 2 positions"):
        moe.check_causality(make_layer(), jnp.ones((2, 1, D_MODEL)))
