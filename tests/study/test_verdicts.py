"""A report's headlines against its own tables and against SciPy, and its plots, on made-up losses."""

import collections
import dataclasses
import functools
import re

import numpy as np
import pytest
from scipy import stats

from moe.study import comparing, figures, report
from moe.study.figures import ladders
from moe.study.figures.canvas import Canvas
from moe.study.figures.losses import loss_by_capacity
from moe.study.folder import SweepFolder
from moe.study.ladder import read_ladder
from moe.study.results import AT_TRAINING, Run
from moe.study.verdicts import Verdict
from tests.training.small import FIXTURES

STORED = FIXTURES / "sweep_v1"
READINGS = "better|equivalent|worse|undecided"
MARGIN = 0.01


@functools.cache
def stored():
    return read_ladder(SweepFolder(STORED))


def study_of(losses, tokens=1000, leaking=()):
    """The baseline is "a". A loss of None is a run still to do, and an infinite one has diverged."""
    study = stored().studies[None]
    template = study.finished("tight")[0]

    def run(name, seed, loss):
        if loss is None or loss == np.inf:
            return Run(name, seed, template.config, {"status": "diverged" if loss else "pending", "error": "So."})
        result = {
            "evaluations": {"0.5": template.held_out | {"val_bits_per_byte": loss}},
            "leak": "it peeks" if name in leaking else None,
        }
        summary = template.summary | {"tokens": tokens, "flops": 1000 * tokens}
        return dataclasses.replace(template, setting=name, seed=seed, result=template.result | result, summary=summary)

    runs = [run(name, seed, loss) for name, own in losses.items() for seed, loss in enumerate(own)]
    configs, seeds = dict.fromkeys(losses, template.config), list(range(len(losses["a"])))
    return dataclasses.replace(study, baseline="a", seeds=seeds, configs=configs, runs=runs, margin=MARGIN)


def ladder_of(studies):
    cells = {(name, size): [] for size, study in studies.items() for name in study.configs}
    return dataclasses.replace(stored(), baseline="a", studies=studies, undecided=cells)


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "draw", lambda *_: [])

    def page(studies):
        monkeypatch.setattr(comparing, "read_ladder", lambda _: ladder_of(studies))
        report.write_report(STORED, out=tmp_path)
        return (tmp_path / "report.md").read_text(encoding="utf-8")

    return page


def quoted(text):
    return re.findall("“(.*?)”", text)


def headline(text):
    return re.search("^At the training capacity.*?: (.*)", text, re.MULTILINE)[1]


