"""Ranks a study's settings by loss, and puts that into words. Headlines and tables read one verdict, so they agree."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from moe.config.capacity import capacities, final_capacity
from moe.config.parts import imported_by_run, imported_parts
from moe.routing.capacity import DROPLESS, loosest
from moe.study.results import AT_TRAINING, EVALUATIONS, Study
from moe.study.statistics import Estimate, Reading, differences, estimate, reading

FEWEST_SEEDS = 2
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
        self.shares_data = len({run.basis for run in study.finished()}) <= 1
        self._losses = {name: study.losses(name, capacity) for name in study.configs}
        flaws = {name: flaw([study], name, capacity) for name in study.configs}
        self.unranked = {name: reason for name in study.configs if (reason := flaws[name] or self._lack(name))}
        self.ranked = [name for name in study.configs if name not in self.unranked]
        self.is_final = all(run.finished or flaws[run.setting] for run in study.runs)

    def _lack(self, setting: str) -> str | None:
        if not self.study.finished(setting):
            return "has no finished run"
        if not self._losses[setting]:
            return "has no such loss"
        if not self.shares_data:
            return f"lacks common held-out {self.study.measure.data}"
        return "has one seed" if len(self._losses[setting]) < FEWEST_SEEDS else None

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
        return functools.reduce(
            lambda best, name: name if self._gap(name, best).size.mean < 0 else best, self._candidates
        )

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
    return [f"Against the baseline {names([verdict.study.baseline])}, {'; '.join(clauses)}."] if clauses else []


def _unranked(verdict: Verdict) -> list[str]:
    return [
        f"{names(own)} {'is not ranked: it' if len(own) == 1 else 'are not ranked: each'} {reason}."
        for reason, own in grouped(verdict.unranked).items()
    ]


def _headline(verdict: Verdict) -> str:
    if not verdict.shares_data:
        return "the settings are held out on different data, so their losses cannot be ranked."
    if len(verdict.study.seeds) < FEWEST_SEEDS:
        return "with one seed there is no measure of noise, so the settings cannot be told apart."
    if len(verdict.ranked) < 2:
        return " ".join(["fewer than two settings can be compared.", *_unranked(verdict)])
    return " ".join([_outcome(verdict), *_lead(verdict), *_readings(verdict), *_unranked(verdict)])


def findings(study: Study) -> list[str]:
    lines = []
    for capacity, title in EVALUATIONS.items():
        if any(sees_future(study, name, capacity) for name in study.settings):
            title += ", among the causal settings"
        lines.append(f"{title}: {_headline(Verdict(study, capacity))}")
    return lines + caveats([study])


def caveats(studies: Sequence[Study]) -> list[str]:
    lines, runs = [], [run for study in studies for run in study.runs]
    finished = [run for run in runs if run.finished]
    if unfinished := len(runs) - len(finished):
        lines.append(f"{unfinished} of {len(runs)} runs are not finished, and are left out of every figure.")
    windows = {(run.config.train.seq_len, run.row["val_tokens"], run.summary["data"]["held_out"]) for run in finished}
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
    uncounted = (run for run in finished if "flops" not in run.summary and imported_by_run(run.config))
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
    return [f"{use}: {advice}" for capacity, use in uses.items() if (advice := _advice(Verdict(study, capacity)))]
