"""The page that says how each stage ended, and what it measured."""

import json
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from experiments.qualify.stages import STAGES
from moe.files import read_json, write_json, write_text

SKIPPED = "skipped"  # The machine has too few cards for the stage.
_LAST_LINES = 25
_SHOWN = "step", "parameters", "mesh", "kernels", "val_bits_per_byte", "drop_rate", "tokens_per_second", "tflops", "mfu"


class Outcome(NamedTuple):
    status: str  # "passed", or how it did not.
    seconds: float
    machine: str

    def save(self, out: Path, stage: str) -> None:
        write_json(out / f"{stage}.json", self._asdict())


def _quoted(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _training(run: Path) -> str:
    summary = read_json(run / "summary.json")
    rows = [f"| `{name}` | {_cell(summary[name])} |" for name in _SHOWN if name in summary]
    return "\n".join(["| In `summary.json` | Value |", "|---|--:|", *rows])


def _cell(value: object) -> str:
    return f"{value:,.4g}" if isinstance(value, float) and value < 1000 else json.dumps(value)


def _findings(out: Path, stage: str, passed: bool) -> str:
    log = (out / f"{stage}.log").read_text(errors="replace").splitlines()
    lines = [line for line in log if line.strip()]
    if stage == "benchmark":
        pages = sorted(out.glob("benchmark/*/results.md"))
        # Each page is shown from its setting on, without its title and picture.
        parts = [re.sub(r"(?m)^(# |!\[).*\n", "", page.read_text()).replace("## ", "### ") for page in pages]
        return "\n".join(parts if passed else [*parts, _quoted(lines[-_LAST_LINES:])])
    if stage == "train" and passed:
        return f"{_training(out / stage)}\n\nThe profile is under `train/tensorboard`."
    if stage == "mesh" and passed:
        return _training(out / stage)
    if stage == "balance" and passed:
        return (out / stage / "results.md").read_text()
    if stage == "sweep" and passed:
        return "See [its report](sweep/report.md).\n\n" + _quoted(lines[-4:])
    return _quoted(lines if stage in ("doctor", "tune") else lines[-_LAST_LINES:])


def write_report(out: Path) -> Path:
    """Writes the report of every stage that has ended in `out`, in this call or an earlier one."""
    files = {stage: out / f"{stage}.json" for stage in STAGES}
    outcomes = {stage: Outcome(**read_json(file)) for stage, file in files.items() if file.exists()}
    table = ["| Stage | Result | Seconds | Machine | Log |", "|---|---|--:|---|---|"]
    sections = []
    for stage, describe in STAGES.items():
        if (outcome := outcomes.get(stage)) is None:
            table.append(f"| {stage} | not run | | | |")
            continue
        status, seconds, machine = outcome
        table.append(f"| {stage} | {status} | {seconds:.0f} | {machine} | [{stage}.log]({stage}.log) |")
        sections += [f"## {stage}: {status}", str(describe.__doc__), _findings(out, stage, status == "passed")]
    write_text(out / "report.md", "\n\n".join(["# Qualification", "\n".join(table), *sections]) + "\n")
    return out / "report.md"
