"""Real runs in a bucket, against the same runs in a folder."""

import json
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import moe
from moe import cli
from moe.buckets import lease
from moe.errors import Diverged, RunError, Stopped, UsageError
from tests.buckets.conftest import wait_until
from tests.training.small import FIXTURES, SMALL, finish, start, train_small, without_speed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets"), pytest.mark.usefixtures("move_to")]

KEYS = "train.check_kernels=false", "train.eval_tokens=256"


class At(moe.Callback):
    """Calls a function at each of some steps."""

    def __init__(self, actions):
        self._actions = actions

    def on_step(self, event):
        self._actions.get(event.step, lambda: None)()


def train(run_dir, *words, at=None):
    return train_small(run_dir, *KEYS, *words, callbacks=[At(at or {})])


def terminate():
    signal.raise_signal(signal.SIGTERM)


def logits(model):
    return np.asarray(model([[1, 2, 3]])[0])


def with_arrays(remote):
    """The trees of which something was downloaded."""
    return {key.partition("/d/")[0].partition("/ocdbt")[0] for key in remote.downloaded() if "/d/" in key}


def upload(remote, folder):
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        remote.store.put(file.relative_to(folder).as_posix(), file)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "run", "checkpoint.keep=null")


def test_a_run_goes_from_machine_to_machine_with_the_losses_of_an_unbroken_one(
    remote, move_to, unbroken, monkeypatch, capsys
):
    with pytest.raises(Stopped, match="saved step 3"):
        train(remote.url, "checkpoint.keep=2", at={3: terminate})
    assert remote.steps() == [2, 3] and "summary.json" not in remote.names()

    move_to("second")  # Its last upload is cut off, and it is never heard of again.
    remote.cuts = lambda method, key: method == "PUT" and key.startswith(("checkpoints/4/opt", "checkpoints/6/opt"))
    with pytest.raises(RunError, match="same command on this machine"):
        train(remote.url)
    assert with_arrays(remote) == {"checkpoints/3/model", "checkpoints/3/optimizer"}
    assert remote.steps() == [2, 3] and "summary.json" not in remote.names()
    assert any(key.startswith("checkpoints/6/model") for key in remote.names())
    assert "Done" not in capsys.readouterr().out

    move_to("third")
    remote.mend()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    run = train(remote.url)
    printed = capsys.readouterr().out
    assert f"Resuming {remote.url} from step 3" in printed and f"Results are in {remote.url}" in printed
    assert {key.split("/")[1] for key in remote.names() if key.startswith("checkpoints/")} == {"4", "6"}

    move_to("reader")
    remote.requests.clear()
    assert without_speed(run.metrics) == without_speed(unbroken.metrics)
    assert run.summary["val_loss"] == unbroken.summary["val_loss"] and not with_arrays(remote)
    np.testing.assert_array_equal(logits(run.model()), logits(unbroken.model()))
    assert with_arrays(remote) == {"checkpoints/6/model"}
    starts = [json.loads(content) for key, content in sorted(remote.files().items()) if key.endswith("/start.json")]
    assert [start["step"] for start in starts] == [0, 3, 3]
    assert not [key for key, content in remote.files().items() if b"no-secret-of-anyone" in content]


def test_an_outage_does_not_end_training_and_the_same_command_uploads_the_rest(remote, move_to, unbroken, capsys):
    with pytest.raises(RunError, match="only in"):
        train(remote.url, "checkpoint.keep=1", at={1: remote.fail})
    assert not remote.steps()
    remote.mend()
    train(remote.url)
    assert "from step 6" in capsys.readouterr().out and remote.steps() == [6]
    move_to("reader")
    assert without_speed(moe.Run(remote.url).metrics) == without_speed(unbroken.metrics)


def test_a_run_stops_once_another_has_taken_over(remote):
    def take_over():
        remote.store.put(".lease", json.dumps({"holder": "another", "host": "there", "renewals": 1}).encode())
        remote.requests.clear()
        wait_until(lambda: ("GET", ".lease") in remote.requests)

    with pytest.raises(RunError, match="A job on 'there' has taken over"):
        train(remote.url, "train.steps=100000", "checkpoint.every=null", at={1: take_over})
    assert not remote.steps()


