"""JAX's transformations through the layer and attention, against the same ones through dense formulas."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe.layers import buffers
from moe.ops.attention import causal_attention
from tests.helpers import ON_GPU, exhaustive_if, make_mesh, slow_if
from tests.layers.cases import make_inputs, make_layer

X = make_inputs()[0]


def by_layer(layer, x):
    return layer(x)[0]


def by_every_expert(layer, x):
    top, chosen = jax.lax.top_k(x @ layer.router.kernel[...], 2)
    gates = (jax.nn.softmax(top)[..., None] * jax.nn.one_hot(chosen, layer.num_experts)).sum(-2)
    up, gate, down = layer.experts.projections
    up, gate = (jnp.einsum("bsd,edh->bseh", x, part.kernel[...]) + part.bias[...] for part in (up, gate))
    out = jnp.einsum("bseh,ehd->bsed", up * jax.nn.silu(gate), down.kernel[...]) + down.bias[...]
    return (gates[..., None] * out).sum(-2)


def loss(f):
    return lambda weights, x: jnp.sin(f(weights, x)).mean()


def along_itself(f):
    return lambda *inputs: jax.jvp(f, inputs, inputs)


def gradient(f):
    return jax.grad(loss(f), (0, 1))


def gradient_of_gradient(f):
    return jax.grad(lambda *inputs: sum((g**2).sum() for g in jax.tree.leaves(gradient(f)(*inputs))), (0, 1))


def mapped(f):
    return lambda weights, x: jax.vmap(f, (None, 1))(weights, jnp.stack([x, -x], 1))


def scanned(f):
    """The weights are constants of the loop, which JAX partly evaluates ahead of it."""
    return lambda weights, x: jax.lax.scan(lambda x, _: (x + 0.1 * f(weights, x), None), x, length=2)[0]


TRANSFORMATIONS = {
    "jvp": along_itself,
    "jvp(jvp)": lambda f: along_itself(along_itself(f)),
    "jvp(grad)": lambda f: along_itself(gradient(f)),
    "grad(grad)": gradient_of_gradient,
    "vmap(grad)": lambda f: mapped(gradient(f)),
    "grad(vmap)": lambda f: gradient(mapped(f)),
    "grad(scan(remat))": lambda f: gradient(scanned(jax.checkpoint(f))),
    "jvp(grad(scan))": lambda f: along_itself(gradient(scanned(f))),
}


def assert_same_under(name, ours, plain, *inputs):
    got, want = (jax.device_get(jax.jit(TRANSFORMATIONS[name](f))(*inputs)) for f in (ours, plain))
    assert all(np.abs(leaf).max() > 1e-5 for leaf in jax.tree.leaves(want))
    chex.assert_trees_all_close(got, want, rtol=2e-4, atol=1e-4 if name == "jvp(jvp)" else 1e-5)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *(slow_if(name not in ("jvp", "grad(grad)", "vmap(grad)"), name, None) for name in TRANSFORMATIONS),
        ("jvp", "tiled"),
        slow_if(True, "grad(grad)", "tiled"),
        ("jvp", "xla"),
    ],
)
def test_the_layer(name, implementation):
    layer = make_layer(capacity_factor=None, use_bias=True, implementation=implementation)
    assert_same_under(name, by_layer, by_every_expert, layer, X)


@pytest.mark.parametrize("name", ["jvp", slow_if(True, "grad(grad)")])
def test_the_layer_on_a_mesh(name):
    with jax.set_mesh(make_mesh(fsdp=2, expert=2)):
        assert_same_under(name, by_layer, by_every_expert, make_layer(capacity_factor=None, use_bias=True), X)


@pytest.mark.parametrize(
    "name", [slow_if(True, "jvp"), *(exhaustive_if(True, name) for name in [*TRANSFORMATIONS][1:])]
)
def test_the_layer_with_a_guest_and_further_rounds(name, monkeypatch):
    monkeypatch.setattr(buffers, "ROUND_SLACK_WITH_GUESTS", 0.6)
    with jax.set_mesh(make_mesh(expert=2)):
        layer = make_layer(capacity_factor=None, use_bias=True, guest_experts=1)
        assert_same_under(name, by_layer, by_every_expert, layer, X)


@pytest.mark.parametrize("implementation", [None, slow_if(True, "tiled")])
def test_inside_a_users_shard_map_that_replicates_the_weights(implementation):
    def both(layer, x):
        heads = x.reshape(*x.shape[:2], 2, 3)
        return layer(causal_attention(heads, heads, heads).reshape(x.shape))[0]

    layer, by_batch = make_layer(implementation=implementation), jax.P("data")
    split = jax.shard_map(both, mesh=make_mesh(data=2), in_specs=(jax.P(), by_batch), out_specs=by_batch)
    got, want = (jax.device_get(jax.jit(gradient(f))(layer, X)) for f in (split, both))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", [slow_if(index >= 3, name) for index, name in enumerate(TRANSFORMATIONS)])
def test_attention(name):
    def through(attend, scale, x):
        heads = x.reshape(2, -1, 2, 3)
        return attend(heads * scale, heads[:, :, :1], jnp.cos(heads[:, :, 1:])).reshape(x.shape)

    ours = functools.partial(causal_attention, window=5)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(4, 0))
    assert_same_under(name, *(functools.partial(through, f) for f in (ours, plain)), jnp.array([1.0, 0.5, -1.0]), X)


def test_jax_debugging_aids():
    experts, sizes, rows = make_layer().experts, jnp.array([1, 0, 2, 0, 0, 0, 0, 0]), jnp.ones((512, 6))
    slope = jax.grad(lambda rows: experts(rows, sizes).sum())
    want = slope(rows)
    with jax.disable_jit():
        np.testing.assert_allclose(slope(rows), want, rtol=1e-6)
    jax.block_until_ready([jnp.full((512, 10), jnp.nan) for _ in range(8)])  # For the next buffers to find.
    saved = jax.tree.leaves(jax.vjp(lambda rows: experts(rows, sizes), rows)[1])
    assert not any(array[3:].any() for array in saved if array.shape == (512, 10))
    with jax.debug_nans(True):
        slope(rows)
        with pytest.raises(FloatingPointError):
            experts(rows * jnp.inf, sizes)


@pytest.mark.skipif(ON_GPU, reason="is about the default on CPU")
def test_an_exported_program_needs_no_native_library():
    layer = make_layer()
    slope = jax.jit(jax.grad(functools.partial(loss(by_layer), layer)))
    assert "ragged_moe_native" in slope.lower(X).as_text()
    np.testing.assert_allclose(jax.export.export(slope)(X).call(X), slope(X), atol=1e-6)


def test_a_program_traced_without_a_mesh_gets_the_kernels_of_where_it_is_lowered():
    text = jax.jit(gradient(by_layer)).trace(make_layer(), X).lower(lowering_platforms=("tpu",)).as_text()
    assert "chlo.ragged_dot" in text
    assert "ragged_moe_native" not in text


@pytest.mark.skipif(ON_GPU, reason="is about the default on CPU")
@pytest.mark.slow
def test_a_program_for_cpu_loads_no_gpu_kernel_and_reads_no_tiles(tmp_path, monkeypatch):
    (tmp_path / "tiles.json").write_text("damaged")
    monkeypatch.setenv("MOE_TILES", str(tmp_path / "tiles.json"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    program = """
import functools, sys, jax, moe, numpy as np
from flax import nnx
experts = functools.partial(moe.MoE, d_hidden=4, num_experts=2, top_k=1)
model, tokens = moe.Transformer(8, 8, 1, 2, moe=experts, rngs=nnx.Rngs(0)), np.zeros((1, 4), int)
jax.jit(jax.grad(lambda model: model(tokens, segment_ids=tokens)[0].sum())).lower(model)
moe.ops.ragged_dot([[2.0]], [[[3.0]]], [1])
print([name for name in sys.modules if name.startswith(("moe.", "jax.experimental.pallas")) and "triton" in name])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
