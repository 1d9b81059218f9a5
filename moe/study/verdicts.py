"""Ranks a study's settings by loss, and puts that into words. Headlines and tables read one verdict, so they agree."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from moe.config.capacity import capacities, final_capacity
from moe.config.parts import imported_by_run, imported_parts
from moe.errors import counted
from moe.routing.capacity import DROPLESS, loosest
from moe.study.results import AT_TRAINING, Run, Study
from moe.study.statistics import Estimate, Reading, differences, estimate, reading

FEWEST_SEEDS = 2
_MOST_TROUBLES = 3  # Runs whose problems stand beside the verdict.
# Budgets count as equal within these ratios. Dropped tokens alone change the FLOPs, so those have more room.
_EQUAL_BUDGET, _SIMILAR_FLOPS = 1.02, 1.25
# What the leader is to a rival, by the rival's reading. One can be better only where the seeds differ between pairs.
_TO_A_RIVAL = {"equivalent": "is equivalent to", "undecided": "cannot be told apart from", "better": "is worse than"}


class Gap(NamedTuple):
    """One setting's loss minus another's, paired by seed."""

    size: Estimate
    reading: Reading


def sees_future(study: Study, setting: str, capacity: str) -> bool:
    """Returns whether the setting's loss at this capacity can use future tokens. Dropless, no built-in part's can."""
    is_built_in = not imported_parts(study.configs[setting].model)
    return bool(study.leak(setting)) and not (capacity == DROPLESS and is_built_in)


def flaw(studies: Sequence[Study], setting: str, capacity: str) -> str | None:
    """Returns why no further run could make the setting's losses comparable, or None."""
    if any(run.setting == setting and run.result["status"] == "diverged" for study in studies for run in study.runs):
        return "has a diverged run"
    if any(sees_future(study, setting, capacity) for study in studies if setting in study.configs):
        return "sees future tokens"
    return None


class Verdict:
    """How the settings of a study compare, when evaluated at one capacity.

    Attributes:
      unranked: The settings that are compared with no other, each with the reason.
      is_final: Whether every run that could change the verdict has finished.
    """

    def __init__(self, study: Study, capacity: str) -> None:
        self.study = study
        self._losses = {name: study.losses(name, capacity) for name in study.configs}
        flaws = {name: flaw([study], name, capacity) for name in study.configs}
        self.unranked = {name: reason for name in study.configs if (reason := flaws[name] or self._lack(name))}
        self.ranked = [name for name in study.configs if name not in self.unranked]
        self.is_final = all(run.finished or flaws[run.setting] for run in study.runs)

    def _lack(self, setting: str) -> str | None:
        if not self.study.finished(setting):
            return "has no finished run"
        if not self._losses[setting]:
            return "was not evaluated so"
        if mismatch := self.study.mismatch(setting):
            return mismatch
        seeds, baseline = self._losses[setting].keys(), self._losses.get(self.study.baseline, {}).keys()
        if len(seeds) < FEWEST_SEEDS:
            return "has one seed"
        if len(seeds & baseline) < FEWEST_SEEDS <= len(baseline):
            return "shares fewer than two seeds with the baseline"
        return None

    def _gap(self, setting: str, other: str) -> Gap:
        size = estimate(differences(self._losses[setting], self._losses[other]))
        return Gap(size, reading(size, self.study.margin))

    @functools.cached_property
    def above_baseline(self) -> dict[str, Gap]:
        """The gap of each other ranked setting. There are none unless the baseline is ranked."""
        baseline = self.study.baseline
        return {name: self._gap(name, baseline) for name in self.ranked if name != baseline and baseline in self.ranked}

    @functools.cached_property
    def _candidates(self) -> list[str]:
        beaten = {name for name, gap in self.above_baseline.items() if gap.reading == "worse"}
        return [name for name in self.ranked if name not in beaten]

    @functools.cached_property
    def leader(self) -> str:
        """The ranked setting of lowest loss. It is found by paired gaps, since a mean over other seeds may be luck."""

        def lower(best: str, name: str) -> str:
            if (gap := self._gap(name, best).size).seeds:
                return name if gap.mean < 0 else best
            return min(best, name, key=lambda own: estimate(self._losses[own]).mean)

        return functools.reduce(lower, self._candidates)

    @functools.cached_property
    def above_leader(self) -> dict[str, Gap]:
        """The gap of each other ranked setting."""
        return {name: self._gap(name, self.leader) for name in self.ranked if name != self.leader}

    @property
    def rivals(self) -> dict[str, Gap]:
        """The settings that read worse than neither the leader nor the baseline. A winner has none.

        A winner thus passes a test against every other setting, so trying many makes a false one no more likely.
        """
        return {
            name: gap for name, gap in self.above_leader.items() if gap.reading != "worse" and name in self._candidates
        }


def names(settings: Iterable[str]) -> str:
    *rest, last = (f"“{name}”" for name in settings)
    return f"{', '.join(rest)} and {last}" if rest else last