def column(text, title):
    """By setting, from the first table with readings."""
    header, _, *rows = re.search(r"^\| Setting .*(Reading|Loss at).*\n(\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    header, *rows = ([cell.strip(" †") for cell in line.split("|")[1:-1]] for line in (header, *rows))
    return {row[0]: row[header.index(title)] for row in rows if title in header}


def readings(text):
    return {name: cell for name, cell in column(text, "Reading").items() if re.fullmatch(READINGS, cell)}


def gaps(losses, name, other):
    return [own - theirs for own, theirs in zip(losses[name], losses[other], strict=True) if own and theirs]


def is_worse(gaps):
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    return low > 0 and high > MARGIN


def made_up(rng, names, level=2.0, missing=0.0):
    shared = level + rng.normal(0, 0.002, 3)
    losses = {
        name: shared + rng.choice([0, 0.004, -0.004, 0.03, -0.03]) + rng.normal(0, rng.choice([3e-4, 3e-4, 0.01]), 3)
        for name in names
    }
    fates = [None, None, None, np.inf]
    return {
        name: [fates[rng.integers(4)] if rng.random() < missing else float(loss) for loss in own]
        for name, own in losses.items()
    }


def test_a_headline_never_disagrees_with_its_table(page):
    rng, seen = np.random.default_rng(0), collections.Counter()
    for _ in range(70):
        losses = made_up(rng, "abcd"[: rng.integers(2, 5)], missing=rng.choice([0, 0, 0.25]))
        leaking = [name for name in losses if rng.random() < 0.05]
        study = study_of(losses, leaking=leaking)
        if not study.settings:
            continue
        text = page({None: study})
        said, table = headline(text), readings(text)
        claims = re.findall(rf"[,;] ((?:“\w”(?:, | and )?)+) (?:is|are) ({READINGS})(?=[;.])", said)
        assert {name: reading for names, reading in claims for name in quoted(names)} == table
        fair = [name for name in losses if name not in leaking and np.inf not in losses[name]]
        assert set(table) <= set(fair) and (not table or "a" in fair)
        if ahead := re.match(r"“(\w)” (wins|leads so far)", said):
            leader, verb = ahead.groups()
            assert set(table.values()) <= {"worse"} if leader == "a" else table.get(leader, "better") == "better"
            assert (verb == "wins") == all(None not in losses[name] for name in fair)
            seen[verb] += 1
        if ties := re.search(r"“(\w)” has the lowest loss, but (.*?)\. ", said):
            assert "worse" not in {table.get(name) for name in [ties[1], *quoted(ties[2])]}
            seen.update(re.findall("is equivalent|cannot be told apart", ties[2]))
        if len(fair) > 1 and all(None not in losses[name] for name in fair):
            best, second, *_ = sorted(fair, key=lambda name: np.mean(losses[name]))
            wins = all(is_worse(gaps(losses, name, best)) for name in fair if name != best)
            assert said.startswith(f"“{best}” wins" if wins else f"no winner. “{best}”")
            assert f"the next, “{second}”, is {np.mean(gaps(losses, second, best)):.4f} ±" in said
    assert len(seen) == 4 and min(seen.values()) >= 3


def test_a_ladders_headline_never_disagrees_with_its_tables(page):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(10):
        missing = rng.choice([0, 0.1])
        sizes = {"s": (2.4, 1000), "m": (2.0, 6000), "l": (1.8, 36000)}
        studies = {size: study_of(made_up(rng, "abc", loss, missing), tokens) for size, (loss, tokens) in sizes.items()}
        top, *sections = page(studies).split("## Size: ")
        tables = dict(zip(sizes, map(readings, sections), strict=True))
        lines = dict(re.findall(r"^“(\w)”: (.*)", top, re.MULTILINE))
        ahead = re.match(r"(.*) needs? fewer FLOPs than “a”", headline(top))
        savers = [name for name, line in lines.items() if "needs fewer" in line]
        assert sorted(quoted(ahead[1]) if ahead else []) == savers
        for name in "bc":
            claims = re.findall(rf"(?:is|;) ({READINGS}) at ([^;.]*)", lines.get(name, ""))
            said = {size: reading for reading, names in claims for size in quoted(names)}
            assert said == {size: table[name] for size, table in tables.items() if name in table}
            assert said == {
                size: cell
                for size in sizes
                if (cell := column(top, f"Loss at {size}").get(name)) in READINGS.split("|")
            }
            seen |= set(said.values())
            if re.match(r"\d", lines.get(name, "")):
                reading = column(top, "Reading")[name]
                assert lines[name].startswith(f"{column(top, 'Multiplier')[name]}, {reading}")
                seen.add(reading)
    assert seen == {*READINGS.split("|"), "needs fewer FLOPs", "needs more FLOPs"}


@pytest.mark.parametrize(
    ("losses", "said"),
    [
        (
            {"a": [2, 3], "b": [2.004, 3.0042]},
            "no winner. “a” has the lowest loss, but is equivalent to “b”. Its lead over the next, “b”, is 0.0041 ± "
            "0.0013 bits per byte. Against the baseline “a”, “b” is equivalent.",
        ),
        (
            {"a": [2, 3], "b": [2.1, 2.8], "c": [2.1, 3.102]},
            "no winner. “b” has the lowest loss, but cannot be told apart from “a”. Its lead over the next, “a”, is "
            "0.0500 ± 1.9059 bits per byte. Against the baseline “a”, “b” is undecided; “c” is worse.",
        ),
        (
            {"a": [2, 3], "b": [2.1, 3.102], "c": [None, None]},
            "“a” leads so far. Its lead over the next, “b”, is 0.1010 ± 0.0127 bits per byte. Against the baseline "
            "“a”, “b” is worse. “c” is not ranked: it has no finished run.",
        ),
        (
            {"a": [1, 1, 5], "b": [1.1, 1.1, None]},  # The lower mean of "b" is the luck of its seeds.
            "“a” leads so far. Its lead over the next, “b”, is 0.1000 ± 0.0000 bits per byte. Against the baseline "
            "“a”, “b” is worse.",
        ),
    ],
)
def test_what_a_headline_says(page, losses, said):
    assert headline(page({None: study_of(losses)})) == said


@pytest.mark.parametrize("names", ["ab", "abcdefg"])
def test_pure_noise_rarely_has_a_winner(names):
    trials = np.random.default_rng(0).normal(size=(200, len(names), 3))
    verdicts = [Verdict(study_of(dict(zip(names, trial, strict=True))), AT_TRAINING) for trial in trials]
    assert np.mean([not verdict.rivals for verdict in verdicts]) < 0.085


def test_a_point_of_one_seed_is_hollow_and_its_bar_has_no_end():
    small = study_of({"a": [3, 3.1], "b": [3.1, 3.3]}, tokens=1000)
    large = study_of({"a": [2, 2.1], "b": [2.4, None]}, tokens=9000)
    (ax,) = ladders.gap_by_size(ladder_of({"s": small, "l": large})).axes
    (hollow,) = (line for line in ax.lines if line.get_markerfacecolor() == "white")
    assert hollow.get_xydata().tolist() == [pytest.approx([9e6, 0.4])]
    ax.autoscale_view()
    bars = [
        (bars.get_transform() - ax.transAxes).transform(bar)[:, 1]
        for bars in ax.collections
        for bar in bars.get_segments()
        if len(bar)
    ]
    assert len(bars) == 2
    assert 0 < bars[0][0] < bars[0][1] < 1
    assert bars[1] == pytest.approx([0, 1])


def test_without_a_seed_in_common_with_the_baseline_no_empty_plot_is_drawn(page):
    study = study_of({"a": [3, None], "b": [None, 3.3]})
    assert ladders.gap_by_size(ladder_of({"s": study})) is None
    assert "No gap can be plotted yet" in page({"s": study})
    assert len(loss_by_capacity(Canvas(study)).axes) == 1
