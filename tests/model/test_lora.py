import chex
import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe.model import weights
from tests.helpers import exhaustive_if, make_mesh
from tests.model.test_transformer import TOKENS, make_model


def with_trained_adapters(**options):
    model, rng = (
        moe.add_lora(make_model(1, {"shared_experts": 1}), 2, alpha=6, rngs=nnx.Rngs(1), **options),
        np.random.default_rng(0),
    )
    factors = {name: x for name, x in weights.named(model).items() if name.endswith("adapter.b")}
    weights.assign(model, {name: x + rng.normal(0, 0.1, x.shape).astype("f") for name, x in factors.items()})
    return model


def test_adapters_start_as_nothing_and_merge_into_the_same_logits():
    base = make_model(1, {"shared_experts": 1})
    np.testing.assert_allclose(moe.add_lora(base, 2, rngs=nnx.Rngs(1))(TOKENS)[0], base(TOKENS)[0], atol=1e-5)
    tuned = with_trained_adapters()
    merged, want = moe.merge_lora(tuned), tuned(TOKENS)[0]
    assert not np.allclose(want, base(TOKENS)[0], atol=0.1)
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    np.testing.assert_allclose(merged(TOKENS)[0], want, atol=1e-5)
    up = tuned.moe_layers[0].experts.up
    sum_ = up.kernel[3] + 3 * up.adapter.a[3] @ up.adapter.b[3]
    np.testing.assert_allclose(merged.moe_layers[0].experts.up.kernel[3], sum_, atol=1e-6)


@pytest.mark.slow
def test_adapters_give_and_merge_into_the_same_on_a_mesh():
    def results():
        tuned = with_trained_adapters()
        return jax.device_get((tuned(TOKENS)[0], moe.merge_lora(tuned).moe_layers[0].experts.up.kernel[...]))

    want = results()
    with jax.set_mesh(make_mesh(True, fsdp=2, expert=2, tensor=2)):
        chex.assert_trees_all_close(results(), want, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, exhaustive_if(True, False)])
def test_a_tokens_vector_moves_alone_on_any_mesh_and_merges(is_tied):
    ids, rows = [int(TOKENS[0, 1]), int(TOKENS.max())], np.linspace(-1, 1, 32, dtype="f").reshape(2, 16)

    def make():
        return make_model(1, moe=None, tie_embeddings=is_tied)

    def tuned():
        model = moe.add_lora(make(), 2, tokens=ids, rngs=nnx.Rngs(1))
        (model.embed if is_tied else model.head).adapter.rows[...] += rows
        return model

    plain = make()
    if is_tied:
        plain.embed.embedding[...] = plain.embed.embedding[...].at[np.array(ids)].add(rows)
    else:
        plain.head.kernel[...] = plain.head.kernel[...].at[:, np.array(ids)].add(rows.T)
    logits = jax.jit(lambda model: model(TOKENS)[0])
    with jax.set_mesh(make_mesh(True, fsdp=2, tensor=2)):
        found = [np.asarray(logits(model)) for model in (tuned(), moe.merge_lora(tuned()))]
    np.testing.assert_allclose(found, [logits(plain)] * 2, atol=1e-5)
    with pytest.raises(moe.UsageError, match="within the vocabulary"):
        moe.add_lora(plain, 2, tokens=[plain.vocab_size], rngs=nnx.Rngs(1))


def test_targets_pick_the_matrices():
    def adapted(target, **settings):
        model = nnx.eval_shape(lambda: moe.add_lora(make_model(2, **settings), 2, targets=[target], rngs=nnx.Rngs(1)))
        return {".".join(name.split(".")[1:3]) for name in weights.named(model) if ".adapter." in name}

    assert adapted("attention", moe_every=2) == {"0.attention", "1.attention"}
    assert (adapted("dense", moe_every=2), adapted("experts", moe_every=2)) == ({"0.feed_forward"}, {"1.feed_forward"})
    with pytest.raises(moe.UsageError, match="no plain matrices"):
        adapted("dense")


def test_upcycling_keeps_what_adapters_learned_and_other_experts_refuse_them():
    tuned = moe.add_lora(make_model(1, moe=None), 2, rngs=nnx.Rngs(1))
    tuned.blocks[0].feed_forward.down.adapter.b[...] += np.arange(16) / 16
    np.testing.assert_allclose(moe.upcycle(tuned, 4, 2, rngs=nnx.Rngs(0))(TOKENS)[0], tuned(TOKENS)[0], atol=1e-5)
    with pytest.raises(moe.UsageError, match="TensorTrainExperts takes no adapters"):
        nnx.eval_shape(lambda: moe.add_lora(make_model(1, {"experts": "tensor_train"}), 2, rngs=nnx.Rngs(1)))
