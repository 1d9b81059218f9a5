"""Mixers, experts that share arrays, a router's loss, and the names of a mesh's axes."""

import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from experiments.ideas.short_convolution import ShortConvolution
from moe.evaluation.leaks import leak_of_model
from moe.model.attention import Attention
from tests.extending import mine
from tests.training.small import train_small

TOKENS = np.random.default_rng(0).integers(0, 32, (4, 8))
X = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("f")


def mesh_of(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices()[: np.prod(list(sizes.values()))])


def hybrid(**settings):
    return moe.Transformer(32, 8, 2, 2, mixer=[ShortConvolution, None], **settings, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_a_mixer_gives_on_a_mesh_what_it_gives_on_one_device():
    def loss_and_gradient(model):
        return jax.device_get(jax.jit(jax.value_and_grad(lambda m: m.token_losses(TOKENS, TOKENS)[0].mean()))(model))

    want = loss_and_gradient(hybrid())
    with jax.set_mesh(mesh_of(fsdp=2, tensor=2)):
        got = loss_and_gradient(hybrid(sequence_parallel=True, remat=True))
    chex.assert_trees_all_close(jax.tree.leaves(got), jax.tree.leaves(want), atol=1e-5)


def test_a_mixer_generates_alike_with_its_cache_and_without(monkeypatch):
    model, prompts = hybrid(moe=mine.LAYER), [[1, 2, 3, 4], [5]]
    with_cache = moe.generate(model, prompts, max_new_tokens=10, repetition_penalty=2.0)
    monkeypatch.delattr(ShortConvolution, "extend")
    assert moe.generate(model, prompts, max_new_tokens=10, repetition_penalty=2.0) == with_cache


def test_the_calls_of_subclasses_are_heard_also_where_the_tensor_axis_splits():
    class Bent(Attention):
        def __call__(self, *inputs):
            return jnp.tanh(super().__call__(*inputs))

    class Lifted(moe.MLP):
        def __call__(self, x):
            return super().__call__(x) + 1

    def logits(**kinds):
        model = moe.Transformer(32, 8, 1, 2, rngs=nnx.Rngs(0))
        for name, kind in kinds.items():
            object.__setattr__(getattr(model.blocks[0], name), "__class__", kind)
        return np.asarray(model(TOKENS)[0])

    plain, both = logits(), logits(attention=Bent, feed_forward=Lifted)
    assert not any(
        np.allclose(plain, other, atol=1e-3) for other in (logits(attention=Bent), logits(feed_forward=Lifted))
    )
    with jax.set_mesh(mesh_of(tensor=2)):
        np.testing.assert_allclose(logits(attention=Bent, feed_forward=Lifted), both, atol=1e-5)


def test_a_replaced_network_is_tried_for_leaks_too():
    class Pooled(moe.MLP):
        def __call__(self, x):
            return super().__call__(x.mean(1, keepdims=True) + x)

    model = moe.Transformer(32, 8, 1, 2, rngs=nnx.Rngs(0))
    assert leak_of_model(model, 8) is None
    model.blocks[0].feed_forward = Pooled(8, 8, rngs=nnx.Rngs(0))
    assert leak_of_model(model, 8) == "moe.check_causality found a leak in Pooled"


def test_a_mixer_whose_state_would_be_lost_is_refused():
    with pytest.raises(moe.UsageError, match="mixer changed its own state"):
        moe.Transformer(32, 8, 1, 2, mixer=mine.Dropping, rngs=nnx.Rngs(0))(TOKENS)


@pytest.mark.slow
def test_a_mixer_that_learns_to_peek_is_found_and_one_that_ignores_documents_is_named(tmp_path, capsys):
    keys = "model.mixer=tests.extending.mine:Shift", "model.mixer_options.by=-1", "model.moe=null"
    summary = train_small(tmp_path, *keys).summary
    assert (summary["causal"], summary["leak"]) == (False, "moe.check_causality found a leak in Shift")
    train_small(
        tmp_path / "packed", *keys, "model.mixer_options.by=1", f"init_from={tmp_path}", "train.document_end=10"
    )
    assert "still depend on what is packed before it" in capsys.readouterr().err


@pytest.mark.parametrize("transport", [None, pytest.param("rounds", marks=pytest.mark.slow)])
def test_a_shared_matrix_as_long_as_the_experts_are_many_stays_whole(transport):
    def make():
        return moe.MoE(4, 4, 4, 2, None, experts=mine.Gained, transport=transport, rngs=nnx.Rngs(0))

    def by_loop(layer):
        routing, experts = layer.route(X), layer.experts
        gains = (routing.weights[..., None] * experts.gain[...][routing.experts]).sum(2)
        return ((X @ experts.shared.kernel[...] * gains) ** 2).sum()

    want = jax.value_and_grad(by_loop)(make())
    with jax.set_mesh(mesh_of(fsdp=2, expert=4)):
        got = jax.jit(jax.value_and_grad(lambda layer: (layer(X)[0] ** 2).sum()))(make())
    chex.assert_trees_all_close(jax.tree.leaves(jax.device_get(got)), jax.tree.leaves(want), rtol=1e-4, atol=1e-4)


def test_shared_arrays_outlive_pruning():
    layer = functools.partial(mine.LAYER, num_experts=8, experts=mine.Gained)
    model = moe.Transformer(32, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))
    experts = moe.prune_experts(model, [[1, 5, 7]]).moe_layers[0].experts
    assert (experts.gain.shape, experts.shared.kernel.shape) == ((3, 8), (8, 8))


