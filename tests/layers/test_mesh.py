import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import moe
from moe import sharding
from moe.layers.exchange import buffer_rows
from tests.helpers import compiling_for, make_mesh, needs_gpu_compiler
from tests.layers.cases import CASES, D_MODEL, make_inputs, make_layer, run_layer
from tests.real_collective import real_primitive


def run(settings, batch=8):
    return run_layer(make_layer(**settings), *make_inputs(batch))


@functools.cache
def on_one_device(name):
    return run(CASES[name])


def assert_same(got, want):
    def check(got, want):
        exact = not jnp.issubdtype(want.dtype, jnp.floating)
        np.testing.assert_allclose(got, want, rtol=0 if exact else 1e-4, atol=0 if exact else 1e-4)

    jax.tree.map(check, got, want)


@pytest.mark.parametrize("name", CASES)
def test_every_setting_is_the_same_on_a_mesh(name):
    want = on_one_device(name)
    with jax.set_mesh(make_mesh(data=2, expert=4, explicit=list(CASES).index(name) % 2)):
        assert_same(run(CASES[name]), want)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "axes",
    [{"expert": 8}, {"data": 4}, {"data": 4, "expert": 2}, {"expert": 2, "tensor": 2, "fsdp": 2}, {"x": 2}],
    ids=str,
)
def test_every_mesh_shape(axes, explicit):
    want = on_one_device("default")
    with jax.set_mesh(make_mesh(explicit, **axes)):
        assert_same(run(CASES["default"]), want)


@pytest.mark.parametrize("name", ["default", "dropless", "expert choice, whole batch"])
def test_padded_transport(name):
    want = on_one_device(name)
    with jax.set_mesh(make_mesh(data=2, expert=4)):
        assert_same(run(CASES[name] | {"transport": "padded"}), want)


@pytest.mark.parametrize("name", ["default", "dropless"])
def test_gradient_through_the_transpose_rule_of_the_real_collective(name):
    want = on_one_device(name)
    with real_primitive(), jax.set_mesh(make_mesh(data=2, expert=4)):
        assert_same(run(CASES[name]), want)


def all_to_expert_five(x, context):
    shape = (*x.shape[:2], context.top_k)
    return moe.Routing(jnp.full(shape, 5), jax.nn.sigmoid(x[..., 1 : 1 + context.top_k]), jnp.ones(shape, bool))


@pytest.mark.parametrize("transport", ["ragged", "padded"])
@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_every_assignment_to_one_expert(capacity_factor, transport):
    settings = {"router": all_to_expert_five, "capacity_factor": capacity_factor, "transport": transport}
    want = run(settings)
    assert want[1].kept.tolist() == [0] * 5 + [14 if capacity_factor else 76, 0, 0]
    with jax.set_mesh(make_mesh(expert=8)):
        assert_same(run(settings), want)


def test_groups_that_straddle_devices():
    settings = {"sequences_per_group": 3, "capacity_factor": 0.3}
    want = run(settings, batch=12)
    with jax.set_mesh(make_mesh(data=3, expert=2)):
        assert_same(run(settings, batch=12), want)


