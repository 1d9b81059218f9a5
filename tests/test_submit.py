"""`moe submit`: its scripts, and its jobs under a real Slurm."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import yaml

import moe
from moe import cli
from moe.cluster.slurm import Cluster
from moe.cluster.sweeps import go_on
from moe.config.overrides import as_changes
from moe.errors import RunError
from moe.runtime.hardware import has_nvidia_gpu
from moe.study.folder import read_result, write_result
from tests import private_slurm
from tests.buckets.conftest import remote, server  # noqa: F401
from tests.private_slurm import wait_until
from tests.training.small import FIXTURES, SMALL, column, train_small

RATE = "optimizer.learning_rate"
# A run that has not been resumed waits at step 3 for the file `go`.
GATE = """
import pathlib, time, moe

class Gate(moe.Callback):
    def on_step(self, event):
        while event.step == 3 and not event.resumed and not pathlib.Path("go").exists():
            pathlib.Path("waiting").touch()
            time.sleep(0.1)

class Crash(moe.Callback):
    def on_start(self, event):
        raise ZeroDivisionError("planted")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder whose name means something to the shell and to Slurm."""
    (folder := tmp_path / """a b's "%j" #$HOME""").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "none"))  # No test may find a cluster that is not its own.
    Path("gate.py").write_text(GATE)
    return folder


@pytest.fixture
def submit(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert cli.main(["submit", *words]) == code
        out, err = capsys.readouterr()
        return out + err if "--dry-run" not in words or code else out

    return run


def write_sweep(**keys):
    base = dict(as_changes(SMALL)) | {"model.moe.capacity_factor": None}
    Path("sweep.yaml").write_text(yaml.safe_dump({"overrides": base, "seeds": [0], "run_dir": "out"} | keys))
    return "sweep", "sweep.yaml"


def directives(script):
    return re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)


def orders(scripts):
    return [json.loads(line) for line in re.findall(r"<<'ORDER'\n(.*)\nORDER\n", scripts)]


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("mesh.expert=2", "--ntasks=2"),
        ("--gpus-per-node=8", "--nodes=1 --ntasks-per-node=1 --gpus-per-node=1"),
        ("mesh.expert=4 mesh.data=3 --gpus-per-node h100:8", "--nodes=2 --ntasks-per-node=1 --gpus-per-node=h100:6"),
    ],
)
def test_a_job_has_the_size_of_its_mesh(submit, words, size):
    script = submit("train", *SMALL, "train.batch_size=24", *words.split(), "--dry-run")
    assert size in " ".join(directives(script))


@pytest.mark.parametrize(
    ("limit", "seconds"), [("2", 30), ("0:08:00", 120), ("8:00", 120), ("2:00:00", 300), ("0", 300)]
)
def test_a_short_time_limit_leaves_time_to_train(submit, limit, seconds):
    script = submit("train", *SMALL, f"--time={limit}", "--dry-run")
    assert {f"--signal=B:TERM@{seconds}", f"--time={limit}"} <= set(directives(script))


def test_a_script_keeps_text_as_text_and_a_dry_run_writes_nothing(submit, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    monkeypatch.setattr("moe.cluster.slurm.JOB", ["sh", "-c", "pwd; cat"])
    shutil.copy(FIXTURES / "corpus.txt", path := "$(touch a)\nORDER\n`touch b`.txt")
    script = submit("train", *SMALL, f"data.path={path}", "--dry-run")
    output = subprocess.run(["bash"], input=script, cwd="/", capture_output=True, text=True, check=True).stdout
    place, order = output.splitlines()
    assert (place, json.loads(order)["work"]["data"]["path"]) == (str(folder), path)
    assert "a-secret" not in script
    assert set(os.listdir()) == {"gate.py", path}  # noqa: PTH208


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.stepz=1"], "Unknown key train.stepz"),
        (["mesh.expert=3"], "expert"),
        (["data.path=absent.txt"], "absent.txt"),
        (["model.attention=native", "--gpus-per-node=8"], "native"),
        (["run_dir=a\n#SBATCH --exclusive"], "line break"),
        (["--comment=a\nb"], "line break"),
        (["--gpus-per-node=-1"], "Give a count"),
        (["-p", "gpu"], "long form"),
        (["--time", "10"], "long form"),
        (["--gpus=2"], "follows from its mesh"),
        (["--job-name=mine"], "Leave it out"),
    ],
)
def test_a_mistake_is_found_before_there_is_a_job(submit, words, message):
    assert message in submit("train", *SMALL, *words, "--dry-run", code=2)


@pytest.mark.slow
def test_a_run_that_diverged_is_queued_again_only_with_another_config(submit):
    wild = f"{RATE}=1e38", "train.max_skips_in_a_row=0", "run_dir=run"
    assert cli.main(["train", *SMALL, *wild]) == 1
    assert re.match(r"run diverged at step \d", submit("train", *SMALL, *wild, "--dry-run"))
    assert orders(submit("train", *SMALL, *wild, "train.max_skips_in_a_row=9", "--dry-run"))


