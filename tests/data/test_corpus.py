import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import platform
import struct
import tracemalloc

import fsspec
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moe import decompression, files
from moe.data import cache, corpus, readers, store
from moe.data.data_file import DataFile
from moe.data.finding import default_folder
from moe.data.versions import RULES
from moe.errors import UsageError

TEXT = "Ünïcode, and a line.\nAnother line.\n" * 40


def test_the_default_corpus_is_split_by_document():
    data = corpus.load_corpus(None, 0.05, version=2)
    assert (data.documents, len(data.train), len(data.held_out.tokens)) == (249, 11_704_467, 481_533)
    speeches = [file.read_text().strip("\n").encode() + b"\n" for file in sorted(default_folder().glob("*.txt"))]
    chosen = [text for text in speeches if int.from_bytes(hashlib.sha256(text).digest()[:8], "little") < 2**64 / 20]
    assert bytes(corpus.load_corpus(None, 0.05).held_out.tokens) == b"".join(chosen)


def test_version_2_holds_out_evenly_spaced_documents(tmp_path):
    for i in range(10):
        (tmp_path / f"{i}.{'TXT' if i % 2 else 'md'}").write_text(str(i) * 3)
    (tmp_path / "._0.txt").write_bytes(b"\0")
    (tmp_path / "runs/a/checkpoints/4").mkdir(parents=True)
    for name in ("run.json", "metrics.jsonl", "checkpoints/4/commit_success.txt"):
        (tmp_path / "runs/a" / name).write_text("not prose")
    (tmp_path / "photo.jpg").write_bytes(b"\0")
    data = corpus.load_corpus(str(tmp_path), 0.2, version=2)
    assert bytes(data.held_out.tokens) == b"222\n777\n"
    assert bytes(data.train) == b"000\n111\n333\n444\n555\n666\n888\n999\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_one_file_however_saved_has_its_end_held_out(tmp_path, encoding, line_end):
    path = tmp_path / "mon texte [é].data"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    data = corpus.load_corpus(str(path), 0.1)
    assert (bytes(data.train), bytes(data.held_out.tokens)) == (
        (TEXT * 9).encode()[: 36 * 37],
        TEXT.encode()[36 * 37 :],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "holds no text"),
        (b"a\0b", "binary"),
        (b"\x89PNG\r\n\0", "binary"),
        ("a\r\nb\r\n".encode("utf-16") + b"\0\xdcxx", "line 3: byte 0x00 is not valid UTF-16"),
        (b"fine\ncaf\xe9", "line 2: byte 0xe9"),
        (None, "does not exist"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=rf"a\.txt.*{message}"):
        corpus.load_corpus(str(tmp_path / "a.txt"), 0.1)


def parts(path, fraction=0.25, **options):
    data = corpus.load_corpus([str(p) for p in path] if isinstance(path, list) else str(path), fraction, **options)
    return data.train.tolist(), data.held_out.tokens.tolist()


def text_in(path, **options):
    """All of it, since nothing is held out."""
    return bytes(parts(path, 0, **options)[0]).decode()


DOCUMENTS = ["one", "\ntwo\r\nlines\n\n", " ", None, "thrée\u2028", '"4",;']
RECORDS = [{"id": 1, "body": text} for text in DOCUMENTS]
JSON_LINES = "".join(json.dumps({"id": 1, "body": text}, ensure_ascii=False) + "\r\n\n" for text in DOCUMENTS)


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [["id", " body"], *(record.values() for record in RECORDS), ["", ""]]
    )
    return text.getvalue()


def zstd(path):
    with fsspec.open(path, "wt", compression="zstd", encoding="utf-8", newline="") as file:
        file.write(JSON_LINES)


def datasets_folder(path):
    """As `save_to_disk` leaves it, after a `map`."""
    rows = pyarrow.Table.from_pylist(RECORDS)
    for file in (path, path.with_name("cache-1c8b.arrow")):
        with pyarrow.ipc.new_stream(file, rows.schema) as writer:
            writer.write_table(rows, max_chunksize=2)
    for name in ("state.json", "dataset_info.json"):
        path.with_name(name).write_text("{\n}")


