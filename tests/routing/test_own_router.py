"""A user's router: its layer, its memory, its input from the block and its loss."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from experiments.ideas.relu_routing import ReLURouter
from tests.helpers import make_mesh, slow_if
from tests.training.small import SMALL

X = np.float32(np.random.default_rng(0).normal(size=(4, 6, 4)))
MASK = np.arange(6) < np.array([[6], [3], [0], [5]])
TOKENS = np.random.default_rng(1).integers(0, 16, (4, 8))
PLAIN = [key for key in SMALL if not key.startswith(("model.moe.router_options", "model.moe.capacity_factor"))]


class Rotating(nnx.Module):
    """Sends every token to expert `layer + step`, and remembers all requests."""

    def __init__(self, d_model, num_experts, top_k, *, layer, rngs):
        self.layer = nnx.Variable(jnp.int32(layer))
        self.step = nnx.Variable(jnp.int32(0))
        self.seen = nnx.Variable(jnp.zeros(num_experts, jnp.int32))
        self.offset = nnx.Param(jnp.float32(1))

    def __call__(self, x, context):
        experts = jnp.full((*x.shape[:2], 1), (self.layer[...] + self.step[...]) % context.num_experts)
        loss = jnp.full(x.shape[:2], self.offset[...] ** 2)
        return moe.Routing(experts, jnp.ones(experts.shape), jnp.ones(experts.shape, bool), aux_loss=loss)

    def update_balance(self, stats):
        self.step[...] += 1
        self.seen[...] += stats.requested


class Fed(Rotating):
    def __call__(self, x, context):
        routing = super().__call__(x, context)
        return routing.replace(experts=(routing.experts + context.router_input[..., None]) % context.num_experts)


class Feeding(moe.Block):
    def __call__(self, x, context):
        return x + context.feed_forward(self.feed_forward, x, router_input=jnp.ones_like(context.token_ids))


class Guided(moe.TopKRouter):
    def __call__(self, x, context):
        return super().__call__(context.router_input, context)


class Positional(moe.TopKRouter):
    def __call__(self, x, context):
        return super().__call__(x.cumsum(1), context)


def make_layer(router, top_k=1, **settings):
    return moe.MoE(4, 4, 4, top_k, router=router, **settings, rngs=nnx.Rngs(0))


def make_model(router, layers=2, **settings):
    layer = functools.partial(moe.MoE, d_hidden=4, num_experts=4, top_k=1, capacity_factor=None, router=router)
    return moe.Transformer(16, 8, layers, 2, moe=layer, **settings, rngs=nnx.Rngs(0))


def test_the_layer_reaches_a_constructor_that_names_it_and_no_other():
    class Passing(Rotating):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)

    assert make_layer(Passing, layer=3).router.layer[...] == 3
    assert make_layer(functools.partial(Rotating, layer=1), layer=3).router.layer[...] == 1
    assert jax.tree.structure(make_layer("top_k", layer=3)) == jax.tree.structure(make_layer("top_k"))


def test_only_update_balance_changes_the_memory():
    layer = make_layer(Rotating, layer=1)
    for _ in range(2):
        layer(X, MASK)
        layer.update_balance(layer(X, MASK)[1])
    assert layer.router.seen[...].tolist() == [0, 14, 14, 0]


def test_layers_that_share_a_router_update_it_once_with_all_their_counts():
    model = make_model(Rotating)
    first, second = model.moe_layers
    second.router = first.router
    model.update_balance(model(TOKENS)[1])
    assert (first.router.step[...], first.router.seen[...].tolist()) == (1, [64, 0, 0, 0])


def test_a_routers_loss_is_a_mean_over_real_tokens_with_a_gradient():
    def by_hand(kernel):
        gates = jax.nn.relu(X[MASK] @ kernel)
        return 0.5 * (gates * (gates > 0).mean(0) * 4).sum(1).mean()

    layer = make_layer(functools.partial(ReLURouter, first_weight=0.5), capacity_factor=None)
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    padded = np.where(MASK[..., None], X, np.nan)
    loss, grads = jax.value_and_grad(lambda params: nnx.merge(graph, params, rest)(padded, MASK)[1].aux_loss)(params)
    want, want_grad = jax.value_and_grad(by_hand)(layer.router.kernel[...])
    np.testing.assert_allclose(loss, want, rtol=1e-5)
    np.testing.assert_allclose(grads["router"]["kernel"][...], want_grad, atol=1e-6)


@pytest.mark.parametrize("mesh", [{}, {"expert": 2, "tensor": 2}], ids=str)
def test_the_router_reads_an_input_from_the_caller(mesh):
    guide = np.where(MASK[..., None], X[::-1], np.nan)
    want = (X[::-1] @ make_layer("top_k").router.kernel[...]).argmax(-1)
    with jax.set_mesh(make_mesh(True, **mesh) if mesh else None):
        layer = make_layer(Guided, capacity_factor=None, sequence_parallel=bool(mesh))
        y, stats = layer(X, MASK, router_input=guide)
        assert np.isfinite(y).all()
        assert np.isfinite(stats.aux_loss)
        np.testing.assert_array_equal(stats.requested, np.bincount(want[MASK], minlength=4))


def test_the_input_follows_flat_tokens_and_generation():
    layer, guide = make_layer(Guided, capacity_factor=0.7), X[::-1]
    flat = layer.route(X.reshape(-1, 4), router_input=guide.reshape(-1, 4))
    np.testing.assert_array_equal(flat.experts[:, 0], (guide @ layer.router.kernel[...]).argmax(-1).ravel())
    positions = np.tile(np.arange(6), (4, 1))
    got, _ = jax.jit(moe.MoE.extend)(layer, X, layer.empty_cache([6] * 4), positions, positions, router_input=guide)
    np.testing.assert_allclose(got, layer(X, router_input=guide)[0], atol=1e-6)


def test_a_missing_or_misshapen_input_is_named():
    with pytest.raises(moe.UsageError, match=r"layer\(x, router_input=array\)"):
        make_layer(Guided)(X)
    with pytest.raises(moe.UsageError, match=r"first axes are the tokens', \[4, 6\], got \[6, 4\]"):
        make_layer(Guided)(X, router_input=X[0])


@pytest.mark.parametrize(("router", "mesh"), [(Positional, {}), slow_if(True, ReLURouter, {"expert": 2})])
def test_generation_is_right_whether_or_not_the_router_looks_at_earlier_tokens(router, mesh):
    def loud_model():
        model = make_model(router, layers=1)
        model.moe_layers[0].experts.down.kernel[...] *= 30
        return model

    with jax.set_mesh(make_mesh(True, **mesh) if mesh else None):
        (new,) = moe.generate(loud_model(), [[1, 2, 3]], max_new_tokens=12, temperature=0)
    model = loud_model()
    model.eval()
    assert model(np.array([[1, 2, 3, *new]]))[0][0, 2:-1].argmax(-1).tolist() == new


@pytest.mark.slow
def test_the_memory_holds_under_a_mesh_remat_scan_and_microbatches_and_resumes_exactly(tmp_path):
    keys = [f"model.moe.router={__name__}:Fed", f"model.block={__name__}:Feeding", "model.moe.top_k=1"]
    keys += ["model.num_layers=2", "model.remat=true", "model.scan_blocks=true", "train.steps=3"]
    keys += ["mesh.expert=2", "mesh.fsdp=2", "train.microbatches=2"]

    class Stop(moe.Callback):
        def on_step(self, event):
            if event.metrics["step"] == 2:
                event.stop()

    for callbacks in ([Stop()], []):
        run = moe.train(None, [*PLAIN, *keys, f"run_dir={tmp_path}"], callbacks=callbacks)
        assert len(run.metrics) == 3 - len(callbacks)
    assert run.summary["causal"]
    routers = [layer.router for layer in moe.load(tmp_path, allow_import=True).moe_layers]
    assert [router.seen[...].tolist() for router in routers] == [[0, 128, 128, 128], [128, 0, 128, 128]]
    assert all(router.offset[...] < 0.98 for router in routers)  # Only the router's own loss depends on it.


@pytest.mark.slow
def test_relu_routing_reaches_its_sparsity(tmp_path):
    config = Path(__file__).parents[2] / "experiments/ideas/relu_routing.yaml"
    keys = [
        "model.d_model=16",
        "model.moe.num_experts=8",
        "model.moe.top_k=2",
        "train.steps=150",
    ]
    keys += ["model.moe.router_options={first_weight: 0.01, growth: 1.05}", "checkpoint.every=150"]
    run = moe.train(config, [*PLAIN, *keys, f"run_dir={tmp_path}"])
    per_token = [sum(row["layers"]["requested"][0]) / (8 * 16) for row in run.metrics]
    assert per_token[0] > 3.5
    assert np.mean(per_token[-30:]) == pytest.approx(2, abs=0.15)
    assert run.summary["causal"]
    assert run.summary["val_loss"] < 3
