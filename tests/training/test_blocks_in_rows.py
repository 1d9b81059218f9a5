"""The figures of each block in a row, against the weights of two steps and a forward pass written out."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from tests.training.small import train_small

TOKENS = np.random.default_rng(0).integers(0, 256, 17)
KEYS = (
    *("data.path=null", f"data.source={__name__}:one_example", "model.num_layers=2", "model.dense_layers=[0]"),
    *("model.moe.router_options.noise=0", "model.moe.router_options.bias_update_rate=0", "model.init_scale=3"),
    *("model.moe.eval_capacity_factor=1.0", "train.steps=3", "checkpoint.every=1"),
)


def one_example(split, seq_len):
    return [{"tokens": TOKENS if split == "train" else TOKENS[::-1]}] * 8


def norms(state):
    blocks = (jax.tree.leaves(state["blocks"][block]) for block in (0, 1))
    return [np.sqrt(sum(np.square(np.asarray(x)).sum() for x in arrays)) for arrays in blocks]


def largest_logit(attention, x, visible):
    def heads(projection):
        own = projection(x)[0].reshape(x.shape[1], -1, 4)
        turned = (own[..., :2] + 1j * own[..., 2:]) * np.exp(1j * np.arange(len(own))[:, None, None] * [1, 0.01])
        return jnp.concatenate([turned.real, turned.imag], -1)

    logits = jnp.einsum("qhd,khd->hqk", heads(attention.query), heads(attention.key)) / 2
    return logits.max(where=visible, initial=-np.inf)


@jax.jit
def by_hand(model, tokens, visible):
    x, found = model.embedded(tokens), {"activation_rms": [], "max_attention_logit": [], "max_router_logit": []}
    for block in model.blocks:
        found["max_attention_logit"].append(largest_logit(block.attention, block.attention_norm(x), visible))
        x += block.attention(block.attention_norm(x))
        normed, network = block.feed_forward_norm(x), block.feed_forward
        is_sparse = isinstance(network, moe.MoE)
        found["max_router_logit"].append(network.route(normed).logits.max() if is_sparse else None)
        x += network(normed)[0] if is_sparse else network(normed)
        found["activation_rms"].append(jnp.sqrt(jnp.square(x).mean()))
    return found


@pytest.mark.parametrize(
    "keys",
    [
        (),
        pytest.param(("optimizer.name=lomo",), marks=pytest.mark.slow),
        pytest.param(
            ("mesh.expert=2", "mesh.tensor=2", "mesh.fsdp=2", "mesh.sequence_parallel=true"), marks=pytest.mark.slow
        ),
        pytest.param(("optimizer.name=lomo", "optimizer.clip_norm=null"), marks=pytest.mark.exhaustive),
        pytest.param(("train.microbatches=2", "model.remat=true"), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_row_has_the_norms_and_the_largest_logits_of_its_step(keys, tmp_path):
    run = train_small(tmp_path, *KEYS, "train.log_blocks=true", *keys)
    model, tokens = run.model(step=2), TOKENS[None, :-1]

    def loss(model):
        losses, stats = model.token_losses(tokens, TOKENS[None, 1:])
        return losses.mean() + stats.aux_loss

    before, after = (nnx.state(own, nnx.Param) for own in (model, run.model(step=3)))
    want = by_hand(model, tokens, np.tri(16, dtype=bool))
    want["grad_norm"] = norms(nnx.jit(nnx.grad(loss))(model))
    want["update_norm"] = norms(jax.tree.map(np.subtract, after, before))
    chex.assert_trees_all_close(run.metrics[-1]["blocks"], want, rtol=1e-3)
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert all(tag in events.read_bytes() for tag in (b"update_norm/block_0", b"max_router_logit/block_1"))


@pytest.mark.parametrize("length", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_padding_other_documents_and_tokens_outside_the_window_do_not_count(length):
    model = moe.Transformer(256, 8, 3, 2, sliding_window=3, scan_blocks=True, init_scale=3, rngs=nnx.Rngs(0))
    tokens, at = np.random.default_rng(0).integers(0, 256, (1, length)), np.arange(length)
    want = by_hand(model, tokens, np.tri(length, dtype=bool) & (at[:, None] - at < 3))
    twice = np.concatenate([tokens, tokens, tokens[:, :5] // 2], 1)
    place = np.arange(twice.shape[1])[None]
    got = model.measure_blocks(twice, place < 2 * length, segment_ids=place // length)
    for name in ("activation_rms", "max_attention_logit"):
        assert [float(block[name]) for block in got] == pytest.approx(np.array(want[name]), rel=1e-4)


def test_the_first_block_without_figures_is_the_one_that_fails():
    model = moe.Transformer(256, 8, 3, 2, rngs=nnx.Rngs(0))
    model.blocks[1].attention_norm.scale[...] *= np.nan
    figures = jax.device_get(model.measure_blocks(TOKENS[None]))
    assert [np.isnan(list(block.values())).tolist() for block in figures] == [[False] * 2, [True] * 2, [True] * 2]


class Stack(nnx.Module):
    def __init__(self, vocab_size, d_model, *, rngs):
        self.embed = nnx.Embed(vocab_size, d_model, rngs=rngs)
        self.gains = nnx.List([nnx.Param(jnp.ones(d_model))])
        self.layers = nnx.List([nnx.Linear(d_model, d_model, rngs=rngs) for _ in range(3)])

    def __call__(self, tokens, mask=None, *, segment_ids=None):
        x = self.embed(tokens) * self.gains[0]
        return self.embed.attend(self.layers[2](self.layers[0](x)))


@pytest.mark.slow
def test_a_model_of_your_own_has_the_norms_of_its_largest_list(tmp_path):
    keys = "model.moe=null", f"model.architecture={__name__}:Stack", "train.steps=1", "model.d_model=8"
    (row,) = moe.train(
        None, [*KEYS[:2], "train.seq_len=16", "train.batch_size=8", *keys, f"run_dir={tmp_path}"]
    ).metrics
    assert sorted(row["blocks"]) == ["grad_norm", "update_norm"]
    assert [norm > 0 for norm in row["blocks"]["grad_norm"]] == [True, False, True]


class Looped(moe.Block):
    def __call__(self, x, context):
        return jax.lax.fori_loop(0, 2, lambda _, x: x + context.mix(self.attention, self.attention_norm(x)), x)


class WithRegisters(moe.Block):
    def __call__(self, x, context):
        return x + context.mix(self.attention, jnp.pad(x, ((0, 0), (2, 0), (0, 0))))[:, 2:]


@pytest.mark.parametrize("block", [Looped, WithRegisters])
def test_attention_inside_a_loop_or_over_another_sequence_has_no_logit(block):
    model = moe.Transformer(256, 8, 1, 2, block=block, rngs=nnx.Rngs(0))
    (figures,) = model.measure_blocks(TOKENS[None], TOKENS[None] >= 0, right_padded=True)
    want = jnp.sqrt(jnp.square(model.hidden_states(TOKENS[None])[0]).mean())
    assert figures == {"activation_rms": pytest.approx(float(want), rel=1e-5)}


class Unmeasurable(moe.Block):
    def __call__(self, x, context):
        assert type(context) is moe.BlockContext
        return super().__call__(x, context)


@pytest.mark.slow
def test_a_block_that_cannot_be_measured_trains_with_the_two_norms(tmp_path):
    keys = f"model.block={__name__}:Unmeasurable", "model.moe=null", "train.log_blocks=true", "train.steps=1"
    with pytest.warns(moe.UsageWarning, match="no activations or logits by block"):
        (row,) = train_small(tmp_path, *keys, "optimizer.warmup_steps=0").metrics
    assert sorted(row["blocks"]) == ["grad_norm", "update_norm"]