def test_a_damaged_step_gives_way_and_the_best_is_kept_unread(remote, move_to, tmp_path, capsys):
    keys = "train.eval_every=1", "checkpoint.every=1", "checkpoint.keep=2", "checkpoint.keep_best=true"
    keys += ("optimizer.learning_rate=2.0",)  # The loss rises.
    local = train(tmp_path / "local", *keys)
    steps = sorted(int(path.name) for path in (local.path / "checkpoints").iterdir())
    assert len(steps) == 3
    upload(remote, local.path)
    for key in remote.names():
        if key.startswith("checkpoints/6/model") and "/d/" in key:
            remote.store.put(key, b"rot")
    np.testing.assert_array_equal(logits(moe.load(remote.url)), logits(local.model(5)))
    move_to("second")
    remote.requests.clear()
    run = train(remote.url, *keys)
    assert "set aside as 6.damaged" in capsys.readouterr().err
    assert remote.steps() == steps and f"checkpoints/{steps[0]}/model" not in with_arrays(remote)
    assert "checkpoints/6.damaged/_CHECKPOINT_METADATA" in remote.names()
    move_to("third")
    for step in ("best", 6):
        np.testing.assert_array_equal(logits(run.model(step)), logits(local.model(step)))


def test_evaluation_and_generation_read_a_bucket(remote, unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    upload(remote, unbroken.path)
    printed = []
    for run in (unbroken.path, remote.url):
        assert cli.main(["eval", f"{run}/checkpoints/4", str(FIXTURES / "corpus.txt"), "--json"]) == 0
        assert cli.main(["generate", str(run), "--prompt", "The", "--max-new-tokens", "3"]) == 0
        printed.append(capsys.readouterr().out.partition(", ")[2])  # After the name.
    assert printed[0] == printed[1]
    assert with_arrays(remote) == {"checkpoints/4/model", "checkpoints/6/model"}
    assert cli.main(["eval", f"{remote.url}/typo", "text"]) == 2
    assert f"{remote.url}/typo is no run folder" in capsys.readouterr().err
    assert not list(tmp_path.glob("s3*"))


@pytest.mark.parametrize(
    "words",
    ["init_from={}|model.lora.rank=2", pytest.param("branch_from={}/checkpoints/4", marks=pytest.mark.exhaustive)],
)
def test_a_descendant_records_urls_and_outlives_its_source(remote, move_to, tmp_path, words):
    base, child = f"{remote.url}/base", f"{remote.url}/child"
    train(base, "data.tokenizer=bpe", "data.bpe_size=300")
    keys = words.format(base).split("|")
    whole = train(tmp_path / "whole", *keys)
    move_to("second")
    with pytest.raises(Stopped):
        train(child, *keys, at={5: terminate})
    recorded = (remote.read("child/config.yaml") + remote.read("child/run.json")).decode()
    assert "ragged-moe/buckets" not in recorded and "/base/checkpoints/" in recorded
    remote.store.delete([key for key in remote.names() if key.startswith("base/")])
    move_to("third")
    run = train(child, *keys)
    move_to("reader")
    assert without_speed(run.metrics) == without_speed(whole.metrics)
    np.testing.assert_array_equal(logits(run.model()), logits(whole.model()))


def test_another_config_is_refused_and_changes_nothing(remote, unbroken):
    upload(remote, unbroken.path)
    before = remote.files()
    with pytest.raises(UsageError, match=r"s3://.* holds another run"):
        train(remote.url, "seed=1")
    assert remote.files() == before


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "trees"),
    [
        (["train.ema_decay=0.5"], {"model", "average"}),
        (["optimizer.name=optax.contrib:schedule_free_adamw"], {"model", "optimizer"}),
    ],
)
def test_a_reader_gets_the_average(remote, move_to, keys, trees):
    expected = logits(train(remote.url, *keys).model())
    move_to("reader")
    np.testing.assert_array_equal(logits(moe.load(remote.url)), expected)
    assert with_arrays(remote) == {f"checkpoints/6/{tree}" for tree in trees}


