import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moe
from moe.ops.split_product import split_product
from tests.ops.trials import normal, with_gradients


def test_bfloat16_rows_get_float32_accuracy():
    rng = np.random.default_rng(0)
    given = normal(rng, "float32", 4, 64, 24), normal(rng, "bfloat16", 4, 64, 256), normal(rng, "float32", 256, 24)
    out, x_grad, matrix_grad = with_gradients(split_product, *given)
    grad, x, matrix = (array.astype(np.float64) for array in given)
    # Sums of about 16. With two pieces in place of three, they would be off by 2e-4.
    np.testing.assert_allclose(out, x @ matrix, atol=8e-5, rtol=0)
    np.testing.assert_allclose(matrix_grad, np.einsum("bsd,bsn->dn", x, grad), atol=8e-5, rtol=0)
    assert (np.asarray(x_grad) == (grad @ matrix.T).astype(jnp.bfloat16)).mean() > 0.99


def test_forward_mode_and_second_derivatives():
    rng = np.random.default_rng(0)
    x, matrix = normal(rng, "bfloat16", 1, 5, 3), normal(rng, "float32", 3, 2)
    rows = x[0].astype(np.float64)
    hessian = jax.hessian(lambda matrix: (split_product(x, matrix) ** 2).sum() / 2)(matrix)
    np.testing.assert_allclose(hessian, np.einsum("ik,jl->ijkl", rows.T @ rows, np.eye(2)), atol=1e-5)


def test_a_layer_routes_bfloat16_as_it_does_the_same_values_in_float32_and_keeps_no_copy():
    layer = moe.MoE(192, 8, 64, 8, None, rngs=nnx.Rngs(0))
    x = jnp.asarray(normal(np.random.default_rng(0), "bfloat16", 2, 1024, 192))
    assert (layer.route(x).experts == layer.route(x.astype("float32")).experts).mean() > 0.999
    kept = jax.tree.leaves(jax.eval_shape(lambda layer, x: jax.vjp(lambda f, x: f(x)[0], layer, x)[1], layer, x))
    assert {array.dtype.name for array in kept if array.size == x.size} == {"bfloat16"}
