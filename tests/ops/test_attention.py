import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe.errors import UsageError
from moe.ops import cross_entropy as cross_entropy_module
from moe.ops.attention import causal_attention
from moe.ops.cross_entropy import logit_terms
from tests.helpers import NATIVE, ON_GPU, TRITON, compiling_for, needs_gpu_compiler, slow_if
from tests.ops.test_dot_compiled import NO_SPILLS


def with_gradients(f, grad, *inputs):
    out, pull_back = jax.vjp(f, *inputs)
    return out, *pull_back(grad)


@pytest.mark.parametrize("implementation", [*NATIVE, "strips", "blockwise", TRITON])
@pytest.mark.parametrize(
    ("seq", "kv_heads", "padded"), [(1, 4, False), (100, 1, True), slow_if(not ON_GPU, 601, 2, False), (601, 4, True)]
)
def test_attention_equals_jax_own(implementation, seq, kv_heads, padded):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, seq, heads, 8), np.float32) for heads in (4, 4, kv_heads, kv_heads)]
    # The first sequence starts with a whole block of padding.
    mask = (np.arange(seq) > [[seq // 2], [-1]]) & (rng.random((2, seq)) < 0.8) if padded else None
    visible = None if mask is None else mask[:, None, None] | np.eye(seq, dtype=bool)

    def ours(*inputs):
        return causal_attention(*inputs, mask, implementation=implementation)

    def theirs(*inputs):
        return jax.nn.dot_product_attention(*inputs, mask=visible, is_causal=True)

    got, want = (jax.jit(with_gradients, static_argnums=0)(f, *arrays) for f in (ours, theirs))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("implementation", [*NATIVE, "strips", "blockwise", TRITON])
@pytest.mark.parametrize(("packed", "window"), [(True, None), (False, 202), (True, 40)])
def test_segments_windows_and_sinks_equal_a_plain_softmax(implementation, packed, window):
    rng, seq = np.random.default_rng(0), 603
    arrays = [rng.standard_normal((2, seq, heads, 8), np.float32) for heads in (4, 4, 2, 2)]
    # Blocks hold 201, 96, 64 or 32 tokens. Segments start just before an edge, on one, and just after.
    segments = (
        np.stack([np.digitize(np.arange(seq), starts) for starts in ([63, 200, 402, 512], [1, 202, 577])]) * packed
    )
    distance = np.arange(seq)[:, None] - np.arange(seq)
    visible = (segments[:, :, None] == segments[:, None]) & (distance >= 0) & (distance < (window or seq))

    def ours(*inputs):
        *projections, sinks = inputs
        ids = segments if packed else None
        return causal_attention(*projections, None, ids, sinks, window=window, implementation=implementation)

    def plain(query, key, value, sinks):
        weights = jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", query, key.repeat(2, 2)) / 8**0.5) * visible[:, None]
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value.repeat(2, 2))

    got, want = (jax.jit(with_gradients, static_argnums=0)(f, *arrays, np.arange(4.0)) for f in (ours, plain))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("implementation", [*NATIVE, "blockwise", TRITON])
def test_blocks_that_are_wholly_masked_are_never_read(implementation):
    """A value of NaN spoils any product that it enters, whatever its weight."""
    ones = np.ones((2, 1024, 1, 8), np.float32)
    segments = np.arange(1024) >= np.array([[256], [768]])
    value = np.where(segments[..., None, None], ones, np.nan)
    out = causal_attention(ones, ones, value, None, segments, implementation=implementation)
    np.testing.assert_allclose(out[segments], 1, rtol=1e-5)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("seq", "window"), [(512, None), (511, 100)])
def test_cudnn_equals_blockwise(seq, window):
    inputs = [
        jax.random.normal(jax.random.key(i), (2, seq, heads, 64), "bfloat16") for i, heads in enumerate((4, 2, 2))
    ]
    got, want = (causal_attention(*inputs, window=window, implementation=name) for name in ("cudnn", "blockwise"))
    np.testing.assert_allclose(got.astype("float32"), want.astype("float32"), atol=0.03)


def test_cudnn_by_name_does_not_fall_back():
    with pytest.raises(UsageError, match="needs bfloat16 or float16"):
        causal_attention(*[jnp.ones((1, 4, 2, 8))] * 3, implementation="cudnn")


def test_operands_that_do_not_go_together_reach_no_kernel():
    query = jnp.ones((1, 4, 2, 8))
    with pytest.raises(UsageError, match="need one type, got float32, float8_e4m3fn and float32"):
        causal_attention(query, query.astype("float8_e4m3fn"), query)
    with pytest.raises(UsageError, match="do not go with keys"):
        causal_attention(query, query[:, :3], query[:, :3])


def temporaries(f, *shapes):
    return jax.jit(with_gradients, static_argnums=0).lower(f, *shapes).compile().memory_analysis().temp_size_in_bytes


@needs_gpu_compiler
def test_attention_on_a_gpu_never_holds_the_scores():
    with compiling_for("h100") as array:
        assert temporaries(causal_attention, *[array((1, 16384, 8, 64), "float32")] * 4) < 8 * 16384**2 * 4 / 20


@needs_gpu_compiler
@pytest.mark.parametrize(("chip", "dtype", "dim"), [("h100", "bfloat16", 128), ("a100", "float32", 24)])
def test_packed_attention_compiles_to_the_triton_kernels_without_spills(chip, dtype, dim):
    def attend(query, key, value):
        return causal_attention(query, key, value, None, query[..., 0, 0] > 0)

    with compiling_for(chip) as array:
        shapes = [array((2, 8765, heads, dim), dtype) for heads in (32, 32, 8, 8)]
        lowered = jax.jit(with_gradients, static_argnums=0).lower(attend, *shapes)
        compiled = lowered.compile(NO_SPILLS)
    assert all(f"attention_{name}" in compiled.as_text() for name in ("forward", "query_grad", "key_grad"))


def cross_entropy(head, hidden, targets):
    return logit_terms(head, hidden, targets) @ jnp.array([1.0, -1.0])


@pytest.mark.parametrize("chunk_logits", [1 << 20, 300])
def test_cross_entropy(chunk_logits, monkeypatch):
    monkeypatch.setattr(cross_entropy_module, "CHUNK_LOGITS", chunk_logits)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(3, 17), (5, 20), (3, 17, 5)]]
    targets = rng.integers(0, 20, (3, 17))

    def plain(head, hidden):
        return -jnp.take_along_axis(jax.nn.log_softmax(hidden @ head), targets[..., None], -1)[..., 0]

    got = with_gradients(lambda *inputs: cross_entropy(*inputs, targets), *arrays)
    chex.assert_trees_all_close(got, with_gradients(plain, *arrays), atol=1e-5)


