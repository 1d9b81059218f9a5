import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from moe.errors import UsageError
from moe.ops import ragged_all_to_all
from moe.ops.all_to_all import Slices, padded_all_to_all
from tests.helpers import compiling_for, make_mesh, needs_gpu_compiler
from tests.real_collective import real_primitive

DEVICES, PIECES, ROWS = 4, 2, 40


def on_devices(f, count, check_vma=True):
    """Maps `f` over the first axis of its arguments, one entry per device."""
    specs = {"in_specs": P("x"), "out_specs": P("x"), "mesh": make_mesh(x=count), "check_vma": check_vma}
    return jax.jit(jax.shard_map(lambda *arrays: f(*(x[0] for x in arrays))[None], **specs))


exchange = functools.partial(ragged_all_to_all, axis_name="x")

# Operand, output, input offsets, send sizes, output offsets and receive sizes, by device.
DOCUMENTED = [
    [[1, 2, 2], [3, 4, 0]],
    [[0, 0, 0, 0], [0, 0, 0, 0]],
    [[0, 1], [0, 1]],
    [[1, 2], [1, 1]],
    [[0, 0], [1, 2]],
    [[1, 1], [2, 1]],
]


def test_the_example_in_jax_documentation():
    assert on_devices(exchange, 2)(*map(jnp.array, DOCUMENTED)).tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@given(st.integers(0, 2**16), st.sampled_from([3, 4, 16]))
def test_split_slices_carry_the_same_rows_in_the_same_order(seed, parts):
    def rows(slices):
        sources, sizes, targets, _ = (np.reshape(x, (2, -1)) for x in slices)
        return [(i[0], sources[i] + row, targets[i] + row) for i, size in np.ndenumerate(sizes) for row in range(size)]

    sizes = np.random.default_rng(seed).integers(0, 5, (2, 3)) ** 3
    whole = Slices(100 * np.arange(6), sizes.ravel(), 1000 - 100 * np.arange(6), sizes[::-1].ravel())
    split = whole.split(2, parts)
    assert rows(split) == rows(whole)
    sent, received = (np.reshape(x, (2, parts)) for x in (split.send_sizes, split.recv_sizes))
    assert (sent.max(1) <= np.ceil(sizes.sum(1) / (parts - 2))).all()
    assert received.tolist() == sent[::-1].tolist()


def test_axis_index_groups():
    arguments = [jnp.array(x)[jnp.array([0, 0, 1, 1])] for x in DOCUMENTED]
    arguments[0] *= jnp.array([[1], [10], [1], [10]])
    got = on_devices(functools.partial(exchange, axis_index_groups=[[0, 2], [1, 3]]), 4, check_vma=False)(*arguments)
    assert got.tolist() == [[1, 3, 0, 0], [10, 30, 0, 0], [2, 2, 4, 0], [20, 20, 40, 0]]


def random_exchange(seed):
    """Slices in shuffled order with gaps, many of them empty, and what a plain loop makes of them."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 4, (DEVICES, DEVICES, PIECES)) * rng.integers(0, 2, (DEVICES, DEVICES, PIECES))

    def lay_out(sizes):
        offsets, end = np.zeros(sizes.size, int), 0
        for i in rng.permutation(sizes.size):
            offsets[i] = end + rng.integers(0, 2)
            end = offsets[i] + sizes.flat[i]
        return offsets.reshape(sizes.shape)

    starts = np.stack([lay_out(sizes[sender]) for sender in range(DEVICES)])
    targets = np.stack([lay_out(sizes[:, receiver]) for receiver in range(DEVICES)], axis=1)
    operand, output, grad = rng.normal(size=(3, DEVICES, ROWS, 2)).astype(np.float32)
    result, operand_grad, output_grad = output.copy(), np.zeros_like(operand), grad.copy()
    for (sender, receiver, piece), size in np.ndenumerate(sizes):
        source = sender, slice(starts[sender, receiver, piece], starts[sender, receiver, piece] + size)
        target = receiver, slice(targets[sender, receiver, piece], targets[sender, receiver, piece] + size)
        result[target], operand_grad[source], output_grad[target] = operand[source], grad[target], 0
    indices = [x.reshape(DEVICES, -1).astype(np.int32) for x in (starts, sizes, targets, sizes.swapaxes(0, 1))]
    return (operand, output, grad, indices), (result, operand_grad, output_grad)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("collective", [contextlib.nullcontext, real_primitive])
def test_values_and_both_gradients(collective, check_vma):
    @jax.jit
    def run(operand, output, grad, indices):
        result, pull_back = jax.vjp(lambda *x: on_devices(exchange, DEVICES, check_vma)(*x, *indices), operand, output)
        return result, *pull_back(grad)

    with collective():
        for seed in range(20):
            arguments, want = random_exchange(seed)
            np.testing.assert_array_equal(run(*arguments), want)


@pytest.mark.parametrize("collective", [contextlib.nullcontext, real_primitive])
def test_plain_zeros_as_output_do_not_multiply_the_gradient(collective):
    (operand, _, grad, indices), (_, want, _) = random_exchange(0)
    into_zeros = on_devices(lambda x, *indices: exchange(x, jnp.zeros((ROWS, 2)), *indices), DEVICES)
    with collective():
        np.testing.assert_array_equal(jax.grad(lambda x: (into_zeros(x, *indices) * grad).sum())(operand), want)


padded = on_devices(lambda x, *i: padded_all_to_all(x, Slices(*i), ROWS, 3 * PIECES, "x"), DEVICES, False)


@given(seed=st.integers(0, 2**16))
def test_padded_transport(seed):
    (operand, output, _, indices), (result, _, _) = random_exchange(seed)
    np.testing.assert_array_equal(padded(operand, *indices), np.where(result == output, 0, result))


@needs_gpu_compiler
def test_index_arrays_of_mixed_widths_compile():
    with jax.enable_x64(True), compiling_for("h100", x=2) as array:
        indices = [array((4,), dtype, "x") for dtype in ("int64", "int32", "int64", "int32")]
        mapped = jax.jit(jax.shard_map(exchange, in_specs=P("x"), out_specs=P("x")))
        assert "ragged-all-to-all" in mapped.lower(*[array((8, 4), "float32", "x")] * 2, *indices).compile().as_text()


def test_mistakes_are_named():
    operand, output, *indices = map(jnp.array, DOCUMENTED)
    with pytest.raises(UsageError, match="agree in dtype"):
        on_devices(exchange, 2)(operand, output * 1.0, *indices)
    with pytest.raises(UsageError, match="a multiple of the 2 devices"):
        on_devices(exchange, 2)(operand, output, *(x[:, :1] for x in indices))


def test_vmap_over_some_of_the_offsets_and_sizes():
    def first_rows_to_all(rows, sizes):
        landing = jnp.full(2, jax.lax.axis_index("x"))
        return ragged_all_to_all(rows, 0 * rows, jnp.zeros(2, int), sizes, landing, sizes, axis_name="x")

    mapped = jax.vmap(first_rows_to_all, (None, 0), 1)
    run = jax.shard_map(mapped, mesh=make_mesh(x=2), in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    got = jax.jit(run)(np.arange(1.0, 5), np.array([[1, 1], [0, 0]]))
    assert got.T.tolist() == [[1, 3, 1, 3], [0, 0, 0, 0]]
