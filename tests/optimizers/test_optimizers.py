import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe
from moe.config.loading import load_config
from moe.training.optimizer import build_transformation

RNG = np.random.default_rng(0)


def papers_updates(grads, b1=0.9, b2=0.99, b3=0.999):
    """The update of arXiv 2307.02047, for one matrix."""
    m = r = c = big_r = big_c = 0
    for g in grads:
        r = b2 * r + (1 - b2) * (g**2 + 1e-30).sum(1, keepdims=True)
        c = b2 * c + (1 - b2) * (g**2 + 1e-30).sum(0, keepdims=True)
        u = g / np.sqrt(r @ c / r.sum())
        u = u / max(1, np.sqrt(np.mean(u**2)))
        m = b1 * m + (1 - b1) * u
        big_r = b3 * big_r + (1 - b3) * ((u - m) ** 2 + 1e-16).sum(1, keepdims=True)
        big_c = b3 * big_c + (1 - b3) * ((u - m) ** 2 + 1e-16).sum(0, keepdims=True)
        yield m / np.sqrt(big_r @ big_c / big_r.sum())


def updates(optimizer, params, grads):
    def step(state, grad):
        return optimizer.update(grad, state, params)[::-1]

    return jax.jit(lambda grads: jax.lax.scan(step, optimizer.init(params), grads)[1])(grads)


def test_came_is_the_papers_update_for_each_expert():
    # The small gradients of the last steps are not clipped, and the first are.
    grads = RNG.standard_normal((6, 3, 5, 4)) * np.array([1, 3, 1, 0.01, 0.01, 0.01])[:, None, None, None]
    grads[:, 1] *= 100
    grads[2:, 2] = 0
    got = updates(moe.came(0.5, b2=0.99, b3=0.999, weight_decay=0.1), np.ones((3, 5, 4), np.float32), grads.astype("f"))
    for expert in range(3):
        want = -0.5 * (np.stack(list(papers_updates(grads[:, expert]))) + 0.1)
        np.testing.assert_allclose(got[:, expert], want, rtol=2e-4, atol=1e-5)


def test_came_gives_a_vector_its_clipped_momentum():
    got = updates(moe.came(1.0), np.zeros(2, np.float32), np.array([[3, -0.5], [3, -0.5]], np.float32))
    np.testing.assert_allclose(got, [[-0.1, 0.1], [-0.19, 0.19]], rtol=1e-5)


def test_came_works_in_an_nnx_optimizer():
    layer = moe.MoE(4, 6, 2, 1, use_bias=True, rngs=nnx.Rngs(0))
    optimizer, ones = nnx.Optimizer(layer, moe.came(1.0), wrt=nnx.Param), jax.tree.map(np.ones_like, nnx.state(layer))
    nnx.jit(nnx.Optimizer.update)(optimizer, layer, ones)
    np.testing.assert_allclose(layer.experts.up.bias[...], -0.1, rtol=1e-5)


def configured(name):
    keys = "learning_rate=1", "warmup_steps=0", "final_fraction=1", "weight_decay=0", "clip_norm=null", f"name={name}"
    return build_transformation(load_config(None, [f"optimizer.{key}" for key in keys]))


@pytest.mark.parametrize("name", ["adafactor", "came", "muon"])
def test_each_expert_is_updated_as_if_alone_and_one_without_tokens_stays_put(name):
    """There are more experts than rows or columns, which would make Optax factor across them."""
    grads = {"kernel": RNG.standard_normal((3, 8, 4, 6), "f"), "bias": RNG.standard_normal((3, 8, 6), "f")}
    for grad in grads.values():
        grad[:, 0], grad[:, 2] = 0, 1000 * grad[:, 2]
    params = jax.tree.map(lambda x: x[0], grads)
    together = updates(configured(name), {"experts": params}, {"experts": grads})["experts"]
    alone = updates(configured(name), jax.tree.map(lambda x: x[1], params), jax.tree.map(lambda x: x[:, 1], grads))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[:, 1], together), alone, rtol=1e-4, atol=1e-5)
    assert all(x[:, 1].all() and not x[:, 0].any() for x in together.values())


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("adafactor", optax.adafactor(1.0, min_dim_size_to_factor=2, multiply_by_parameter_scale=False)),
        ("muon", optax.contrib.muon(1.0, consistent_rms=0.2)),
    ],
)
def test_a_matrix_gets_the_update_of_optax(name, theirs):
    grads = {"kernel": RNG.standard_normal((3, 4, 6), "f")}
    got, want = (updates(f, {"kernel": grads["kernel"][0]}, grads) for f in (configured(name), theirs))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)
