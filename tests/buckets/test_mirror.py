"""The rules between a mirror and its bucket, on folders that only look like runs."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading

import pytest

from moe.buckets import lease, upload, writer
from moe.buckets.client import Bucket, Conflict
from moe.buckets.lease import Lost
from moe.buckets.mirror import Mirror, address, fetch, local_path
from moe.errors import RunError, Stopped, UsageError
from moe.files import cache_folder, write_text
from tests.buckets.conftest import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets"), pytest.mark.usefixtures("move_to")]

MARKER = "_CHECKPOINT_METADATA"
PARTS = (MARKER, "model/manifest", "optimizer/manifest")


@contextlib.contextmanager
def job(remote):
    folder = local_path(remote.url)
    with writer.writing(folder, "run.json") as own:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "run.json", "{}")
        yield folder, own


def save(folder, step, by="a"):
    """Saves a step as a run does that keeps one."""
    write_text(folder / "metrics.jsonl", f"{step} {by}")
    draft = folder / "checkpoints" / f"{step}.orbax-checkpoint-tmp"
    for name in (*PARTS, f"model/data-{by}"):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text(f"{step} {by}")
    new = draft.rename(draft.with_name(str(step)))
    for old in set(new.parent.iterdir()) - {new}:
        shutil.rmtree(old.rename(old.with_suffix(".deleting")))


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leave_unsent(remote):
    """Ends a job whose step 2 is in the bucket, and whose step 4 is not."""
    with pytest.raises(RunError, match="same command on this machine uploads"), job(remote) as (folder, own):
        save(folder, 2)
        own.upload_soon()
        wait_until(lambda: remote.steps() == [2])
        remote.fail()
        save(folder, 4)
    remote.mend()
    return folder


def test_the_server_honours_conditions(remote):
    bucket = Bucket(remote.url)
    tag = bucket.write("key", b"first", replaces=None)
    with pytest.raises(Conflict):
        bucket.write("key", b"second", replaces=None)

    def slip_in(method, key):
        if method == "PUT":
            remote.store.put("key", b"another's")

    remote.cuts = slip_in
    with pytest.raises(Conflict):
        bucket.write("key", b"second", replaces=tag)
    assert remote.read("key") == b"another's"


def test_the_bucket_is_a_copy_of_the_folder_without_links_or_drafts(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "MOST_IN_ONE_REQUEST", 1 << 20)
    with job(remote) as (folder, _):
        save(folder, 2)
        (folder / "code").mkdir()
        (folder / "code/my ü+%20#?.py").write_text("pass")
        (folder / "large").write_bytes(os.urandom(9 << 20))
        (folder / "empty").touch()
        expected = files(folder)
        (tmp_path / "private").write_text("not the run's")
        (folder / "link").symlink_to(tmp_path / "private")
        (folder / ".config.yaml.1.tmp").touch()
    assert remote.files() == expected
    assert ("POST", "large") in remote.requests
    shutil.rmtree(cache_folder() / "buckets")
    assert files(fetch(local_path(remote.url) / "checkpoints").parent) == expected


def test_after_every_request_the_bucket_holds_a_whole_run(remote, monkeypatch):
    monkeypatch.setattr(upload, "FILES_AT_ONCE", 1)
    with job(remote) as (folder, _):
        save(folder, 2)
        write_text(folder / "summary.json", "2 a")
    states = []
    remote.cuts_reply = lambda method, key: (
        method in ("PUT", "POST", "DELETE") and key != ".lease" and states.append(remote.files())
    )
    with job(remote) as (folder, _):
        save(folder, 4)
        write_text(folder / "summary.json", "4 a")
    assert len(states) >= 10 and states[-1] == files(folder)
    for state in states:
        steps = [step for step in (2, 4) if f"checkpoints/{step}/{MARKER}" in state]
        assert steps and all(f"checkpoints/{step}/{name}" in state for step in steps for name in PARTS)
        assert state["metrics.jsonl"] >= f"{max(steps)} a".encode()
        assert state.get("summary.json") in (None, state["metrics.jsonl"])
        assert state.get("summary.json") in (None, f"{max(steps)} a".encode())


def test_a_step_that_is_pruned_during_its_upload_arrives_whole(remote):
    with job(remote) as (folder, own):
        save(folder, 2)
        remote.cuts = lambda method, key: (
            key == "run.json" and not (folder / "checkpoints/4").exists() and save(folder, 4)
        )
        own.upload_soon()
        wait_until(lambda: remote.steps() == [2])
        assert {f"checkpoints/2/{name}" for name in PARTS} <= remote.names()
    assert remote.steps() == [4]


def test_a_cut_off_step_is_not_seen_elsewhere_and_leaves_nothing(remote, move_to, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    with job(remote) as (folder, _):
        save(folder, 2)
    remote.cuts = lambda method, key: key == "checkpoints/4/optimizer/manifest"
    with pytest.raises(RunError, match="only in"), job(remote) as (folder, _):
        save(folder, 4)
    assert "checkpoints/4/model/data-a" in remote.names()
    remote.mend()
    move_to("second")
    with job(remote) as (folder, _):
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["2"]
        save(folder, 4, by="b")
    assert remote.files() == files(folder)


def test_the_same_machine_goes_on_at_once_and_a_reader_leaves_its_work_alone(remote, capsys):
    folder = leave_unsent(remote)
    before = files(folder)
    assert files(local_path(remote.url)) == before
    with job(remote):
        pass
    assert remote.files() == before
    assert "Waiting" not in capsys.readouterr().err


def test_an_outage_is_told_once_and_made_up_for(remote, capsys):
    with job(remote) as (folder, own):
        remote.fail()
        told = ""
        for step in (2, 4, 6):
            save(folder, step)
            own.upload_soon()
            while "Warning" not in told:
                own.check()
                told += capsys.readouterr().err
        remote.mend()
        own.upload_soon()
        while "caught up" not in told:
            own.check()
            told += capsys.readouterr().err
        assert remote.files() == files(folder)
    assert told.count("Warning") == 1


def test_replies_that_are_lost_do_not_cost_the_lease(remote, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE_SECONDS", 60)
    seen = set()
    with job(remote) as (folder, _):
        remote.cuts_reply = lambda method, key: method == "PUT" and key not in seen and not seen.add(key)
        save(folder, 2)
    assert remote.files() == files(folder) and ".lease" in seen


def test_a_stop_waits_for_the_upload_through_a_second_signal(remote):
    remote.cuts = lambda method, key: key.endswith(MARKER) and signal.raise_signal(signal.SIGTERM)
    with pytest.raises(Stopped), job(remote) as (folder, _):
        save(folder, 2)
        raise Stopped(signal.SIGTERM, 2)
    assert remote.steps() == [2] and json.loads(remote.read(".lease"))["holder"] is None
    with pytest.raises(RunError, match="only in"), job(remote) as (folder, _):
        remote.fail()
        raise Stopped(signal.SIGTERM, 2)


def test_a_second_writer_is_refused(remote, move_to):
    with job(remote) as (folder, _):
        save(folder, 2)
        for machine in ("first", "second"):
            move_to(machine)
            with pytest.raises(UsageError, match="another job is training in s3://"), job(remote):
                pass
    assert remote.files() == files(folder)


def test_a_writer_that_lost_its_lease_in_mid_upload_overwrites_nothing(remote, move_to, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 5)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    monkeypatch.setattr(writer, "PATIENCE_SECONDS", 60)
    with job(remote) as (folder, _):
        save(folder, 2)
    is_held, goes_on = threading.Event(), threading.Event()

    def hold(method, key):
        if (method, key) == ("PUT", "metrics.jsonl") and not is_held.is_set():
            is_held.set()
            goes_on.wait()

    remote.cuts = hold
    with pytest.raises(Lost, match="has taken over"), job(remote) as (folder, own):
        save(folder, 4)
        own.upload_soon()
        assert is_held.wait(60)
        move_to("second")
        with job(remote) as (theirs, _):
            save(theirs, 4, by="b")
        goes_on.set()
    assert remote.files() == files(theirs)


@pytest.mark.parametrize("step", [3, 4])
def test_a_mirror_gives_way_to_a_run_that_went_on_elsewhere(remote, move_to, monkeypatch, capsys, step):
    leave_unsent(remote)
    move_to("second")
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    with job(remote) as (theirs, _):
        save(theirs, step, by="b")
    move_to("first")
    with job(remote) as (folder, _):
        fetch(folder / "checkpoints")
    assert files(folder) == files(theirs) == remote.files()
    assert "not uploaded from here is dropped" in capsys.readouterr().err


def test_a_mirror_does_not_bring_a_deleted_run_back(remote):
    leave_unsent(remote)
    remote.store.delete([*remote.names(), ".lease"])
    with job(remote):
        pass
    assert remote.names() == {"run.json"}


def test_an_older_copy_of_the_disk_does_not_win(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    leave_unsent(remote)
    claim = (file := Mirror(remote.url).home / "claim.json").read_text()
    with pytest.raises(RunError), job(remote) as (folder, own):
        save(folder, 6)
        own.upload_soon()
        wait_until(lambda: remote.steps() == [6])
        remote.fail()
    remote.mend()
    file.write_text(claim)
    write_text(folder / "metrics.jsonl", "4 a")
    with job(remote):
        pass
    assert remote.read("metrics.jsonl") == b"6 a"


@pytest.mark.parametrize("cleaned", [".", "checkpoints"])
def test_a_cleaned_cache_deletes_nothing_in_the_bucket(remote, cleaned):
    folder = leave_unsent(remote)
    shutil.rmtree(folder / cleaned)
    with job(remote):
        assert (folder / "checkpoints/2").exists()
    assert remote.steps() == [2]


def test_files_that_were_touched_or_copied_cost_no_step_that_was_never_downloaded(remote, move_to):
    with job(remote) as (folder, _):
        save(folder, 2)
    before = remote.files()
    move_to("second")
    with job(remote) as (folder, _):
        os.utime(folder / "checkpoints/2" / MARKER, (1, 1))
    assert remote.files() == before


def test_other_files_and_other_runs_are_left_alone(remote):
    remote.store.put("thesis.tex", b"mine")
    with pytest.raises(UsageError, match=r"holds other files, and no run\.json"), job(remote):
        pass
    assert [meta["path"] for meta in remote.store.list().collect()] == ["thesis.tex"]
    assert not local_path(remote.url).exists() and "thesis.tex" not in remote.downloaded()

    others = {"run.json": b"{}", "branch/.lease": b"{}", "branch/checkpoints/8/model/manifest": b"under way"}
    for key, content in others.items():
        remote.store.put(key, content)
    with job(remote) as (folder, _):
        remote.store.put("notes.txt", b"later")
        save(folder, 2)
    assert remote.files().items() >= (others | {"thesis.tex": b"mine", "notes.txt": b"later"}).items()


def test_a_url_that_looks_like_a_step_is_no_run_dir(remote):
    folder = local_path(f"{remote.url}/checkpoints/7")
    with pytest.raises(UsageError, match="is taken for a part of"), writer.writing(folder, "run.json"):
        pass


def test_a_reader_whose_step_is_deleted_finds_the_next(remote, move_to):
    with job(remote) as (folder, _):
        save(folder, 2)
    move_to("reader")
    step = local_path(f"{remote.url}/checkpoints/2/")
    assert address(step) == f"{remote.url}/checkpoints/2"
    move_to("first")
    with job(remote) as (folder, _):
        save(folder, 4)
    move_to("reader")
    assert [path.name for path in fetch(step).parent.iterdir()] == ["4"]


def test_errors_hold_no_credentials(remote, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-hidden")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-hidden")
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("//", "//user:hidden@"))
    with pytest.raises(RunError, match="Cannot use s3://runs/") as caught:
        local_path(remote.url)
    assert "hidden" not in str(caught.value) and caught.value.__suppress_context__
    for url in ("s3://key:hidden@runs/a", "s3://runs/a?signature=hidden", "gs://runs/../hidden", "s3://"):
        with pytest.raises(UsageError, match="BUCKET/FOLDER") as caught:
            local_path(url)
        assert "hidden" not in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[buckets\]'"):
        local_path("gs://runs/a")


@pytest.mark.parametrize("key", ["../../escaped", "/../escaped", "a/../../../escaped"])
def test_a_key_cannot_lead_out_of_the_mirror(remote, tmp_path, key):
    for name in ("run.json", "harmless"):
        remote.store.put(name, b"{}")
    remote.alters = lambda content: content.replace(b"harmless", key.encode())
    with pytest.raises((RunError, UsageError), match="escaped"):
        local_path(remote.url)
    assert not list(tmp_path.rglob("escaped"))


def test_a_large_file_does_not_appear_once_the_lease_is_lost(remote, monkeypatch):
    monkeypatch.setattr(upload, "MOST_IN_ONE_REQUEST", 100)
    remote.cuts = lambda method, key: (method, key) == ("POST", "large") and remote.store.delete(".lease")
    with pytest.raises(Lost, match="Someone has deleted"), job(remote) as (folder, _):
        (folder / "large").write_bytes(bytes(1000))
    assert remote.names() == {"run.json"}


def test_a_server_that_ignores_conditions_is_refused(remote, monkeypatch):
    monkeypatch.setattr(Bucket, "write", lambda self, key, content, replaces: self._store.put(key, content))
    with pytest.raises(UsageError, match="ignores conditional writes"), job(remote):
        pass


def test_a_bucket_that_cannot_be_reached_is_not_taken_for_an_empty_one(remote):
    folder = leave_unsent(remote)
    remote.fail()
    with pytest.raises(RunError, match=r"Cannot use s3://runs/.*http://127\.0\.0\.1"):
        local_path(remote.url)
    assert (folder / "checkpoints/4").exists()
