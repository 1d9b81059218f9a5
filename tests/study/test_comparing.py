"""Reports on runs that no sweep made, alone and beside sweeps."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import moe
from moe import cli
from moe.study import comparing, figures
from moe.study.figures import health, losses
from moe.study.figures.canvas import Canvas
from tests.study.test_ladders import sweep, trainer  # noqa: F401
from tests.study.test_report import edit
from tests.training.small import FIXTURES, train_small

SWEEP = FIXTURES / "sweep_v1"


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Runs `moe report` without plots, and returns what it says."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "draw", lambda *_: [])

    def run(*words, code=0, out=("--out", "here")):
        capsys.readouterr()
        assert cli.main(["report", *map(str, words), *out]) == code
        return "".join(capsys.readouterr())

    return run


def loose(path, seed=0, loss=None, like="dropless", keys=None, **summary):
    """Copies a stored run as `moe train` would have left it, with these dotted keys and figures changed."""
    path = shutil.copytree(next(SWEEP.glob(f"runs/{like}-*/seed-{seed % 2}")), Path(path))
    (path / "result.json").unlink()
    config = yaml.safe_load((path / "config.yaml").read_text()) | {"seed": seed, "run_dir": str(path)}
    for key, value in (keys or {}).items():
        *sections, name = key.split(".")
        section = config
        for own in sections:
            section = section[own]
        section[name] = value
    (path / "config.yaml").write_text(yaml.safe_dump(config))
    edit(path / "summary.json", lambda own: own.update(summary, **{"val_bits_per_byte": loss} if loss else {}))
    return path


def pair(name, losses, seeds=(0, 1), **options):
    return [loose(f"{name}-s{seed}", seed, loss, **options) for seed, loss in zip(seeds, losses, strict=True)]


def set_rows(path, rows):
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def page():
    return Path("here/report.md").read_text(encoding="utf-8")


def results(*columns):
    with Path("here/results.csv").open(encoding="utf-8") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


FAST = {"optimizer.learning_rate": 0.5}


def test_seeds_make_a_setting_and_the_verdict_is_scipys(report):
    base, fast = (2.0, 3.0, 2.5), (1.9, 2.89, 2.405)
    said = report(*pair("base", base, (0, 1, 2)), *pair("fast", fast, (0, 1, 2), keys=FAST))
    low, high = stats.ttest_rel(base, fast).confidence_interval()
    assert f"“fast” wins. Its lead over the next, “base”, is {(low + high) / 2:.4f} ± {(high - low) / 2:.4f}" in said
    assert "| Setting | optimizer.learning_rate |\n|---|---|\n| base | 0.02 |\n| fast | 0.5 |" in page()


def test_a_sweeps_runs_get_the_same_verdict_when_they_are_given_one_by_one(report):
    whole = re.search("Evaluated dropless: .*", report(SWEEP))[0]
    for name in ("dropless", "tight", "dense"):
        pair(name, (None, None), like=name)
    said = report(*Path().glob("dropless-*"), *sorted(Path().glob("tight-*")), *sorted(Path().glob("dense-*")))
    assert whole in said
    assert "At the training capacity" not in said  # No run was evaluated there.


def test_keys_that_change_no_result_split_no_setting(report):
    elsewhere = {"train.log_every": 1, "mesh.data": 2, "model.remat": True, "data.path": "/other/copy.txt"}
    report(loose("a/seed-0"), loose("a/seed-1", 1, keys=elsewhere), loose("b", 2, keys={"train.eval_tokens": 32}))
    assert results("setting", "run_dir") == [("a", "a/seed-0"), ("a", "a/seed-1"), ("b", "b")]


@pytest.mark.parametrize("change", [{"data": {"sha256": "0"}}, {"code": {"mine.py": "0"}}, {"optimizer": "0"}])
def test_other_data_or_code_under_the_same_keys_is_another_setting(report, change):
    edit(loose("b", 1) / "run.json", lambda manifest: manifest.update(change))
    report(loose("a"), "b")
    assert results("setting") == [("a",), ("b",)]
    assert "(hash)" in page()


def test_an_edit_elsewhere_in_a_file_of_ones_own_splits_no_setting(report):
    for seed, code in enumerate([{"mine.rule": "1 2", "Python": "3.11.7"}, {"mine.rule": "1 3", "Python": "3.11.9"}]):
        edit(loose(f"a-{seed}", seed) / "run.json", lambda manifest, code=code: manifest.update(code=code))
    report("a-0", "a-1")
    assert results("setting") == [("a",), ("a",)]


def test_branches_of_each_seeds_own_trunk_are_one_setting(report):
    for name, seed, step in [("a0", 0, 3), ("a1", 1, 3), ("later", 2, 4)]:
        path = loose(name, seed, keys={"branch_from": f"trunk-{seed}"})
        trunk = {"location": f"trunk-{seed}", "step": step, "config": {"seed": seed}}
        edit(path / "run.json", lambda manifest, trunk=trunk: manifest.update(trunk=trunk))
    report("a0", "a1", "later")
    assert results("setting") == [("a0 and 1 more",), ("a0 and 1 more",), ("later",)]


def began(path, commit="abc", **keys):
    start = {"commit": commit, "versions": "jax 1", "hardware": "an abacus", "keys": keys, "working_folder": "/w"}
    (path / "provenance/1").mkdir(parents=True)
    (path / "provenance/1/start.json").write_text(json.dumps(start))
    return path


def test_warm_starts_from_other_steps_of_one_run_are_other_settings(report):
    for name, seed, given, step in [("a-0", 0, "big", 3), ("a-1", 1, "/w/big/checkpoints/3", 3), ("b", 2, "big", 9)]:
        began(loose(name, seed, keys={"init_from": given}), init_from=f"/w/big/checkpoints/{step}")
    report("a-0", "a-1", "b")
    assert results("setting") == [("a",), ("a",), ("b",)]
    assert "| b | big | big/checkpoints/9 |" in page()


def test_another_commit_shows_even_for_a_run_under_way(report):
    (began(loose("b", keys=FAST), "def") / "summary.json").unlink()
    report(began(loose("a")), "b")
    assert "| a | 0.02 | abc |\n| b | 0.5 | def |" in page()
    report("b")
    assert "| Commit | def |\n| Versions | jax 1 |\n| Hardware | an abacus |" in page()


def test_a_report_shows_no_secret_of_the_keys_that_differ(report):
    keys = {"data.path": ["https://me:hunter2@host/a.txt?signature=hunter2"], "callbacks": {"a:B": {"key": "hunter2"}}}
    report(loose("plain"), loose("signed", keys=keys))
    assert results("data.path")[1] == ('["https://***@host/a.txt?***"]',)
    assert not [file for file in Path("here").iterdir() if b"hunter2" in file.read_bytes()]


def test_a_baseline_that_is_not_ranked_is_named(report):
    said = report(loose("lone", keys={"optimizer.b1": 0.5}), *pair("a", (2, 3)), *pair("b", (1, 2.001), keys=FAST))
    assert "None gets a verdict against the baseline “lone”. “lone” is not ranked: it has one seed." in said


def test_one_loss_has_its_unit(report):
    report(loose("a", like="tight"))
    assert "\nBits per byte. " in page()


def test_a_run_given_twice_adds_no_seed(report):
    a, b = loose("a"), loose("b", keys=FAST)
    said = report(a, b, "./a", shutil.copytree(b, "copy"))
    assert "given twice counts once: see copy and 1 more" in said
    assert "with one seed there is no measure of noise" in said
    assert results("setting") == [("a",), ("b",)]


def test_repeats_of_a_seed_stand_apart_by_machine(report):
    order = [("x", 1, 0), ("y", 2, 0), ("y", 2, 1), ("x", 1, 1)]
    runs = [loose(f"{name}/seed-{seed}", seed, keys={"mesh.data": devices}) for name, devices, seed in order]
    assert "“y” repeats seeds of “x”" in report(*runs)
    assert results("setting", "mesh.data") == [("x", "1"), ("x", "1"), ("y", "2"), ("y", "2")]


def test_seeds_that_do_not_pair_give_no_verdict(report):
    said = report(*pair("a", (2, 2.001)), *pair("b", (1, 1.001), (2, 3), keys=FAST))
    assert "no verdict" in said
    assert "“b” is not ranked: it shares fewer than two seeds with the baseline" in said


def test_other_held_out_text_is_left_out_of_the_verdict_on_the_rest(report):
    for path in pair("c", (1, 2), keys={"data.val_fraction": 0.5}):
        for name in ("summary.json", "run.json"):
            edit(path / name, lambda own: own["data"].update(held_out_sha256="0"))
    said = report(*pair("a", (2, 3)), *pair("b", (2.1, 3.101), keys=FAST), "c-s0", "c-s1")
    assert "“a” wins" in said
    assert "“c” is not ranked: it holds out other text than “a”" in said


def test_without_bytes_all_are_compared_in_nats(report):
    for path in pair("ids", (None, None), keys=FAST, val_bits_per_byte=None):
        set_rows(path, [{"step": 6, "val_loss": 5.0, "val_bits_per_byte": None}])
    said = report(*pair("text", (None, None)), "ids-s0", "ids-s1")
    assert "nats per token" in said
    assert "bits" not in said + page()


@pytest.mark.parametrize(
    ("tokens", "flops", "is_unequal"), [(2000, 2e9, True), (1000, 2e9, True), (2000, 1e9, False), (1000, 1.1e9, False)]
)
def test_unequal_budgets_are_named(report, tokens, flops, is_unequal):
    said = report(loose("a", tokens=1000, flops=1e9), loose("b", keys=FAST, tokens=tokens, flops=flops))
    assert ("The budgets are unequal" in said) == is_unequal
    assert ("“a” has 1,000 tokens and “b” 2,000" in said) == (is_unequal and tokens == 2000)


def test_a_router_without_a_dropless_form_is_not_taken_for_dropless(report):
    keys = {"model.moe.router": "expert_choice"}
    said = report(*pair("a", (2, 3)), *pair("b", (1, 2.001), like="tight", keys=keys, leak="it peeks"))
    assert "“b” is not ranked: it sees future tokens" in said
    assert "wins" not in said


def test_runs_evaluated_at_different_capacities_say_so(report):
    keys = {"model.moe.eval_capacity_factor": 2.0}
    said = report(*pair("a", (2, 3)), *pair("b", (1, 2.001), like="tight", keys=keys))
    assert said.startswith("At each run's eval_capacity_factor: “b” wins")


def test_runs_join_a_sweep_as_seeds_and_as_settings(report):
    copy = shutil.copytree(SWEEP, "copy")
    said = report(SWEEP, loose("third", 2, like="tight"), loose("dense", keys=FAST), copy)
    assert results("setting", "seed") == [
        *[("tight", seed) for seed in "012"],
        *[(name, seed) for name in ("dropless", "sweep_v1/dense") for seed in "01"],
        (f"{Path.cwd().name}/dense", "0"),
    ]
    assert "Against the baseline “dropless”" in said


@pytest.mark.slow
def test_ladders_join_size_by_size_and_a_run_goes_to_the_nearest(sweep, report):  # noqa: F811
    sweep()
    sweep(run_dir="more", settings={"plain": {}, "wide": {"model.qk_norm": "across_heads"}})
    stray = shutil.copytree(next(Path("out/runs").glob("m-plain-*/seed-0")), Path("stray"))
    (stray / "config.yaml").write_text((stray / "config.yaml").read_text().replace("b1: 0.9", "b1: 0.5"))
    short, long = (shutil.copytree(stray, Path(name)) for name in ("short", "long"))
    for path, steps in ((short, 1), (long, 10**6)):
        (path / "config.yaml").write_text(
            re.sub(r" steps: \d+", f" steps: {steps}", (path / "config.yaml").read_text())
        )
    report(short, long, "out")
    assert {("short", "s"), ("long", "l")} <= set(results("setting", "size"))
    said = report(stray, "out", "more")
    assert "“better”: 1.50" in said
    assert "“wide”: 1.50" in said
    cells = results("setting", "size")
    assert (cells.count(("plain", "l")), cells.count(("stray", "m")), len(cells)) == (2, 1, 19)


@pytest.fixture
def troubled(tmp_path):
    """A run that finished with a spike, one that diverged, one under way, and one without a row."""
    spiky = loose(tmp_path / "spiky", spikes=[{"step": 3, "loss": 9.0}], problems=["The loss spiked."])
    names = "diverged", "running", "fresh"
    others = [loose(tmp_path / name, keys={"optimizer.b1": index / 10}) for index, name in enumerate(names)]
    for path in others:
        (path / "summary.json").unlink()
    blocks = {"max_attention_logit": [4.0, 70.0], "max_router_logit": [None, 2.0]}
    rows = [{"step": 1, "loss": 5.0, "grad_norm": 1.0, "blocks": blocks}, {"step": 2, "loss": 40.0, "blocks": {}}]
    set_rows(others[0], [*rows, {"step": 3, "loss": None, "grad_norm": None}, {"step": 4}])
    (others[0] / "failure.json").write_text(json.dumps({"step": 3, "error": "It diverged at step 3. Try less."}))
    set_rows(others[1], [{"step": 1, "loss": 6.0, "val_loss": 5.9, "val_bits_per_byte": 8.5}])
    (others[2] / "metrics.jsonl").unlink()
    return [spiky, *others]


def test_runs_in_any_state_are_reported(report, troubled):
    said = report(*troubled)
    assert results("status") == [("finished",), ("diverged",), ("unfinished",), ("unfinished",)]
    assert "“spiky”, seed 0: The loss spiked.\n“diverged”, seed 0: It diverged at step 3.\n" in said
    assert "| 1 | 70 (1) | 2 (1) |" in page()
    assert "| running | 0 | unfinished | 1 of 6 | 8.5000 at step 1 |" in page()
    for path in troubled:
        assert "wins" not in report(path)


def test_curves_and_health_show_the_runs_that_did_not_finish(troubled):
    canvas = Canvas(comparing.read_folders(troubled).studies[None])
    panels = {ax.get_title(): ax for ax in health.health_by_run(canvas).axes}
    assert "largest update norm" not in panels
    assert [70] in [line.get_ydata().tolist() for line in panels["largest attention logit"].lines]
    for ax in (panels["training loss"], losses.learning_curves(canvas).axes[0]):
        assert [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "x"] == [[[2, 40]]]
    attention, router, _ = health.health_by_block(canvas).axes
    np.testing.assert_equal(
        [line.get_ydata() for line in (*attention.lines, *router.lines)], [[4], [70], [np.nan], [2]]
    )


def test_a_run_that_blew_up_flattens_no_curve_and_its_one_finite_norm_shows(tmp_path):
    for b1, (name, values) in enumerate({"sound": (4, 3), "recovered": (90, 5), "wild": (90, 80)}.items()):
        path = loose(tmp_path / name, keys={"optimizer.b1": b1 / 10}, problems=["It spiked."] * (name != "sound"))
        set_rows(
            path,
            [
                {"step": step, "loss": value, "val_bits_per_byte": value, "blocks": {"grad_norm": [norm, 1]}}
                for step, value, norm in zip((1, 2), values, (1, None), strict=True)
            ],
        )
    canvas = Canvas(comparing.read_folders(comparing.find(tmp_path)).studies[None])
    assert [ax.get_ylim() for ax in losses.learning_curves(canvas).axes] == [pytest.approx((2.9, 5.1))] * 2
    lines = health.health_by_block(canvas).axes[0].lines
    assert [line.get_markevery() for line in lines] == [[True, False], [False, False]]


def test_seeds_that_log_at_other_steps_are_averaged_step_by_step(tmp_path):
    for seed, steps in enumerate([(2, 4, 6), (3, 6)]):
        set_rows(loose(tmp_path / f"a-{seed}", seed), [{"step": step, "loss": step + 2 * seed} for step in steps])
    canvas = Canvas(comparing.read_folders(comparing.find(tmp_path)).studies[None])
    assert losses.learning_curves(canvas).axes[0].lines[0].get_xydata().tolist() == [[3, 4], [4, 5], [6, 7]]


def test_every_stored_format_opens(report):
    report(FIXTURES)
    assert len(results("setting")) == len([*FIXTURES.glob("*/run.json"), *FIXTURES.glob("*/runs/*/*/run.json")])


def test_a_report_goes_into_no_run_and_over_no_other_sweeps(report, tmp_path):
    folder, run = shutil.copytree(SWEEP, "sweep"), loose("a", keys=FAST)
    before = set(tmp_path.rglob("*"))
    assert report(folder, run, out=()).endswith("reports/sweep-a/report.html\n")
    assert report(run, out=()).endswith("reports/a/report.html\n")
    assert "is a sweep's folder" in report(folder, run, out=("--out", folder), code=2)
    assert {path.relative_to(tmp_path).parts[0] for path in set(tmp_path.rglob("*")) - before} == {"reports"}
    assert "no run and no sweep at missing" in report("missing", code=2)
    assert "neither run.json nor sweep.json" in report("reports", code=2)


@pytest.mark.slow
def test_a_run_that_was_just_trained(report):
    summary = train_small("real", "model.num_layers=2", "model.moe_every=2", "train.log_blocks=true").summary
    assert f"“real” ends at {summary['val_bits_per_byte']:.4f} held-out bits per byte, evaluated dropless." in report(
        "real"
    )
    assert float(*results("flops")[0]) == summary["flops"]
    assert results("commit") == [(json.loads(Path("real/provenance/1/start.json").read_text())["commit"],)]
    rows = moe.Run("real").metrics
    logit = max(row["blocks"]["max_router_logit"][1] for row in rows if "max_router_logit" in row["blocks"])
    assert f"| {logit:.3g} (1) |\n" in page()