@given(st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 2, 4]), st.integers(1, 5))
def test_buffers_hold_every_group_that_a_device_touches(batch, sequences_per_group, peers, capacity):
    sizes = {"batch": batch, "sequences_per_group": sequences_per_group, "capacity": capacity, "peers": peers}
    buffers = buffer_rows(**sizes, seq=1000, num_experts=4, slots=4, repeats=1)

    def most_groups(run):
        return max(
            len({b // sequences_per_group for b in range(i * run, (i + 1) * run)}) for i in range(sequences_per_group)
        )

    assert buffers.send >= most_groups(batch) * 4 * capacity
    assert buffers.per_peer >= most_groups(batch) * 4 // peers * capacity
    assert buffers.receive >= most_groups(batch * peers) * 4 // peers * capacity


@pytest.mark.parametrize("explicit", [False, True])
def test_expert_weights_are_created_sharded(explicit):
    with jax.set_mesh(make_mesh(explicit, data=2, expert=4)):
        layer = moe.MoE(6, 10, 8, 2, rngs=nnx.Rngs(0))
    assert {shard.data.shape for shard in layer.experts.up.kernel[...].addressable_shards} == {(2, 6, 10)}


@pytest.mark.parametrize("spec", [P(), P("data"), P(("data", "expert")), P("data", "expert")], ids=str)
def test_output_can_be_added_to_an_explicitly_sharded_input(spec):
    x = make_inputs(8)[0]
    want = x + make_layer()(x)[0]
    with jax.set_mesh(make_mesh(True, data=2, expert=2)):
        x = jax.device_put(x, spec)
        chex.assert_trees_all_close(np.asarray(x + make_layer()(x)[0]), np.asarray(want), atol=1e-5)


def test_the_experts_alone_under_an_explicit_mesh_and_the_layer_outside_it():
    rows, sizes = make_inputs()[0][0], np.array([1, 0, 2, 0, 0, 0, 0, 2])
    want = np.asarray(make_layer().experts(rows, sizes))
    with jax.set_mesh(make_mesh(True, data=2, expert=2)):
        layer = make_layer()
        np.testing.assert_allclose(layer.experts(rows, sizes), want, atol=1e-5)
    with pytest.raises(moe.UsageError, match="mesh that is not set"):
        layer(make_inputs()[0])


def test_aux_loss_gradient_is_the_same_on_one_and_four_devices():
    def gradient():
        return np.asarray(nnx.grad(lambda m: m(make_inputs()[0])[1].aux_loss)(make_layer()).router.kernel[...])

    want = gradient()
    assert np.abs(want).max() > 1e-3
    with jax.set_mesh(make_mesh(data=2, expert=2)):
        np.testing.assert_allclose(gradient(), want, atol=1e-7)


def test_sizes_that_do_not_divide_are_named():
    with jax.set_mesh(make_mesh(data=2, expert=4)):
        with pytest.raises(moe.UsageError, match=r"num_experts is 6.*expert=4\. Use 4 or 8"):
            make_layer(num_experts=6)
        with pytest.raises(moe.UsageError, match=r"batch size is 4.*data=2 x expert=4\. Use 8"):
            make_layer()(jnp.ones((4, 3, D_MODEL)))


def compile_gradient_for_eight_h100s(**settings):
    with compiling_for("h100", expert=8) as array:
        layer = nnx.eval_shape(lambda: moe.MoE(1024, 1024, 64, 4, dtype="bfloat16", **settings, rngs=nnx.Rngs(0)))
        layer = jax.tree.map(lambda x, spec: array(x.shape, x.dtype, spec), layer, sharding.state_specs(layer))

        def loss(layer, x):
            y, stats = layer(x)
            return (y.astype(jnp.float32) ** 2).mean() + stats.aux_loss

        return jax.jit(jax.grad(loss, (0, 1))).lower(layer, array((32, 2048, 1024), "bfloat16", ["expert"])).compile()


@needs_gpu_compiler
def test_compiled_for_eight_h100s():
    compiled = {factor: compile_gradient_for_eight_h100s(capacity_factor=factor) for factor in (0.5, 1.0, 2.0)}
    mib = {factor: c.memory_analysis().temp_size_in_bytes / 2**20 for factor, c in compiled.items()}
    assert mib[0.5] < 0.75 * mib[1.0] < 0.75 * 0.75 * mib[2.0]
    assert mib[1.0] <= 768
    hlo = compiled[1.0].as_text()
    assert "ragged_dot_outer" in hlo
    assert "ragged-all-to-all" in hlo
    assert all(f"/{scope}/" in hlo for scope in ("route", "dispatch", "exchange", "experts", "combine"))
    # Only the table of counts is gathered: no weights, activations or routing.
    assert set(re.findall(r"(\w+)\[[\d,]*\]\S* all-gather(?:-start)?\(", hlo)) <= {"s32"}


@needs_gpu_compiler
@pytest.mark.xfail(jax.__version_info__ >= (0, 11), reason="seen to grow on JAX 0.12; see docs/performance.md")
def test_with_remat_a_deeper_stack_holds_no_more_exchange_buffers():
    def temporaries(depth):
        def loss(layer, x):
            for _ in range(depth):
                x = jax.checkpoint(lambda layer, x: x + layer(x)[0])(layer, x)
            return (x**2).sum()

        with compiling_for("h100", expert=2) as array:
            layer = nnx.eval_shape(lambda: moe.MoE(256, 32, 8, 8, None, rngs=nnx.Rngs(0)))
            layer = jax.tree.map(lambda x, spec: array(x.shape, x.dtype, spec), layer, sharding.state_specs(layer))
            lowered = jax.jit(jax.grad(loss)).lower(layer, array((2, 1024, 256), "float32", ["expert"]))
            return lowered.compile().memory_analysis().temp_size_in_bytes

    one_buffer = 1024 * 8 * 256 * 4
    assert temporaries(4) - temporaries(2) < 2 * one_buffer


@needs_gpu_compiler
def test_padded_transport_compiles_without_the_ragged_collective():
    hlo = compile_gradient_for_eight_h100s(transport="padded").as_text()
    assert "all-to-all" in hlo
    assert "ragged-all-to-all" not in hlo
