"""The fused expert operation: one suite over its back ends, and over the separate steps."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe.errors import UsageError
from moe.ops import activations, fused
from tests.helpers import MOSAIC, NATIVE, TRITON, on_mosaic, slow_if
from tests.ops import loops
from tests.ops.trials import experts_trial, make_network, make_plan, with_gradients

pytestmark = pytest.mark.usefixtures("no_races")
IN_FLOAT32 = [*NATIVE, TRITON]
FUSED = [*IN_FLOAT32, on_mosaic()]


def widest_type(implementation):
    return "float16" if implementation == MOSAIC else "float32"


def trial(implementation, dtype=None, tokens=40, width=7, hidden=19, activation="swiglu", **options):
    dtype, options = dtype or widest_type(implementation), {"use_bias": True} | options
    experts_trial(np.random.default_rng(1), implementation, dtype, tokens, width, hidden, 5, 3, activation, **options)


@pytest.mark.parametrize(
    ("implementation", "activation"),
    [
        *(
            slow_if("interpret" in name and activation not in ("geglu", "relu2"), name, activation)
            for name, activation in itertools.product(IN_FLOAT32, activations.ACTIVATIONS)
        ),
        *map(on_mosaic, activations.ACTIVATIONS),
    ],
)
def test_every_activation_with_biases(implementation, activation):
    trial(implementation, activation=activation)


@pytest.mark.parametrize(
    "implementation", [*(slow_if("interpret" in name, name) for name in [*IN_FLOAT32, "tiled"]), on_mosaic()]
)
def test_over_many_blocks_of_rows_and_hidden_units(implementation):
    tokens = 300 if "interpret" in implementation else 900  # Its blocks have at most 128 rows.
    trial(implementation, tokens=tokens, width=67, hidden=290, use_bias=False)


@pytest.mark.parametrize("implementation", FUSED)
def test_the_sparse_form_of_expert_choice(implementation):
    trial(implementation, sparse=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("implementation", FUSED)
def test_half_precision(implementation, dtype):
    trial(implementation, dtype)


@pytest.mark.parametrize("seed", [slow_if(seed > 0 and "interpret" in TRITON, seed) for seed in range(3)])
def test_triton_at_random_shapes(seed):
    rng = np.random.default_rng(seed)
    sizes = [int(np.exp(rng.uniform(0, np.log(largest + 1)))) for largest in (300, 150, 150, 9, 4)]
    experts_trial(rng, TRITON, "float32", *sizes, "swiglu", use_bias=seed == 0)


@pytest.mark.parametrize("implementation", [on_mosaic()])
def test_where_consumers_share_wide_tiles(implementation, monkeypatch):
    monkeypatch.setattr("moe.ops.mosaic.products._LONG_SUM", 0)
    trial(implementation, tokens=100, width=256, hidden=256, activation="gelu", use_bias=False)


@pytest.mark.parametrize("implementation", FUSED)
def test_nothing_kept(implementation):
    dtype, kept = widest_type(implementation), np.zeros((40, 3), bool)
    kernels, x = (
        [jnp.ones((5, *shape), dtype) for shape in [(7, 19), (7, 19), (19, 7)]],
        jnp.full((40, 7), np.nan, dtype),
    )

    def mix(kernels, x, gates):
        return fused.mix(make_network("swiglu", kernels), x, gates, make_plan(0 * kept, kept, 5), implementation)

    assert not any(result.any() for result in jax.tree.leaves(with_gradients(mix, x, kernels, x, np.float32(kept))))


def one_unit(activation, values, implementation):
    """The activation itself and its slope, through a network of 1 x 1 matrices."""
    everywhere = np.ones((len(values), 1), bool)
    network = make_network(activation, [jnp.ones((1, 1, 1))] * (3 if activation.endswith("glu") else 2))
    plan = make_plan(0 * everywhere, everywhere, 1)
    y, pull_back = jax.vjp(lambda x: fused.mix(network, x, 1.0 * everywhere, plan, implementation), values[:, None])
    return y[:, 0], pull_back(jnp.ones_like(y))[0][:, 0]


@pytest.mark.parametrize("activation", activations.ACTIVATIONS)
@pytest.mark.parametrize("implementation", [*NATIVE, TRITON])
def test_activations_over_the_whole_range_and_at_nan(implementation, activation):
    values = np.float32([*np.linspace(-12, 12, 1000), -1e15, -200, -88, 88, 200, 1e15, np.nan])
    got, slope = one_unit(activation, values, implementation)
    want = loops.ACTIVATIONS[activation](*[values.astype(np.float64)] * (2 if activation.endswith("glu") else 1))
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=2e-6)
    assert np.isfinite(slope[:-1]).all()


@pytest.mark.parametrize("activation", activations.ACTIVATIONS)
def test_no_activation_takes_a_minimum_or_maximum_which_in_triton_hides_nan(activation):
    function = activations.Activation.checked(activation, None)
    traced = jax.make_jaxpr(function)(*[jnp.ones(2)] * (2 if function.is_gated else 1))
    assert not re.search(r"= (min|max|clamp) ", str(traced))


@pytest.mark.parametrize("implementation", IN_FLOAT32)
def test_only_the_gradients_asked_for(implementation):
    rng, kept = np.random.default_rng(0), np.ones((9, 2), bool)
    kernels, x = list(rng.standard_normal((3, 2, 4, 4), np.float32)), rng.standard_normal((9, 4), np.float32)
    plan = make_plan(rng.integers(0, 2, (9, 2)), kept, 2)

    def loss(up, gate, down, x):
        return (fused.mix(make_network("swiglu", [up, gate, down]), x, 1.0 * kept, plan, implementation) ** 2).sum()

    every = jax.grad(loss, (0, 1, 2, 3))(*kernels, x)
    for index in (1, 3):
        np.testing.assert_allclose(jax.grad(loss, index)(*kernels, x), every[index], rtol=1e-5)


def test_weights_of_the_wrong_shape_reach_no_kernel():
    kept, square = np.ones((3, 1), bool), jnp.ones((2, 4, 4))
    arguments = jnp.ones((3, 4)), 1.0 * kept, make_plan(0 * kept, kept, 2)
    with pytest.raises(UsageError, match=r"need kernels of shapes .* and have \[\(1, 4, 4\)"):
        fused.mix(make_network("relu", [square[:1], square]), *arguments)
    with pytest.raises(UsageError, match=r"need biases of \(2, 4\), not \(2, 3\)"):
        fused.mix(make_network("relu", [square, square], [None, jnp.ones((2, 3))]), *arguments)