def test_the_download_counts_against_the_disk(remote, unbroken, tmp_path, monkeypatch):
    upload(remote, unbroken.path)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1))
    with pytest.raises(UsageError, match=r"for 4 checkpoints at once\. Make room, set XDG_CACHE_HOME"):
        train(remote.url, "train.steps=20", "checkpoint.keep=2")  # And the best, and the next.


@pytest.mark.exhaustive
def test_what_a_diverged_run_leaves_reaches_the_bucket(remote, move_to):
    with pytest.raises(Diverged, match=r"are in s3://.*/last_finite"):
        train(remote.url, "optimizer.learning_rate=1e30", "train.max_skips_in_a_row=2", "train.steps=20")
    move_to("reader")
    assert "failure.json" in remote.names() and moe.Run(remote.url).metrics
    assert moe.load(f"{remote.url}/last_finite").embed.embedding.shape == (256, 8)


def test_the_other_commands_take_a_url(remote, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    plain = train(tmp_path / "plain", "model.moe.router_options={}", "data.tokenizer=bpe", "data.bpe_size=300")
    upload(remote, plain.path)
    assert cli.main(["report", remote.url, str(unbroken.path)]) == 0
    (report,) = tmp_path.glob("reports/*/report.md")
    assert "ragged-moe/buckets" not in report.read_text() and not with_arrays(remote)
    for name, run in {"local": str(plain.path), "remote": remote.url}.items():
        assert cli.main(["export", run, name]) == 0
    for file in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / "remote" / file).read_bytes() == (tmp_path / "local" / file).read_bytes()
    assert cli.main(["repeat", remote.url, "run_dir=again"]) == 0
    assert without_speed(moe.Run("again").metrics) == without_speed(plain.metrics)
    assert moe.inspect(remote.url).agreement.keys() == moe.inspect(plain).agreement.keys() == {2, 4, 6}


@pytest.mark.exhaustive
def test_a_sweep_is_stopped_and_goes_on_elsewhere(remote, move_to, tmp_path):
    words = [SMALL[0], "seeds=[0]", "train.steps=150", "checkpoint.every=null"]
    file = str(FIXTURES / "sweep.yaml")
    process = subprocess.Popen([sys.executable, "-m", "moe", "sweep", file, *words, f"run_dir={remote.url}"])
    try:
        logs = (tmp_path / "first").glob
        wait_until(lambda: any(log.stat().st_size for log in logs("*/buckets/*/files/*/runs/*/*/metrics.jsonl")), 300)
        process.terminate()
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert any(key.endswith("_CHECKPOINT_METADATA") for key in remote.names())
    move_to("second")
    rows, expected = (moe.sweep(file, [*words, f"run_dir={place}"]) for place in (remote.url, tmp_path / "local"))
    assert [row["val_loss"] for row in rows] == [row["val_loss"] for row in expected]
    assert any(b"Resuming s3://" in remote.read(key) for key in remote.names() if key.endswith("log.txt"))
    assert "report.html" in remote.names()
    move_to("reader")
    assert cli.main(["report", remote.url, "--out", str(tmp_path / "report")]) == 0
    assert (tmp_path / "report/results.csv").read_bytes() == remote.read("results.csv")


@pytest.mark.exhaustive
def test_two_processes_need_one_cache_and_go_on_from_the_bucket(remote, move_to, unbroken, tmp_path):
    def run_pair(machines, *words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            words += (f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2", "mesh.expert=2")
        started = []
        for number, machine in enumerate(machines):
            move_to(machine)
            started.append(start(tmp_path / "log", *KEYS, *words, f"run_dir={remote.url}", f"--process-id={number}"))
        return [finish(process) for process in started]

    assert all(code == 2 and "to a shared folder" in log for code, log in run_pair(["one", "other"]))
    stop = "callbacks={tests.my_parts:SecondStops: {step: 3}}"
    for machine, words in {"first": [stop], "second": []}.items():
        (code, log), (other_code, _) = run_pair([machine, machine], *words)
        assert (code, other_code) == (0, 0), log
    assert "from step 3" in log
    losses = [[row["loss"] for row in run.metrics] for run in (moe.Run(remote.url), unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
