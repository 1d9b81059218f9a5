"""A run small enough to repeat many times."""

import json
from pathlib import Path

from moe.training.config_file import load_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = [
    f"data.path={FIXTURES / 'corpus.txt'}",
    *("model.d_model=8", "model.num_layers=1", "model.num_heads=2", "model.moe.num_experts=4", "model.moe.d_hidden=8"),
    *("model.moe.capacity_factor=1.0", "model.moe.router_options={noise: 0.3, bias_update_rate: 0.01}"),
    *("train.steps=6", "train.batch_size=8", "train.seq_len=16", "train.log_every=1", "train.sample_tokens=0"),
    *("optimizer.warmup_steps=2", "optimizer.learning_rate=0.02", "checkpoint.every=2", "mesh.data=1"),
]


def small_config(run_dir, *overrides):
    return load_config(None, [*SMALL, f"run_dir={run_dir}", *overrides])


def column(run_dir, name):
    return [json.loads(line)[name] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