def grouped(words: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns each distinct word with the names that have it."""
    return {word: [name for name in words if words[name] == word] for word in dict.fromkeys(words.values())}


def _outcome(verdict: Verdict) -> str:
    leader, so_far = names([verdict.leader]), "" if verdict.is_final else " so far"
    if rivals := grouped({name: gap.reading for name, gap in verdict.rivals.items()}):
        ties = ", and ".join(f"{_TO_A_RIVAL[reading]} {names(own)}" for reading, own in rivals.items())
        return f"no winner{so_far}. {leader} has the lowest loss, but {ties}."
    return f"{leader} wins." if verdict.is_final else f"{leader} leads so far."


def _lead(verdict: Verdict) -> list[str]:
    gaps = {name: gap.size for name, gap in verdict.above_leader.items() if gap.size.seeds >= FEWEST_SEEDS}
    if not gaps:
        return []
    name, lead = min(gaps.items(), key=lambda pair: pair[1].mean)
    unit = verdict.study.measure.unit
    return [f"Its lead over the next, {names([name])}, is {lead.mean:.4f} ± {lead.margin:.4f} {unit}."]


def _readings(verdict: Verdict) -> list[str]:
    groups = grouped({name: gap.reading for name, gap in verdict.above_baseline.items()})
    clauses = [f"{names(own)} {'is' if len(own) == 1 else 'are'} {reading}" for reading, own in groups.items()]
    baseline = names([verdict.study.baseline])
    if verdict.study.baseline in verdict.unranked:
        return [f"None gets a verdict against the baseline {baseline}."]
    return [f"Against the baseline {baseline}, {'; '.join(clauses)}."] if clauses else []


def _unranked(verdict: Verdict) -> list[str]:
    return [
        f"{names(own)} {'is not ranked: it' if len(own) == 1 else 'are not ranked: each'} {reason}."
        for reason, own in grouped(verdict.unranked).items()
    ]


def _headline(verdict: Verdict) -> str:
    study = verdict.study
    if len(study.seeds) < FEWEST_SEEDS:
        others = [f"{names([name])} also {reason}." for name in study.settings if (reason := study.mismatch(name))]
        return " ".join(["with one seed there is no measure of noise, so the settings cannot be told apart.", *others])
    if len(verdict.ranked) < 2:
        return " ".join(["no verdict, since fewer than two settings can be compared.", *_unranked(verdict)])
    return " ".join([_outcome(verdict), *_lead(verdict), *_readings(verdict), *_unranked(verdict)])


def shown(value: Estimate, layout: str) -> str:
    """Returns a mean with its interval, if it has one."""
    return format(value.mean, layout) + (f" ± {value.margin:{layout.lstrip('+')}}" if value.seeds > 1 else "")


def _alone(study: Study, capacity: str) -> str:
    """Returns the loss of the only setting."""
    (name,) = study.configs
    loss = estimate(study.losses(name, capacity))
    where = f", {study.evaluations[capacity].lower()}" * study.has_capacity
    seeds = f", over {loss.seeds} seeds" * (loss.seeds > 1)
    return f"{names([name])} ends at {shown(loss, '.4f')} held-out {study.measure.unit}{where}{seeds}."


def _budgets(study: Study) -> list[str]:
    """Says if the settings had unequal budgets. They are equal at the same tokens, or at the same FLOPs."""
    ratios, spans = {}, []
    for column, unit, layout in (("tokens", "tokens", ",.0f"), ("flops", "FLOPs", ".3g")):
        spent = {name: study.mean(name, column) for name in study.settings}
        if spent and all(value > 0 for value in spent.values()):
            least, most = min(spent, key=spent.__getitem__), max(spent, key=spent.__getitem__)
            ratios[column] = spent[most] / spent[least]
            if ratios[column] > _EQUAL_BUDGET:
                spans.append(
                    f"{names([least])} has {spent[least]:{layout}} {unit} and {names([most])} {spent[most]:{layout}}"
                )
    tokens, flops = ratios.get("tokens", 1), ratios.get("flops", ratios.get("tokens", 1))
    if flops <= (_SIMILAR_FLOPS if tokens <= _EQUAL_BUDGET else _EQUAL_BUDGET):
        return []
    return [f"The budgets are unequal, and no verdict allows for that: {'; '.join(spans)}."]


def findings(study: Study) -> list[str]:
    lines = []
    for capacity, title in study.evaluations.items() if study.settings else ():
        if len(study.configs) == 1:
            lines.append(_alone(study, capacity))
            continue
        if any(sees_future(study, name, capacity) for name in study.settings):
            title += ", among the causal settings"
        lines.append(f"{title}: {_headline(Verdict(study, capacity))}")
    return (lines or ["No run has finished, so there is no final loss to report."]) + _budgets(study) + caveats([study])


def _troubles(runs: Sequence[Run]) -> list[str]:
    troubled = [run for run in runs if run.problems]
    lines = [f"{names([run.setting])}, seed {run.seed}: {' '.join(run.problems)}" for run in troubled[:_MOST_TROUBLES]]
    if more := len(troubled) - len(lines):
        lines.append(f"“Health” has the problems of {counted(more, 'more run')}.")
    return lines


def caveats(studies: Sequence[Study]) -> list[str]:
    lines, runs = [], [run for study in studies for run in study.runs]
    finished = [run for run in runs if run.finished]
    if unfinished := len(runs) - len(finished):
        if len(runs) > 1:
            lines.append(f"{unfinished} of {len(runs)} runs are not finished. They count only in curves and health.")
        else:
            lines.append(f"It has logged {runs[0].step:,} of its {runs[0].config.train.steps:,} steps.")
    lines += _troubles(runs)
    alike = (run for study in studies for run in study.finished() if not study.mismatch(run.setting))
    windows = {(run.config.train.seq_len, run.row["val_tokens"], run.summary["data"]["held_out"]) for run in alike}
    if len(windows) > 1:
        data = studies[0].measure.data
        lines.append(f"The runs cut the held-out {data} into different windows. The intervals do not cover that.")
    if step := studies[0].branch_at:
        lines.append(f"At each seed, all settings share one trunk for the first {step:,} steps.")
    if any(run.summary["step"] < run.config.train.steps for run in finished):
        lines.append("A callback stopped some runs early. Their figures are those of the step at which they stopped.")
    if own := dict.fromkeys(run.setting for run in finished if run.config.train.objective):
        lines.append(
            f"For {names(own)}, the training loss is that of another objective. "
            "Held-out losses are all cross-entropies."
        )
    uncounted = (
        run for run in finished if "flops" in run.row.keys() - run.summary.keys() and imported_by_run(run.config)
    )
    if older := dict.fromkeys(run.setting for run in uncounted):
        lines.append(
            f"The FLOPs of {names(older)} were counted from weights, which misses shared ones and what an objective "
            "adds. Delete those runs, and the sweep counts what their steps compute."
        )
    leaks = {name: leak for study in studies for name in study.settings if (leak := study.leak(name))}
    if leaks:
        reasons = "; ".join(dict.fromkeys(leaks.values()))
        lines.append(f"† marks {names(leaks)} as seeing future tokens, which can flatter a loss: {reasons}.")
    return lines


def _described(verdict: Verdict, setting: str) -> str:
    study, gap = verdict.study, verdict.above_baseline[setting].size
    size = f"{gap.mean:+.4f} ± {gap.margin:.4f} {study.measure.unit}"
    text = f"Its loss differs from that of {names([study.baseline])} by {size}"
    # No word on the exchange's buffer: a dropless baseline's is a worst case, which `transport=rounds` avoids.
    flops, baseline = (study.mean(name, "expert_flops_per_token") for name in (setting, study.baseline))
    if not math.isnan(flops / baseline):
        text += f", and it needs {flops / baseline:.0%} of the expert FLOPs"
    return f"{text}."


def _advice(verdict: Verdict) -> str | None:
    study = verdict.study

    def loosest_factor(name: str) -> float:
        """Returns the loosest factor that a setting trains at, which sets the size of the buffers."""
        return max(loosest(capacity) or math.inf for capacity in capacities(study.configs[name], study.branch_at or 0))

    def is_tighter(name: str) -> bool:
        ends_with_capacity = final_capacity(study.configs[name]) is not None
        return loosest_factor(name) < loosest_factor(study.baseline) or (
            ends_with_capacity and final_capacity(study.configs[study.baseline]) is None
        )

    gaps = {name: gap.size for name, gap in verdict.above_baseline.items()}
    at_worst = {name: gap.mean + gap.margin for name, gap in gaps.items() if is_tighter(name) and gap.seeds > 1}
    if not at_worst:
        return None
    so_far = "" if verdict.is_final else " so far"
    shown = f"shown{so_far} to lose at most {study.margin:g} {study.measure.unit} to {names([study.baseline])}"
    if good := [name for name, most in at_worst.items() if most <= study.margin]:
        choice = min(good, key=lambda name: (loosest_factor(name), gaps[name].mean))
        return f"use {names([choice])}, the tightest setting {shown}. {_described(verdict, choice)}"
    nearest = min(at_worst, key=at_worst.__getitem__)
    return f"no tighter setting is {shown}. The nearest is {names([nearest])}. {_described(verdict, nearest)}"


def capacity_advice(study: Study) -> list[str]:
    """Returns which capacity to use, if the baseline can be compared over seeds with a tighter setting."""
    uses = {AT_TRAINING: "To serve at the training capacity", DROPLESS: "To serve dropless"}
    uses = {capacity: use for capacity, use in uses.items() if capacity in study.evaluations}
    return [f"{use}: {advice}" for capacity, use in uses.items() if (advice := _advice(Verdict(study, capacity)))]
