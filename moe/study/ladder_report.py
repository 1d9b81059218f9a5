"""What the report says of a ladder as a whole, and of tuning."""

import math

from moe.runs.folder import Row
from moe.study import figures, tuning
from moe.study.document import NONE, Block, Heading, Table
from moe.study.figures import ladders
from moe.study.figures.canvas import has_gaps
from moe.study.ladder import Ladder, Tuned
from moe.study.results import EVALUATIONS
from moe.study.scaling import Scaling, interval
from moe.study.statistics import CONFIDENCE, Estimate
from moe.study.sweep_file import TUNING_SEED
from moe.study.verdicts import Verdict, caveats, grouped, names

_TRENDS = {
    "grows": "Its gap in loss grows with size.",
    "shrinks": "Its gap in loss shrinks with size.",
    "changes sign": "Its gap in loss changes sign with size.",
    "undecided": "Its gap in loss shows no trend with size beyond seed noise.",
    None: "One size shows no trend.",
}


def _multiplier(value: Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*interval(value))


def _of_cost(scaling: Scaling, setting: str) -> str:
    if reason := scaling.why_not(setting):
        return f"no multiplier, since {reason}."
    own = scaling.comparisons[setting]
    planned = sum(setting in study.configs for study in scaling.ladder.studies.values())
    so_far = f" so far, at {own.sizes} of its {planned} sizes" if own.sizes < planned else ""
    return f"{_multiplier(own.log_multiplier)}, {scaling.reading(setting)}{so_far}. {_TRENDS[own.trend]}"


def _of_loss(verdicts: dict[str, Verdict], setting: str) -> str | None:
    """Returns the readings that the tables of the sizes give the setting, if it has any."""
    gaps = {size: own.above_baseline[setting] for size, own in verdicts.items() if setting in own.above_baseline}
    groups = grouped({size: gap.reading for size, gap in gaps.items()})
    clauses = [f"{reading} at {names(sizes)}" for reading, sizes in groups.items()]
    return f"Its loss is {'; '.join(clauses)}." if clauses else None


def _headlines(title: str, scaling: Scaling) -> list[str]:
    ladder = scaling.ladder
    verdicts = {str(size): Verdict(study, scaling.capacity) for size, study in ladder.studies.items()}
    losses = {name: _of_loss(verdicts, name) for name in ladder.settings if name != ladder.baseline}
    if scaling.obstacle:
        known = [f"{names([name])}: {loss}" for name, loss in losses.items() if loss]
        return [f"{title}: nothing is fitted, since {scaling.obstacle}.", *known]
    lines = [
        " ".join([f"{names([name])}:", _of_cost(scaling, name), loss or ""]).strip() for name, loss in losses.items()
    ]
    head = (
        f"{title}, the {scaling.unit} that {names([ladder.baseline])} needs for a setting's loss, over that "
        f"setting's own, with the {CONFIDENCE:.0%} interval:"
    )
    return [head, *lines] if lines else []


def _scalings(ladder: Ladder) -> dict[str, Scaling]:
    return {title: Scaling(ladder, capacity) for capacity, title in ladder.evaluations.items()}


def _uncounted(ladder: Ladder) -> list[str]:
    runs = ladder.finished()
    usual = {run.config.optimizer.name for run in runs if run.setting == ladder.baseline}
    others = dict.fromkeys(run.setting for run in runs if usual and run.config.optimizer.name not in usual)
    if ladder.cost != "flops" or not others:
        return []
    return [f"FLOPs leave out the optimizer's work, which differs for {names(others)}. cost=seconds counts it."]


def _law(scaling: Scaling) -> str:
    law, own = scaling.law, scaling.comparisons[scaling.ladder.baseline]
    text = (
        f"The baseline's loss is fitted by {law.floor:.3f} + {law.excess:.3f} x ({scaling.unit} / {law.unit:.3g})"
        f"^-{law.exponent:.3f}, over a range of {own.own.cost[-1] / own.own.cost[0]:.3g} times."
    )
    if own.predicted_loss is None:
        return text
    without = "which leaves too few for a floor, " * (own.sizes == 3)
    return (
        f"{text} Fitted without the largest size, {without}it predicts {own.predicted_loss:.4f} "
        f"{scaling.ladder.measure.unit} there, against the measured {own.own.loss[-1]:.4f}."
    )


def findings(ladder: Ladder) -> list[str]:
    scalings = _scalings(ladder)
    lines = [line for title, scaling in scalings.items() for line in _headlines(title, scaling)]
    lines += [_law(scaling) for scaling in scalings.values() if not scaling.obstacle][:1]
    return lines + _uncounted(ladder) + caveats(list(ladder.studies.values()))


