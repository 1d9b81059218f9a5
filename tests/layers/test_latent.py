"""Latent experts beside the other features. `cases.py` checks their values and gradients."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from tests.helpers import make_mesh
from tests.layers.cases import CASES
from tests.layers.test_mesh import assert_same, on_one_device, run
from tests.training.small import train_small

TOKENS = np.random.default_rng(0).integers(0, 256, (8, 16))


def make_model(**settings):
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, **settings)
    return moe.Transformer(256, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))


@pytest.mark.exhaustive
def test_guests_change_no_result():
    with jax.set_mesh(make_mesh(data=2, expert=4)):
        got = run(CASES["latent"] | {"guest_experts": 1})
    assert_same(got, on_one_device("latent"))


@pytest.mark.slow
def test_a_run_stays_fused_and_generates_and_grows(tmp_path):
    run = train_small(tmp_path / "run", "model.moe.d_latent=4", "model.moe.latent_norm=true")
    assert (run.summary["kernels"]["experts"], run.summary["causal"]) == ("native", True)
    model = run.model()
    assert model.moe_layers[0].experts.up.kernel.shape == (4, 4, 8)

    (new,) = moe.generate(model, [TOKENS[0, :4]], max_new_tokens=4, temperature=0, capacity_factor=0.5, group_length=8)
    tight = nnx.clone(model)
    tight.set_capacity(0.5)
    assert new == tight([[*TOKENS[0, :4], *new]])[0][0, 3:7].argmax(-1).tolist()

    keys = f"init_from={run.path}", "model.moe.num_experts=8", "optimizer.learning_rate=1e-9", "train.steps=1"
    grown = train_small(tmp_path / "grown", *keys, "model.moe.router_options={bias_update_rate: 1e-9}")
    np.testing.assert_allclose(grown.model()(TOKENS)[0], model(TOKENS)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: make_model(latent_norm=True), "latent_norm needs d_latent"),
        (lambda _: make_model(d_latent=0), "d_latent"),
        (lambda _: moe.MoE(8, 8, 4, 1, d_latent=4, latent_norm=True, rngs=nnx.Rngs(0)), "would cancel the gate"),
        (lambda folder: moe.hf.save(make_model(d_latent=4), folder), r"No family has a place for MoE\.latent"),
        (
            lambda _: moe.upcycle(moe.Transformer(256, 8, 1, 2, rngs=nnx.Rngs(0)), 4, 2, d_latent=4, rngs=nnx.Rngs(0)),
            "upcycling takes no d_latent",
        ),
    ],
)
def test_what_is_refused(mistake, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        mistake(tmp_path / "out")