def test_a_sweep_needs_a_folder(submit):
    assert "share files and locks" in submit(*write_sweep(run_dir="nowhere://a/b"), "--dry-run", code=2)


def test_without_slurm(submit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "There is no sbatch" in submit("train", *SMALL, code=2)


def test_a_sweep_has_a_job_for_each_run_and_trunk_and_one_for_its_report(submit):
    settings = {"a": {}, "same": {}, "wide": {"mesh.expert": 4, "mesh.data": 16}}
    sweep = write_sweep(settings=settings, branch_at=2)
    scripts = submit(*sweep, "train.batch_size=64", "--gpus-per-node=8", "--dry-run")
    assert [order["kind"] for order in orders(scripts)] == ["trunk", "run", "run", "sweep"]
    assert re.findall(r"--nodes=(\d+)", scripts) == ["1", "1", "8", "1"]
    *names, _ = re.findall(r"--job-name=(.*)", scripts)
    assert re.findall(r"--dependency=(.*)", scripts) == [*[f"afterok:{names[0]}"] * 2, f"afterany:{':'.join(names)}"]
    assert not Path("out").exists()


@pytest.fixture(scope="module")
def cluster():
    with private_slurm.running() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, folder, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.config))
    yield cluster
    cluster.clear()


def real(test):
    needs_slurm = pytest.mark.skipif(not private_slurm.IS_INSTALLED, reason="needs slurmctld, slurmd and munge")
    return pytest.mark.slow(pytest.mark.xdist_group("slurm")(needs_slurm(test)))


class Job:
    def __init__(self, slurm, output):
        self.slurm, self.id = slurm, re.search(r"as job (\d+)", output)[1]
        self.log = Path(re.search(r"Its log is (.*)", output)[1])

    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def state(self):
        """With how often it was queued again."""
        return " ".join(next(row[1:] for row in self.slurm.jobs("JobID State RestartCnt") if row[0] == self.id))

    def wait(self, condition):
        def is_met():
            assert condition() or not self.slurm.is_idle() or condition(), self.output()
            return condition()

        wait_until(is_met, self.output)

    def reach(self, state):
        self.wait(lambda: self.state() == state)

    def has_tasks(self):
        return self.slurm("squeue", "--noheader", "--steps", "--format=%i").count(f"{self.id}.") > 1

    def restart(self, count):
        """Waits until it is queued again, and spares it the two minutes for which Slurm then holds it."""
        self.reach(f"PENDING {count}")
        self.slurm("scontrol", "update", f"JobId={self.id}", "StartTime=now+2")  # Or its credential is stale.

    def warn(self):
        """Does what Slurm does before a time limit, for which it looks only twice a minute."""
        self.slurm("scancel", "--batch", "--signal=TERM", self.id)


@real
def test_two_tasks_are_preempted_and_run_out_of_time_and_have_the_losses_of_an_unbroken_run(slurm, submit):
    Path("config.yaml").write_text("{seed: 1, run_dir: run}")
    words = "train", "config.yaml", *SMALL, "mesh.expert=2", "callbacks=gate:Gate", "--partition=graceful"
    job = Job(slurm, submit(*words))
    assert f"in the queue already: job {job.id}" in submit(*words)
    Path("config.yaml").write_text("{seed: 2, run_dir: run}")

    job.wait(job.has_tasks)
    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    job.restart(1)
    assert "was pre-empted" in job.output()
    assert not Path("run/checkpoints").exists()

    job.wait(Path("waiting").exists)
    job.warn()
    job.wait(lambda: job.output().count("*** STEP") == 2)
    Path("go").touch()
    job.restart(2)
    job.reach("COMPLETED 2")
    assert re.search(r"(?s)pre-empted.*Devices: 2 x cpu.*saved step [34].*out of time.*Resuming.*Done", job.output())

    train_small(Path("unbroken"), "seed=1")
    assert column(Path("run"), "loss") == pytest.approx(column(Path("unbroken"), "loss"), rel=1e-5)
    assert "is done" in submit(*words, "seed=1")
    assert "holds another run: seed" in submit(*words, code=2)
    assert slurm.is_idle()


@real
def test_a_cancelled_job_is_not_queued_again(slurm, submit):
    job = Job(slurm, submit("train", *SMALL, "callbacks=gate:Gate", "run_dir=back\\slash %j"))
    job.wait(job.has_tasks)
    slurm("scancel", job.id)
    job.reach("CANCELLED 0")
    assert "CANCELLED AT" in job.output()


