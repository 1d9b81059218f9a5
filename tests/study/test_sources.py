"""Sweeps on data that has no bytes, and on trunks whose steps differ from their branches'."""

import pickle
import statistics
import sys

import numpy as np
import pytest

import moe
from moe.config.yaml_text import parse_override
from moe.study import worker
from moe.study.folder import SweepFolder
from moe.study.jobs import plan_jobs
from moe.study.ladder import read_ladder
from moe.study.sweep_file import load_sweep
from tests.training.small import FIXTURES, SMALL

SOURCE = """
def counting(split, seq_len, count=1000, step=1, odd=None):
    starts = [n + (n == odd) for n in range(count)] if split == "train" else range(100, 108)
    return [[(start + step * i) % 256 for i in range(seq_len + 1)] for start in starts]
"""
BASE = dict(map(parse_override, SMALL)) | {"data.path": None, "data.source": "swept_source:counting"}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "swept_source", raising=False)
    (tmp_path / "swept_source.py").write_text(SOURCE)
    return lambda **keys: plan_jobs(load_sweep({"base": BASE, "seeds": [0], "run_dir": "out"} | keys), [])


def test_each_option_has_its_own_runs_and_an_edit_to_the_source_is_a_change(plan, tmp_path):
    keys = {"grid": {"data.source_options.odd": [1, 2]}}  # The data's hash samples neither of these examples.
    first, second = plan(**keys).jobs
    assert first.inputs["data"] == second.inputs["data"]
    assert first.run_dir != second.run_dir
    assert plan(**keys).jobs[0].run_dir == first.run_dir
    (tmp_path / "swept_source.py").write_text(SOURCE + "# Edited.")
    assert plan(**keys).jobs[0].run_dir != first.run_dir


def test_epochs_count_each_settings_own_examples_in_another_process_too(plan):
    found = plan(overrides={"train.epochs": 2}, grid={"data.source_options.count": [40, 100]})
    cells = pickle.loads(pickle.dumps(found)).sweep.cells
    assert [cell.config_at({}).train.steps for cell in cells] == [2 * 40 // 8, 2 * 100 // 8]


def test_values_that_change_the_held_out_data_are_not_tuned(plan):
    assert len(plan(tune={"data.source_options.count": [40, 50]}).jobs) == 3
    with pytest.raises(moe.UsageError, match="change the held-out data"):
        plan(tune={"data.source_options.step": [1, 2]})


def test_the_measure_is_bits_per_byte_only_where_all_settings_have_bytes(plan):
    np.save("ids.npy", np.arange(4000, dtype=np.uint16) % 256)
    text = {"path": str(FIXTURES / "corpus.txt")}
    settings = {
        "text": {"data.source": None, "data.path": text["path"]},
        "ids": {"data.source": None, "data.path": "ids.npy"},
        "mix": {"data.source": None, "data.mix": {"a": text, "b": {"source": BASE["data.source"]}}},
    }
    found, folder = plan(settings=settings), SweepFolder("out")
    assert [job.measure.unit for job in found.jobs] == ["bits per byte", "nats per token", "nats per token"]
    folder.begin(found, "")
    assert read_ladder(folder).measure.unit == "nats per token"


@pytest.mark.parametrize(
    ("keys", "misfit"),
    [
        (
            {"model.moe.router_options": {"use_bias": True, "selection_bias": True}},
            r"router.bias is absent there, and float32\[4\] here",
        ),
        ({"model.moe.router_options.bias_update_rate": 0}, r"selection_bias is float32\[4\] there, and absent here"),
    ],
)
def test_a_setting_whose_arrays_do_not_fit_the_trunk_is_refused(plan, keys, misfit):
    with pytest.raises(moe.UsageError, match=f"Setting 'b'.*{misfit}"):
        plan(settings={"b": keys}, branch_at=3)


def test_a_branch_may_bring_a_random_stream_and_a_selection_bias(plan):
    trunk = {"model.moe.router_options": {"noise": 0, "bias_update_rate": 0}}
    assert plan(settings={"a": {"optimizer.learning_rate": 0.0201}}, trunk=trunk, branch_at=3).jobs


@pytest.mark.slow
def test_a_branch_with_other_steps_pays_for_its_trunk_at_the_trunks_price(plan):
    settings = {"same": {}, "wide": {"train.batch_size": 16, "model.moe.top_k": 1}}
    found = plan(overrides={"model.moe.capacity_factor": None}, settings=settings, branch_at=2)
    SweepFolder("out").begin(found, "")
    for job in found.jobs:
        worker.work(job.config, job.capacities, job.inputs, job.trunk)
    same, wide = read_ladder(SweepFolder("out")).table()
    before, after = 2 * 8 * 16, 4 * 16 * 16
    per_token, expert = same["flops"] / same["tokens"], 6 * 3 * 8 * 8
    assert wide["tokens"] == before + after
    assert wide["flops"] == pytest.approx(before * per_token + after * (per_token - expert), rel=0.01)
    assert wide["flops"] == found.trunk_flops + found.jobs[1].flops
    run = moe.Run(found.jobs[1].run_dir)
    speeds = [row["tokens_per_second"] for row in run.metrics]
    seconds = before / statistics.median(speeds[:2]) + after / statistics.median(speeds[2:])
    assert wide["seconds"] == pytest.approx(seconds)
    assert (wide["val_bits_per_byte"], wide["val_loss_at_dropless"]) == (None, pytest.approx(run.summary["val_loss"]))
