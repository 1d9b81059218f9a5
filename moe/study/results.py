"""The runs of a sweep at one size, each read into a row of figures."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from moe.config.capacity import final_capacity
from moe.config.schema import Config
from moe.errors import UsageError
from moe.layers.loans import EXCHANGE_DEVICES, FIGURES, DeviceLoad
from moe.routing.capacity import DROPLESS, capacity_name
from moe.runs.folder import Row, RunFolder
from moe.study.folder import BITS_PER_BYTE, Measure, read_result
from moe.study.statistics import BySeed, Estimate, differences, estimate

AT_TRAINING = "training_capacity"  # In place of a capacity's name: the one that each run ends its training at.
EVALUATIONS = {AT_TRAINING: "At the training capacity", DROPLESS: "Evaluated dropless"}
_TOTALS = ("train_drop_rate", "expert_flops_per_token", *FIGURES, "flops")


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's files, and the figures that follow from them.

    Attributes:
      history: The rows of `metrics.jsonl`, which for a branch begin with its trunk's.
      scores: Those of benchmarks, by task/metric.
      ancestors: The `first` step, `last` step and `batch_size` of each trunk that it goes on from.
    """

    setting: str
    seed: int
    config: Config
    result: Row = dataclasses.field(default_factory=lambda: {"status": "pending"})
    summary: Row = dataclasses.field(default_factory=dict)
    history: Sequence[Row] = ()
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    ancestors: Sequence[Row] = ()
    measure: Measure = BITS_PER_BYTE

    @property
    def finished(self) -> bool:
        return self.result["status"] == "finished"

    @property
    def capacity(self) -> str:
        return capacity_name(final_capacity(self.config))

    @property
    def held_out(self) -> Row:
        """The evaluation at the training capacity."""
        return self.result["evaluations"][self.capacity]

    @property
    def basis(self) -> tuple[str, ...]:
        return self.measure.basis(self.config, self.summary["data"])

    @property
    def exchange_bytes(self) -> int | None:
        """The stored size of the receive buffer, cut to a row per token. Older results count one per assignment."""
        model, stored = self.config.model, self.result.get("exchange_bytes")
        tokens = EXCHANGE_DEVICES * self._tokens_in(self.config.train.steps) // self.config.train.microbatches
        return stored and min(stored, tokens * model.d_model * jnp.dtype(model.dtype).itemsize)

    def _tokens_in(self, step: int) -> int:
        sizes = (ancestor["batch_size"] for ancestor in self.ancestors if step <= ancestor["last"])
        return next(sizes, self.config.train.batch_size) * self.config.train.seq_len

    def _seconds(self) -> float:
        """Returns the tokens over the median speed, run by run, since a branch may be faster than its trunk."""
        seconds, tokens_left, own_speed = 0.0, self.summary["tokens"], self.summary["tokens_per_second"]
        for ancestor in self.ancestors:
            tokens = (ancestor["last"] - ancestor["first"]) * self._tokens_in(ancestor["last"])
            speeds = [
                row["tokens_per_second"] for row in self.history if ancestor["first"] < row["step"] <= ancestor["last"]
            ]
            seconds += tokens / statistics.median(speeds or [own_speed])
            tokens_left -= tokens
        return seconds + tokens_left / own_speed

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
        def figures(row: Row) -> dict[str, float]:
            requested, kept = (np.array(row["layers"][name]) for name in ("requested", "kept"))
            # Rows from before there were guests have the counts alone.
            load = DeviceLoad.of(requested, kept, self.config.mesh.expert, guests=0).figures()
            flops = kept.sum() * self.result["flops_per_assignment"]
            return {
                "train_drop_rate": row["drop_rate"],
                "expert_flops_per_token": flops / self._tokens_in(row.get("step", 0)),
                **{name: row.get(name, value) for name, value in load.items()},
            }

        by_step = list(map(figures, self.history))
        values = {name: [own[name] for own in by_step if name in own] for name in _TOTALS}
        return {name: float(np.mean(own)) for name, own in values.items() if own}

    @functools.cached_property
    def row(self) -> Row:
        """The run's row of `results.csv`. A figure that does not apply is left out."""
        result, summary, has_experts = self.result, self.summary, self.config.model.moe is not None
        row = {"setting": self.setting, "seed": self.seed, "status": result["status"]}
        if not self.finished:
            return row | {"error": result.get("error")}
        row |= {name: summary[name] for name in ("val_bits_per_byte", "val_loss", "val_tokens")}
        evaluations = {AT_TRAINING: self.held_out, **result["evaluations"]}
        row |= {self.measure.at(name): figures[self.measure.column] for name, figures in evaluations.items()}
        row |= self.scores
        if has_experts:
            imbalances = [max(counts) / max(np.mean(counts), 1e-9) for counts in self.held_out["requested"]]
            row |= {
                "capacity_factor": self.capacity,
                "slots_per_expert": result.get("slots_per_expert"),
                "drop_rate": self.held_out["val_drop_rate"],
                "token_drop_rate": self.held_out["val_token_drop_rate"],
                "load_imbalance": float(np.mean(imbalances)),
                "exchange_bytes": self.exchange_bytes,
            }
        row |= self.spent
        if summary["tokens_per_second"]:
            row["seconds"] = self._seconds()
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
    """The runs of all settings and seeds at one size."""

    command: str
    baseline: str
    seeds: list[int]
    capacities: list[str]
    configs: dict[str, Config]
    runs: list[Run]
    branch_at: int | None
    measure: Measure
    margin: float  # In the measure's unit.

    def finished(self, setting: str | None = None) -> list[Run]:
        return [run for run in self.runs if run.finished and setting in (None, run.setting)]

    @functools.cached_property
    def settings(self) -> list[str]:
        """The settings that have a finished run."""
        return list(dict.fromkeys(run.setting for run in self.finished()))

    @property
    def with_experts(self) -> list[str]:
        return [name for name in self.settings if self.configs[name].model.moe is not None]

    def values(self, setting: str, column: str) -> BySeed:
        return {run.seed: run.row[column] for run in self.finished(setting) if run.row.get(column) is not None}

    def mean(self, setting: str, column: str) -> float:
        return estimate(self.values(setting, column)).mean

    def losses(self, setting: str, capacity: str) -> BySeed:
        return self.values(setting, self.measure.at(capacity))

    def gap(self, setting: str, capacity: str) -> Estimate:
        """Returns the setting's loss minus the baseline's, paired by seed."""
        return estimate(differences(self.losses(setting, capacity), self.losses(self.baseline, capacity)))

    def leak(self, setting: str) -> str | None:
        return next((run.result["leak"] for run in self.finished(setting)), None)

    def label(self, setting: str) -> str:
        return f"{setting} †" if self.leak(setting) else setting


def read_run(pending: Run, run_dir: Path, tasks: str | None) -> Run:
    """Returns the run with what its folder holds. `tasks` is the digest of the benchmarks whose scores count."""
    result, folder = read_result(run_dir), RunFolder(run_dir)
    try:
        run = dataclasses.replace(
            pending,
            result=result,
            summary=folder.summary() or {},
            history=folder.rows(),
            scores=result.get("tasks", {}).get(tasks, {}),
            ancestors=folder.lineage().get("trunk", {}).get("ancestors", ()),
        )
        if run.finished and not run.history:
            raise UsageError(f"{run_dir} has no rows in metrics.jsonl. Move it away, and the sweep redoes it.")
        if not math.isfinite(run.row.get(run.measure.at(AT_TRAINING), 0)):
            return dataclasses.replace(run, result={"status": "diverged", "error": "The held-out loss is not finite."})
    except (KeyError, TypeError) as error:
        raise UsageError(f"{run_dir} is incomplete ({error!r}). Move it away, and the sweep redoes it.") from error
    return run
