"""`train.ema_decay`, against an average taken over the checkpoints of a run without it."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import moe
from tests.training.small import FIXTURES, stored, train_small

PLAIN = "checkpoint.every=1", "checkpoint.keep=null", "optimizer.schedule=constant", "model.moe.router_options={}"
SCHEDULE_FREE = "optimizer.name=optax.contrib:schedule_free_adamw"
pytestmark = pytest.mark.xdist_group("averages")


def weights(run, **options):
    return nnx.state(moe.load(run, **options), nnx.Param)


def average(run, steps, decay=0.8):
    shares = decay ** np.arange(len(steps))[::-1]
    return jax.tree.map(lambda *own: np.average(own, 0, shares), *(weights(run, step=step) for step in steps))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("plain"), *PLAIN)


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("averaged"), *PLAIN, "train.ema_decay=0.8")


def test_training_is_the_same_and_the_average_is_evaluated_loaded_and_exported(plain, averaged, tmp_path):
    assert [row["loss"] for row in averaged.metrics] == pytest.approx([row["loss"] for row in plain.metrics], rel=1e-6)
    chex.assert_trees_all_close(weights(averaged), average(plain, range(1, 7)), atol=1e-5)
    text = np.frombuffer((FIXTURES / "corpus.txt").read_bytes() + b"\n", np.uint8)[-150:].astype(int)
    losses, _ = moe.load(averaged).token_losses(text[:144].reshape(9, 16), text[1:145].reshape(9, 16))
    assert averaged.summary["val_loss"] == pytest.approx(float(losses.mean()), rel=1e-5) != plain.summary["val_loss"]
    sizes = plain.summary["optimizer_bytes"] + plain.summary["parameter_bytes"] + 4
    assert averaged.summary["optimizer_bytes"] == sizes
    moe.hf.save(moe.load(averaged), tmp_path)
    np.testing.assert_array_equal(moe.hf.load(tmp_path).embed.embedding[...], weights(averaged).embed.embedding[...])


def test_it_resumes_and_branches_exactly(averaged, tmp_path):
    for steps in (3, 6):
        train_small(tmp_path / "resumed", *PLAIN, "train.ema_decay=0.8", f"train.steps={steps}")
    train_small(tmp_path / "branch", *PLAIN, f"branch_from={averaged.path / 'checkpoints/2'}")
    assert stored(tmp_path / "resumed", 6) == stored(tmp_path / "branch", 6) == stored(averaged, 6)


def test_a_branch_may_start_or_end_it(plain, averaged, tmp_path):
    on = train_small(tmp_path / "on", *PLAIN, f"branch_from={plain.path / 'checkpoints/3'}", "train.ema_decay=0.8")
    chex.assert_trees_all_equal(weights(on, step=3), weights(plain, step=3))
    chex.assert_trees_all_close(weights(on), average(plain, range(4, 7)), atol=1e-5)
    off = train_small(
        tmp_path / "off", *PLAIN, f"branch_from={averaged.path / 'checkpoints/3'}", "train.ema_decay=null"
    )
    chex.assert_trees_all_close(weights(off), weights(plain), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        (SCHEDULE_FREE,),
        pytest.param(("optimizer.name=lomo",), marks=pytest.mark.exhaustive),
        pytest.param(("mesh.fsdp=2", "mesh.expert=2"), marks=pytest.mark.exhaustive),
        pytest.param(("model.lora.rank=2", "init_from={}"), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_it_averages_whatever_would_be_evaluated_without_it(keys, averaged, tmp_path):
    keys = *PLAIN, *(key.format(averaged.path) for key in keys), "train.steps=3"
    without, run = train_small(tmp_path / "without", *keys), train_small(tmp_path / "run", *keys, "train.ema_decay=0.8")
    chex.assert_trees_all_close(weights(run), average(without, range(1, 4)), atol=1e-5)


@pytest.mark.parametrize("keys", [("train.ema_decay=0.8",), pytest.param((SCHEDULE_FREE,), marks=pytest.mark.slow)])
def test_a_warm_start_takes_the_average_and_its_optimizer_starts_from_those_weights(keys, averaged, tmp_path):
    run = train_small(tmp_path, *PLAIN, f"init_from={averaged.path}", "optimizer.learning_rate=1e-7", *keys)
    chex.assert_trees_all_close(weights(run), weights(averaged), atol=1e-5)


def narrow(vocab_size, *, rngs):
    model = moe.Transformer(vocab_size, 8, 1, 2, rngs=rngs)
    model.norm.scale = nnx.Param(model.norm.scale[...].astype("bfloat16"))
    return model


def test_weights_too_narrow_to_average_are_refused(tmp_path):
    keys = f"model.architecture={__name__}:narrow", "model.moe=null", "train.ema_decay=0.999", f"run_dir={tmp_path}"
    with pytest.raises(moe.UsageError, match="average of bfloat16 weights"):
        moe.train(None, [f"data.path={FIXTURES / 'corpus.txt'}", "train.seq_len=16", *keys])