def _where(tuned: Tuned) -> str:
    return names([tuned.setting]) + (f" at size {names([tuned.size])}" if tuned.size else "")


def tuning_findings(ladder: Ladder) -> list[str]:
    lines = []
    for tuned in ladder.tunings:
        best = tuned.search.best
        if best is None:
            lines.append(f"Tuning {_where(tuned)} is not finished, and the runs that need its values wait.")
        elif set(tuned.losses) == {math.inf}:
            lines.append(f"Every run that tunes {_where(tuned)} diverged, down to {tuning.in_words(best)}.")
        elif edges := {key: best[key] for key in tuned.search.edges}:
            lines.append(
                f"For {_where(tuned)}, the best {tuning.in_words(edges)} is still on the edge of its grid, so a better "
                "value may lie beyond."
            )
        lines += [f"Tuning {_where(tuned)} left out {sentence}" for sentence in tuned.left_out]
    return lines


def tuning_blocks(ladder: Ladder) -> list[Block]:
    if not ladder.tunings:
        return []
    rows = [
        [
            tuned.setting,
            tuned.size or NONE,
            key,
            NONE if tuned.search.best is None else f"{tuned.search.best[key]:g}",
            ", ".join(f"{value:g}" for value in values),
        ]
        for tuned in ladder.tunings
        for key, values in tuned.search.grid.items()
    ]
    return [
        Heading("Tuning"),
        Table(["Setting", "Size", "Key", "Best", "Grid"], rows, numeric=False),
        f"By the held-out loss at the training capacity, at seed {TUNING_SEED}, whose runs are in no other figure. A "
        "setting that is not listed takes the baseline's values, unless it has its own. It might do better with "
        "others.",
        *figures.draw(ladder, ladders.tuning_losses),
    ]


def _table(scaling: Scaling) -> Table:
    baseline = scaling.comparisons[scaling.ladder.baseline]

    def cells(name: str) -> list[str]:
        own, slope = scaling.comparisons[name], scaling.comparisons[name].gap_slope
        at_largest = NONE
        if own.predicted_loss is not None and baseline.predicted_loss is not None:
            at_largest = f"{own.predicted_loss - baseline.predicted_loss:+.4f} and {own.gaps[-1].mean:+.4f}"
        return [
            name,
            f"{own.sizes} x {own.seeds}",
            _multiplier(own.log_multiplier),
            scaling.reading(name),
            _multiplier(own.log_multipliers[-1]),
            f"{slope.mean:+.4f} ± {slope.margin:.4f}" if slope else NONE,
            own.trend or NONE,
            at_largest,
        ]

    header = [
        *("Setting", "Sizes x seeds", "Multiplier", "Reading", "At its largest size"),
        *(f"Gap's change with 10 times the {scaling.unit}", "Trend", "Largest gap, predicted and measured"),
    ]
    shown = [name for name in scaling.comparisons if name != scaling.ladder.baseline and not scaling.why_not(name)]
    return Table(header, [cells(name) for name in shown])


def scaling_blocks(ladder: Ladder) -> list[Block]:
    blocks: list[Block] = [Heading("Scaling"), *figures.draw(ladder, ladders.scaling_law, ladders.gap_by_size)]
    if len(ladder.settings) > 1 and not any(has_gaps(study, study.settings) for study in ladder.studies.values()):
        blocks.append("No gap can be plotted yet: no setting has finished a size and a seed that the baseline has too.")
    tables = {title: _table(scaling) for title, scaling in _scalings(ladder).items() if not scaling.obstacle}
    for title, table in tables.items():
        blocks += [Heading(title, 3), table] if table.rows else []
    if any(table.rows for table in tables.values()):
        blocks.append(
            "The multiplier is the geometric mean over a setting's sizes. Its interval leaves out one seed at a time, "
            "and so covers seed noise, also in the law. It does not cover the law's form, the noise in tuning, or "
            "sizes beyond these. The prediction is from the smaller sizes alone, as if their multiplier held."
        )
    return blocks


def scaling_table(ladder: Ladder) -> list[Row]:
    """Returns the rows of `scaling.csv`."""
    at_training, dropless = (Scaling(ladder, capacity) for capacity in EVALUATIONS)
    return [
        {"setting": name, **at_training.row(name), "cost": ladder.cost}
        | {f"dropless_{key}": value for key, value in dropless.row(name).items() if key.startswith("compute_")}
        for name in ladder.settings
    ]
