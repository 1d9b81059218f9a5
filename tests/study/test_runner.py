import itertools
import json
import shutil
import sys
import threading
from pathlib import Path

import filelock
import pytest

from moe.errors import UsageError
from moe.study import jobs as planning
from moe.study import runner
from moe.study.folder import read_result
from moe.study.sweep_file import load_sweep
from tests.training.small import FIXTURES


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WORKER", [sys.executable, "-P", str(Path(__file__).with_name("fake_worker.py"))])
    shutil.copy(FIXTURES / "corpus.txt", tmp_path)

    def plan(settings, seeds="[0]", more=""):
        (tmp_path / "s.yaml").write_text(
            f"base: {{model.num_layers: 1}}\nsettings: {{{settings}}}\nseeds: {seeds}\n{more}"
        )
        changes = {"data.path": str(tmp_path / "corpus.txt"), "train.seq_len": 8, "run_dir": str(tmp_path / "out")}
        return planning.plan_jobs(load_sweep(tmp_path / "s.yaml", list(changes.items())), []).jobs

    return plan


def calls(job):
    path = job.run_dir / "calls.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def statuses(jobs):
    return [job.status() for job in jobs]


def test_only_what_is_new_or_changed_runs(plan, tmp_path):
    runner.run(plan("a: {}"), [])
    assert statuses(plan("a: {train.steps: 5}")) == ["pending"]
    assert statuses(plan("renamed: {train.steps: 900}")) == ["finished"]
    assert statuses(plan("a: {}, b: {model.moe.capacity_factor: 2}")) == ["to evaluate", "pending"]
    jobs = plan("a: {}, b: {model.num_layers: 2}", "[0, 1]")
    assert runner.listing(jobs, 0).endswith("4 runs, 3 still to do")
    runner.run(jobs, [])
    assert [len(calls(job)) for job in jobs] == [1, 1, 1, 1]
    (tmp_path / "corpus.txt").write_text("Other text. " * 500)
    assert statuses(plan("a: {}")) == ["pending"]


