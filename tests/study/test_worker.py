import math
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import moe
from moe.sources.dataset import open_data
from moe.study import identity, worker
from moe.study.folder import read_result
from moe.training.resolving import resolve
from tests.training import small
from tests.training.small import FIXTURES

pytestmark = pytest.mark.xdist_group("runs")


def small_config(*arguments):
    return resolve(small.small_config(*arguments))


def work(config, capacities):
    worker.work(config, capacities, identity.inputs_of(config, open_data(config), None))


@pytest.mark.slow
def test_each_capacity_is_evaluated_on_the_same_tokens_without_training_again(tmp_path):
    work(small_config(tmp_path), [None])
    written = (tmp_path / "summary.json").stat().st_mtime_ns
    work(small_config(tmp_path), [0.5, None])
    assert (tmp_path / "summary.json").stat().st_mtime_ns == written
    evaluations, model = read_result(tmp_path)["evaluations"], moe.load(tmp_path)
    text = np.frombuffer((FIXTURES / "corpus.txt").read_bytes() + b"\n", np.uint8)[-150:].astype(int)
    for name, factor in (("0.5", 0.5), ("dropless", None)):
        model.moe_layers[0].eval_capacity_factor = factor
        logits, stats = model(text[:144].reshape(9, 16))
        loss = -np.mean(np.asarray(jax.nn.log_softmax(logits)).reshape(144, -1)[range(144), text[1:145]])
        assert evaluations[name]["val_bits_per_byte"] == pytest.approx(loss / math.log(2), rel=1e-5)
        assert evaluations[name]["dropped_by_position"] == stats.dropped_by_position.tolist()
    assert evaluations["0.5"]["val_drop_rate"] >= 0.5


@pytest.mark.parametrize("edited", ["text.txt", "later_rule.py"])
def test_a_worker_trains_on_what_was_hashed_or_not_at_all(tmp_path, monkeypatch, edited):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "later_rule", raising=False)
    shutil.copy(FIXTURES / "corpus.txt", "text.txt")
    Path("later_rule.py").write_text("def rule(routing, context): return routing\n")
    config = small_config("run", "data.path=text.txt", "model.moe.drop=later_rule:rule")
    inputs = identity.inputs_of(config, open_data(config), None)
    Path(edited).write_text(Path(edited).read_text() + "more = 1")
    with pytest.raises(moe.RunError, match="changed since the sweep began"):
        worker.work(config, [None], inputs)
    assert not Path("run").exists()


def test_divergence_is_a_result(tmp_path):
    work(small_config(tmp_path, "optimizer.learning_rate=1e38", "train.max_skips_in_a_row=0"), [None])
    assert read_result(tmp_path)["status"] == "diverged"


@pytest.mark.parametrize(
    ("factor", "sizes"),
    [
        # 16 tokens x 2 choices / 8 experts. One expert gets that from each of 8 x 8 sequences, as 8 float32s.
        (1, {"slots_per_expert": 4, "exchange_bytes": 4 * 64 * 32}),
        ("null", {"exchange_bytes": 16 * 64 * 32}),
    ],
)
def test_sizes_by_hand(factor, sizes):
    assert worker.sizes(small_config("x", "model.moe.num_experts=8", f"model.moe.capacity_factor={factor}")) == sizes


@pytest.mark.parametrize(
    ("keys", "rows_per_token"),
    [
        ("capacity_factor=null", 8),
        ("capacity_factor=null transport=rounds", 5),
        ("capacity_factor=1.25", 5),
        ("capacity_factor=null guest_experts=1", 4.5),
    ],
)
def test_dropless_needs_a_row_per_token_and_device_and_in_rounds_what_a_capacity_does(keys, rows_per_token):
    config = small_config("x", *(f"model.moe.{key}" for key in f"num_experts=16 top_k=4 {keys}".split()))
    assert worker.sizes(config)["exchange_bytes"] == rows_per_token * 8 * 16 * 32
