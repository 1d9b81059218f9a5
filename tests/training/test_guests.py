"""Runs with guest experts, and the figures about devices that they report."""

import functools

import numpy as np
import pytest

import moe
from moe.layers.loans import DeviceLoad
from moe.study.results import Run
from tests.training.small import FIXTURES, column, small_config, train_small

DROPLESS = "model.moe.capacity_factor=null", "model.moe.num_experts=8", "optimizer.warmup_steps=100"
GUEST = "model.moe.guest_experts=1"


@pytest.mark.exhaustive
def test_a_run_takes_on_a_guest_when_it_resumes_and_keeps_its_losses(tmp_path):
    plain = train_small(tmp_path / "plain", *DROPLESS, GUEST)  # One device, which asks how 8 would fare.
    train_small(tmp_path / "mesh", *DROPLESS, "mesh.expert=4", "train.steps=3")
    train_small(tmp_path / "mesh", *DROPLESS, "mesh.expert=4", GUEST)
    assert column(tmp_path / "mesh", "loss") == pytest.approx(column(plain.path, "loss"), rel=1e-5)

    kept = np.array([layers["kept"] for layers in column(plain.path, "layers")])[:, 0]
    before_lending = kept.reshape(6, 4, 2).sum(2).max(1) / 64
    imbalance = column(tmp_path / "mesh", "device_imbalance")
    assert imbalance[:3] == pytest.approx(before_lending[:3])
    assert max(imbalance[3:]) < 1.02 < 1.1 < min(before_lending[3:])
    assert max(column(plain.path, "device_imbalance")) < 1.1 < 1.3 < (kept.max(1) / 32).min()

    lending, none = (
        moe.evaluate(plain, FIXTURES / "corpus.txt", capacity_factors=[None], overrides=keys)[0]
        for keys in ([GUEST], ["model.moe.guest_experts=0"])
    )
    assert lending["loss"] == none["loss"]
    assert lending["busiest_device"] == lending["device_imbalance"] < 1.1 < 1.3 < none["device_imbalance"]


def test_results_take_a_runs_totals_or_else_means_over_its_rows():
    counts = {"layers": {"requested": [[6, 2]], "kept": [[4, 2]]}, "drop_rate": 0.25}
    history = [counts, counts | DeviceLoad(busiest=6, requested=8, kept=6).figures()]
    run = functools.partial(Run, "any", 0, small_config("unused", "mesh.expert=2"), {"flops_per_assignment": 64})
    want = {"busiest_device": (1 + 0.75) / 2, "device_imbalance": (8 / 6 + 1) / 2}
    assert run({}, history).spent == pytest.approx(want | {"train_drop_rate": 0.25, "expert_flops_per_token": 3})
    assert run({"flops": 9, "busiest_device": 2, "step": 1}, history).spent == {"flops": 9, "busiest_device": 2}
