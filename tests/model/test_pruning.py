import functools

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe.model import weights
from tests.helpers import make_mesh, slow_if
from tests.training.small import FIXTURES

TOKENS = np.random.default_rng(0).integers(0, 256, (4, 12))


def make_model(layers=1, null_experts=0, **options):
    router = functools.partial(moe.TopKRouter, **options)
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=8, top_k=2, router=router, null_experts=null_experts)
    model = moe.Transformer(256, 8, layers, 2, moe=layer, rngs=nnx.Rngs(0))
    model.eval()
    return model


@pytest.mark.parametrize("axes", [slow_if(False, {}), slow_if(True, {"fsdp": 2, "expert": 2})], ids=str)
def test_a_pruned_model_routes_as_if_the_others_could_never_win(axes):
    keep = [[6, 1, 3, 0], [2, 4, 5, 7]]
    with jax.set_mesh(make_mesh(True, **axes) if axes else None):
        model = make_model(2, null_experts=1, use_bias=True, normalize=False, bias_update_rate=0.1)
        pruned = moe.prune_experts(model, keep)
        assert [array.shape[0] for name, array in weights.named(pruned).items() if ".experts." in name] == [4] * 6
        for layer, own in zip(model.moe_layers, keep, strict=True):
            layer.router.bias[...] += np.where(np.isin(np.arange(9), [*own, 8]), 0, -1e4).astype(np.float32)
        (got, stats), (want, whole) = pruned(TOKENS), model(TOKENS)
    np.testing.assert_allclose(got, want, atol=1e-5)
    np.testing.assert_array_equal(stats.kept, np.take_along_axis(np.asarray(whole.kept), np.array(keep), 1))


def test_ranks_follow_the_requests_and_groups_take_turns():
    model = make_model(score="sigmoid", expert_groups=2, top_groups=1)
    load = np.bincount(np.ravel(model.route(TOKENS)[0].experts), minlength=8)
    (ranks,) = moe.rank_experts(model, TOKENS)
    assert [load[ranks[group::2]].tolist() for group in (0, 1)] == [sorted(part)[::-1] for part in (load[:4], load[4:])]
    assert moe.prune_experts(model, [ranks[:4]]).moe_layers[0].num_experts == 4
    with pytest.raises(moe.UsageError, match="as many experts from each of the router's 2 groups"):
        moe.prune_experts(model, [[0, 1, 2, 4]])


@pytest.mark.parametrize("axes", [slow_if(False, {}), slow_if(True, {"fsdp": 2, "expert": 2})], ids=str)
def test_reap_ranks_by_the_mean_of_gate_times_output_norm(axes, tmp_path):
    model, text = make_model(null_experts=1, normalize=False), (FIXTURES / "corpus.txt").read_bytes()[:48]
    tokens = np.array([10, *text[:-1]]).reshape(4, 12)  # A file is read after a newline.
    (block,), (routing,) = model.blocks, jax.device_get(model.route(tokens))
    x = model.embedded(tokens)
    x = np.asarray(block.feed_forward_norm(x + block.attention(block.attention_norm(x))))
    up, gate, down = (np.asarray(linear.kernel[...]) for linear in block.feed_forward.experts.projections)
    seen = [[] for _ in range(8)]
    for *token, slot in np.argwhere(routing.kept):
        expert, row = routing.experts[*token, slot], x[*token]
        output = (row @ gate[expert] / (1 + np.exp(-row @ gate[expert])) * (row @ up[expert])) @ down[expert]
        seen[expert].append(routing.weights[*token, slot] * np.linalg.norm(output))
    want = [sorted(range(8), key=lambda expert: -np.mean(seen[expert] or 0))]

    (tmp_path / "text.txt").write_bytes(text)
    with jax.set_mesh(make_mesh(**axes) if axes else None):
        model = make_model(null_experts=1, normalize=False)
        assert moe.rank_experts(model, tokens, by="reap") == want != moe.rank_experts(model, tokens)
        assert moe.rank_experts(model, tmp_path / "text.txt", by="reap", tokenizer="bytes", seq_len=12) == want


@pytest.mark.slow
def test_from_a_ranking_on_text_to_an_export_that_trains_on(tmp_path):
    model, text = make_model(), FIXTURES / "corpus.txt"
    (ranks,) = moe.rank_experts(model, text, tokenizer="bytes", seq_len=16)
    (row,) = moe.evaluate(model, text, tokenizer="bytes", seq_len=16, capacity_factors=[None])
    assert np.array(row["layers"]["requested"][0])[ranks].tolist() == sorted(row["layers"]["requested"][0])[::-1]
    moe.hf.save(moe.prune_experts(model, [ranks[:3]]), tmp_path / "pruned")
    keys = {"init_from": tmp_path / "pruned", "run_dir": tmp_path / "run", "data.path": text, "mesh.data": 1}
    run = moe.train(None, keys | {"train": {"steps": 2, "seq_len": 16, "batch_size": 4, "sample_tokens": 0}})
    assert run.model().moe_layers[0].num_experts == 3


def test_experts_that_layers_share_are_cut_once_and_alike():
    model = make_model(2)
    first, second = model.moe_layers
    second.experts = first.experts
    pruned = moe.prune_experts(model, [[6, 1, 3]] * 2).moe_layers
    assert pruned[0].experts is pruned[1].experts
    np.testing.assert_array_equal(pruned[1].experts.up.kernel[...], first.experts.up.kernel[...][np.array([6, 1, 3])])
    with pytest.raises(moe.UsageError, match="share their experts"):
        moe.prune_experts(model, [[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ([0, 1], "a list of expert numbers for each"),
        ([[0, 1]], "has 1 list, for 2 MoE layers"),
        ([[0, 1], [0, 8]], r"keep\[1\] holds 8"),
        ([[0, 0], [0, 1]], "twice"),
        ([[0], [1]], "fewer than top_k=2"),
    ],
)
def test_mistakes_are_named(keep, message):
    with pytest.raises(moe.UsageError, match=message):
        moe.prune_experts(make_model(2), keep)
