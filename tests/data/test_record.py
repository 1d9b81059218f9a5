import json

import numpy as np
import pytest

import moe
from moe.data import cache, finding
from moe.data.corpus import load_corpus
from moe.data.readers import Reader
from moe.data.record import Record
from moe.data.token_files import Layout
from moe.sources.corpus import holds_chats
from tests.training.small import small_config, train_small

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
BOTH = "".join(json.dumps({"text": f"t{n}", "messages": CHAT[:1] * n + CHAT}) + "\n" for n in range(3))
QUOTING = {"header_line": 1, "delimiter": "\t", "names": ["text"], "has_spaces": False, "quotes_are_text": False}

# The files, and a guess that a later release makes otherwise.
GUESSES = {
    "kind": ({"a.txt": '{"text": "b"}'}, Reader, "kind", lambda *_: "records"),
    "encoding": ({"a.txt": "café"}, Reader, "guess_encoding", lambda *_: "latin-1"),
    "table": ({"a.tsv": 'text\n"b"\n'}, Reader, "guess_dialect", lambda *_: QUOTING),
    "json": ({"a.json": '{"text": "a"}\n{"text": "b"}'}, Reader, "guess_is_one_value", lambda *_: True),
    "chats": ({"a.jsonl": BOTH}, Reader, "guess_is_chat", lambda *_: True),
    "ids": ({"a.bin": "abcd"}, Reader, "guess_layout", lambda *_: Layout("u1", 0, 4)),
    "taken": ({"a.txt": "a", "b.rst": "b"}, Reader, "listed_kind", lambda *_: "text"),
    "split": ({"a.txt": "a", "b.txt": "b"}, finding, "splits_of", lambda _: ["train", "test"]),
}


def folder_of(path, files):
    path.mkdir(exist_ok=True)
    for name, text in files.items():
        (path / name).write_text(text, "utf-8")
    return path


def load(path, record=None, **keys):
    return load_corpus(str(path), 0, record=record, chat_template=TEMPLATE, seq_len=32, **keys)


def ids(*args, **keys):
    try:
        return load(*args, **keys).train.tolist()
    except moe.UsageError:
        return None


def stored(corpus, path):
    path.write_text(corpus.record.to_json())
    return Record.read(path)


def release(monkeypatch, owner, name, guess):
    monkeypatch.setattr(owner, name, guess)
    monkeypatch.setattr(cache, "_VERSION", f"after {name}")


@pytest.mark.parametrize("record_first", [True, False])
@pytest.mark.parametrize("name", GUESSES)
def test_a_record_outlasts_a_better_guess_and_holds_no_new_run_back(tmp_path, monkeypatch, name, record_first):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files, *change = GUESSES[name]
    first = load(folder_of(tmp_path / "data", files))
    record, want = stored(first, tmp_path / "files.json"), first.train.tolist()
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    release(monkeypatch, *change)
    for own in (record, None) if record_first else (None, record):
        assert (ids(moved, own) == want) == (own is record)


def test_following_a_record_reads_nothing_again(tmp_path):
    first = load(folder_of(tmp_path / "data", {"a.csv": f"text\n{tmp_path}"}))
    assert load(tmp_path / "data", stored(first, tmp_path / "files.json")).train.filename == first.train.filename


def test_a_renamed_file_is_read_as_recorded_and_other_keys_decide_anew(tmp_path, monkeypatch):
    data = folder_of(tmp_path / "data", {"a.csv": "text,body\né,è"})
    record = load(data).record
    (data / "a.csv").rename(data / "b.csv")
    release(monkeypatch, Reader, "guess_encoding", lambda *_: "latin-1")
    assert bytes(ids(data, record)).decode() == "é\n"
    assert bytes(ids(data, record, column="body")).decode() == "Ã¨\n"


