import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from moe.errors import UsageError
from moe.ops import cards, ragged_dot
from moe.ops.back_ends import Problem
from moe.ops.table import RAGGED_DOT
from tests.helpers import NATIVE, ON_GPU, TRITON, make_mesh, on_mosaic
from tests.ops.loops import ragged_dot as by_loop

pytestmark = pytest.mark.usefixtures("no_races")
BACK_ENDS = [
    *((name, "float32") for name in (None, *NATIVE, "tiled", "xla", TRITON)),
    on_mosaic("bfloat16"),
]
HALF_PRECISION = [(name, dtype) for name in (*NATIVE, "tiled", "xla", TRITON) for dtype in ("bfloat16", "float16")]
HALF_PRECISION.append(on_mosaic("float16"))
TOLERANCE = {"float32": 1e-5, "bfloat16": 8e-3, "float16": 1e-3}

CASES = {
    "uneven, no multiple of a tile": (301, 70, 150, [130, 0, 1, 170]),
    "dead rows and empty ends": (200, 32, 16, [0, 65, 20, 0]),
    "nothing live": (200, 32, 16, [0, 0, 0, 0]),
    "all in the last group": (200, 32, 16, [0, 0, 0, 200]),
    "tiny": (1, 1, 1, [1]),
}


def operands(rows, k, n, sizes, dtype="float32"):
    """Dead rows hold NaN, in the input and in the incoming gradient."""
    rng = np.random.default_rng(0)
    lhs, rhs, grad = (rng.normal(size=shape) for shape in [(rows, k), (len(sizes), k, n), (rows, n)])
    lhs[sum(sizes) :] = grad[sum(sizes) :] = np.nan
    return [jnp.asarray(x, dtype) for x in (lhs, rhs, grad)]


@jax.jit(static_argnums=4)
def with_gradients(lhs, rhs, grad, sizes, implementation):
    out, pull_back = jax.vjp(lambda lhs, rhs: ragged_dot(lhs, rhs, sizes, implementation), lhs, rhs)
    return out, *pull_back(grad)


def assert_matches_loop(rows, k, n, sizes, implementation, dtype):
    arrays = operands(rows, k, n, sizes, dtype)
    results = with_gradients(*arrays, jnp.array(sizes), implementation)
    chex.assert_type(results, jnp.dtype(dtype))
    for got, want in zip(results, by_loop(*arrays, sizes), strict=True):
        got = np.asarray(got, np.float64)
        np.testing.assert_allclose(got, want, rtol=TOLERANCE[dtype], atol=1e-4)
        assert (got[want == 0] == 0).all()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("implementation", "dtype"), BACK_ENDS)
def test_values_and_gradients(case, implementation, dtype):
    assert_matches_loop(*CASES[case], implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), HALF_PRECISION)
def test_half_precision_rounds_only_once(implementation, dtype):
    assert_matches_loop(600, 200, 24, [550, 0, 30], implementation, dtype)


@pytest.mark.parametrize("implementation", [*NATIVE, "tiled", TRITON])
@given(cuts=st.lists(st.integers(0, 700), min_size=6, max_size=6))
def test_any_split_of_the_rows(implementation, cuts):
    assert_matches_loop(700, 8, 136, np.diff([0, *sorted(cuts)]).tolist(), implementation, "float32")


@pytest.mark.parametrize("implementation", [*NATIVE, "tiled", "xla", TRITON])
def test_sizes_outside_the_rows_are_cut_off(implementation):
    rhs = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(4, 1, 1)
    out = ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, -2, 9, 5]), implementation)
    assert out.ravel().tolist() == [1, 3, 3, 3]


def test_no_rows():
    assert ragged_dot(jnp.ones((0, 3)), jnp.ones((2, 3, 5)), jnp.array([0, 0])).shape == (0, 5)


