"""Real runs in a bucket, against the same runs in a folder."""

import json
import signal

import jax
import numpy as np
import pytest

import moe
from moe import cli
from moe.buckets import lease
from moe.errors import RunError, Stopped, UsageError
from tests.buckets.conftest import wait_until
from tests.training.small import FIXTURES, train_small, without_speed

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


def test_every_command_reads_a_bucket(remote, unbroken, tmp_path, monkeypatch, capsys):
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


def test_descendants_record_urls_and_outlive_their_source(remote, move_to, tmp_path):
    base, kinds = f"{remote.url}/base", {}
    train(base, "data.tokenizer=bpe", "data.bpe_size=300")
    kinds["branch"] = (f"branch_from={base}/checkpoints/4",)
    kinds["lora"] = f"init_from={base}", "model.lora.rank=2"
    whole = {name: train(tmp_path / name, *keys) for name, keys in kinds.items()}
    for name, keys in kinds.items():
        move_to(f"start of {name}")
        with pytest.raises(Stopped):
            train(f"{remote.url}/{name}", *keys, at={5: terminate})
        recorded = (remote.read(f"{name}/config.yaml") + remote.read(f"{name}/run.json")).decode()
        assert "ragged-moe/buckets" not in recorded and "/base/checkpoints/" in recorded
    remote.store.delete([key for key in remote.names() if key.startswith("base/")])
    for name, keys in kinds.items():
        move_to(f"end of {name}")
        run = train(f"{remote.url}/{name}", *keys)
        assert without_speed(run.metrics) == without_speed(whole[name].metrics)
        move_to(f"reader of {name}")
        np.testing.assert_array_equal(logits(run.model()), logits(whole[name].model()))


def test_another_config_is_refused_and_changes_nothing(remote, unbroken):
    upload(remote, unbroken.path)
    before = remote.files()
    with pytest.raises(UsageError, match=r"s3://.* holds another run"):
        train(remote.url, "seed=1")
    assert remote.files() == before
