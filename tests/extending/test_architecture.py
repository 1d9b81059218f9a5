import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe
from moe import cli
from tests.extending import mine
from tests.training.small import FIXTURES, column, small_step, train_small

pytestmark = pytest.mark.xdist_group("own models")

NET = "model.architecture=tests.extending.mine:Net", "model.moe.router_options.noise=0", "model.num_layers=2"
BY_LAYER = "model.moe.capacity_factor=[0.5, null]"
TOKENS = np.random.default_rng(0).integers(0, 256, (4, 16))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("net"), *NET, BY_LAYER, "train.sample_tokens=8")


def greedy(model, prompt, count):
    """Each pass has one length, and the model is causal."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(jax.jit(lambda model, x: model(x)[0])(model, np.resize(ids, (1, 16)))[0, len(ids) - 1].argmax()))
    return ids[len(prompt) :]


def test_it_learns_and_each_layer_gets_its_own_capacity_and_balance(run):
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 0.3
    assert run.summary["causal"]
    assert "attention" not in run.summary["kernels"]
    model = run.model()
    assert isinstance(model, mine.Net)
    assert (model.up.capacity_factor, model.down.capacity_factor) == (0.5, None)
    requested = np.array([row["layers"]["requested"] for row in run.metrics])  # As stacked: down, and then up.
    moves = 0.01 * np.sign(requested.mean(-1, keepdims=True) - requested).sum(0)
    np.testing.assert_allclose(
        [model.down.router.selection_bias[...], model.up.router.selection_bias[...]], moves, atol=1e-6
    )
    assert not np.allclose(*moves)


def test_its_code_is_imported_only_on_request(run, tmp_path):
    with pytest.raises(moe.UsageError, match="allow_import"):
        moe.load(run)
    for key in ("init_from", "branch_from"):
        with pytest.raises(moe.UsageError, match=r"set model\.architecture=tests\.extending\.mine:Net yourself"):
            moe.train({key: run, "run_dir": tmp_path})


@pytest.mark.exhaustive
def test_a_branch_on_another_mesh_goes_on_as_the_run_did(run, tmp_path):
    mesh = "mesh.data=2", "mesh.fsdp=2", "mesh.expert=2"
    train_small(tmp_path, *NET, BY_LAYER, f"branch_from={run.path}/checkpoints/4", *mesh)
    assert column(tmp_path, "loss") == pytest.approx(column(run.path, "loss"), abs=1e-5)


def test_plain_matrices_are_made_split_under_fsdp():
    with small_step(*NET, "model.vocab_size=256", "mesh.fsdp=4") as step:
        params = step.initialize(0).params
    shards = [x[...].addressable_shards[0].data.shape for x in (params["embed"]["embedding"], params["head"]["kernel"])]
    assert shards == [(64, 8), (8, 64)]


def test_evaluation_equals_a_plain_loop_though_it_ignores_segments(run, tmp_path):
    texts = ["one", "and two", "three of them"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    model, total = run.model(), []
    for text in texts:
        ids = list(f"\n{text}\n".encode())
        logits = model(np.resize(ids, (1, 16)))[0][0, : len(ids) - 1]
        total += optax.softmax_cross_entropy_with_integer_labels(logits, np.array(ids[1:])).tolist()
    for subject, options in ((run, {"overrides": {"mesh.data": 1}}), (model, {"tokenizer": "bytes"})):
        (row,) = moe.evaluate(subject, tmp_path / "a.jsonl", capacity_factors=[None], **options)
        assert row["loss"] == pytest.approx(np.mean(total), abs=1e-5)


def test_it_generates_without_a_cache_up_to_its_last_position(run):
    model, prompts = run.model(), [[5, 6, 7, 8, 9], [200]]
    assert moe.generate(model, prompts, max_new_tokens=12, temperature=0) == [greedy(model, ids, 12) for ids in prompts]
    with pytest.raises(moe.UsageError, match=r"this Net does not use.*only dropless"):
        moe.generate(model, prompts, capacity_factor=1.0, group_length=16)


def test_a_benchmark_scores_it(run):
    from lm_eval.api.instance import Instance

    logits = run.model()(np.resize(list(b"ab cd"), (1, 16)))[0][0]
    want = sum(jax.nn.log_softmax(logits)[place, id_] for place, id_ in enumerate(b" cd", 1))
    adapter = moe.lm_eval_model(run, overrides={"mesh.data": 1})
    ((got, _),) = adapter.loglikelihood([Instance("loglikelihood", {}, ("ab", " cd"), 0)])
    assert got == pytest.approx(float(want), abs=1e-4)


def test_an_export_is_refused_by_name(run, tmp_path, capsys):
    assert cli.main(["export", str(run.path), str(tmp_path / "out"), "--allow-import"]) == 2
    assert "what Net does" in capsys.readouterr().err
    with pytest.raises(moe.UsageError, match="Capped"):
        moe.hf.save(mine.Capped(16, 8, 1, 2, rngs=nnx.Rngs(0)), tmp_path / "out")


def test_a_model_without_experts_is_recorded_as_dense(tmp_path, capsys):
    keys = {"model.architecture": mine.Bigram, "data.path": FIXTURES / "corpus.txt", "run_dir": tmp_path}
    keys |= {
        "model.num_heads": 2,
        "mesh.data": 1,
        "train": {"steps": 1, "seq_len": 8, "batch_size": 2, "sample_tokens": 0},
    }
    assert moe.train(keys).config["model"]["moe"] is None
    assert "has no argument for model.num_heads" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [mine.Capped, mine.CappedHead])
def test_what_a_subclass_overrides_holds_in_losses_and_generation(kind):
    model, plain = (each(256, 8, 1, 2, rngs=nnx.Rngs(0)) for each in (kind, moe.Transformer))
    want = optax.softmax_cross_entropy_with_integer_labels(np.tanh(plain(TOKENS)[0]), TOKENS)
    np.testing.assert_allclose(model.token_losses(TOKENS, TOKENS)[0], want, atol=1e-5)
    sampled, uncapped = (moe.generate(each, [[3]], max_new_tokens=12, temperature=0.05) for each in (model, plain))
    assert sampled != uncapped


def test_the_check_finds_a_model_that_peeks():
    models = [mine.Net(256, 8, moe=mine.LAYER, peeks=peeks, rngs=nnx.Rngs(0)) for peeks in (False, True)]
    reports = [moe.check_causality(nnx.view(model, deterministic=False), TOKENS) for model in models]
    assert [report.causal for report in reports] == [True, False]
    assert reports[1].position == reports[1].changed_from - 1


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Net", ["model.remat=true"], r"Net has no argument remat, so it cannot honour model\.remat"),
        ("Net", ["model.mixer=tests.extending.mine:Shift"], r"cannot honour model\.mixer"),
        ("Net", ["mesh.sequence_parallel=true"], r"cannot honour mesh\.sequence_parallel"),
        ("Net", ["optimizer.name=lomo"], r"lomo cannot honour model\.architecture"),
        ("Net", ["model.lora.rank=2"], r"lora needs the matrices of a moe\.Transformer"),
        ("Net", ["model.architecture_options.peek=1"], "peek is no option.*peeks"),
        ("Net", ["model.architecture_options.d_model=4"], "are both set"),
        ("Net", ["model.moe.top_k=9"], r"In model\.moe: top_k=9"),
        ("Forgetful", [], "2 MoE layers, and its stats are those of 1 call"),
        ("WithoutMask", [], r"called as model\(tokens, mask=None, \*, segment_ids=None\)\. WithoutMask is none"),
        ("Narrow", [], "Narrow gives 8 logits, and model.vocab_size is 256"),
        ("scaled", [], "cannot be called with"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, keys, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        train_small(tmp_path, f"model.architecture=tests.extending.mine:{name}", *keys)


def test_stats_stack_across_parts_and_a_layer_may_be_used_twice():
    model = moe.Transformer(256, 8, 12, 2, moe=mine.LAYER, rngs=nnx.Rngs(0))
    assert model.moe_layers == [block.feed_forward for block in model.blocks]
    layer = moe.MoE(8, 8, 4, 2, router=moe.TopKRouter(8, 4, 2, bias_update_rate=1, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    a, b, c = (layer(x)[1] for x in np.random.default_rng(1).normal(size=(3, 2, 9, 8)).astype("f"))
    stacked = moe.stack_stats([moe.stack_stats([a, b]), c])
    assert stacked.requested.tolist() == [own.requested.tolist() for own in (a, b, c)]
    assert stacked.aux_loss == pytest.approx((a.aux_loss + b.aux_loss + c.aux_loss) / 3)
    moe.layers.finding.update_balance(layer, stacked)
    load = stacked.requested.sum(0)
    assert layer.router.selection_bias[...].tolist() == np.sign(load.mean() - load).tolist()