def test_a_routers_penalty_joins_the_loss():
    class Small(moe.TopKRouter):
        def penalty(self):
            return (self.kernel[...] ** 2).sum()

    plain, layer = (moe.MoE(4, 4, 4, 2, router=router, rngs=nnx.Rngs(0)) for router in (moe.TopKRouter, Small))
    grads = [jax.grad(lambda layer: layer(X)[1].aux_loss)(each).router.kernel[...] for each in (layer, plain)]
    np.testing.assert_allclose(grads[0] - grads[1], 2 * layer.router.kernel[...], atol=1e-5)


def test_dense_blocks_take_an_activation_that_upcycling_keeps_and_no_export_loses(tmp_path):
    model = moe.Transformer(32, 8, 1, 2, activation="relu2", rngs=nnx.Rngs(0))
    network, x = model.blocks[0].feed_forward, X.reshape(-1, 8)
    want = np.maximum(x @ network.up.kernel[...], 0) ** 2 @ network.down.kernel[...]
    np.testing.assert_allclose(network(x), want, atol=1e-5)
    np.testing.assert_allclose(moe.upcycle(model, 4, 2, rngs=nnx.Rngs(1))(TOKENS)[0], model(TOKENS)[0], atol=1e-5)
    with pytest.raises(moe.UsageError, match="activation='relu2'"):
        moe.hf.save(model, tmp_path / "out")


def test_axes_of_other_names_split_the_experts_once_they_are_mapped():
    def run():
        layer = moe.MoE(4, 4, 4, 2, rngs=nnx.Rngs(0))
        y, grads = jax.jit(jax.value_and_grad(lambda layer: (layer(X)[0] ** 2).sum()))(layer)
        return len(layer.experts.up.kernel[...].addressable_shards[0].data), jax.device_get(jax.tree.leaves((y, grads)))

    _, want = run()
    with jax.set_mesh(mesh_of(dp=2, ep=4)):
        with pytest.warns(match=r"no use for the mesh axes \['ep'\]"), moe.axis_names(data="dp"):
            moe.MoE(4, 4, 4, 2, rngs=nnx.Rngs(0))
        with warnings.catch_warnings(action="error"), moe.axis_names(data="dp", expert="ep"):
            held, got = run()
        with warnings.catch_warnings(action="error"), moe.axis_names(unused=["dp", "ep"]):
            assert moe.MoE(4, 4, 4, 2, rngs=nnx.Rngs(0)).experts.up.kernel[...].is_fully_replicated
    assert held == 1
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-5)
    with pytest.raises(moe.UsageError, match="one name of its own"):
        moe.axis_names(data="x", expert="x")
