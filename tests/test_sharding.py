import contextlib
import functools

import jax
import optax
import pytest
from flax import nnx

import moe
from tests.helpers import make_mesh, slow_if

SIZES = {"data": 1, "fsdp": 2, "expert": 2, "tensor": 2}


def make_model():
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, shared_experts=1, use_bias=True)
    return moe.Transformer(16, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, slow_if(True, jax.sharding.AxisType.Explicit)])
def test_flax_reads_the_layout_that_the_weights_have(kind):
    mesh = jax.make_mesh(tuple(SIZES.values()), tuple(SIZES), (kind,) * 4, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        state = nnx.state(model := make_model())
        nnx.Optimizer(model, optax.adafactor(0.1, min_dim_size_to_factor=2), wrt=nnx.Param)
    for context in (jax.set_mesh, contextlib.nullcontext):
        with context(mesh):
            told = nnx.get_named_sharding(state, mesh)
        for x, layout in zip(jax.tree.leaves(state), jax.tree.leaves(told), strict=True):
            assert x.sharding.is_equivalent_to(layout, x.ndim)
    experts = nnx.get_partition_spec(state)["blocks"][0]["feed_forward"]["experts"]
    assert experts["up"]["kernel"].get_value() == jax.P("expert", "fsdp", "tensor")


def test_a_layer_made_without_a_mesh_is_whole_and_has_the_layout_of_one_that_is_set():
    layer = moe.MoE(8, 8, 4, 2, rngs=nnx.Rngs(0))
    nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
    assert not any(nnx.get_partition_spec(layer).experts.down.kernel.get_value())
    with jax.set_mesh(make_mesh(ep=2)), moe.axis_names(expert="ep"):
        assert nnx.get_partition_spec(layer).experts.down.kernel.get_value() == jax.P("ep", None, None)
        made_here = nnx.eval_shape(lambda: moe.MoE(8, 8, 4, 2, rngs=nnx.Rngs(0)))
    assert jax.tree.structure(nnx.state(made_here)) == jax.tree.structure(nnx.state(layer))
