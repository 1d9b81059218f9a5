"""The norm's GPU kernels, against Flax's norm and the model's own rotary positions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from moe import doctor
from moe.ops import norm
from moe.ops.norm import triton as kernels
from tests.helpers import TRITON, compiling_for, make_mesh, needs_gpu_compiler, slow_if
from tests.ops.test_dot_compiled import NO_SPILLS


@pytest.mark.parametrize(("dtype", "width", "turns"), [("float32", 24, False), ("bfloat16", 16, True)])
def test_triton_against_numpy_with_several_tiles_in_a_program(dtype, width, turns, monkeypatch):
    monkeypatch.setattr(kernels, "_SHARES", 5)
    result = doctor.run_check(doctor.norm_check(TRITON, dtype, width, turns))
    assert result.passed, str(result)


def test_the_check_finds_a_wrong_gradient_of_the_scale(plant):
    plant(kernels, "backward", lambda grads: (grads[0], 1.1 * grads[1]))
    result = doctor.run_check(doctor.norm_check(TRITON, "float32", 8))
    assert "the gradient of scale is off" in result.detail
    assert "model.norms=plain" in str(result)


def losses_and_gradients(norms, **options):
    model = moe.Transformer(20, 12, 1, 2, head_dim=8, qk_norm="per_head", norms=norms, **options, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    for path, node in nnx.iter_graph(model):
        if path[-1:] == ("scale",):
            node[...] += 0.3 * rng.normal(size=node.shape).astype(np.float32)
    tokens, segments = rng.integers(0, 20, (2, 10)), np.array([[0] * 10, [0] * 3 + [1] * 7])

    def loss(model):
        return model.token_losses(tokens, tokens[:, ::-1], segment_ids=segments)[0].sum()

    return jax.device_get(jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(model)))


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        slow_if(False, {"residual_scale": 0.5, "remat": "selective"}, {"data": 1}),
        slow_if(True, {"rope_scaling": {"type": "yarn", "factor": 2, "original_length": 4}}, {"data": 2, "tensor": 2}),
    ],
)
def test_a_model_on_triton_has_the_gradients_of_one_on_flax(options, axes):
    want = losses_and_gradients("plain", **options)
    with jax.set_mesh(make_mesh(**axes)):
        chex.assert_trees_all_close(losses_and_gradients(TRITON, **options), want, rtol=1e-3, atol=2e-5)


def test_a_named_kernel_that_cannot_run_is_refused():
    with pytest.raises(moe.UsageError, match="norms='cuda' is unknown"):
        moe.Transformer(20, 12, 1, 2, norms="cuda", rngs=nnx.Rngs(0))
    with pytest.raises(moe.UsageError, match="rows of up to 8192"):
        norm.choose(TRITON, "float32", 8200)


@needs_gpu_compiler
@pytest.mark.parametrize(("chip", "width", "turns"), [("h100", 8192, False), ("a100", 576, False), ("b200", 128, True)])
def test_the_kernels_compile_without_spills(chip, width, turns):
    def both_ways(x, scale, table):
        turn = norm.Turn(table, table, x[:, 0].astype(int))
        inputs = lambda x, scale: norm.Inputs(x, scale, *((None, turn) if turns else (x * x,)))  # noqa: E731
        y, pull_back = jax.vjp(lambda *moving: norm.rms_norm(inputs(*moving), 1e-6, "triton"), x, scale)
        return y, pull_back(y)

    with compiling_for(chip) as array:
        shapes = array((30_001, width), "bfloat16"), array((width,), "float32"), array((99, width // 2), jnp.float32)
        hlo = jax.jit(both_ways).lower(*shapes).compile(NO_SPILLS).as_text()
    assert "norm_forward" in hlo
    assert "norm_backward" in hlo