def test_an_edit_to_the_users_rule_is_a_change(plan, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    folders = set()
    for body in ("routing", "routing.replace()"):
        (tmp_path / "edited_rule.py").write_text(f"def rule(routing, context): return {body}")
        folders.add(plan("a: {model.moe.drop: 'edited_rule:rule'}")[0].run_dir)
    assert len(folders) == 2


def test_failures_are_recorded_and_only_crashes_are_tried_again(plan):
    jobs = plan(", ".join(f"{steps}: {{train.steps: {steps}}}" for steps in (13, 14, 15, 1)))
    assert [runner.run(jobs, ["0", "1", "2", "3"]) for _ in range(2)] == [2, 2]
    assert statuses(jobs) == ["crashed", "crashed", "diverged", "finished"]
    errors = [read_result(job.run_dir)["error"] for job in jobs[:2]]
    assert errors == ["MemoryError: out of memory", "Killed by signal 9, Killed."]
    assert [len(calls(job)) for job in jobs] == [2, 2, 1, 1]


def test_one_process_does_run_after_run_and_a_crash_costs_only_its_own(plan):
    jobs = plan(", ".join(f"{steps}: {{train.steps: {steps}}}" for steps in (1, 15, 13, 2, 3)))
    assert runner.run(jobs, []) == 1
    assert statuses(jobs) == ["finished", "diverged", "crashed", "finished", "finished"]
    first, *others = [(job.run_dir / "pid").read_text() for job in jobs]
    assert others[:2] == [first] * 2
    assert first != others[2] == others[3]
    assert read_result(jobs[2].run_dir)["error"] == "MemoryError: out of memory"


def test_a_failure_at_a_further_capacity_loses_no_result(plan, monkeypatch):
    runner.run(plan("a: {}"), [])
    monkeypatch.setattr(runner, "WORKER", [sys.executable, "-c", "1 / 0"])
    assert runner.run(plan("a: {}, b: {model.moe.capacity_factor: 2}")[:1], []) == 1
    assert statuses(plan("a: {}")) == ["finished"]


def test_runs_go_side_by_side_and_never_share_a_card(plan):
    jobs = plan("a: {}, b: {train.steps: 2}, wide: {mesh.expert: 2}", "[0, 1]")
    runner.run(jobs, ["4", "GPU-b"])
    spans = [(set(cards.split(",")), start, end) for job in jobs for cards, start, end in calls(job)]
    assert [len(cards) for cards, _, _ in spans] == [1, 1, 2] * 2
    at_once = [(a[0], b[0]) for a, b in itertools.combinations(spans, 2) if a[1] < b[2] and b[1] < a[2]]
    assert at_once
    assert all(a | b == {"4", "GPU-b"} and not a & b for a, b in at_once)


def test_a_run_that_another_sweep_holds_is_left_to_it(plan):
    held, other = plan("a: {}", "[0, 1]")
    held.run_dir.mkdir(parents=True)
    with filelock.FileLock(held.run_dir / ".claim"):
        assert runner.run([held, other], []) == 0
    assert statuses([held, other]) == ["pending", "finished"]


def test_a_tuning_run_that_another_sweep_holds_is_waited_for_and_taken_over(plan):
    held, other = [job for job in plan("a: {}", more="tune: {optimizer.learning_rate: [1, 2]}") if job.tunes]
    held.run_dir.mkdir(parents=True)
    claim = filelock.FileLock(held.run_dir / ".claim", thread_local=False)
    claim.acquire()
    threading.Timer(1, claim.release).start()
    assert runner.run([held, other], []) == 0
    assert statuses([held, other]) == ["finished"] * 2
    assert calls(other)[0][2] < calls(held)[0][1]


def test_ctrl_c_ends_the_workers_and_records_no_crash(plan, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner._Worker, "is_done", interrupt)
    jobs = plan("a: {train.steps: 16}")
    with pytest.raises(KeyboardInterrupt):
        runner.run(jobs, [])
    assert (statuses(jobs), len(calls(jobs[0]))) == (["pending"], 1)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_each_run_once(plan, first):
    jobs = plan("a: {}, same: {}, b: {train.steps: 2}", "[0, 1, 2, 3]")
    shards = [runner.shard(jobs, f"{first + i}/3") for i in range(3)]
    assert sorted(job.run_dir for shard in shards for job in shard) == sorted({job.run_dir for job in jobs})
    assert sorted(map(len, shards)) == [2, 3, 3]


@pytest.mark.parametrize("text", ["4/3", "1/0", "1", "-1/2", "a/b", ""])
def test_a_bad_shard(text):
    with pytest.raises(UsageError, match="must be I/N"):
        runner.shard([], text)


def test_a_trunk_is_part_of_what_identifies_a_run(plan):
    forms = "", "branch_at: 5", "branch_at: 6", "branch_at: 5\ntrunk: {model.moe.capacity_factor: null}"
    assert len({plan("a: {}", more=more)[0].run_dir for more in forms}) == 4
    jobs = plan("a: {}, b: {model.moe.drop: priority}", "[0, 1]", "branch_at: 5")
    assert [job.trunk.run_dir.name for job in jobs] == ["seed-0", "seed-0", "seed-1", "seed-1"]
    assert len({job.trunk.run_dir.parent for job in jobs}) == 1
    # While one run grows a trunk, a free card goes to another seed.
    assert runner._next_job(jobs[1:], jobs[:1], ["1"], ["0", "1"]) is jobs[2]


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ("a: {model.d_model: 8}", "branch_at: 5", "Setting 'a': A branch cannot change this: model.d_model"),
        ("a: {train.steps: 5}", "branch_at: 5", "begins after step 5"),
        ("a: {}", "branch_at: 901", "branch_at=901 is past"),
        ("a: {}", "trunk: {train.steps: 5}", "trunk needs branch_at"),
    ],
)
def test_a_setting_that_cannot_leave_its_trunk(plan, settings, more, message):
    with pytest.raises(UsageError, match=message):
        plan(settings, more=more)
