"""What is held out is never trained on: in no run, no source and no order."""

import gzip
import hashlib
import itertools
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moe.data import splits, store
from moe.data.corpus import load_corpus
from moe.data.finding import splits_of
from moe.errors import UsageError


def write(path, texts):
    path.parent.mkdir(exist_ok=True, parents=True)
    content = "".join(json.dumps({"text": str(text)}) + "\n" for text in texts).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


def words(tokens):
    return bytes(tokens[np.arange(len(tokens))].astype(np.uint8)).decode().split()


def split(path, fraction=0.1, **keys):
    corpus = load_corpus(path, fraction, **keys)
    return words(corpus.train), words(corpus.held_out.tokens)


def is_chosen(text, fraction=0.1):
    return int.from_bytes(hashlib.sha256(f"{text}\n".encode()).digest()[:8], "little") < fraction * 2**64


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000))
def test_a_document_lies_on_one_side_in_any_corpus_in_any_order_and_however_often(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(splits, "_AT_ONCE", 37 if seed % 2 else 1000)
    monkeypatch.setattr(store, "PIECE", 3)
    texts = list(map(str, np.random.default_rng(seed).integers(100, 300, 150)))
    train, held_out = split(write(tmp_path / "a.jsonl", texts))
    assert held_out == [text for text in texts if is_chosen(text)]
    assert train == [text for text in texts if not is_chosen(text)]


def test_where_chance_chooses_none_the_nearest_is_held_out(tmp_path):
    texts = [text for text in map(str, range(100, 130)) if not is_chosen(text)]
    nearest = next(text for share in range(100) for text in texts if is_chosen(text, share / 100))
    assert split(write(tmp_path / "a.jsonl", texts)) == ([text for text in texts if text != nearest], [nearest])


@pytest.mark.parametrize("long", [splits.LONG, 500])
@pytest.mark.parametrize("chosen", [False, True])
def test_a_huge_document_among_small_ones_has_its_end_held_out(tmp_path, monkeypatch, chosen, long):
    monkeypatch.setattr(splits, "LONG", long)
    huge = next(text for n in itertools.count() if is_chosen(text := f"{n:04} {long:07}" + " x" * 4993 + "x") == chosen)
    small = list(map(str, range(10, 30)))
    corpus = load_corpus(write(tmp_path / "a.jsonl", [*small, huge]), 0.1)
    assert bytes(corpus.held_out.tokens).decode() == "".join(
        f"{text}\n" for text in [*filter(is_chosen, small), huge[-999:]]
    )


def test_a_document_that_was_cut_stays_cut_in_a_corpus_that_has_grown(tmp_path):
    first = next(text for n in itertools.count() if is_chosen(text := f"begin{n:04} ending"))
    before = load_corpus(write(tmp_path / "a.jsonl", [first]), 0.1).history
    write(tmp_path / "b.jsonl", range(200))
    assert first[:9] in split(str(tmp_path))[1]
    listed = [hashlib.sha256(f"{first}\n".encode()).digest()[7::-1].hex()]
    train, held_out = split(str(tmp_path), trained_before=before)
    assert (first[:9] in train, first[:9] in held_out) == (True, False)
    assert split(str(tmp_path), cut=listed) == (train, held_out)


@pytest.mark.parametrize("key", ["val_path", "val_sets"])
def test_a_copy_of_held_out_text_is_not_trained_on(tmp_path, key, capsys):
    held_out = write(tmp_path / "held.jsonl", range(90, 110))
    write(tmp_path / "data/a.jsonl", range(100))
    copy = write(tmp_path / "data/b.jsonl.gz", range(90, 110))
    keys = {key: held_out if key == "val_path" else {"own": {"path": held_out}}}
    train, _ = split(str(tmp_path / "data"), **keys)
    assert train == [text for text in map(str, range(90)) if key == "val_path" or not is_chosen(text)]
    assert "documents that other data holds out" in capsys.readouterr().err
    with pytest.raises(UsageError, match="holds no text that is not held out too"):
        split(copy, val_path=held_out)


def test_no_source_trains_on_what_another_holds_out(tmp_path):
    lone = next(text for n in itertools.count() if not is_chosen(text := f"begin{n:04}" * 5 + " end"))
    write(tmp_path / "dataset/train.jsonl", range(100, 300))
    write(tmp_path / "dataset/validation.jsonl", range(10))
    mix = {
        "all": write(tmp_path / "all.jsonl", [*range(200), lone]),
        "part": write(tmp_path / "part.jsonl", range(50, 150)),
        "lone": write(tmp_path / "lone.jsonl", [lone]),
        "dataset": str(tmp_path / "dataset"),
    }
    train, held_out = split(None, mix={name: {"path": path} for name, path in mix.items()})
    assert set(held_out) == {*map(str, range(10)), *filter(is_chosen, map(str, range(200))), "end"}
    assert not set(train) & set(held_out)
    assert {*train, *held_out} >= set(map(str, range(300)))
    assert "".join(train).count(lone[:45]) == 1


def test_token_files_are_split_by_document_whatever_their_width_and_shards(tmp_path):
    documents = np.array([[n, n, 0] for n in range(1, 200)])
    np.save(tmp_path / "narrow.npy", documents.astype(np.uint16))
    for number, shard in enumerate(np.array_split(documents[::-1], 3)):
        np.save(tmp_path / f"wide-{number}.npy", shard)
    narrow, wide = (load_corpus(str(tmp_path / name), 0.1, end_token=0) for name in ("narrow.npy", "wide*"))
    assert narrow.held_out.tokens.reshape(-1, 3).tolist() == wide.held_out.tokens.reshape(-1, 3)[::-1].tolist()
    assert 10 < len(set(narrow.held_out.tokens) - set(narrow.train)) == len(narrow.held_out.tokens) / 3 < 35


@pytest.mark.parametrize("layout", ["{}-00000-of-00001.jsonl", "{}/0.jsonl", "data/wiki.{}.jsonl.gz"])
def test_a_dataset_trains_on_its_training_split_alone(tmp_path, layout, capsys):
    folder, texts = tmp_path / "test/train", {"train": "abc", "validation": "de", "test": "f"}
    files = {name: write(folder / layout.format(name), own) for name, own in texts.items()}
    for place in (str(folder), f"{folder}/", f"{folder}/**/*.jsonl*"):
        assert split(place) == (list("abc"), list("de"))
    said = capsys.readouterr().err
    assert f"validation split is held out: {files['validation']}" in said
    assert f"test split is left out: {files['test']}" in said
    assert split(str(folder), val_path=files["test"]) == (list("abc"), ["f"])
    assert split([str(folder), files["test"]]) == (list("abcf"), list("de"))
    assert len(load_corpus(str(folder), 0, version=2).train) == 12


@pytest.mark.parametrize(
    ("paths", "want"),
    [
        ("fineweb_train_000001.bin fineweb_val_000000.bin", "train validation"),
        ("train.txt dev.txt unsupervised.txt", "train validation train"),
        ("split=train/a.csv split=test/train.csv", "train test"),
        ("a.txt b.txt c.txt d.txt the-turing-test.txt latest.txt dev/e.txt", "train " * 7),
        ("0.jsonl 1.jsonl 2.jsonl validation-0-of-1.jsonl", "train train train validation"),
        ("test-0.jsonl validation.jsonl", "train train"),
    ],
)
def test_the_names_of_splits(paths, want):
    assert splits_of(paths.split()) == want.split()
