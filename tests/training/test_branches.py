"""Runs that change on the way: by a schedule of capacities, or by leaving a trunk."""

import json
import shutil

import numpy as np
import pytest

import moe
from moe.config.loading import load_config
from moe.runs.folder import RunFolder
from moe.training.resolving import resolve
from moe.training.schedule import jump_in_rate
from tests.helpers import ON_GPU
from tests.my_parts import Patience
from tests.training.small import FIXTURES, column, stored, train_small, without_speed
from tests.training.test_schedules import DROPLESS, HALF

pytestmark = [pytest.mark.xdist_group("branches"), pytest.mark.skipif(ON_GPU, reason="compares bit for bit")]

WSD = "optimizer.schedule=wsd", "optimizer.decay_fraction=0.34"
SCHEDULE = "train.capacity_schedule={0: null, 2: 0.5, 3: null, 4: [0.5]}"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("unbroken"), *WSD, SCHEDULE, "checkpoint.keep=null")


def at(run, step):
    return run.path / "checkpoints" / str(step)


def test_each_step_trains_at_its_capacity_and_a_loaded_model_has_that_of_its_step(unbroken):
    assert column(unbroken.path, "capacity_factor") == [None, None, 0.5, None, 0.5, 0.5]
    # At 0.5, an expert has 4 slots in each of 8 sequences.
    fullest = [np.max(layers["kept"]) for layers in column(unbroken.path, "layers")]
    assert [count <= 32 for count in fullest] == [False, False, True, False, True, True]
    assert [unbroken.model(step).moe_layers[0].capacity_factor for step in (4, 6)] == [None, 0.5]


def test_a_branch_that_changes_nothing_is_the_unbroken_run_and_outlives_its_trunk(unbroken, tmp_path, capsys):
    trunk = shutil.copytree(unbroken.path, tmp_path / "trunk")
    keys = {"branch_from": trunk / "checkpoints/2", "run_dir": tmp_path / "branch"}

    class Crash(moe.Callback):
        def on_step(self, event):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        moe.train(keys, callbacks=[Crash()])
    assert "Compiling the step at 2 capacities" in capsys.readouterr().out
    shutil.rmtree(trunk)
    branch = moe.train(keys)
    assert stored(branch, 6) == stored(unbroken, 6)
    assert without_speed(branch.metrics) == without_speed(unbroken.metrics)


def test_a_cooldown_from_a_constant_trunk_is_the_run_that_planned_it(unbroken, tmp_path):
    trunk = train_small(
        tmp_path / "trunk", "optimizer.schedule=constant", "model.moe.capacity_factor=null", "train.steps=2"
    )
    keys = [f"branch_from={trunk.path}", f"run_dir={tmp_path / 'branch'}", *WSD, SCHEDULE, "train.tokens=768"]
    assert stored(moe.train(None, keys), 6) == stored(unbroken, 6)


@pytest.mark.slow
def test_the_rule_and_the_data_may_change_and_a_new_stream_starts(tmp_path):
    keys = "model.moe.router_options={}", "data.tokenizer=bpe", "data.bpe_size=260"
    trunk = train_small(tmp_path / "trunk", *keys, "train.steps=2", callbacks=[Patience(9)])
    (tmp_path / "other.txt").write_text("zyzzyva quux " * 900)
    changes = {"model.moe": {"drop": "random", "capacity_factor": 0.5}, "data.path": tmp_path / "other.txt"}
    place = {"branch_from": trunk, "run_dir": tmp_path / "b", "train.steps": 9}
    branch = moe.train(changes, place, callbacks=[Patience(3)])
    assert branch.summary["step"] == 3
    assert branch.metrics[-1]["drop_rate"] >= 0.5
    assert branch.model().moe_layers[0].noise.count[...] == 1
    assert branch.summary["data"]["sha256"] != trunk.summary["data"]["sha256"]
    assert (branch.path / "tokenizer.json").read_text() == (trunk.path / "tokenizer.json").read_text()

    shutil.rmtree(trunk)
    assert moe.train(changes, place, callbacks=[Patience(4)]).summary["step"] == 4
    with pytest.raises(moe.UsageError, match=r"holds another run: model\.moe\.drop was 'random' and is 'position'"):
        moe.train(changes | {"model.moe": {"capacity_factor": 0.5}}, place)