@pytest.mark.parametrize(
    ("edit", "change", "text"),
    [
        ({"b.txt": "c"}, "b.txt has changed", "a\nc\n"),
        ({"c.txt": "c"}, "c.txt is new", "a\nb\nc\n"),
        ({"labels.csv": "text\nc"}, "labels.csv has changed", "a\nb\nc\n"),
        (None, "b.txt is gone", "a\n"),
        ({"plot.png": "", "README.md": "A card."}, None, "a\nb\n"),
    ],
)
def test_changed_data_is_read_as_it_is_now_and_the_file_is_named(tmp_path, edit, change, text):
    data = folder_of(tmp_path / "data", {"a.txt": "a", "b.txt": "b", "labels.csv": "id\n1"})
    record = load(data).record
    folder_of(data, edit) if edit else (data / "b.txt").unlink()
    corpus = load(data, record)
    assert bytes(corpus.train).decode() == text
    assert [own.removeprefix(f"{data}/") for own in corpus.record.changes] == ([change] if change else [])


def test_the_record_says_what_was_decided(tmp_path):
    data = folder_of(tmp_path / "data", {"README.md": "", "test.txt": "c"})
    (data / "train.csv").write_text("A title\nid;text\n1;a", "utf-16")
    np.save(tmp_path / "ids.npy", np.arange(3, dtype="<i4"))
    corpus = load(data, val_sets={"ids": {"path": str(tmp_path / "ids.npy")}}, tokenizer="bytes")
    written = json.loads(corpus.record.to_json())
    files = written["data.path"]["files"]
    assert [(own["name"], own["split"]) for own in files] == [
        ("train.csv", "train"),
        ("test.txt", "test"),
        ("README.md", None),
    ]
    table = QUOTING | {"header_line": 2, "delimiter": ";", "names": ["id", "text"]}
    assert files[0]["read_as"] == {"kind": "csv", "encoding": "utf-16", "table": table, "holds": "text"}
    assert written["data.val_sets.ids"]["files"][0]["read_as"]["ids"] == {"dtype": "<i4", "offset": 128, "tokens": 3}


@pytest.mark.parametrize("text", ["{", '{"data.path": {"files": 3}}'])
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / "files.json").write_text(text)
    with pytest.raises(moe.UsageError, match=r"files\.json is damaged"):
        Record.read(tmp_path / "files.json")


@pytest.mark.slow
def test_a_run_resumes_and_branches_on_its_own_tokens_after_a_guess_has_changed(tmp_path, monkeypatch):
    def hashes(run):
        return json.loads((run.path / "run.json").read_text())["data"]

    data = folder_of(tmp_path / "data", {"a.txt": "Café au lait. " * 200})
    first = hashes(train_small(tmp_path / "run", f"data.path={data}", "train.steps=2"))
    moved = f"data.path={data.rename(tmp_path / 'moved')}"
    release(monkeypatch, Reader, "guess_encoding", lambda *_: "latin-1")
    assert hashes(train_small(tmp_path / "run", moved, "train.steps=2")) == first
    assert hashes(train_small(tmp_path / "branch", moved, f"branch_from={tmp_path / 'run'}", "train.steps=3")) == first
    (tmp_path / "branch/files.json").unlink()
    with pytest.raises(moe.UsageError, match="its data differs"):
        train_small(tmp_path / "branch", moved, f"branch_from={tmp_path / 'run'}", "train.steps=3")
    folder_of(tmp_path / "moved", {"a.txt": "Thé au lait. " * 200})
    with pytest.raises(moe.UsageError, match=r"its data differs .*moved/a\.txt has changed"):
        train_small(tmp_path / "run", moved, "train.steps=2")


def test_the_first_record_tells_whether_a_config_trains_on_chats(tmp_path):
    chats = f'{{"messages": null}}\n{json.dumps({"messages": CHAT})}\nnot JSON'
    folder_of(tmp_path, {"chats.jsonl": chats, "text.jsonl": BOTH, "a.txt": "a"})

    def of(*paths):
        mix = json.dumps({f"part {number}": str(path) for number, path in enumerate(paths)})
        return holds_chats(small_config(tmp_path / "run", "data.path=null", f"data.mix={mix}"))

    assert not of(tmp_path / "text.jsonl", tmp_path / "a.txt", "memory://unfetched/*.bin")
    assert of(tmp_path / "a.txt", tmp_path / "chats.jsonl")
    for path, message in (("memory://unfetched/*.parquet", "fetched"), (tmp_path / "absent", "does not exist")):
        with pytest.raises(moe.UsageError, match=message):
            of(path)
