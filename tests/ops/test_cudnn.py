"""The call to cuDNN, traced through JAX's own checks with stand-ins for the card and the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from moe.ops.attention import by_cudnn, causal_attention


@pytest.mark.parametrize("seq", [1, 127, 128])
def test_cudnn_takes_gradients_at_any_length(seq, monkeypatch):
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda _: True)
    query = jax.ShapeDtypeStruct((2, seq, 4, 64), "bfloat16")
    traced = jax.make_jaxpr(jax.grad(lambda x: by_cudnn(x, x, x, None).sum()))(query)
    assert "dot_product_attention_bwd" in str(traced)
    assert traced.out_avals[0].shape == query.shape


@pytest.mark.parametrize("window", [None, 3])
def test_padding_for_cudnn_changes_no_result(window, monkeypatch):
    by_name = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: by_name(*a, **k))
    x = jnp.asarray(np.random.default_rng(0).standard_normal((2, 7, 2, 8), np.float32))
    np.testing.assert_allclose(by_cudnn(x, x, x, window), causal_attention(x, x, x, window=window), atol=1e-5)
