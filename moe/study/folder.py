"""A sweep's files: `sweep.json`, and an ordinary run folder for each of its runs."""

import dataclasses
import datetime
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import pydantic

from moe.buckets.mirror import address, local_path
from moe.config.capacity import final_capacity
from moe.config.overrides import Changes
from moe.config.schema import Config, DataConfig, ResolvedConfig
from moe.data import tokenizer
from moe.errors import UsageError, check_format
from moe.files import read_json, write_json
from moe.routing.capacity import Capacity, capacity_name
from moe.runtime import versions
from moe.study.sweep_file import MARGIN, Cost, Sweep, TaskOptions
from moe.study.tuning import Grid, Point, in_words

FORMAT_VERSION = 2
MOST_CRASHES = 2  # Of a run that the tuning added. One crash may be the machine's fault.


class Measure(NamedTuple):
    """The held-out figure by which runs are compared.

    Attributes:
      column: Its name in a run's rows.
      data: The word for what it is measured on.
    """

    column: str
    unit: str
    data: str

    def at(self, capacity: str) -> str:
        """Returns its column in `results.csv` for an evaluation at this capacity."""
        return f"{self.column}_at_{capacity}"

    def basis(self, config: Config, hashes: Mapping[str, str]) -> tuple[str, ...]:
        """Returns what two runs must share to be compared. A loss per token depends on the tokenizer too."""
        held_out, name = hashes.get("held_out_sha256", hashes["sha256"]), config.data.tokenizer or tokenizer.BYTES
        if self == BITS_PER_BYTE:
            return (held_out,)
        return held_out, hashes["sha256"] if name == tokenizer.BPE else name


BITS_PER_BYTE = Measure("val_bits_per_byte", "bits per byte", "text")
NATS_PER_TOKEN = Measure("val_loss", "nats per token", "data")  # For data that has no bytes.
MEASURES = {measure.column: measure for measure in (BITS_PER_BYTE, NATS_PER_TOKEN)}


def run_at(setting_folder: Path, seed: int) -> Path:
    return setting_folder / f"seed-{seed}"


def read_result(run_dir: Path) -> dict[str, Any]:
    """Returns a run's `result.json`. Its `status` is finished, diverged, crashed or, without that file, pending."""
    if not (path := run_dir / "result.json").exists():
        return {"status": "pending"}
    result = read_json(path)
    check_format(result.get("format_version"), FORMAT_VERSION, path)
    return result


def write_result(run_dir: Path, result: dict[str, Any]) -> None:
    write_json(run_dir / "result.json", result | {"format_version": FORMAT_VERSION})


def record_crash(run_dir: Path, error: str) -> None:
    """Notes a crash in the run's result. A finished run that fails at a further capacity stays finished."""
    result = read_result(run_dir)
    status = "finished" if result["status"] == "finished" else "crashed"
    error = versions.without_secret_parts(error)[-500:]  # Reports show it.
    write_result(run_dir, result | {"status": status, "error": error, "crashes": result.get("crashes", 0) + 1})


def tuning_loss(run_dir: Path, measure: Measure) -> float | None:
    """Returns a tuning run's held-out loss: infinite if it diverged, and None if it is still to do."""
    result = read_result(run_dir)
    if result["status"] != "finished":
        return math.inf if result["status"] == "diverged" else None
    (figures,) = result["evaluations"].values()  # At its training capacity alone.
    return figures[measure.column] if math.isfinite(figures[measure.column]) else math.inf


class Tasks(pydantic.BaseModel):
    """The benchmarks that end each run."""

    names: list[str]
    options: TaskOptions
    digest: str  # Of the options, and of the tasks' definitions and documents. Scores are stored under it.


class Inputs(TypedDict):
    """Hashes of what a run is made from, beside its config."""

    data: dict[str, str]
    code: list[str]
    start: object  # Identifies the weights that it begins with.
    first_hashes: dict[str, str]  # The hash in `code` that stands for each module, by the hash of what it means.