def test_second_derivative():
    lhs, rhs, _ = operands(9, 3, 4, [4, 5])

    def curvature(product):
        slope = jax.grad(lambda lhs, rhs: (product(lhs, rhs, jnp.array([4, 5])) ** 3).sum(), (0, 1))
        return jax.jit(jax.grad(lambda *args: sum((g**2).sum() for g in slope(*args)), (0, 1)))(lhs, rhs)

    def by_slices(lhs, rhs, _):
        return jnp.concatenate([lhs[:4] @ rhs[0], lhs[4:] @ rhs[1]])

    chex.assert_trees_all_close(curvature(ragged_dot), curvature(by_slices), rtol=1e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_of_a_weight_that_shard_map_replicates(check_vma):
    lhs, rhs, grad = operands(16, 3, 4, [8, 8])
    sizes = [[3, 5], [8, 0]]
    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": P("data")}
    mapped = jax.shard_map(ragged_dot, mesh=make_mesh(data=2), check_vma=check_vma, **specs)
    got = jax.jit(jax.grad(lambda rhs: (mapped(lhs, rhs, jnp.ravel(jnp.array(sizes))) * grad).sum()))(rhs)
    want = by_loop(lhs[:8], rhs, grad[:8], sizes[0])[2] + by_loop(lhs[8:], rhs, grad[8:], sizes[1])[2]
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("rows_spec", [P(), P("data")], ids=str)
def test_under_an_explicit_mesh(rows_spec):
    lhs, rhs, grad = operands(16, 3, 4, [5, 8])
    with jax.set_mesh(make_mesh(True, data=2)):
        placed = jax.device_put((lhs, rhs, grad), (rows_spec, P("data"), rows_spec))
        got = jax.device_get(with_gradients(*placed, jnp.array([5, 8]), None))
    chex.assert_trees_all_close(got, by_loop(lhs, rhs, grad, [5, 8]), atol=1e-5)


@pytest.mark.parametrize(("capability", "name"), [(None, "triton"), (7.5, "tiled"), (8.0, "triton")])
def test_the_default_on_cuda_needs_ampere(capability, name, monkeypatch):
    monkeypatch.setattr(cards, "live_compute_capability", lambda: capability)
    assert RAGGED_DOT.choose(None, Problem("cuda", "bfloat16")).name == name


def test_second_call_compiles_nothing(count_compiles):
    lhs, rhs, _ = operands(13, 3, 4, [6, 7])
    first, second = jnp.array([6, 7]), jnp.array([2, 3])
    count_compiles.clear()
    ragged_dot(lhs, rhs, first)
    assert count_compiles
    count_compiles.clear()
    ragged_dot(lhs, rhs, second)
    assert not count_compiles


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rhs": jnp.ones((2, 5, 4))}, r"got \[4, 3\], \[2, 5, 4\] and \[2\]"),
        ({"group_sizes": jnp.array([4])}, "group_sizes"),
        ({"group_sizes": jnp.array([2.0, 2.0])}, "integers"),
        ({"implementation": "tritn"}, "Did you mean 'triton'"),
        ({"implementation": "mosaic"}, "bfloat16 or float16"),
    ],
)
def test_mistakes_are_named(change, message):
    arguments = {"lhs": jnp.ones((4, 3)), "rhs": jnp.ones((2, 3, 4)), "group_sizes": jnp.array([2, 2])}
    with pytest.raises(UsageError, match=message):
        ragged_dot(**arguments | change)


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("implementation", ["triton", "mosaic"])
def test_a_gpu_kernel_on_cpu_raises(implementation):
    with pytest.raises(UsageError, match="needs an NVIDIA GPU, and JAX is on cpu"):
        ragged_dot(jnp.ones((4, 3), "bfloat16"), jnp.ones((1, 3, 4), "bfloat16"), jnp.array([4]), implementation)


@pytest.mark.skipif(ON_GPU, reason="a GPU's default needs Triton")
@pytest.mark.slow
def test_a_jax_without_the_gpu_back_ends():
    program = """
import sys
sys.modules["jax.experimental.pallas.triton"] = sys.modules["jax.experimental.pallas.mosaic_gpu"] = None
import moe.ops, numpy as np
print(moe.ops.ragged_dot([[2.0]], [[[3.0]]], [1]))
for name in "triton_interpret", "mosaic_interpret":
    try:
        moe.ops.ragged_dot(np.float16([[2]]), np.float16([[[3]]]), [1], name)
    except ValueError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.splitlines()
    assert lines[0] == "[[6.]]"
    assert ["is not available: " in line for line in lines[1:]] == [True, True]
