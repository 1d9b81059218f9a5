"""What goes wrong on a first GPU or cluster, with stand-ins for the driver, the launcher and the other hosts."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import moe
from moe import cli
from moe.cli import shared
from moe.errors import RunError, UsageError
from moe.ops import all_to_all
from moe.runtime import compilation_cache, hardware, launchers, processes
from tests.helpers import ON_GPU
from tests.training.small import FIXTURES, SMALL, small_config, train

on_cpu = pytest.mark.skipif(ON_GPU, reason="stands in for a GPU")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(*cards):
        listing = "".join(f"GPU {index}: NVIDIA\n" for index in range(len(cards)))
        script = f'#!/bin/sh\nif [ "$1" = -L ]; then printf "{listing}"; else echo "{os.linesep.join(cards)}"; fi\n'
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(hardware, "_installed_cards", hardware._installed_cards.__wrapped__)
    for variable in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    return install


@pytest.mark.parametrize(
    ("cards", "plain", "tools"),
    [
        (["580.65.06, 9.0"], ".[cuda]", ".[tools,cuda]"),
        (["575.57.08, 9.0"], ".[cuda12]", ".[tools,cuda12]"),
        (["580.65.06, 8.0", "580.65.06, 7.0"], ".[cuda12]", ".[tools,cuda12]"),
        (["515.65.01, 8.0"], ".", ".[tools,plan]"),
        (["Failed to initialize NVML: Driver/library version mismatch"], ".", ".[tools,plan]"),
    ],
)
def test_make_installs_the_build_that_the_driver_and_every_card_take(nvidia_smi, cards, plain, tools):
    nvidia_smi(*cards)
    command = ["make", "--dry-run", "--always-make", f"PYTHON={sys.executable}", "train", "test"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True)
    assert [line.split("'")[1] for line in done.stdout.splitlines() if "--editable" in line] == [plain, tools]
    assert ("needs driver 525" in done.stderr) == cards[0].startswith("515")


@on_cpu
def test_a_gpu_that_jax_does_not_use_is_explained(nvidia_smi, monkeypatch):
    nvidia_smi("550.54.15, 8.0")
    assert "driver 550.54.15 with a card of compute capability 8.0" in hardware.idle_gpu_warning(jax.default_backend())
    assert "pip install '.[cuda12]'" in hardware.idle_gpu_warning(jax.default_backend())
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert hardware.idle_gpu_warning(jax.default_backend()).endswith("JAX_PLATFORMS=cpu hides it.")


@pytest.mark.parametrize(
    ("variables", "visible", "cards", "warning"),
    [
        ("SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=8(x2)", 8, [3], ""),
        ("SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_GPUS_PER_TASK=1", 1, [0], ""),
        ("SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_GPUS_PER_TASK=2", 2, [0, 1], ""),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2)", 4, [0, 1, 2, 3], ""),
        ("SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2),2 SLURM_NODEID=2", 4, [2, 3], ""),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=3", 8, [0, 1], "2 GPUs of 8 on this host will idle"),
        ("SLURM_LOCALID=0", 8, [0], "each takes one"),
        ("SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4 SLURM_GPUS_PER_TASK=a100:2", 2, [0, 1], ""),
        ("SLURM_LOCALID=3", 0, [3], ""),
        ("MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 SLURM_GPUS_PER_TASK=4", 4, [2, 3], ""),
    ],
)
def test_each_process_takes_its_share_of_the_cards(variables, visible, cards, warning, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    monkeypatch.setattr(hardware, "usable_cards", lambda: list(map(str, range(visible))))
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "16", "SLURM_PROCID": "11", "PMI_SIZE": "16", "PMI_RANK": "11"})
    os.environ.update(word.split("=") for word in variables.split())
    shared.join_processes(argparse.Namespace(coordinator=None, cluster=None))  # The variables alone start nothing.
    processes.connect("127.0.0.1:9", None, None, "slurm" if "SLURM_LOCALID" in variables else "mpi")
    ((arguments, options),) = calls
    assert (arguments, options["local_device_ids"]) == (("127.0.0.1:9", 16, 11), cards)
    assert (options["cluster_detection_method"], options["coordinator_bind_address"]) == ("deactivate", "127.0.0.1:9")
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_more_processes_than_cards(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_TASKS_PER_NODE": "8"})
    with pytest.raises(UsageError, match="more processes than the 4 GPUs"):
        launchers.own_cards("slurm", 0, 4)


@pytest.mark.parametrize(("was_on", "is_shared"), [(True, True), (True, False), (False, True)])
def test_a_compilation_cache_that_another_host_lacks_is_turned_off(was_on, is_shared, monkeypatch, capsys):
    """The other host uses the same path. Only its answer to the leader's mark differs."""
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(processes, "gather", lambda mine: [mine, is_shared if mine is True else mine])
    try:
        jax.config.update("jax_enable_compilation_cache", was_on)
        with contextlib.nullcontext() if is_shared else pytest.raises(UsageError, match="same compilation cache"):
            compilation_cache.check_shared()
        compilation_cache.turn_off_unless_shared()
        assert jax.config.jax_enable_compilation_cache == (was_on and is_shared)
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.compilation_cache.reset_cache()
    assert ("cache is off" in capsys.readouterr().err) != is_shared
    assert not list(Path(jax.config.jax_compilation_cache_dir).glob(".mark*"))


NO_PEERS = "INTERNAL: RaggedAllToAll fallback to NCCL is not allowed"


def raising(message):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError(message)

    return fail


@on_cpu
def test_cards_without_peer_access_are_not_called_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(all_to_all, "_emulate", raising(NO_PEERS))
    with pytest.raises(RunError, match=r"(?s)cannot run here.*each other's memory.*transport=padded") as caught:
        train(small_config(tmp_path, "mesh.expert=2", "train.check_kernels=true", "model.moe.transport=ragged"))
    assert "wrong" not in str(caught.value)


@pytest.mark.parametrize("command", ["eval", "generate"])
@pytest.mark.parametrize(
    ("error", "setting"),
    [(NO_PEERS, "model.moe.transport=padded"), ("NCCL operation ncclGroupEnd() failed", "NCCL_P2P_DISABLE=1")],
)
def test_an_nccl_error_names_the_setting_that_avoids_it(command, error, setting, monkeypatch, capsys):
    monkeypatch.setattr("moe.sources.opening.find_source", raising(error))
    assert cli.main([command, "run", "data.column=a", *["data"] * (command == "eval")]) == 1
    said = capsys.readouterr().err
    assert setting in said
    assert error in said


def test_nothing_is_written_to_a_folder_named_after_a_url(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    for words in (
        ["report", str(FIXTURES / "sweep_v1"), "--out", "gs://bucket/run"],
        ["plan", "--hlo", "gs://bucket/run"],
    ):
        assert cli.main(words) == 2
        assert "://bucket/run, a URL" in capsys.readouterr().err
    for words in (["train", *SMALL], ["sweep", str(FIXTURES / "sweep.yaml")]):
        assert cli.main([*words, "run_dir=az://bucket/run"]) == 2
        assert "Mount az:// as one" in capsys.readouterr().err
    with pytest.raises(UsageError, match="a URL"):
        moe.hf.save(None, "hf://someone/model")
    assert not list(tmp_path.iterdir())