def test_chunked_cross_entropy_in_bfloat16_and_its_second_derivative(monkeypatch):
    rng = np.random.default_rng(0)
    grad, head, hidden = (rng.standard_normal(shape, np.float32) for shape in [(3, 17), (5, 20), (3, 17, 5)])
    targets = rng.integers(-2, 22, (3, 17))

    def results():
        curvature = jax.hessian(lambda head: cross_entropy(head, hidden, targets).sum())(head)
        narrow = with_gradients(
            lambda *inputs: cross_entropy(*inputs, targets), grad, head, hidden.astype(jnp.bfloat16)
        )
        return curvature, narrow

    whole = results()
    monkeypatch.setattr(cross_entropy_module, "CHUNK_LOGITS", 300)
    curvature, narrow = results()
    np.testing.assert_allclose(curvature, whole[0], atol=1e-4)
    chex.assert_trees_all_close(narrow, whole[1], atol=0.05, rtol=0.02)


def test_a_likely_target_keeps_its_small_gradient_in_bfloat16(monkeypatch):
    monkeypatch.setattr(cross_entropy_module, "CHUNK_LOGITS", 20)
    hidden, targets = jnp.ones((1, 16, 1), jnp.bfloat16), np.zeros((1, 16), np.int32)
    head_grad = jax.grad(lambda head: cross_entropy(head, hidden, targets).mean())(jnp.array([[28.0, 20.0]]))
    np.testing.assert_allclose(head_grad[0], np.array([-1, 1]) / (1 + np.exp(8)), rtol=0.01)


def test_the_log_of_the_total_in_one_pass():
    logits = np.float32(
        np.random.default_rng(0).normal(size=(4, 300)) * [[1], [100], [1], [0]] + [[0], [0], [-500], [7]]
    )
    logits[0, :200] = -np.inf
    want = np.logaddexp.reduce(logits.astype(float), axis=1)
    np.testing.assert_allclose(cross_entropy_module._log_total_in_one_pass(jnp.asarray(logits)), want, rtol=1e-6)


@needs_gpu_compiler
@pytest.mark.parametrize(("remat", "products", "bytes_per_logit"), [(False, 3, 2.5), (True, 4, 0.8)])
def test_the_loss_holds_the_softmax_in_bfloat16_or_under_remat_no_logits(remat, products, bytes_per_logit):
    def loss(head, hidden):
        return logit_terms(head, hidden, hidden.argmax(-1), remat=remat) @ jnp.array([1.0, -1.0])

    with compiling_for("h100") as array:
        shapes = array((32, 1024), "float32"), array((1024, 50_304), "float32"), array((32, 1024, 1024), "bfloat16")
        lowered = jax.jit(with_gradients, static_argnums=0).lower(loss, *shapes)
    assert sum("dot_general" in line and "50304" in line for line in lowered.as_text().splitlines()) == products
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 32 * 1024 * 50_304 * bytes_per_logit
