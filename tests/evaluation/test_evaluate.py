"""`moe.evaluate`. Its figures are checked against a plain loop through the command."""

import errno
import functools
import json
import os

import jax
import pytest
from flax import nnx

import moe
from moe import cli
from moe.data.tokenizer import train_bpe
from moe.evaluation import scoring
from tests.helpers import make_mesh
from tests.training.small import FIXTURES

RUN, TEXT = FIXTURES / "run_v1", FIXTURES / "corpus.txt"
ONE = {"mesh.data": 1}


def figures(rows):
    return [value for row in rows for value in (row["loss"], row["bits_per_byte"], row["drop_rate"])]


def test_a_run_a_model_and_the_command_agree(capsys):
    assert cli.main(["eval", str(RUN), str(TEXT), "--json", "--capacity-factors=none,0.5", "mesh.data=1"]) == 0
    want = json.loads(capsys.readouterr().out)["results"]
    assert moe.evaluate(moe.Run(RUN), TEXT, capacity_factors=[None, 0.5], overrides=ONE) == want
    options = {"tokenizer": "bytes", "capacity_factors": (None, [0.5])}
    with jax.set_mesh(make_mesh(True, expert=2)):
        model = moe.load(RUN)
        model.train()
        assert figures(moe.evaluate(model, [TEXT], **options)) == pytest.approx(figures(want), rel=1e-5)
    assert (model.moe_layers[0].deterministic, model.moe_layers[0].eval_capacity_factor) == (False, None)


def test_a_rule_that_needs_a_random_stream_can_be_tried_on_any_run():
    def row(*words):
        return moe.evaluate(RUN, TEXT, capacity_factors=[0.5], overrides=["mesh.data=1", *words])[0]

    usual, at_random = row(), row("model.moe.drop=random")
    assert at_random["layers"]["kept"][0] == usual["layers"]["kept"][0]
    assert at_random["loss"] != usual["loss"]


def test_files_are_not_held_open_and_a_full_disk_is_named(tmp_path, monkeypatch):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text("a")
    open_files, placed = [], scoring.placed
    monkeypatch.setattr(scoring, "placed", lambda rows: open_files.append(len(os.listdir("/dev/fd"))) or placed(rows))  # noqa: PTH208
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert len(moe.evaluate(RUN, tmp_path, capacity_factors=[None], by_file=True, overrides=ONE)) == 40
    assert max(open_files) < before + 20

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(moe.RunError, match=r"No space left on device\. TMPDIR moves"):
        moe.evaluate(RUN, tmp_path, overrides=ONE)


def test_a_short_text_is_not_padded_to_a_whole_batch(tmp_path, monkeypatch):
    (tmp_path / "short.txt").write_text("x" * 40)
    shapes, placed = [], scoring.placed
    monkeypatch.setattr(scoring, "placed", lambda rows: shapes.append(rows.targets.shape) or placed(rows))
    (row,) = moe.evaluate(RUN, tmp_path / "short.txt", capacity_factors=[None], seq_len=16, overrides=ONE)
    assert (shapes, row["tokens"]) == ([(3, 16)], 41)


def test_a_tokenizer_object_is_read_as_its_file_is_and_left_alone(tmp_path, capsys):
    tokenizer = train_bpe([TEXT.read_text()], 0, 270)
    tokenizer.enable_truncation(5)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=1, drop="priority", capacity_factor=0.5)
    model = moe.Transformer(270, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))
    from_file, from_object = (
        moe.evaluate(model, TEXT, tokenizer=given, seq_len=64, capacity_factors=[0.5])
        for given in (tmp_path, tokenizer)
    )
    assert from_file == from_object
    assert tokenizer.truncation["max_length"] == 5 < from_object[0]["tokens"]
    assert "not causal here: model.moe.drop=priority" in capsys.readouterr().err


def test_expert_choice_has_no_dropless_row_by_whatever_name():
    keys = ONE | {"model.moe.router": "moe:ExpertChoiceRouter", "model.moe.router_options": {}}
    with pytest.raises(moe.UsageError, match="no dropless form"):
        moe.evaluate(RUN, TEXT, overrides=keys, capacity_factors=[None])
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=1, router=moe.ExpertChoiceRouter)
    model = moe.Transformer(256, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))
    assert [row["capacity_factor"] for row in moe.evaluate(model, TEXT, tokenizer="bytes", seq_len=64)] == [1.25]


@pytest.mark.parametrize(
    ("in_memory", "options", "message"),
    [
        (True, {}, "needs tokenizer="),
        (True, {"tokenizer": 3}, "tokenizer must be"),
        (True, {"overrides": ONE}, "mesh.data does not apply to a model in memory"),
        (False, {"tokenizer": "bytes"}, "is for a model in memory"),
        (False, {"capacity_factors": 1.0}, "must be a list"),
        (False, {"capacity_factors": [[1, 1]]}, "lists 2 values, for 1 MoE layer"),
        (False, {"capacity_factors": ["none"]}, "must be a finite number"),
    ],
)
def test_mistakes_are_named(in_memory, options, message):
    model = nnx.eval_shape(lambda: moe.Transformer(256, 8, 1, 2, rngs=nnx.Rngs(0))) if in_memory else RUN
    with pytest.raises(moe.UsageError, match=message):
        moe.evaluate(model, TEXT, **options)
