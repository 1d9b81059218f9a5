import json
import shutil

import numpy as np
import pytest
from flax import nnx

import moe
from moe import cli
from tests.training.small import FIXTURES, SMALL, train_small

RUN, LLAMA, TEXT = FIXTURES / "run_v1", FIXTURES / "llama", FIXTURES / "corpus.txt"
TOKENS = np.arange(32).reshape(2, 16)
TRAINING = [word for word in SMALL if not word.startswith(("model.", "train.steps"))]


def test_an_edited_model_loads_as_it_was_saved_and_only_starts_new_runs(tmp_path):
    model = moe.prune_experts(moe.load(RUN), [[3, 0, 1]])
    model.set_capacity(0.5)
    model.moe_layers[0].drop = "paced"
    model.moe_layers[0].router.scale = 2.0
    model.norm.scale[...] *= 2
    run = moe.save(model, tmp_path / "saved", like=RUN)
    np.testing.assert_array_equal(run.model()(TOKENS)[0], model(TOKENS)[0])
    layer = run.config["model"]["moe"]
    assert (layer["num_experts"], layer["capacity_factor"], layer["drop"]) == (3, 0.5, "paced")

    with pytest.raises(moe.UsageError, match="exists and is not empty"):
        moe.save(model, run.path, like=RUN)
    for words in ([f"run_dir={run.path}"], [f"branch_from={run.path}", f"run_dir={tmp_path / 'branch'}"]):
        with pytest.raises(moe.UsageError, match=r"neither resumed nor branched. Train it with init_from="):
            moe.train(None, words)


def test_a_change_that_the_config_does_not_describe_is_refused_and_leaves_nothing(tmp_path):
    model = moe.load(RUN)
    model.blocks[0].attention.window = 4
    with pytest.raises(moe.UsageError, match=r"blocks\.0\.attention\.window is 4, and not None.*overrides="):
        moe.save(model, tmp_path / "saved", like=RUN)
    overrides = {"model.sliding_window": 4}
    model.extra = nnx.Param(np.ones(2))
    with pytest.raises(moe.UsageError, match=r"extra is \[2\], and not absent"):
        moe.save(model, tmp_path / "saved", like=RUN, overrides=overrides)
    del model.extra
    model.norm.__class__ = type("RMSNorm", (moe.RMSNorm,), {"__module__": "mine"})
    with pytest.raises(moe.UsageError, match=r"norm is 'mine\.RMSNorm', and not"):
        moe.save(model, tmp_path / "saved", like=RUN, overrides=overrides)
    model.norm.__class__ = moe.RMSNorm
    model.norm.scale[...] /= 0
    with pytest.raises(moe.UsageError, match=r"cannot be saved: norm\.scale is not finite"):
        moe.save(model, tmp_path / "saved", like=RUN, overrides=overrides)
    assert not list(tmp_path.iterdir())

    model.norm.scale[...] = np.ones(model.norm.scale.shape, np.float32)
    run = moe.save(model, tmp_path / "saved", like=RUN, overrides=overrides)
    assert run.model().blocks[0].attention.window == 4


@pytest.mark.slow
def test_an_upcycled_published_model_reads_text_as_published_and_takes_lora(tmp_path, capsys):
    like = shutil.copytree(LLAMA, tmp_path / "llama")
    (like / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    model = moe.add_lora(moe.upcycle(moe.hf.load(like), 4, 2, rngs=nnx.Rngs(0)), rank=2, rngs=nnx.Rngs(1))
    run = moe.save(model, tmp_path / "saved", like=like)
    prompts = ["the state", [{"role": "user", "content": "the union"}]]
    want = moe.generate(like, prompts, max_new_tokens=4, temperature=0)
    (scores,) = moe.evaluate(like, TEXT)
    shutil.rmtree(like)
    assert moe.generate(run, prompts, max_new_tokens=4, temperature=0) == want
    assert moe.evaluate(run, TEXT)[0]["loss"] == pytest.approx(scores["loss"], rel=1e-5)

    assert cli.main(["export", str(run.path), str(tmp_path / "out")]) == 0
    exported, published = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "out", LLAMA))
    for key in ("bos_token_id", "eos_token_id", "max_position_embeddings"):
        assert exported[key] == published[key]

    capsys.readouterr()
    words = f"init_from={run.path}", f"run_dir={tmp_path / 'lora'}", "model.lora.rank=2", "train.steps=1"
    tuned = moe.train(None, [*TRAINING, *words, "optimizer.learning_rate=1e-30"])
    assert "trained on" not in capsys.readouterr().err
    shutil.rmtree(run.path)
    np.testing.assert_allclose(tuned.model()(TOKENS)[0], model(TOKENS)[0], atol=1e-5)


@pytest.mark.slow
def test_training_on_from_a_saved_model_is_training_on_from_its_run(tmp_path):
    first = train_small(tmp_path / "first", "train.steps=2", "model.moe.null_experts=1")
    saved = moe.save(first.model(), tmp_path / "saved", like=first)
    direct, through = (
        moe.train(None, [*TRAINING, "train.steps=2", f"init_from={source.path}", f"run_dir={source.path}-next"])
        for source in (first, saved)
    )
    assert [row["loss"] for row in through.metrics] == [row["loss"] for row in direct.metrics]
    assert (through.path / "trained_before.npy").read_bytes() == (first.path / "trained_on.npy").read_bytes()


class Doubling(moe.Block):
    def __call__(self, x, context):
        return x + 2 * context.feed_forward(self.feed_forward, self.feed_forward_norm(x))


class Bypassing(moe.Block):
    def __call__(self, x, context):
        return x + self.feed_forward(x)


def test_a_users_block_is_upcycled_if_it_can_route_and_saved_under_its_name(tmp_path):
    def upcycled(block):
        dense = moe.Transformer(96, 8, 1, 2, d_hidden=8, block=block, rngs=nnx.Rngs(0))
        return moe.upcycle(dense, 2, 1, rngs=nnx.Rngs(1))

    with pytest.raises(moe.UsageError, match=r"Bypassing fails with experts.*context\.feed_forward"):
        upcycled(Bypassing)
    with pytest.raises(moe.UsageError, match=r"is '.*Doubling', and not 'moe.model.block.Block'"):
        moe.save(model := upcycled(Doubling), tmp_path / "saved", like=LLAMA)
    moe.save(model, tmp_path / "saved", like=LLAMA, overrides={"model.block": Doubling})
    with pytest.raises(moe.UsageError, match="allow_import=True"):
        moe.load(tmp_path / "saved")
