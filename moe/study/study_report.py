"""What the report says of the settings at one size. Whatever does not apply to them is left out."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from moe.config.keys import flatten
from moe.config.schema import Config
from moe.layers.loans import EXCHANGE_DEVICES
from moe.study import figures
from moe.study.document import NONE, Block, Heading, Table
from moe.study.figures import drops, health, losses
from moe.study.figures.canvas import MAX_SETTINGS, Canvas, logged
from moe.study.results import AT_TRAINING, Run, Study
from moe.study.statistics import CONFIDENCE, Estimate, differences, estimate
from moe.study.varied import cell, inputs, varied_keys
from moe.study.verdicts import Verdict, capacity_advice, names, shown

Columns = dict[str, tuple[str, Callable[[Estimate], str]]]  # By title: the column of a run's row, and its layout.


def _shown(value: Estimate, layout: str) -> str:
    return shown(value, layout) if value.seeds else NONE


def _distinct(values: Iterable[object]) -> str:
    return "; ".join(dict.fromkeys(str(value) for value in values if value not in (None, ""))) or NONE


def _section(title: str, blocks: Sequence[Block]) -> list[Block]:
    return [Heading(title), *blocks] if blocks else []


def _keys(study: Study, undecided: Mapping[str, Sequence[str]]) -> list[Block]:
    def value(run: Run, key: str) -> object:
        if key in undecided[run.setting]:
            return "after tuning"
        if key.startswith("model.moe.") and run.config.model.moe is None:
            return None
        if (own := cell(run.config, key)) is None and "options." in key:
            return "default"
        return own if isinstance(own, str) else json.dumps(own)

    keys = [key for key in varied_keys([run.config for run in study.runs]) if key != "run_dir"]
    columns = {key: [value(run, key) for run in study.runs] for key in keys}
    if len({config.model.moe is None for config in study.configs.values()}) > 1:
        columns["model.moe"] = ["on" if run.config.model.moe else "null" for run in study.runs]
    digests = [inputs(run) if run.hashes else None for run in study.runs]
    for name in dict.fromkeys(name for own in digests for name in own or ()):
        if len({own.get(name) for own in digests if own}) > 1:
            columns[name] = [own and own.get(name) for own in digests]
    commits = [run.provenance.get("commit") for run in study.runs]
    if len(set(commits) - {None}) > 1:  # An edit to this package shows nowhere else.
        columns["commit"] = list(commits)
    if not columns:
        return ["No key differs."] * (len(study.configs) > 1)

    def cells(setting: str) -> list[str]:
        is_own = [run.setting == setting for run in study.runs]
        return [setting, *(_distinct(itertools.compress(values, is_own)) for values in columns.values())]

    header, *rows = ["Setting", *columns], *map(cells, study.configs)
    if len(columns) > len(rows):  # A page has more room down than across.
        header, *rows = map(list, zip(["Key", *columns], *rows, strict=True))
    return [Table(header, rows, numeric=False, name="keys")]


def _loss_table(study: Study) -> Table:
    verdicts = {capacity: Verdict(study, capacity) for capacity in study.evaluations}
    has_gaps = any(study.gaps(name, study.main) for name in study.configs if name != study.baseline)

    def cells(name: str, capacity: str) -> list[str]:
        verdict, loss = verdicts[capacity], _shown(estimate(study.losses(name, capacity)), ".4f")
        gap = "baseline" * has_gaps if name == study.baseline else _shown(study.gap(name, capacity), "+.4f")
        reading = verdict.above_baseline[name].reading if name in verdict.above_baseline else ""
        return [loss, gap, verdict.unranked.get(name, reading) * (len(study.configs) > 1)]

    titles = study.evaluations.values() if study.has_capacity else [study.measure.unit.capitalize()]
    header = ["Setting", "Seeds", *(own for title in titles for own in (title, "Difference", "Reading"))]
    rows = [
        [study.label(name), str(len(study.finished(name))), *(own for c in verdicts for own in cells(name, c))]
        for name in study.configs
    ]
    return Table(header, rows, name="losses").without_empty_columns()


def _losses(study: Study) -> list[Block]:
    if not study.settings:
        return []
    notes, unit = [], study.measure.unit.capitalize()
    if any(len(study.finished(name)) > 1 for name in study.settings):
        notes.append(f"{unit}, as the mean over seeds ± its {CONFIDENCE:.0%} Student's t interval.")
    elif study.has_capacity:  # Or the column's title is the unit.
        notes.append(f"{unit}.")
    if Verdict(study, study.main).above_baseline:
        notes.append(
            f"Differences from {names([study.baseline])} are paired by seed. Each interval stands alone: of many "
            "differences that are truly zero, about one in twenty reads as better or worse. They cover seed noise, not "
            f"the choice of {study.measure.data}. A setting is equivalent to the baseline if its whole interval lies "
            f"within {study.margin:g} of zero."
        )
    if study.has_capacity and study.main != AT_TRAINING:
        notes.append("Outside a sweep, a run is evaluated at its eval_capacity_factor alone. moe eval tries others.")
    plots = figures.draw(Canvas(study), losses.loss_by_factor, losses.loss_by_capacity, losses.capacity_matrix)
    return [_loss_table(study), *[" ".join(notes)] * bool(notes), *plots]


def _health(study: Study) -> list[Block]:
    def total(runs: Sequence[Run], count: Callable[[Run], int | None]) -> str:
        counts = [own for own in map(count, runs) if own is not None]
        return f"{sum(counts):,}" if counts else NONE

    def peak(tables: Iterable[np.ndarray]) -> str:
        highest = [np.fmax.reduce(table, initial=-np.inf) for table in tables]  # Of each run, by block.
        value, block = max(((np.max(own), np.argmax(own)) for own in highest), default=(-np.inf, 0))
        return NONE if value == -np.inf else f"{value:.3g}" + f" ({block})" * any(map(np.ndim, highest))

    def cells(name: str) -> list[str]:
        runs = [run for run in study.runs if run.setting == name and run.history]
        return [
            study.label(name),
            total(runs, lambda run: len(run.summary["spikes"]) if "spikes" in run.summary else None),
            total(runs, lambda run: max((row.get("skipped_steps", 0) for row in run.history), default=None)),
            peak(logged(run, "grad_norm")[1] for run in runs),
            *(peak(health.lists(run, "blocks", figure)[1] for run in runs) for figure in by_block),
        ]

    by_block = {name: words for name, words in health.BY_BLOCK.items() if name != "grad_norm"}
    blocks: list[Block] = []
    if problems := [[run.setting, str(run.seed), " ".join(run.problems)] for run in study.runs if run.problems]:
        blocks.append(Table(["Setting", "Seed", "Problem"], problems, numeric=False))
    if study.begun:
        header = ["Setting", "Spikes", "Skipped steps", "Gradient norm"]
        header += [words[0].upper() + words[1:] for words in by_block.values()]
        blocks += [
            Table(header, [cells(name) for name in study.begun], name="health").without_empty_columns(),
            "Counts are sums over a setting's runs. The other figures are the largest finite ones of any logged step"
            + ", with the block in brackets" * any("blocks" in row for run in study.runs for row in run.history)
            + ".",
        ]
    return blocks + figures.draw(Canvas(study), health.health_by_run, health.health_by_block)


def _table(study: Study, name: str, columns: Columns) -> Table:
    def figure(setting: str, column: str, show: Callable[[Estimate], str]) -> str:
        return NONE if math.isnan((value := estimate(study.values(setting, column))).mean) else show(value)

    rows = [[study.label(own), *(figure(own, *column) for column in columns.values())] for own in study.settings]
    return Table(["Setting", *columns], rows, name=name).without_empty_columns()


def _explained(table: Table, notes: Mapping[str, str]) -> list[Block]:
    """Returns a table with the notes on those columns that it has, or nothing if it has no figure."""
    text = " ".join(note for title, note in notes.items() if title in table.header)
    return [table, *[text] * bool(text)] if len(table.header) > 1 else []


def _mean(layout: str, unit: float = 1) -> Callable[[Estimate], str]:
    return lambda value: format(value.mean / unit, layout)


def _costs(study: Study) -> list[Block]:
    work: Columns = {
        "Tokens": ("tokens", _mean(",.0f")),
        "FLOPs": ("flops", _mean(".3g")),
        "Tokens/s": ("tokens_per_second", lambda value: shown(value, ",.0f")),
        "Expert MFLOPs per token": ("expert_flops_per_token", _mean(",.3f", 1e6)),
    }
    size: Columns = {
        "Parameters": ("parameters", _mean(",.0f")),
        "After pruning": ("pruned_parameters", _mean(",.0f")),
        "Active per token": ("active_parameters", _mean(",.0f")),
        "Weights, MiB": ("parameter_bytes", _mean(",.2f", 2**20)),
        "Optimizer state, MiB": ("optimizer_bytes", _mean(",.2f", 2**20)),
        "Compiled memory, MiB": ("compiled_bytes", _mean(",.1f", 2**20)),
    }
    if study.spans_devices:
        work["Device imbalance"] = "device_imbalance", lambda value: shown(value, ".2f")
        size["Exchange buffer, MiB"] = "exchange_bytes", _mean(",.2f", 2**20)
        if study.has_capacity:  # Or it equals the imbalance.
            work["Busiest device"] = "busiest_device", lambda value: shown(value, ".2f")
    hardware = {run.row["hardware"] for run in study.finished()}
    notes = {
        "Tokens/s": "Speed is the median over a run's steps, without compiling."
        + " The runs name different hardware, so their speeds may not compare." * (len(hardware) > 1),
        "Expert MFLOPs per token": "Expert FLOPs cover the forward and backward pass of the assignments computed.",
        "Device imbalance": "Device imbalance is the busiest device's rows over the mean device's, per step and after "
        f"lending to guests, with the experts on the run's own expert axis or else on {EXCHANGE_DEVICES} devices.",
        "Busiest device": "“Busiest device” is that device's rows over an even share of those requested, which "
        "dropping lowers by itself.",
        "Compiled memory, MiB": "Compiled memory is one device's during a step.",
        "Exchange buffer, MiB": "The exchange buffer is what a device would receive into, in one layer, on a mesh of "
        f"expert={EXCHANGE_DEVICES} where each device has this run's microbatch. It is derived, not measured. A "
        "dropless setting's is a worst case, unless it has guests or transport=rounds, so a smaller one is no reason "
        "to drop tokens.",
    }
    return [
        *_explained(_table(study, "cost", work), notes),
        *_explained(_table(study, "memory", size), notes),
        *figures.draw(Canvas(study), losses.loss_by_flops, losses.loss_by_time, losses.loss_by_busiest_device),
    ]


def _benchmarks(study: Study) -> list[Block]:
    def figure(name: str, column: str) -> str:
        score = _shown(estimate(study.values(name, column)), ".4f")
        gap = estimate(differences(study.values(name, column), study.values(study.baseline, column)))
        return score if name == study.baseline or not gap.seeds else f"{score} ({shown(gap, '+.4f')})"

    if not (columns := list(dict.fromkeys(column for run in study.finished() for column in run.scores))):
        return []
    rows = [[study.label(name), *(figure(name, column) for column in columns)] for name in study.settings]
    return [
        Table(["Setting", *columns], rows, name="benchmarks"),
        "At eval_capacity_factor. " * study.has_capacity
        + "The difference from the baseline is in brackets. Intervals cover seeds, and not the choice of questions.",
    ]


def _routing(study: Study) -> list[Block]:
    columns: Columns = {"Load imbalance": ("load_imbalance", _mean(".2f"))}
    if study.has_capacity:
        columns = {
            "Slots per expert": ("slots_per_expert", _mean(",.0f")),
            "Assignments dropped": ("drop_rate", _mean(".1%")),
            "Whole tokens dropped": ("token_drop_rate", _mean(".1%")),
            **columns,
            "Dropped in training": ("train_drop_rate", _mean(".1%")),
        }
    notes = {
        "Assignments dropped": f"For the final model on held-out {study.measure.data}, at its training capacity.",
        "Slots per expert": "Slots are per group.",
        "Load imbalance": "Load imbalance is the busiest expert's held-out requests over the mean, in the mean layer.",
        "Dropped in training": "The share dropped in training is the mean over its steps.",
    }
    plots = drops.drops_over_training, drops.drops_by_layer, drops.drops_by_position, drops.expert_load
    table = _table(study, "routing", columns)
    return [*_explained(table, notes), *figures.draw(Canvas(study), *plots, drops.experts_by_set)]


def _unfinished(study: Study) -> list[Block]:
    def last(run: Run, metric: str) -> str:
        steps, values = logged(run, metric)
        return f"{values[-1]:.4f} at step {steps[-1]:,}" if len(steps) else NONE

    def cells(run: Run) -> list[str]:
        state = [str(run.seed), run.row["status"], f"{run.step:,} of {run.config.train.steps:,}"]
        return [run.setting, *state, last(run, study.measure.column), run.row["error"] or ""]

    header = ["Setting", "Seed", "Status", "Steps logged", f"Last held-out {study.measure.unit}", "Cause"]
    rows = [cells(run) for run in study.runs if "error" in run.row]
    return [Table(header, rows, numeric=False).without_empty_columns()] if rows else []


def _reproduction(study: Study) -> list[Block]:
    runs, defaults = study.finished(), flatten(Config())
    first = study.baseline if study.baseline in study.configs else next(iter(study.configs))
    changed = {key: value for key, value in flatten(study.configs[first]).items() if defaults.get(key, ...) != value}
    sizes = (run.summary["data"] for run in runs)
    facts = {
        "Command": study.command,
        "Seeds": ", ".join(map(str, study.seeds)),
        **{
            name.title(): _distinct(run.provenance.get(name) for run in study.runs)
            for name in ("commit", "versions", "hardware")
        },
        "Data, SHA-256": _distinct(run.row["data_sha256"] for run in runs),
        "Split": _distinct(f"{size['train']:,} training and {size['held_out']:,} held-out tokens" for size in sizes),
        "Evaluated on": _distinct(f"{run.row['val_tokens']:,} tokens" for run in runs),
        "Trained on": _distinct(f"{run.row['tokens']:,} tokens, {run.row['epochs']:.2f} epochs" for run in runs),
        f"{names([first])}, beyond the defaults": " ".join(
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changed.items()
        ),
    }
    return [Table(["What", "Value"], [fact for fact in facts.items() if fact[1] not in ("", NONE)], numeric=False)]


def study_blocks(study: Study, undecided: Mapping[str, Sequence[str]]) -> list[Block]:
    """Returns the sections on one study. `undecided` has the keys that each setting awaits from tuning."""
    return [
        *[f"The plots show the first {MAX_SETTINGS} settings. The tables hold all."]
        * (len(study.begun) > MAX_SETTINGS),
        *_section("What differs", _keys(study, undecided)),
        *_section("Held-out loss", _losses(study)),
        *_section("Curves", figures.draw(Canvas(study), losses.learning_curves)),
        *_section("Benchmarks", _benchmarks(study)),
        *_section("Health", _health(study)),
        *_section("Cost", _costs(study)),
        *_section("Drops and load" if study.has_capacity else "Load", _routing(study)),
        *_section("Unfinished runs", _unfinished(study)),
        *_section("To reproduce", _reproduction(study)),
        *_section("Which capacity to use", capacity_advice(study)),
    ]
