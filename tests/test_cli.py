import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from moe import cli
from moe.runtime import hardware
from tests.helpers import ON_GPU, needs_gpu_compiler
from tests.training.small import SMALL, column

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_process(*arguments):
    """As a user would, who names no platform."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


@pytest.mark.slow
def test_the_training_script(tmp_path):
    done = run_process(ROOT / "scripts/train.py", ROOT / "configs/tiny.yaml", *SMALL, "train.sample_tokens=5")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert all(word in done.stdout for word in ("Devices: 1 x", "Mesh: data=1", "experts=", "bits per byte", "Sample:"))
    assert re.search(r"6/6, \S+ left, loss \S+ dropped \S+ \S+ tokens/s", done.stderr)
    assert column(tmp_path / "runs/tiny", "step")[-1] == 6


@pytest.mark.slow
@pytest.mark.parametrize("words", [["train", *SMALL], ["sweep", ROOT / "experiments/capacity/smoke.yaml", "--dry-run"]])
def test_a_reader_that_leaves_stops_a_command_without_a_traceback(words):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with os.fdopen(writing_end, "w") as output:
        done = subprocess.run([sys.executable, "-m", "moe", *words], stdout=output, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (141, "Stopped: broken pipe."), done.stderr


def test_help_and_a_wrong_key_need_no_jax():
    program = """
import contextlib, sys
from moe import cli
for words in "train", "prepare", "plan", "tune", "doctor", "sweep a", "eval a b", "generate a", "export a b":
    assert cli.main([*words.split(), "model.d_modle=8"]) == 2
with contextlib.suppress(SystemExit):
    cli.main(["--help"])
print(sorted({"jax", "numpy"} & sys.modules.keys()))
"""
    done = run_process("-c", program)
    assert (done.stdout.splitlines()[-1], done.stderr.count("Did you mean model.d_model?")) == ("[]", 9)


def test_help_lists_the_keys(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--help"])
    assert "model.moe.capacity_factor=1.25" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.yaml", "Cannot read missing.yaml"),
        ("train.stpes=3", "Did you mean train.steps"),
        ("model.moe.capacity_factor=", "has no value"),
        ("seed=1 oops", "'oops' is no override"),
        ("model.moe.top_k=9", "In model.moe: top_k=9 exceeds"),
        ("model.num_heads=5", "In model: num_heads=5 does not divide"),
        ("model.moe.router=sinkhron", "Did you mean 'sinkhorn'"),
        ("model.moe.router_options.nosie=1", "router_options.nosie is no option.*Did you mean 'noise'"),
        ("model.moe.router=hash model.moe.router_options.noise=1", "no option of router='hash'"),
        ("model.moe.router_options.noise=loud", "noise must be a finite number"),
        ("model.moe.drop=no_such_module:rule", "Cannot import drop="),
        ("model.moe.drop=reroute model.moe.router=tests.my_parts:CosineRouter", "Routing.preference"),
        ("model.moe.sequences_per_group=3", "sequences_per_group=3 does not divide train.batch_size"),
        ("mesh.expert=64", "needs 64 devices"),
        ("train.microbatches=3", "train.microbatches=3 does not divide"),
        ("train.profile_steps=[5,2]", "train.profile_steps"),
        ("model.moe.capacity_factor=[1,2,3]", "capacity_factor lists 3 values, for 2 MoE layers"),
        ("model.moe.capacity_factor=[1,0]", "capacity_factor is 0, but it should be greater than 0"),
        ("train.capacity_schedule.5=[1]", "capacity_schedule at 5 lists 1 value, for 2"),
        ("train.capacity_schedule.soon=1", "train.capacity_schedule is 'soon'"),
        ("train.capacity_schedule.5=1 model.moe=null", "the model is dense"),
        ("train.capacity_schedule.5=null model.moe.router=expert_choice", "at 5 is dropless"),
        ("train.steps=5 train.tokens=1e6", "train.steps and train.tokens each give the length"),
        ("train.tokens=100", "train.tokens=100 pays for 0 steps"),
        ("callbacks=wanbd", "Did you mean 'wandb'"),
        ("callbacks=pathlib:Path", "no subclass of moe.Callback"),
        ("callbacks.mlflow.porject=a", "mlflow cannot be made from.*porject"),
        ("branch_from=nowhere", "branch_from: nowhere is no run folder"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("train.seq_len=1e6", "Too little data"),
        *(
            pytest.param(*case, marks=pytest.mark.skipif(ON_GPU, reason="needs the 8 virtual devices"))
            for case in [
                ("mesh.expert=3", "mesh.expert=3 does not divide the 8 devices. Use one of 1, 2, 4, 8"),
                ("mesh.expert=8 model.moe.num_experts=12", "num_experts is 12.*Use 8 or 16"),
                ("mesh.expert=3 mesh.tensor=2", "mesh.expert=3 x mesh.tensor=2 does not divide.*product one of"),
                ("mesh.tensor=8", "num_heads is 4.*tensor=8. Use 8"),
                ("mesh.tensor=4 model.num_kv_heads=2", "num_kv_heads is 2.*tensor=4. Use 4"),
                ("mesh.tensor=4 model.moe.d_hidden=6", "d_hidden is 6.*Use 4 or 8"),
                ("mesh.fsdp=8 model.d_model=100", "d_model is 100.*fsdp=8. Use 96 or 104"),
                ("mesh.tensor=2 mesh.sequence_parallel=true train.seq_len=9", "train.seq_len is 9.*Use 8 or 10"),
                ("train.batch_size=12", "train.batch_size is 12.*Use 8 or 16"),
                ("model.moe.implementation=triton", "needs an NVIDIA GPU"),
            ]
        ),
    ],
)
def test_a_mistake_gets_one_message_before_any_compiling(words, message, capsys, count_compiles, tmp_path):
    assert cli.main(["train", *words.split()]) == 2
    assert re.fullmatch(f"Error: .*{message}.*\n", capsys.readouterr().err)
    assert (count_compiles, list(tmp_path.iterdir())) == ([], [])


def test_the_cards_that_jax_would_use(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "_installed_cards", hardware._installed_cards.__wrapped__)
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: name == "jax_cuda13_plugin")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert hardware.usable_cards() == ["0"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assert hardware.usable_cards() == ["3", "5"]


@needs_gpu_compiler
@pytest.mark.exhaustive
def test_plan(tmp_path):
    sizes = "model.num_layers=1", "model.dtype=bfloat16", "mesh.expert=4"
    done = run_process("-m", "moe", "plan", "--chip", "a100", "--devices", "8", *sizes, f"--hlo={tmp_path}/a")
    assert done.returncode == 0, done.stderr
    for line in (
        "Devices: 8 x NVIDIA A100",
        "Mesh: data=2, expert=4",
        "experts=triton (fused)",
        "attention_query_grad, experts_down, experts_down_grad,",
        "GiB read and written in a step",
        "in 4 ragged-all-to-all over expert",
    ):
        assert line in done.stdout
    assert "Parameters: 381,984 in all, 160,800 active per token" in done.stdout
    assert "Fits: yes" in done.stdout
    assert "is_scheduled=true" in (tmp_path / "a").read_text().partition("\n")[0]


@needs_gpu_compiler
def test_plan_says_when_it_does_not_fit(capsys, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    assert cli.main(["plan", "model.num_layers=1", "model.moe=null", "model.d_model=8192", "model.d_hidden=3e5"]) == 1
    assert "Fits: no. For activations, try model.remat=true" in capsys.readouterr().out