def test_a_run_of_format_version_1_is_a_trunk(tmp_path):
    keys = {"branch_from": FIXTURES / "run_v1", "run_dir": tmp_path, "data.path": FIXTURES / "corpus.txt"}
    want = json.loads((FIXTURES / "run_v1_expected.json").read_text())["losses"]
    assert [row["loss"] for row in moe.train(keys).metrics] == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [
        ({}, {0: None, 2: 0.5, 3: None, 4: [0.5]}),
        ({"model.moe.capacity_factor": 2}, {0: None, 2: 0.5, 3: None, 4: 2}),
        ({"train.capacity_schedule": {5: 2}}, {0: None, 2: 0.5, 3: None, 4: None, 5: 2}),
    ],
)
def test_a_capacity_that_is_given_follows_the_trunks_history(unbroken, keys, schedule):
    config = resolve(load_config({"branch_from": at(unbroken, 4), **keys}))
    assert config.train.capacity_schedule == schedule
    assert resolve(config) == config


def test_a_budget_pays_for_the_trunks_steps_at_the_trunks_capacities(unbroken):
    keys = {"branch_from": at(unbroken, 4), "model.moe.capacity_factor": 0.5, "train.flops": 3 * DROPLESS + 7 * HALF}
    assert resolve(load_config(keys)).train.steps == 10


def test_a_cooldown_that_should_have_begun_earlier_is_warned_of():
    trunk = load_config({"optimizer.schedule": "constant", "train.steps": 720})
    late = {"optimizer.schedule": "wsd", "train.steps": 800}
    assert jump_in_rate(trunk, load_config(late), 720).endswith("set optimizer.decay_fraction=0.1.")
    assert jump_in_rate(trunk, load_config(late, {"optimizer.decay_fraction": 0.1}), 720) is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.bpe_size": 300}, "data.bpe_size was 4096"),
        ({"seed": 1}, "cannot change this: seed was 0 and is 1"),
        ({"train.seq_len": 8}, "train.seq_len was 16"),
        ({"train.batch_size": 4, "data.version": 2}, "Under data.version=2 .* a branch cannot change that"),
        ({"optimizer.name": "sgd"}, "optimizer.name was 'adamw'.*use init_from"),
        ({"train.steps": 4}, "begins after step 4, and ends at train.steps=4"),
    ],
)
def test_what_a_branch_cannot_change_is_refused_by_name(unbroken, tmp_path, keys, message):
    with pytest.raises(moe.UsageError, match=message):
        moe.train({"branch_from": at(unbroken, 4), "run_dir": tmp_path / "new"}, keys)
    assert not (tmp_path / "new").exists()


def test_a_trunk_gets_no_code_run(unbroken, tmp_path):
    trunk = shutil.copytree(unbroken.path, tmp_path / "trunk")
    text = (trunk / "config.yaml").read_text()
    (trunk / "config.yaml").write_text(text.replace("callbacks: {}", "callbacks: [a:b]"))
    assert resolve(load_config({"branch_from": trunk})).callbacks == {}
    (trunk / "config.yaml").write_text(text.replace("drop: position", "drop: a:b"))
    with pytest.raises(moe.UsageError, match="branch_from names code to import"):
        resolve(load_config({"branch_from": trunk}))


def test_after_a_change_of_the_evaluation_capacity_the_best_step_is_found_anew(unbroken, tmp_path):
    run_dir = shutil.copytree(unbroken.path, tmp_path / "run")
    checkpoints = RunFolder(run_dir).checkpoints
    run = train_small(run_dir, *WSD, SCHEDULE, "model.moe.eval_capacity_factor=0.5")
    assert run.summary["val_drop_rate"] >= 0.5 > unbroken.summary["val_drop_rate"]
    assert checkpoints.best().step == 6
    assert checkpoints.best(like={"val_tokens": 144, "eval_capacity": "0.5"}) is None
