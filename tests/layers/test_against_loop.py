"""The shared suite: every router, drop rule, expert kind and back end against the plain loop."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from tests.helpers import slow_if
from tests.layers.cases import CASES, EXPERTS, KEY, cotangent, make_inputs, make_layer, run_layer
from tests.reference import Reference

# Those that take the most different paths through the layer.
QUICK = {"default", "deepseek", "expert choice", "reroute, pools, null", "paced, pools, real tokens"}


@pytest.mark.parametrize("name", [slow_if(name not in QUICK, name) for name in CASES])
def test_routing_values_gradients_and_counts(name):
    layer, (x, mask, token_ids) = make_layer(**CASES[name]), make_inputs()
    y, stats, routing, grads = run_layer(layer, np.where(mask[..., None], x, np.nan), mask, token_ids)

    reference = Reference(**{key: value for key, value in CASES[name].items() if key != "implementation"})
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    bias = getattr(layer.router, "selection_bias", None)
    asked, got = reference.decide(params, x, mask, token_ids, KEY, 0 if bias is None else np.asarray(bias[...]))
    for token in np.ndindex(mask.shape):
        assert routing.experts[token][routing.kept[token]].tolist() == [e for e in got.get(token, []) if e is not None]

    def loss(params, x):
        y, balance, z = reference.apply(params, x, KEY, asked, got)
        return (y * cotangent(y.shape)).sum() + balance + 0.1 * z, (y, balance, z)

    want_grads, (want_y, balance, z) = jax.grad(loss, (0, 1), has_aux=True)(params, x)
    chex.assert_trees_all_close((y, grads), (want_y, want_grads), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(
        [stats.balance_loss, stats.z_loss, stats.aux_loss], [balance, z, 0.01 * balance + 0.001 * z], rtol=1e-5
    )
    assert not y[~mask].any()

    pairs = [(s, *pair) for (b, s) in asked for pair in zip(asked[b, s], got[b, s], strict=True)]
    null = [wanted - EXPERTS for _, wanted, _ in pairs if wanted >= EXPERTS]
    pairs = [pair for pair in pairs if pair[1] < EXPERTS]
    needy = [token for token in asked if min(asked[token], default=0) < EXPERTS]
    lost = [token for token in needy if all(e is None for e in got[token])]
    counts = {
        "requested": [wanted for _, wanted, _ in pairs],
        "kept": [served for _, _, served in pairs if served is not None],
        "dropped": [wanted for _, wanted, served in pairs if served is None],
        "requested_by_position": [s for s, _, _ in pairs],
        "dropped_by_position": [s for s, _, served in pairs if served is None],
        "tokens_by_position": [s for _, s in asked],
        "tokens_dropped_by_position": [s for _, s in lost],
    }
    counts |= {"null": null} if layer.null_experts else {}
    for field, items in counts.items():
        assert getattr(stats, field).tolist() == [items.count(i) for i in range(len(getattr(stats, field)))], field
    assert stats.tokens_dropped.sum() == len(lost)
    assert stats.drop_rate == pytest.approx(len(counts["dropped"]) / len(pairs))


def test_the_inputs_reach_the_hard_cases():
    _, stats = make_layer(**CASES["top-1"])(*make_inputs()[:2])
    assert stats.requested[EXPERTS - 1] == 0
    assert 0 < stats.token_drop_rate < 1
