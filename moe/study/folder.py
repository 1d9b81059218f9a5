"""A sweep's files: `sweep.json`, and under `runs/` an ordinary run folder for each setting and seed."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import pydantic

from moe.config.capacity import final_capacity
from moe.config.schema import DataConfig, ResolvedConfig
from moe.errors import UsageError, check_format
from moe.files import read_json, write_json
from moe.routing.capacity import Capacity, capacity_name
from moe.study.sweep_file import MARGIN, Sweep

FORMAT_VERSION = 2
EXCHANGE_DEVICES = 8  # The expert mesh that a result's `exchange_bytes` is for.


def read_result(run_dir: Path) -> dict[str, Any]:
    """Its `status` is finished, diverged or crashed, or pending where there is none yet."""
    if not (path := run_dir / "result.json").exists():
        return {"status": "pending"}
    result = read_json(path)
    check_format(result.get("format_version"), FORMAT_VERSION, path)
    return result


def write_result(run_dir: Path, result: dict[str, Any]) -> None:
    write_json(run_dir / "result.json", result | {"format_version": FORMAT_VERSION})


class Inputs(TypedDict):
    """Hashes of what a run is made from, beside its config."""

    data: dict[str, str]
    code: list[str]
    start: object  # Identifies the weights that it begins with.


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
    """One run of a sweep."""

    setting: str
    config: ResolvedConfig
    capacities: list[Capacity]  # To evaluate at.
    inputs: Inputs
    trunk: Trunk | None = None

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run_dir))

    @property
    def title(self) -> str:
        return f"{self.setting}, seed {self.config.seed}"

    @property
    def own_capacity(self) -> str:
        return capacity_name(final_capacity(self.config))

    def status(self) -> str:
        result = read_result(self.run_dir)
        missing = {*map(capacity_name, self.capacities)} - result.get("evaluations", {}).keys()
        return "to evaluate" if result["status"] == "finished" and missing else result["status"]


class Setting(pydantic.BaseModel):
    folder: str
    config: dict[str, Any]


class Manifest(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    command: str
    seeds: list[int]
    baseline: str
    eval_capacity_factors: list[float]
    settings: dict[str, Setting]
    branch_at: int | None = None
    margin: float = MARGIN
    data_version: int = 1  # The default of `data.version` in this folder.


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._manifest = self.path / "sweep.json"

    def manifest(self) -> Manifest:
        if not self._manifest.exists():
            raise UsageError(f"{self.path} is no sweep's folder: it has no sweep.json. Give the run_dir of moe sweep.")
        manifest = read_json(self._manifest)
        check_format(manifest.get("format_version"), FORMAT_VERSION, self.path)
        try:
            return Manifest.model_validate(manifest)
        except pydantic.ValidationError as error:
            raise UsageError(f"{self._manifest} is damaged. Running the sweep without it writes it again.") from error

    def data_version(self) -> int:
        """A sweep goes on reading its data as it began to, or its old and new runs would not compare."""
        return self.manifest().data_version if self._manifest.exists() else DataConfig().version

    def setting_folder(self, name: str, fingerprint: str) -> Path:
        """The fingerprint alone identifies it, so a renamed setting keeps its runs and a changed one does not."""
        slug = re.sub(r"[^a-z0-9.]+", "-", name.lower())[:48].strip("-.") or "setting"
        return min((self.path / "runs").glob(f"*-{fingerprint}"), default=self.path / "runs" / f"{slug}-{fingerprint}")

    def trunk_folder(self, fingerprint: str) -> Path:
        return self.path / "trunks" / fingerprint

    def begin(self, sweep: Sweep, jobs: Sequence[Job], command: str) -> None:
        if self._manifest.exists():
            self.manifest()
        elif taken := [name for name in ("run.json", "results.csv", "report.md") if (self.path / name).exists()]:
            raise UsageError(f"run_dir: {self.path} is no sweep's folder, and holds a {taken[0]}. Choose another.")
        settings = {
            job.setting: Setting(
                folder=job.run_dir.parent.name, config=job.config.model_dump(mode="json", exclude={"run_dir", "seed"})
            )
            for job in jobs
        }
        manifest = Manifest.model_validate(
            vars(sweep) | {"command": command, "settings": settings, "data_version": self.data_version()}
        )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self._manifest, manifest.model_dump())
        except OSError as error:
            raise UsageError(f"run_dir: cannot write to {self.path}: {error.strerror}.") from error
