"""The runs of a sweep at one size, each read into a row of figures."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe.config.capacity import final_capacity
from moe.config.schema import Config
from moe.errors import UsageError
from moe.layers.load import EXCHANGE_DEVICES, FIGURES, DeviceLoad
from moe.routing.capacity import DROPLESS, capacity_name
from moe.runs.folder import RunFolder
from moe.study.folder import read_result
from moe.study.statistics import BySeed, Estimate, differences, estimate

AT_TRAINING = "val_bits_per_byte_at_training_capacity"
_TOTALS = ("train_drop_rate", "expert_flops_per_token", *FIGURES, "flops")


def loss_at(capacity: str) -> str:
    return f"val_bits_per_byte_at_{capacity}"


MEASURES = {AT_TRAINING: "At the training capacity", loss_at(DROPLESS): "Evaluated dropless"}


@dataclasses.dataclass(frozen=True)
class Run:
    setting: str
    seed: int
    config: Config
    result: dict[str, Any] = dataclasses.field(default_factory=lambda: {"status": "pending"})
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # The rows of metrics.jsonl.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # By task/metric.

    @property
    def finished(self) -> bool:
        return self.result["status"] == "finished"

    @property
    def capacity(self) -> str:
        return capacity_name(final_capacity(self.config))

    @property
    def held_out(self) -> dict[str, Any]:
        """The evaluation at the training capacity."""
        return self.result["evaluations"][self.capacity]

    @property
    def held_out_sha256(self) -> str:
        return self.summary["data"].get("held_out_sha256", self.summary["data"]["sha256"])

    @property
    def exchange_bytes(self) -> int | None:
        """Older results count a row for each assignment. No more rows than tokens arrive, which bounds them."""
        model, stored = self.config.model, self.result.get("exchange_bytes")
        tokens = EXCHANGE_DEVICES * self.step_tokens // self.config.train.microbatches
        return stored and min(stored, tokens * model.d_model * jnp.dtype(model.dtype).itemsize)

    @property
    def step_tokens(self) -> int:
        return self.config.train.batch_size * self.config.train.seq_len

    @property
    def spent(self) -> dict[str, float]:
        """The run's totals. A summary without any gets means over the logged steps in their place."""
        if "flops" in self.summary:
            return {name: self.summary[name] for name in _TOTALS if name in self.summary}
        found = self._logged_means() if self.config.model.moe is not None else {}
        if "dense_flops_per_token" in self.result:  # Format version 1 has none.
            per_token = self.result["dense_flops_per_token"] + found.get("expert_flops_per_token", 0)
            found["flops"] = self.summary["tokens"] * per_token
        return found

    def _logged_means(self) -> dict[str, float]:
        def figures(row: dict[str, Any]) -> dict[str, float]:
            requested, kept = (np.array(row["layers"][name]) for name in ("requested", "kept"))
            # Rows from before there were guests have the counts alone.
            load = DeviceLoad.of(requested, kept, self.config.mesh.expert, guests=0).figures()
            return {
                "train_drop_rate": row["drop_rate"],
                "expert_flops_per_token": kept.sum() * self.result["flops_per_assignment"] / self.step_tokens,
                **{name: row.get(name, value) for name, value in load.items()},
            }

        by_step = list(map(figures, self.history))
        values = {name: [own[name] for own in by_step if name in own] for name in _TOTALS}
        return {name: float(np.mean(own)) for name, own in values.items() if own}

    @functools.cached_property
    def row(self) -> dict[str, Any]:
        """What `results.csv` holds. A figure that does not apply is left out."""
        result, summary, has_experts = self.result, self.summary, self.config.model.moe is not None
        row = {"setting": self.setting, "seed": self.seed, "status": result["status"]}
        if not self.finished:
            return row | {"error": result.get("error")}
        row |= {name: summary[name] for name in ("val_bits_per_byte", "val_loss", "val_tokens")}
        row[AT_TRAINING] = self.held_out["val_bits_per_byte"]
        row |= {loss_at(name): figures["val_bits_per_byte"] for name, figures in result["evaluations"].items()}
        row |= self.scores
        if has_experts:
            load = np.array(self.held_out["requested"])
            row |= {
                "capacity_factor": self.capacity,
                "slots_per_expert": result.get("slots_per_expert"),
                "drop_rate": self.held_out["val_drop_rate"],
                "token_drop_rate": self.held_out["val_token_drop_rate"],
                "load_imbalance": float(np.mean(load.max(1) / np.maximum(load.mean(1), 1e-9))),
                "exchange_bytes": self.exchange_bytes,
            }
        row |= self.spent
        if summary["tokens_per_second"]:
            row["seconds"] = summary["tokens"] / summary["tokens_per_second"]
        sizes = ("tokens_per_second", "compiled_bytes", "parameters", "active_parameters", "tokens", "epochs")
        row |= {name: summary[name] for name in sizes}
        row |= {
            name: summary[name]
            for name in ("parameter_bytes", "optimizer_bytes", "pruned_parameters")
            if name in summary
        }
        row |= {"causal": not result["leak"], "data_sha256": summary["data"]["sha256"]}
        row |= {name: result["provenance"][name] for name in ("commit", "hardware")}
        return row | ({"error": result["error"]} if "error" in result else {})


@dataclasses.dataclass(frozen=True)
class Study:
    command: str
    baseline: str
    seeds: list[int]
    capacities: list[str]
    configs: dict[str, Config]
    runs: list[Run]
    branch_at: int | None
    margin: float  # In bits per byte.

    def finished(self, setting: str | None = None) -> list[Run]:
        return [run for run in self.runs if run.finished and setting in (None, run.setting)]

    @functools.cached_property
    def settings(self) -> list[str]:
        """Those with a finished run."""
        return list(dict.fromkeys(run.setting for run in self.finished()))

    @property
    def with_experts(self) -> list[str]:
        return [name for name in self.settings if self.configs[name].model.moe is not None]

    def values(self, setting: str, column: str) -> BySeed:
        return {run.seed: run.row[column] for run in self.finished(setting) if run.row.get(column) is not None}

    def gap(self, setting: str, column: str) -> Estimate:
        """From the baseline, paired by seed."""
        return estimate(differences(self.values(setting, column), self.values(self.baseline, column)))

    def leak(self, setting: str) -> str | None:
        return next((run.result["leak"] for run in self.finished(setting)), None)

    def label(self, setting: str) -> str:
        return f"{setting} †" if self.leak(setting) else setting


def read_run(setting: str, seed: int, config: Config, run_dir: Path, tasks: str | None) -> Run:
    """`tasks` is the digest of the benchmarks whose scores count."""
    result, folder = read_result(run_dir), RunFolder(run_dir)
    try:
        run = Run(
            setting, seed, config, result, folder.summary() or {}, folder.rows(), result.get("tasks", {}).get(tasks, {})
        )
        if run.finished and not run.history:
            raise UsageError(f"{run_dir} has no rows in metrics.jsonl. Move it away, and the sweep redoes it.")
        if not math.isfinite(run.row.get(AT_TRAINING, 0)):
            return dataclasses.replace(run, result={"status": "diverged", "error": "The held-out loss is not finite."})
    except (KeyError, TypeError) as error:
        raise UsageError(f"{run_dir} is incomplete ({error!r}). Move it away, and the sweep redoes it.") from error
    return run