@dataclasses.dataclass(frozen=True)
class Trunk:
    """The run that all settings at one seed branch from. It stops after `step`."""

    config: ResolvedConfig
    step: int
    inputs: Inputs

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run_dir))

    @property
    def checkpoint(self) -> Path:
        return self.run_dir / "checkpoints" / str(self.step)


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a sweep.

    Attributes:
      capacities: Those to evaluate it at.
      measure: Bits per byte, if its held-out data has bytes.
      flops: The most that its own steps can cost, with every slot of its capacity in use.
      tuned: Its values of the tuned keys.
      tuned_at: The size at which they are tuned.
      tunes: Whether it tries these values, and is not reported.
      widens: Whether one of them lies beyond those that the sweep lists, so that the sweep can do without it.
      waits: Whether they are placeholders until tuning ends, so that it cannot run yet.
    """

    setting: str
    size: str | None
    config: ResolvedConfig
    capacities: list[Capacity]
    inputs: Inputs
    measure: Measure
    parameters: int
    flops: int
    tuned: Point
    tuned_at: str | None = None
    tunes: bool = False
    widens: bool = False
    waits: bool = False
    trunk: Trunk | None = None
    tasks: Tasks | None = None

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run_dir))

    @property
    def title(self) -> str:
        which = f"tuning {in_words(self.tuned)}" if self.tunes else f"seed {self.config.seed}"
        return ", ".join(filter(None, (self.setting, self.size, which)))

    @property
    def own_capacity(self) -> str:
        return capacity_name(final_capacity(self.config))

    def status(self) -> str:
        if self.waits:
            return "after tuning"
        result = read_result(self.run_dir)
        if self.widens and result["status"] == "crashed" and result.get("crashes", 0) >= MOST_CRASHES:
            return "given up"
        missing = {*map(capacity_name, self.capacities)} - result.get("evaluations", {}).keys()
        is_scored = self.tasks is None or self.tasks.digest in result.get("tasks", {})
        return "to evaluate" if result["status"] == "finished" and (missing or not is_scored) else result["status"]


class Setting(pydantic.BaseModel):
    folder: str
    config: dict[str, Any]
    awaits: list[str] = []  # Keys that tuning has yet to set. Until then, the other two are placeholders.


class Tuning(pydantic.BaseModel):
    setting: str
    size: str | None
    grid: Grid
    best: Point | None
    folders: list[str]  # One for each point of the grid.
    left_out: list[str] = []  # A sentence for each point that stopped the grid from widening.
    carried_to: list[str] = []  # The other sizes that take its values.


class Plan(NamedTuple):
    sweep: Sweep
    jobs: list[Job]
    tunings: list[Tuning]
    cards: list[str]
    trunk_flops: int  # Of one trunk.
    cluster: str | None = None  # The platform of a cluster that gives each run the devices of its mesh.


class Manifest(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    command: str
    seeds: list[int]
    baseline: str
    eval_capacity_factors: list[float]
    settings: dict[str, Setting]  # Empty in a sweep with sizes.
    sizes: dict[str, dict[str, Setting]] = {}
    tunings: list[Tuning] = []
    tasks: str | None = None  # Their digest.
    branch_at: int | None = None
    measure: Literal["val_bits_per_byte", "val_loss"] = "val_bits_per_byte"
    margin: float = MARGIN
    cost: Cost = "flops"
    data_version: int = 1  # The default of `data.version` in this folder.
    date: str | None = None  # That of `data.date`.
    first_hashes: dict[str, str] = {}  # Those of all `Inputs` so far.


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self._manifest = self.path / "sweep.json"

    def manifest(self) -> Manifest:
        if not self._manifest.exists():
            raise UsageError(
                f"{address(self.path)} is no sweep's folder: it has no sweep.json. Give the run_dir of moe sweep."
            )
        manifest = read_json(self._manifest)
        check_format(manifest.get("format_version"), FORMAT_VERSION, self.path)
        try:
            return Manifest.model_validate(manifest)
        except pydantic.ValidationError as error:
            raise UsageError(f"{self._manifest} is damaged. Running the sweep without it writes it again.") from error

    def data_version(self) -> int:
        """Returns the `data.version` that the sweep began with, so that its old and new runs compare."""
        return self.manifest().data_version if self._manifest.exists() else DataConfig().version

    def date(self) -> str | None:
        return self.manifest().date if self._manifest.exists() else str(datetime.date.today())

    def first_hashes(self) -> dict[str, str]:
        return self.manifest().first_hashes if self._manifest.exists() else {}

    def kept_keys(self) -> Changes:
        """Returns the config keys that all runs share, whenever and with whichever release they start."""
        keys: Changes = [("data.date", self.date())]
        return keys if (version := self.data_version()) == DataConfig().version else [*keys, ("data.version", version)]

    def setting_folder(self, kind: Literal["runs", "tuning"], name: str, fingerprint: str) -> Path:
        """Returns a setting's folder. Only the fingerprint identifies it, so a renamed setting keeps its runs."""
        slug = re.sub(r"[^a-z0-9.]+", "-", name.lower())[:48].strip("-.") or "setting"
        return min((self.path / kind).glob(f"*-{fingerprint}"), default=self.path / kind / f"{slug}-{fingerprint}")

    def trunk_folder(self, fingerprint: str) -> Path:
        return self.path / "trunks" / fingerprint

    def begin(self, plan: Plan, command: str) -> None:
        if self._manifest.exists():
            self.manifest()
        elif taken := [name for name in ("run.json", "results.csv", "report.md") if (self.path / name).exists()]:
            raise UsageError(f"run_dir: {self.path} is no sweep's folder, and holds a {taken[0]}. Choose another.")
        sweep, reported = plan.sweep, [job for job in plan.jobs if not job.tunes]
        by_size: dict[str | None, dict[str, Setting]] = {}
        for job in reported:
            by_size.setdefault(job.size, {})[job.setting] = Setting(
                folder=job.run_dir.parent.name,
                config=job.config.model_dump(mode="json", exclude={"run_dir", "seed"}),
                awaits=list(job.tuned) if job.waits else [],
            )
        has_bytes = all(job.measure == BITS_PER_BYTE for job in plan.jobs)
        inputs = [own.inputs for job in plan.jobs for own in (job, job.trunk) if own]
        first_hashes = {meaning: first for own in inputs for meaning, first in own["first_hashes"].items()}
        is_spread = {job.config.mesh.expert > 1 for job in reported if job.config.model.moe} == {True}
        manifest = Manifest(
            name=sweep.name,
            command=command,
            baseline=sweep.baseline,
            eval_capacity_factors=sweep.eval_capacity_factors,
            settings=by_size.get(None, {}),
            sizes={size: settings for size, settings in by_size.items() if size},
            tunings=plan.tunings,
            tasks=reported[0].tasks.digest if reported[0].tasks else None,
            measure="val_bits_per_byte" if has_bytes else "val_loss",
            data_version=self.data_version(),
            date=self.date(),
            first_hashes=self.first_hashes() | first_hashes,
            cost=sweep.keys.cost or ("busiest_flops" if is_spread else "flops"),
            **sweep.keys.model_dump(include={"seeds", "branch_at", "margin"}),
        )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self._manifest, manifest.model_dump())
        except OSError as error:
            raise UsageError(f"run_dir: cannot write to {self.path}: {error.strerror}.") from error
