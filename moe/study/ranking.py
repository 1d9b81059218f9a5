"""The verdict on a study's losses. Every headline, table and piece of advice reads it, so none can disagree."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from moe.config.parts import imported_parts
from moe.routing.capacity import DROPLESS
from moe.study.results import Study, loss_at
from moe.study.statistics import Estimate, Reading, differences, estimate, reading

FEWEST_SEEDS = 2


class Gap(NamedTuple):
    """One setting's loss minus another's, paired by seed."""

    size: Estimate
    reading: Reading


def peeks(study: Study, setting: str, column: str) -> bool:
    """Evaluated dropless, no built-in part sees the future, whatever it did in training."""
    is_built_in = not imported_parts(study.configs[setting].model)
    return bool(study.leak(setting)) and not (column == loss_at(DROPLESS) and is_built_in)


def flaw(studies: Sequence[Study], setting: str, column: str) -> str | None:
    """Returns why no further run could make the setting's losses comparable, or None."""
    if any(run.setting == setting and run.result["status"] == "diverged" for study in studies for run in study.runs):
        return "has a diverged run"
    if any(peeks(study, setting, column) for study in studies if setting in study.configs):
        return "sees future tokens"
    return None


class Verdict:
    """How the settings of a study compare, under one measure of loss.

    Attributes:
      unranked: The settings that are compared with no other, each with the reason.
      is_final: Whether every run that could change the verdict has finished.
    """

    def __init__(self, study: Study, column: str) -> None:
        self.study = study
        self.shares_text = len({run.held_out_sha256 for run in study.finished()}) <= 1
        self._losses = {name: study.values(name, column) for name in study.configs}
        flaws = {name: flaw([study], name, column) for name in study.configs}
        self.unranked = {name: reason for name in study.configs if (reason := flaws[name] or self._lack(name))}
        self.ranked = [name for name in study.configs if name not in self.unranked]
        self.is_final = all(run.finished or flaws[run.setting] for run in study.runs)

    def _lack(self, setting: str) -> str | None:
        if not self.study.finished(setting):
            return "has no finished run"
        if not self._losses[setting]:
            return "has no such loss"
        if not self.shares_text:
            return "lacks a common held-out text"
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
