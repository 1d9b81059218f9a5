"""What the report of a sweep says."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from moe.config.keys import flatten
from moe.config.schema import Config
from moe.errors import UsageError
from moe.files import writable_path, write_text
from moe.layers.loans import EXCHANGE_DEVICES
from moe.study import figures, ladder_report
from moe.study.document import NONE, Block, Heading, Picture, Table, to_csv, to_html, to_markdown
from moe.study.figures import drops, losses
from moe.study.figures.canvas import MAX_SETTINGS, Canvas
from moe.study.folder import SweepFolder
from moe.study.ladder import Ladder, read_ladder
from moe.study.results import EVALUATIONS, Study
from moe.study.statistics import CONFIDENCE, Estimate, differences, estimate
from moe.study.verdicts import Verdict, capacity_advice, findings, names


def _shown(value: Estimate, layout: str) -> str:
    if not value.seeds:
        return NONE
    return format(value.mean, layout) + (f" ± {value.margin:{layout.lstrip('+')}}" if value.seeds > 1 else "")


def _reading(verdict: Verdict, name: str) -> str:
    if name in verdict.unranked:
        return verdict.unranked[name]
    if name in verdict.above_baseline:
        return verdict.above_baseline[name].reading
    return "" if name == verdict.study.baseline else NONE


def _loss_table(study: Study) -> Table:
    verdicts = {capacity: Verdict(study, capacity) for capacity in EVALUATIONS}

    def cells(name: str, capacity: str) -> list[str]:
        loss = _shown(estimate(study.losses(name, capacity)), ".4f")
        gap = "baseline" if name == study.baseline else _shown(study.gap(name, capacity), "+.4f")
        return [loss, gap, _reading(verdicts[capacity], name)]

    header = ["Setting", "Seeds", *(cell for c in verdicts for cell in (EVALUATIONS[c], "Difference", "Reading"))]
    rows = [
        [study.label(name), str(len(study.finished(name))), *(cell for c in verdicts for cell in cells(name, c))]
        for name in study.configs
    ]
    return Table(header, rows)


def _table(study: Study, columns: dict[str, tuple[str, Callable[[Estimate], str]]]) -> Table:
    def cell(name: str, column: str, show: Callable[[Estimate], str]) -> str:
        return NONE if math.isnan((value := estimate(study.values(name, column))).mean) else show(value)

    columns = {t: c for t, c in columns.items() if any(study.values(name, c[0]) for name in study.settings)}
    rows = [[study.label(name), *(cell(name, *column) for column in columns.values())] for name in study.settings]
    return Table(["Setting", *columns], rows)


def _mean(layout: str, unit: float = 1) -> Callable[[Estimate], str]:
    return lambda value: format(value.mean / unit, layout)


def _costs(study: Study) -> list[Block]:
    columns = {
        "Tokens/s": ("tokens_per_second", lambda value: _shown(value, ",.0f")),
        "Expert MFLOPs per token": ("expert_flops_per_token", _mean(",.3f", 1e6)),
        "Busiest device": ("busiest_device", lambda value: _shown(value, ".2f")),
        "Device imbalance": ("device_imbalance", lambda value: _shown(value, ".2f")),
        "Dropped": ("train_drop_rate", _mean(".1%")),
        "Weights, MiB": ("parameter_bytes", _mean(",.2f", 2**20)),
        "Optimizer state, MiB": ("optimizer_bytes", _mean(",.2f", 2**20)),
        "Compiled memory, MiB": ("compiled_bytes", _mean(",.1f", 2**20)),
        "Exchange buffer, MiB": ("exchange_bytes", _mean(",.2f", 2**20)),
        "Parameters": ("parameters", _mean(",.0f")),
        "After pruning": ("pruned_parameters", _mean(",.0f")),
        "Active per token": ("active_parameters", _mean(",.0f")),
    }
    return [
        Heading("Cost"),
        _table(study, columns),
        "Speed is the median over a run's steps, without compiling. Expert FLOPs cover the forward and backward pass "
        "of the assignments kept in training. The busiest device's rows are over an even share of those requested, "
        "which dropping lowers by itself. Device imbalance is the same rows over the mean device's. Both are per step "
        "and after lending to guests, with the experts on the run's own expert axis or else on "
        f"{EXCHANGE_DEVICES} devices. Compiled memory is one "
        "device's during a step. The exchange buffer is "
        f"what a device would receive into, in one layer, on a mesh of expert={EXCHANGE_DEVICES} where each device "
        "has this run's microbatch; it is derived from capacity, not measured. A dropless setting's is a worst case, "
        "unless it has guests or transport=rounds, so a smaller one is no reason to drop tokens.",
        *figures.draw(Canvas(study), losses.loss_by_flops, losses.loss_by_time, losses.loss_by_busiest_device),
    ]


def _benchmarks(study: Study) -> list[Block]:
    def cell(name: str, column: str) -> str:
        score = _shown(estimate(study.values(name, column)), ".4f")
        gap = estimate(differences(study.values(name, column), study.values(study.baseline, column)))
        return score if name == study.baseline else f"{score} ({_shown(gap, '+.4f')})"

    if not (columns := list(dict.fromkeys(column for run in study.finished() for column in run.scores))):
        return []
    rows = [[study.label(name), *(cell(name, column) for column in columns)] for name in study.settings]
    return [
        Heading("Benchmarks"),
        Table(["Setting", *columns], rows),
        "At eval_capacity_factor, with the difference from the baseline in brackets. The intervals cover seeds, and "
        "not the choice of questions.",
    ]


def _drops(study: Study) -> list[Block]:
    columns = {
        "Slots per expert": ("slots_per_expert", _mean(",.0f")),
        "Assignments dropped": ("drop_rate", _mean(".1%")),
        "Whole tokens dropped": ("token_drop_rate", _mean(".1%")),
        "Load imbalance": ("load_imbalance", _mean(".2f")),
        "Dropped in training": ("train_drop_rate", _mean(".1%")),
    }
    return [
        Heading("Drops and load"),
        _table(study, columns),
        f"For the final model on held-out {study.measure.data}, at its training capacity; the last column is the "
        "mean over training. Slots are per group. Load imbalance is the busiest expert's requests over the mean, "
        "averaged over layers.",
        *figures.draw(
            Canvas(study),
            drops.drops_over_training,
            drops.drops_by_layer,
            drops.drops_by_position,
            drops.expert_load,
            drops.experts_by_set,
        ),
    ]


def _reproduction(study: Study) -> list[Block]:
    runs, keys = study.finished(), {name: flatten(config) for name, config in study.configs.items()}

    def distinct(values: Iterable[object]) -> str:
        return "; ".join(dict.fromkeys(map(str, values))) or NONE

    def changes(own: dict[str, object], other: dict[str, object]) -> str:
        changed = {key: value for key, value in own.items() if key not in other or other[key] != value}
        return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changed.items()) or NONE

    sizes = (run.summary["data"] for run in runs)
    facts = {
        "Command": study.command,
        "Seeds": ", ".join(map(str, study.seeds)),
        **{
            name.title(): distinct(run.result["provenance"][name] for run in runs)
            for name in ("commit", "versions", "hardware")
        },
        "Data, SHA-256": distinct(run.row["data_sha256"] for run in runs),
        "Split": distinct(f"{size['train']:,} training and {size['held_out']:,} held-out tokens" for size in sizes),
        "Evaluated on": distinct(f"{run.row['val_tokens']:,} tokens" for run in runs),
        "Trained on": distinct(f"{run.row['tokens']:,} tokens, {run.row['epochs']:.2f} epochs" for run in runs),
        "Baseline, beyond the defaults": changes(keys[study.baseline], flatten(Config())),
    }
    others = [[name, changes(own, keys[study.baseline])] for name, own in keys.items() if name != study.baseline]
    return [
        Heading("To reproduce"),
        Table(["What", "Value"], list(facts.items()), numeric=False),
        Table(["Setting", "Differs from the baseline in"], others, numeric=False),
    ]


def _study_blocks(study: Study) -> list[Block]:
    blocks: list[Block] = []
    if len(study.settings) > MAX_SETTINGS:
        blocks.append(f"The plots show the first {MAX_SETTINGS} settings. The tables hold all.")
    if study.settings:
        blocks += [
            Heading("Held-out loss"),
            *figures.draw(Canvas(study), losses.loss_by_factor, losses.loss_by_capacity),
            _loss_table(study),
            f"{study.measure.unit.capitalize()}, as the mean over seeds ± its {CONFIDENCE:.0%} Student's t interval. "
            f"Differences from {names([study.baseline])} are paired by seed. Each interval stands alone: of many "
            "differences that are truly zero, about one in twenty reads as better or worse. They cover seed noise, not "
            f"the choice of {study.measure.data}. A setting is equivalent to the baseline if its whole interval lies "
            f"within {study.margin:g} of zero.",
            *figures.draw(Canvas(study), losses.capacity_matrix, losses.learning_curves),
            *_benchmarks(study),
            *_costs(study),
            *(_drops(study) if study.with_experts else []),
        ]
    unfinished = [run.row for run in study.runs if "error" in run.row]
    if unfinished:
        rows = [[row["setting"], str(row["seed"]), row["status"], row["error"] or ""] for row in unfinished]
        blocks += [Heading("Unfinished runs"), Table(["Setting", "Seed", "Status", "Cause"], rows, numeric=False)]
    blocks += _reproduction(study)
    if advice := capacity_advice(study):
        blocks += [Heading("Which capacity to use"), *advice]
    return blocks


def _under_size(block: Block, number: int) -> Block:
    if isinstance(block, Picture):
        return block._replace(name=f"size_{number}/{block.name}")
    return block._replace(level=block.level + 1) if isinstance(block, Heading) else block


def _findings(ladder: Ladder) -> list[str]:
    own = ladder_report.findings(ladder) if ladder.has_sizes else findings(ladder.studies[None])
    return own + ladder_report.tuning_findings(ladder)


def _blocks(ladder: Ladder) -> list[Block]:
    blocks: list[Block] = [Heading(f"Sweep report: {ladder.name}", 1), *_findings(ladder)]
    if not ladder.has_sizes:
        return [*blocks, *ladder_report.tuning_blocks(ladder), *_study_blocks(ladder.studies[None])]
    blocks += [*ladder_report.scaling_blocks(ladder), *ladder_report.tuning_blocks(ladder)]
    for number, (size, study) in enumerate(ladder.studies.items(), 1):
        blocks += [Heading(f"Size: {size}"), *findings(study)]
        blocks += [_under_size(block, number) for block in _study_blocks(study)]
    return blocks


def write_report(run_dir: str | Path, out: str | Path | None = None) -> str:
    """Writes the CSV files, `report.md` with its plots, and `report.html`. Returns the findings."""
    folder = SweepFolder(run_dir)
    folder.manifest()
    out = folder.path if out is None else writable_path("--out", out)
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Read under the lock too, so that the shard which ends last reports every run.
        with filelock.FileLock(out / ".report.lock") if out == folder.path else contextlib.nullcontext():
            ladder = read_ladder(folder)
            blocks = _blocks(ladder)
            for picture in (block for block in blocks if isinstance(block, Picture)):
                (out / picture.name).parent.mkdir(exist_ok=True)
                (out / f"{picture.name}.png").write_bytes(picture.png)
            write_text(out / "results.csv", to_csv(ladder.table()))
            if ladder.has_sizes:
                write_text(out / "scaling.csv", to_csv(ladder_report.scaling_table(ladder)))
            elif out == folder.path:  # The sweep may have had sizes before.
                (out / "scaling.csv").unlink(missing_ok=True)
            write_text(out / "report.md", to_markdown(blocks))
            write_text(out / "report.html", to_html(ladder.name, blocks))
    except OSError as error:
        raise UsageError(f"Cannot write the report to {out}: {error.strerror}.") from error
    advice = [] if ladder.has_sizes else capacity_advice(ladder.studies[None])
    return "\n".join([*_findings(ladder), *advice, f"The report is {out / 'report.html'}"])