WRITERS = {
    "a.jsonl.zst": zstd,
    "a.jsonlines.xz": lambda path: path.write_bytes(lzma.compress(JSON_LINES.encode())),
    "a.json.BZ2": lambda path: path.write_bytes(bz2.compress(json.dumps(RECORDS, indent=1).encode())),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(table(",").encode("utf-8-sig"))),
    "a.json": lambda path: path.write_bytes(json.dumps(RECORDS).encode("utf-16")),
    "a.CSV": lambda path: path.write_bytes(table(";").encode()),
    "a.tsv": lambda path: path.write_bytes(table("\t").encode("utf-16")),
    "data-00000-of-00001.arrow": datasets_folder,
    "a.feather": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), path),
    "a.jsonl": lambda path: path.write_bytes(JSON_LINES.encode("utf-8-sig")),
    "a.NDJSON": lambda path: path.write_bytes(JSON_LINES.strip().encode("utf-16")),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
    "a.PARQUET": lambda path: pyarrow.parquet.write_table(pyarrow.table({"body": DOCUMENTS}), path, row_group_size=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_documents(tmp_path, name, capsys):
    WRITERS[name](tmp_path / name)
    (tmp_path / "README.md").write_text("A dataset card.")
    by_position = list(b'one\ntwo\nlines\n"4",;\n'), list("thrée\u2028\n".encode())
    assert parts(tmp_path, column="body", version=2) == by_position
    assert text_in(tmp_path, column="body") == 'one\ntwo\nlines\nthrée\u2028\n"4",;\n'
    said = capsys.readouterr().err
    assert f"read {name}, and left out README.md" in said
    assert ("Skipped 1 record whose 'body' is null" in said, "Warning" in said) == (True, False)
    with pytest.raises(UsageError, match=r"has no 'text'. Set data.column. Choose from: (id, )?body"):
        parts(tmp_path / name)


def cells_of(tmp_path, name, content, version=4):
    (tmp_path / name).write_text(content)
    with (source := DataFile.local(tmp_path / name)).opened() as file:
        return list(RULES[version].loader.READER().records(file, source))


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello, she said', "second", 'a pipe of 5"', "last"],
        ["first", '"Hi," she said.'],
        ['"Hi"', "second"],
        ['"One, two"', "three, four"],
        ['"', "b"],
    ],
    ids=repr,
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, texts):
    assert cells_of(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.lists(st.text('a ,"\n', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from([[], [1]]),
)
def test_a_tsv_from_a_spreadsheet_loses_the_quotes_that_it_added(tmp_path, texts, quoting, others):
    text = io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows([*others, cell] for cell in ["text", *texts])
    assert cells_of(tmp_path, "a.tsv", text.getvalue()) == texts


@pytest.mark.parametrize(
    "content",
    [
        'Letters, 1790\n\nid,text\n1,"a, b"\n2,text\n',
        '# columns: id, text\n# by me\nid,text\n1,"a, b"\n2,text\n',
        "sep=;\nid;text\n1;a, b\n2;text\n",
        "sep=|\nid|text\n1|a, b\n2|text\n",
        'Text,\nid,text\n1,"a, b"\n2,text\n',
        '#,text\n1,"a, b"\n2,text\n',
        '# id,text\n1,"a, b"\n2,text\n',
        'Letters\ntext\n"a, b"\ntext\n',
        'id, text\n1, "a, b"\n2, text\n',
        '"id", "text"\n1, "a, b"\n2, "text"\n',
    ],
    ids=repr,
)
def test_the_header_is_the_row_that_names_the_column(tmp_path, content):
    assert cells_of(tmp_path, "a.csv", content) == ["a, b", "text"]


def test_version_2_reads_tables_as_it_did(tmp_path):
    assert cells_of(tmp_path, "a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', version=2) == ["a\n2\tb"]
    assert cells_of(tmp_path, "b.csv", "id, text\n1, a\n", version=2) == [" a"]
    (tmp_path / "c.csv").write_text("A title\ntext\nc\n")
    (tmp_path / "d.csv").write_bytes(b"text\ncaf\xe9\n")
    assert text_in(tmp_path, version=2) == "a\n2\tb\n a\n"


@pytest.mark.parametrize(("ending", "library"), [("bz2", bz2), ("xz", lzma), ("zst", decompression.zstd), ("gz", gzip)])
def test_every_stream_of_a_compressed_file_is_read_or_it_is_refused(tmp_path, ending, library):
    file, first, second = tmp_path / f"a.txt.{ending}", library.compress(b"one "), library.compress(b"two")
    file.write_bytes(first + bytes(4) + second + bytes(8))
    assert text_in(file) == "one two\n"
    for damaged in (b"?" + second[1:], second[:-1]):
        file.write_bytes(first + damaged)
        with pytest.raises(UsageError, match=f"Cannot read .*{ending}"):
            text_in(file)


def test_zstds_long_windows(tmp_path):
    packer = decompression.zstd.ZstdCompressor(options={decompression.zstd.CompressionParameter.window_log: 31})
    (tmp_path / "a.txt.zst").write_bytes(packer.compress(b"far") + packer.flush())
    assert text_in(tmp_path) == "far\n"


def test_a_pattern_reads_a_readme_that_it_asks_for_and_names_one_that_it_leaves_out(tmp_path, capsys):
    for name in ("README.md", "a.md"):
        (tmp_path / name).write_text(name[0])
    assert (text_in(tmp_path / "*.md"), text_in(tmp_path / "*.md", version=2)) == ("R\na\n", "a\n")
    capsys.readouterr()
    assert text_in(tmp_path / "*") == "a\n"
    assert "left out README.md" in capsys.readouterr().err


def test_a_cell_may_be_long_and_the_limit_of_other_readers_stays(tmp_path):
    (tmp_path / "a.csv").write_text(f"text\n{'a' * 200_000}\n")
    assert (len(parts(tmp_path)[0]), csv.field_size_limit()) == (150_001, 131_072)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("aé€ \r\n", max_size=20), min_size=1, max_size=3), st.sampled_from(["utf-8", "utf-16"]))
def test_where_pieces_end_makes_no_difference(tmp_path, monkeypatch, texts, encoding):
    monkeypatch.setattr(files, "_CHUNK", 5)
    monkeypatch.setattr(store, "PIECE", 3)
    paths = [tmp_path / f"{i}.txt" for i in range(len(texts) + 1)]
    for path, text in zip(paths, ["first", *texts], strict=True):
        path.write_bytes(text.encode(encoding))
    clean = [text.replace("\r\n", "\n").replace("\r", "\n").strip("\n") + "\n" for text in texts if text.strip()]
    assert text_in(paths) == "".join(["first\n", *clean])
    want = list("".join(["first\n", *clean]).encode())
    assert parts(paths, 0.2, version=2) == (want[: len(want) - len(want) // 5], want[len(want) - len(want) // 5 :])


def test_patterns_lists_and_held_out_files(tmp_path, monkeypatch):
    folder = tmp_path / "données [1]"
    (folder / "deep").mkdir(parents=True)
    for name in ("deep/train-b", "train-a", "val"):
        (folder / f"{name}.txt").write_text(name[-1])
    (folder / "loop").symlink_to(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    val = {"val_path": str(folder / "v*")}
    assert parts(folder, **val) == (list(b"b\na\n"), list(b"l\n"))
    (folder / "loop").unlink()
    assert parts([folder / "train-a.txt", "~/données [1]/**/train-*"], **val) == (list(b"a\nb\n"), list(b"l\n"))
    with pytest.raises(UsageError, match="matches nothing"):
        parts(folder / "*.parquet")
    (folder / "val-2.txt").write_text("a")
    with pytest.raises(UsageError, match=r"holds a copy of .*train-a\.txt"):
        parts(folder, **val)


def test_a_folder_says_what_it_leaves_out_and_what_may_be_a_copy(tmp_path, capsys):
    (tmp_path / "README.md").write_text("A dataset card.")
    (tmp_path / "train.json").write_text('{"text": "abc"}')
    assert parts(tmp_path / "*") == parts(tmp_path) == (list(b"abc"), list(b"\n"))
    (tmp_path / "labels.csv").write_text("id,label\n1,2")
    (tmp_path / "train.json.gz").write_bytes(gzip.compress(b'{"text": "abc"}'))
    for name in ("a.jpg", "b.JPG", "more.tar.gz"):
        (tmp_path / name).touch()
    assert text_in(tmp_path) == "abc\nabc\n"
    said = capsys.readouterr().err
    assert "read train.json, train.json.gz, and left out README.md, 2 *.jpg, labels.csv, more.tar.gz." in said
    assert all(words in said for words in ("labels.csv has no 'text'", "an archive is not read", "a copy of the other"))


def test_token_files_of_one_name_are_all_checked(tmp_path):
    for folder, largest in (("train", 60000), ("val", 9)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "0.npy", [1, largest])
    assert corpus.load_corpus(str(tmp_path), 0.1, val_path=str(tmp_path / "val")).vocab_size == 60001


IDS = np.arange(8) * 9000
MANY = np.arange(100, 200)
POINTER = "version https://git-lfs.\noid sha256:1\n"


def llmc(magic, dtype, count=8):
    return np.int32([magic, 1, count, *[0] * 253]).tobytes() + IDS.astype(dtype).tobytes()


def megatron(path, lengths=(3, 5)):
    IDS.astype("<i4").tofile(path)
    path.with_suffix(".idx").write_bytes(struct.pack("<9sQBQQ2i", b"MMIDIDX", 1, 4, 2, 3, *lengths) + bytes(40))


@pytest.mark.parametrize(
    ("name", "write", "token_dtype"),
    [
        ("a.npy", lambda path: np.save(path, IDS.reshape(2, 4).astype(">i8")), "uint8"),
        ("a.bin", lambda path: IDS.astype("<u2").tofile(path), None),
        ("a.BIN", lambda path: path.write_bytes(llmc(20240520, "<u2")), None),
        ("a.bin", lambda path: path.write_bytes(llmc(20240801, "<u4")), None),
        ("a.bin", megatron, None),
        ("a.bin", lambda path: IDS.astype("<i8").tofile(path), "int64"),
        ("raw.npy", lambda path: IDS.astype("<u4").tofile(path), "uint32"),
    ],
)
def test_token_files(tmp_path, name, write, token_dtype):
    write(tmp_path / name)
    for place in (tmp_path, tmp_path / "*"):
        assert parts(place, token_dtype=token_dtype) == (IDS[:6].tolist(), IDS[6:].tolist())
    with pytest.raises(UsageError, match="holds the id 63000, beyond the 256"):
        parts(tmp_path, tokenizer="bytes", token_dtype=token_dtype)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.json", '[{"text": "b"}, {"te', "not valid JSON"),
        ("b.json", '{"text": "b\n{"text": "c"}', "not valid JSON"),
        ("b.json", '{"text": 2}', "must be text"),
        ("b.json", POINTER, "LFS"),
        ("b.csv", "text\ncafé", "not valid UTF-8"),
        ("b.csv", "id,text\n1,a,b", "no row"),
    ],
)
def test_a_broken_shard_is_not_taken_for_a_folders_metadata(tmp_path, name, content, message):
    (tmp_path / "a.json").write_text('{\n  "text": "a"\n}')
    (tmp_path / "meta.json").write_text('{\n  "rows": 1\n}')
    assert text_in(tmp_path) == "a\n"
    (tmp_path / name).write_text(content, "cp1252")
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        parts(tmp_path)


def test_ids_are_neither_compressed_nor_mixed_with_bytes(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(16)))
    with pytest.raises(UsageError, match="is compressed"):
        parts(tmp_path / "a.bin.gz", token_dtype="uint8")
    np.save(tmp_path / "a.npy", IDS)
    (tmp_path / "b.txt").write_text("text")
    with pytest.raises(UsageError, match=r"has token ids and data\.val_sets\.b text"):
        parts(tmp_path / "a.npy", val_sets={"b": {"path": str(tmp_path / "b.txt")}})


def test_version_1_misreads_only_what_it_always_did_and_says_so(tmp_path, capsys):
    zstd(tmp_path / "a.jsonl.zst")
    assert parts(tmp_path / "a.jsonl.zst", column="body", version=1) == parts(tmp_path, column="body", version=2)
    MANY.astype("<i8").tofile(tmp_path / "a.bin")
    assert parts(tmp_path / "a.bin", token_dtype="int64", version=1)[0] == MANY[:75].tolist()
    assert "Warning" not in capsys.readouterr().err
    assert len(parts(tmp_path / "a.bin", version=1)[0]) == 300
    (tmp_path / "a.csv").write_text("text\nab")
    assert bytes(parts(tmp_path / "a.csv", version=1)[0]) == b"text\na"
    said = capsys.readouterr().err
    assert ("read as 16-bit ids" in said, "read as plain text" in said) == (True, True)


def test_a_megatron_file_is_checked_against_its_index(tmp_path):
    megatron(tmp_path / "a.bin")
    parts(tmp_path)
    megatron(tmp_path / "a.bin", lengths=(3, 6))
    with pytest.raises(UsageError, match="is cut short: 9 token ids take 36 bytes, and it has 32"):
        parts(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txet": "b"}', "line 2 has no 'text'"),
        ("a.jsonl", b'{"text": 3}', "line 1: 'text' must be text"),
        ("a.jsonl", b'{"text": null}', "holds no text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1.*half of a character"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not valid JSON"),
        ("a.json", b'[{"text": "a"}, 3]', "entry 2 must hold one record"),
        ("a.json", b'[{"text": "a"},', "not valid JSON"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two', "line 4 is no row of this table: it has 3 cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "line 2 is no row"),
        ("a.csv", b"Text,id,source\na,1,b\ncut in the mid", "line 3 is no row"),
        ("a.csv", b"text,id,source\na,1,b\nHello, world,1,", "line 3 is no row"),
        ("a.tsv", b"text\ttext\na\tb", "two columns called"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "ended before"),
        ("a.jsonl.xz", lzma.compress(b'{"text": "a"}')[:-9], "ended before"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x00", "ended before"),
        ("a.parquet", b"PAR1", "no Parquet file"),
        ("a.arrow", b"\xff" * 9, "no Arrow file"),
        *((name, POINTER.encode(), "Git LFS pointer") for name in ("a.txt", "a.bin")),
        ("a.bin", b"odd", "data.token_dtype"),
        ("a.bin", MANY.astype("<u4").tobytes(), "data.token_dtype"),
        ("a.bin", MANY.astype("<i8").tobytes(), "data.token_dtype"),
        ("a.bin", llmc(20240520, "<u2", 9), "is cut short"),
        ("a.bin", llmc(20240520, "<u2", 7), "longer than its header says"),
        ("a.bin", b"", "holds no"),
        ("a.npy", b"\x80\x04pickle", "no NumPy header.*data.token_dtype"),
        ("a.npy", b"\x93NUMPY\x01\x00", "no NumPy array"),
        ("a.npy", np.array([1.5]), "must hold integers"),
        ("a.npy", np.array([print], object), "must hold integers"),
        ("a.npy", np.array([1, -100]), "holds -100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_records_and_arrays_are_named(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        parts(path)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_neither_a_long_text_nor_an_endless_record_is_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD", 2 << 20)
    for name in ("a.txt.gz", "a.jsonl.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"word " * 200_000) * 60)

    def refused():
        with pytest.raises(UsageError, match="line 1 is longer than the limit"):
            parts(tmp_path / "a.jsonl.gz")

    assert peak_bytes(lambda: corpus.load_corpus(str(tmp_path / "a.txt.gz"), 0.1)) < 12 << 20
    assert peak_bytes(refused) < 12 << 20


def test_the_cache_follows_content_and_mends_itself(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "_REMEMBER_FROM", 0)
    for name in ("a.txt", "moved.txt"):
        (tmp_path / name).write_text("cached text")
    first, moved = (corpus.load_corpus(str(tmp_path / name), 0.25).train for name in ("a.txt", "moved.txt"))
    assert first.filename == moved.filename
    (tmp_path / "a.txt").write_text("edited text")
    assert bytes(parts(tmp_path / "a.txt")[0]) == b"edited te"
    first.filename.unlink()
    assert bytes(parts(tmp_path / "moved.txt")[0]) == b"cached te"
    assert "is damaged, and is made again" in capsys.readouterr().err


@pytest.mark.parametrize("is_large", [False, True])
def test_a_cache_that_keeps_its_size_and_loses_its_content_is_mended(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED", 0 if is_large else 1 << 30)
    (tmp_path / "a.txt").write_text(f"{is_large} " * 5000)
    train = corpus.load_corpus(str(tmp_path), 0.25).train
    want = bytes(train)
    with train.filename.open("r+b") as file:
        file.write(bytes(4096))
    assert bytes(corpus.load_corpus(str(tmp_path), 0.25).train) == want


def test_two_hosts_that_do_not_see_each_others_lock_publish_one_whole_entry(tmp_path, monkeypatch):
    def build(host, meanwhile=lambda: None):
        def fill(folder):
            (folder / "first").write_text(host)
            meanwhile()
            (folder / "second").write_text(host)
            return {"host": host}

        monkeypatch.setattr(platform, "node", lambda: host)
        return cache.cached(str(tmp_path), fill)

    monkeypatch.setattr(cache.filelock, "FileLock", lambda _: io.StringIO())
    folder, about = build("slow", meanwhile=lambda: build("quick"))
    assert [about["host"], *((folder / name).read_text() for name in ("first", "second"))] == ["quick"] * 3
    assert list(folder.parent.glob(f"{folder.name}*")) == [folder]


def test_a_file_that_changes_while_it_is_read_is_not_cached_under_its_old_content(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(f"as hashed {tmp_path}")
    stored_type = store.stored_type
    monkeypatch.setattr(store, "stored_type", lambda *a: (tmp_path / "a.txt").write_text("edited") and stored_type(*a))
    with pytest.raises(UsageError, match="changed while they were read"):
        parts(tmp_path)
