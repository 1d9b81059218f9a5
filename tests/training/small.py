"""A run small enough to repeat many times."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import moe
from moe.config.building import build_mesh
from moe.config.loading import load_config
from moe.data.batch import Collator
from moe.runs.record import read_record
from moe.sources.dataset import without_files
from moe.training.building import build
from moe.training.metrics import SPEEDS
from moe.training.resolving import resolve
from moe.training.trainer import train_resolved

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = [
    f"data.path={FIXTURES / 'corpus.txt'}",
    *("model.d_model=8", "model.num_layers=1", "model.num_heads=2", "model.moe.num_experts=4", "model.moe.d_hidden=8"),
    *("model.moe.capacity_factor=1.0", "model.moe.router_options={noise: 0.3, bias_update_rate: 0.01}"),
    *("train.steps=6", "train.batch_size=8", "train.seq_len=16", "train.log_every=1", "train.sample_tokens=0"),
    *("optimizer.warmup_steps=2", "optimizer.learning_rate=0.02", "checkpoint.every=2", "mesh.data=1"),
    "train.log_blocks=false",  # It is one more program to compile.
]


def small_config(run_dir, *overrides):
    return load_config(None, [*SMALL, f"run_dir={run_dir}", *overrides])


@contextlib.contextmanager
def small_step(*overrides, has_chats=False, devices=None):
    """The trainer's step, under its mesh."""
    config = small_config("unused", *overrides)
    with jax.set_mesh(mesh := build_mesh(config.mesh, devices or jax.devices())):
        yield build(config, open_data=lambda config: without_files(config, has_chats)).step(config, mesh)


def batch_of(step, windows):
    """Rows of seq_len + 1 ids, as the step takes them."""
    windows = windows.reshape(-1, windows.shape[-1])
    return step.placed(Collator(windows.shape[-1] - 1)([{"tokens": row} for row in windows]))


def train(config):
    """Its summary."""
    return train_resolved(resolve(config)).summary


def column(run_dir, name):
    return [json.loads(line)[name] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def start(run_dir, *words, devices=1, code="pass"):
    """`moe train` in a process of its own, after `code`. Its output goes to the file `process.log`."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    main = f"{code}\nimport sys, moe.cli\nsys.exit(moe.cli.main())"
    with tempfile.NamedTemporaryFile(dir=run_dir.parent, suffix=".log", delete=False) as log:
        command = [sys.executable, "-c", main, "train", *SMALL, f"run_dir={run_dir}", *words]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=FIXTURES.parents[1])
    process.log = Path(log.name)
    return process


def finish(process, seconds=240):
    """Its exit code and output."""
    try:
        return process.wait(seconds), process.log.read_text()
    finally:
        process.kill()


def wait_for_step(process, run_dir, step):
    metrics, deadline = run_dir / "metrics.jsonl", time.monotonic() + 240
    while not metrics.exists() or metrics.read_bytes().count(b"\n") < step:
        assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, finish(process, 0)
        time.sleep(0.002)


def train_small(run_dir, *overrides, **options):
    gives_a_budget = any(word.startswith("train.epochs") for word in overrides)
    small = [word for word in SMALL if not (gives_a_budget and word.startswith("train.steps"))]
    return moe.train(None, [*small, f"run_dir={run_dir}", *overrides], **options)


def stored(run_dir, step):
    """The checksum of each array in a checkpoint: weights, random streams and optimizer."""
    return read_record(Path(run_dir, "checkpoints", str(step)))["arrays"]


def without_speed(rows):
    return [{name: value for name, value in row.items() if name not in SPEEDS} for row in rows]