@real
def test_what_slurm_is_told_and_what_it_refuses(slurm, submit, folder, monkeypatch):
    words = "train", *SMALL, "run_dir=run", "--hold", """--comment=a "b" #c\\d's"""
    assert "Invalid partition name" in submit(*words, "--partition=absent", code=2)
    with filelock.FileLock("run/.lock"):
        assert "another job is training" in submit(*words, code=2)
    assert slurm.is_idle()

    # From the script's own lines, and from the command, whose options beat the environment.
    subprocess.run(["sbatch"], input=submit(*words, "run_dir=other", "--dry-run"), text=True, check=True)
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    submit(*words, "--partition=main")
    assert slurm("squeue", "--noheader", "--format=%P %k").splitlines() == ["""main a "b" #c\\d's"""] * 2
    assert "keeps the config" in submit(*words, "--partition=main", "train.steps=7")


@real
def test_a_sweep_queues_each_run_once_and_only_what_is_left(slurm, submit, monkeypatch, capsys):
    words = *write_sweep(settings={"a": {}}, seeds=[0, 1, 2, 3]), "--hold"
    runs = [Path(order["run_dir"]) for order in orders(submit(*words, "--dry-run"))[:4]]
    for run in runs:
        run.mkdir(parents=True)
    write_result(runs[0], {"status": "diverged", "error": "It diverged."})
    queue = Cluster.queue
    monkeypatch.setattr(Cluster, "queue", lambda self: (queue(self), time.sleep(1))[0])  # Both would find it empty.
    with filelock.FileLock(runs[1] / ".claim"), ThreadPoolExecutor() as pool:
        assert list(pool.map(cli.main, [["submit", *words]] * 2)) == [0, 0]
    output = capsys.readouterr().out
    ids = [job_id for (job_id,) in slurm.jobs(states="PENDING")]
    assert (len(ids), output[: len(output) // 2] * 2) == (3, output)
    assert re.search(
        rf"(?s)diverged.*in moe sweep.*job {ids[0]}, pending.*job {ids[1]}, pending.*3 still to do", output
    )

    slurm("scancel", ids[0])
    submit(*words)
    assert sorted(name.split("-")[-2] for (name,) in slurm.jobs("Name", "PENDING")) == ["1", "2", "3", "out"]

    with filelock.FileLock(runs[3] / ".claim"):  # A `moe sweep` got there while the job was queued.
        slurm("scontrol", "release", ids[1])
        wait_until(lambda: [ids[1]] in slurm.jobs(states="COMPLETED"))
    assert "left to another sweep" in (runs[3] / "log.txt").read_text()


@real
def test_each_stage_of_tuning_queues_the_next_from_the_file_as_it_was(slurm, submit):
    def end_stage(*losses):
        """Stands in for the runs, and returns their rates. Those without a loss count as cancelled."""
        scripts = [slurm("scontrol", "write", "batch_script", job, "-") for (job,) in slurm.jobs(states="PENDING")]
        *runs, follower = orders("\n".join([*scripts, ""]))
        assert follower["kind"] == "sweep"
        for run, loss in zip(runs, losses, strict=False):
            evaluations = {"dropless": {"val_bits_per_byte": loss}}
            write_result(Path(run["run_dir"]), {"status": "finished", "evaluations": evaluations})
        slurm.clear()
        return [run["work"]["config"]["optimizer"]["learning_rate"] for run in runs]

    submit(*write_sweep(tune={RATE: [0.001, 0.002]}), "--hold")
    Path("sweep.yaml").write_text("edited: since")
    assert end_stage(3.0, 2.0) == [0.001, 0.002]
    go_on("out")
    assert end_stage(2.5) == [0.004]
    go_on("out")
    assert end_stage() == [0.002]
    with pytest.raises(RunError, match="crashed or were cancelled"):
        go_on("out")
    assert slurm.is_idle()
    assert Path("out/report.html").exists()


@real
@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["time limit", "abrupt", "main"])
def test_a_job_that_slurm_ends_without_warning_is_queued_again(slurm, submit, ending):
    options = ["--signal=B:CONT@1", "--time=60"] if ending == "time limit" else [f"--partition={ending}"]
    job = Job(slurm, submit("train", *SMALL, "callbacks=gate:Gate", *options))
    job.wait(Path("waiting").exists)
    if ending == "time limit":
        slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    else:
        slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    job.wait(lambda: "*** STEP" in job.output())
    Path("go").touch()
    job.restart(1)
    job.reach("COMPLETED 1")
    assert "from step 3" in job.output()


@real
@pytest.mark.exhaustive
def test_a_job_that_is_killed_before_it_has_saved_is_queued_again(slurm, submit):
    job = Job(slurm, submit("train", *SMALL, "callbacks=gate:Gate", "--partition=abrupt"))
    job.wait(Path("waiting").exists)
    slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    job.restart(1)
    job.reach("COMPLETED 1")
    assert "from step 2" in job.output()


@real
@pytest.mark.exhaustive
def test_a_job_that_is_cancelled_in_its_grace_time_is_not_queued_again(slurm, submit):
    job = Job(slurm, submit("train", *SMALL, "callbacks=gate:Gate", "--partition=graceful"))
    job.wait(Path("waiting").exists)
    slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    job.wait(lambda: "*** STEP" in job.output())
    slurm("scancel", job.id)
    Path("go").touch()
    job.reach("CANCELLED 0")
    assert "saved step 3" in job.output()


@real
@pytest.mark.exhaustive
def test_a_job_that_never_gets_further_stops(slurm, submit):
    job = Job(slurm, submit("train", *SMALL))
    for count in range(3):
        if count:
            job.restart(count)
        job.wait(job.has_tasks)
        job.warn()
    job.reach("FAILED 2")
    assert "ran out of time 3 times at step 0" in job.output()


@real
@pytest.mark.exhaustive
@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine without a GPU")
def test_a_job_on_two_nodes_whose_gpus_are_of_no_use_fails_once(slurm, submit):
    job = Job(slurm, submit("train", *SMALL, "mesh.expert=4", "--gpus-per-node=2", "--cpus-per-task=1"))
    job.reach("FAILED 0")
    assert "asked for GPUs, and JAX cannot use them" in job.output()  # The first task to fail may end the other.


@real
@pytest.mark.exhaustive
def test_a_run_in_a_bucket_is_queued_again(slurm, submit, remote):  # noqa: F811
    words = "train", *SMALL, "mesh.expert=2", "callbacks=gate:Gate", f"run_dir={remote.url}"
    job = Job(slurm, submit(*words))
    job.wait(Path("waiting").exists)
    assert "in the queue already" in submit(*words)
    job.warn()
    job.wait(lambda: "*** STEP" in job.output())
    Path("go").touch()
    job.reach("PENDING 1")
    assert remote.steps()[-1] in (3, 4)
    job.restart(1)
    job.reach("COMPLETED 1")
    assert (remote.steps()[-1], "is done" in submit(*words)) == (6, True)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in (job.log.parent / "slurm/job.sh").read_text()


def finish_sweep(slurm):
    wait_until(slurm.is_idle, lambda: slurm("squeue"), 1800)
    with Path("out/results.csv").open() as file:
        return {row["setting"]: row for row in csv.DictReader(file)}


@real
@pytest.mark.exhaustive
def test_a_tuned_sweep_widens_its_grid_and_reports_through_crashes(slurm, submit):
    settings = {
        "base": {},
        "crashes": {"callbacks": "gate:Crash"},
        "diverges": {RATE: 1e38, "train.max_skips_in_a_row": 0},
        "two tasks": {"mesh.expert": 2},
    }
    words = write_sweep(settings=settings, tune={RATE: [1e-4, 4e-3]}, baseline="base")
    assert "after tuning" in submit(*words)
    Path("sweep.yaml").write_text("edited: since")
    rows = finish_sweep(slurm)
    assert [row["status"] for row in rows.values()] == ["finished", "crashed", "diverged", "finished"]
    assert float(rows["two tasks"]["val_loss"]) == pytest.approx(float(rows["base"]["val_loss"]), rel=1e-3)
    (tuning,) = json.loads(Path("out/sweep.json").read_text())["tunings"]
    assert len(tuning["grid"][RATE]) > 2
    (crashed,) = Path("out/runs").glob("crashes-*/seed-0")
    assert read_result(crashed) | {"error": "ZeroDivisionError: planted", "crashes": 1} == read_result(crashed)
    assert "Some runs crashed" in Path("out/log.txt").read_text()


@real
@pytest.mark.exhaustive
def test_branches_of_two_tasks_follow_their_trunk_and_match_a_local_sweep(slurm, submit):
    words = write_sweep(settings={"a": {}, "b": {"model.moe.capacity_factor": 1.0}}, branch_at=3)
    submit(*words, "mesh.expert=2")
    rows = finish_sweep(slurm)
    for local in moe.sweep("sweep.yaml", {"run_dir": "local"}):
        for name in ("val_loss", "val_bits_per_byte_at_1.0"):
            assert float(rows[local["setting"]][name]) == pytest.approx(local[name], rel=1e-5)
    assert "2 runs, 0 still to do" in submit(*words, "mesh.expert=2")
    assert slurm.is_idle()


@real
@pytest.mark.exhaustive
def test_a_trunk_that_crashes_starts_no_branch_and_the_report_is_written(slurm, submit):
    submit(*write_sweep(settings={"a": {}}, branch_at=3, trunk={"callbacks": "gate:Crash"}))
    finish_sweep(slurm)
    assert slurm.jobs("State")[-3:] == [["FAILED"], ["CANCELLED"], ["FAILED"]]
    assert Path("out/report.html").exists()
