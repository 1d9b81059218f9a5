"""Two real processes on loopback."""

import re
import signal
import socket

import jax
import pytest

import moe
from moe import cli
from moe.errors import UsageError
from moe.runtime import compilation_cache, processes
from tests.helpers import exhaustive_if
from tests.training.small import FIXTURES, column, finish, small_config, start, train, wait_for_step

MESH = "mesh.data=null", "mesh.fsdp=2", "mesh.expert=2", "model.moe.guest_experts=1"
LONG = "train.steps=900", "checkpoint.every=null", "train.eval_every=3"


@pytest.fixture
def pair():
    started = []

    def launch(run_dir, *words, code="pass", first_code="pass"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2"
        started.append(start(run_dir, *MESH, *words, *flags, "--process-id=0", devices=2, code=first_code))
        started.append(start(run_dir, *MESH, *words, *flags, "--process-id=1", devices=2, code=code))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()


@pytest.mark.exhaustive
def test_two_processes_stop_together_mend_a_checkpoint_and_match_one(pair, tmp_path):
    run_dir, steps = tmp_path / "two", (*LONG[1:], "optimizer.warmup_steps=1000", "checkpoint.keep=null")
    first, second = pair(run_dir, *steps, "train.steps=900")
    wait_for_step(first, run_dir, 4)
    second.send_signal(signal.SIGTERM)
    (code, leader), (other_code, follower) = finish(first), finish(second)
    (stop,) = {int(re.search(r"saved step (\d+)", log)[1]) for log in (leader, follower)}
    assert (code, other_code, "Devices: 4 x cpu" in leader, "Devices" in follower) == (143, 143, True, False)
    assert "compilation cache" not in leader
    assert column(run_dir, "step") == list(range(1, stop + 1))
    (record,) = run_dir.glob("provenance/*/start.json")
    assert "--process-id=0" in record.read_text()

    # Only the second process reads these files.
    shards = list(run_dir.glob(f"checkpoints/{stop}/optimizer/ocdbt.process_1/d/*"))
    assert [shard.write_bytes(b"") for shard in shards]
    # The second process alone then asks to stop.
    more = f"train.steps={stop + 9}", f"callbacks={{tests.my_parts:SecondStops: {{step: {stop + 1}}}}}"
    more += "train.sample_tokens=2", "train.check_kernels=true"
    more += (f"train.profile_steps=[{stop},{stop + 1}]",)
    own_cache = f"import jax; jax.config.update('jax_compilation_cache_dir', '{tmp_path / 'cache'}')"
    (code, leader), (other_code, _) = map(finish, pair(run_dir, *steps, *more, code=own_cache))
    assert (code, other_code, f"set aside as {stop}.damaged" in leader) == (0, 0, True), leader
    assert "The compilation cache is off" in leader
    assert f"Stopped at step {stop + 1}:" in leader
    assert len(list(run_dir.glob("tensorboard/process_[01]/**/perfetto_trace.json.gz"))) == 2

    for folder in (run_dir, tmp_path / "one"):
        train(small_config(folder, *steps, f"train.steps={stop + 3}"))
    assert column(run_dir, "loss") == pytest.approx(column(tmp_path / "one", "loss"), rel=1e-5)
    assert column(run_dir, "drop_rate") == column(tmp_path / "one", "drop_rate")


@pytest.mark.exhaustive
def test_two_processes_evaluate_as_one(pair, tmp_path, capsys):
    words = ["eval", str(FIXTURES / "run_v1"), str(FIXTURES / "corpus.txt"), "--capacity-factors=1", "mesh.expert=2"]
    as_eval = f"import sys; sys.argv[1:] = {words} + sys.argv[-3:]"
    (code, leader), (other_code, follower) = map(finish, pair(tmp_path / "unused", code=as_eval, first_code=as_eval))
    assert cli.main(words) == code == other_code == 0, leader
    assert (table := capsys.readouterr().out) in leader
    assert table not in follower


@pytest.mark.exhaustive
def test_two_processes_diverge_together_and_keep_the_last_rows_and_state(pair, tmp_path):
    keys = "optimizer.name=sgd", "optimizer.clip_norm=null", "optimizer.learning_rate=1e4", "checkpoint.every=null"
    keys += "train.log_blocks=true", "train.skip_spikes=true", "train.ema_decay=0.9"
    ends = list(map(finish, pair(tmp_path / "run", *keys, "train.steps=99", "train.log_every=2")))
    assert [(code, "The weights that it ended with are in" in log) for code, log in ends] == [(1, True)] * 2, ends
    steps = column(tmp_path / "run", "step")
    assert steps == list(range(1, len(steps) + 1))
    assert column(tmp_path / "run", "blocks")[1]["activation_rms"][0] > 0
    assert moe.load(tmp_path / "run/last_finite", step=steps[-1]).vocab_size == 256


RAISES = """
from moe.data.dataset import Dataset
Dataset.batch = lambda self, step, batch=Dataset.batch, **rest: batch(self, step, **rest) if step < 3 else 1 / 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["the leader is killed", exhaustive_if(True, "the other raises")])
def test_when_one_fails_the_other_exits_within_a_minute(pair, tmp_path, fault):
    first, second = pair(tmp_path / "run", *LONG, code=RAISES if "raises" in fault else "pass")
    wait_for_step(first, tmp_path / "run", 2)
    if "killed" in fault:
        first.kill()
    assert 0 not in (finish(first, 60)[0], finish(second, 60)[0])
    assert ("ZeroDivisionError" in second.log.read_text()) == ("raises" in fault)


def test_processes_with_different_data_say_so_before_the_first_batch(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(compilation_cache, "check_shared", lambda: None)
    monkeypatch.setattr(processes, "gather", lambda mine: [mine, [0, 0] if isinstance(mine, list) else mine])
    monkeypatch.setattr("moe.evaluation.documents.score", None)
    with pytest.raises(UsageError, match="read different data"):
        moe.evaluate(FIXTURES / "run_v1", FIXTURES / "corpus.txt")


def test_processes_with_different_configs_do_not_train(tmp_path, monkeypatch):
    monkeypatch.setattr(
        processes, "gather", lambda facts: [facts, facts | {"seed": 1} if isinstance(facts, dict) else facts]
    )
    with pytest.raises(UsageError, match=r"Process 1 differs from process 0 in seed\."):
        train(small_config(tmp_path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-processes 2 --process-id 0", "need --coordinator"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:9 --num-processes 2 --process-id 2", "below --num-processes"),
        ("--coordinator 127.0.0.1:9 --cluster mpi", "Start the command with mpirun"),
    ],
)
def test_mistakes_in_the_flags(flags, message, capsys):
    assert cli.main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err
