"""Data at URLs, from a server of our own on loopback."""

import contextlib
import functools
import gzip
import http.server
import itertools
import json
import os
import socket
import struct
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from moe import cli
from moe.config.loading import load_config
from moe.data import web
from moe.data.corpus import load_corpus
from moe.data.data_file import DataFile, list_url
from moe.errors import UsageError
from moe.training.resolving import resolve
from tests.data.test_corpus import IDS, megatron, parts, text_in
from tests.training.small import FIXTURES

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def faults():
    """By path, a function of the handler that returns whether it has answered."""
    return {}


def answer(status, content=b"", **headers):
    def send(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(content if handler.command == "GET" else b"")
        return True

    return send


@pytest.fixture
def server(tmp_path, monkeypatch, faults):
    """Its address, and the files that it has sent."""
    sent = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return None if faults.get(self.path.rstrip("/"), lambda _: False)(self) else super().send_head()

        def log_message(self, *_):
            if self.command == "GET" and not self.path.endswith("/"):
                sent.append(self.path)

    monkeypatch.setattr(web, "FIRST_WAIT", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}", sent
        running.shutdown()


def test_a_file_a_folder_and_a_pattern_read_as_they_do_here_and_only_once(server, tmp_path):
    url, sent = server
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.jsonl").write_text('{"text": "first"}')
    (tmp_path / "README.md").write_text("A dataset card.")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["second", "third"]}), tmp_path / "deep/b.parquet")
    assert parts(f"{url}/") == parts(tmp_path)
    assert parts(f"{url}/deep/*.parquet") == parts(tmp_path / "deep")
    assert parts(f"{url}/a.jsonl?download=true") == parts(tmp_path / "a.jsonl")
    sent.clear()
    parts(f"{url}/a.jsonl?download=true")
    assert sent == []

    (tmp_path / "a.jsonl").write_text('{"text": "later"}')
    os.utime(tmp_path / "a.jsonl", (0, 0))
    assert bytes(parts(f"{url}/a.jsonl?download=true")[0]) == b"later"


def test_a_token_file_finds_its_index_and_takes_no_error_for_its_absence(server, tmp_path, faults):
    megatron(tmp_path / "a.bin")
    assert parts(f"{server[0]}/a.bin") == (IDS[:6].tolist(), IDS[6:].tolist())
    faults["/a.idx"] = answer(500)
    with pytest.raises(UsageError, match=r"a\.idx.*500"):
        parts(f"{server[0]}/a.bin")
    IDS.astype("<u2").tofile(tmp_path / "b.bin")
    assert parts(f"{server[0]}/b.bin") == (IDS[:6].tolist(), IDS[6:].tolist())


@pytest.mark.parametrize(("place", "status"), [("", 404), ("", 503), ("**/*.txt", 404)])
def test_a_subfolder_that_cannot_be_listed_is_an_error(server, tmp_path, faults, place, status):
    for name in ("en", "deep/fr"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.txt").write_text(name)
    faults["/deep/fr"] = answer(status)
    with pytest.raises(UsageError, match="deep/fr"):
        parts(f"{server[0]}/{place}")


@pytest.mark.parametrize("length", [{}, {"Content_Length": "5"}], ids=["no length", "a length"])
@pytest.mark.parametrize("cut", range(3))
def test_a_reply_that_is_cut_is_not_kept(server, faults, length, cut):
    downloads = itertools.count()

    def send(handler):
        is_cut = handler.command == "GET" and next(downloads) == cut
        return answer(200, b"who" if is_cut else b"whole", ETag=f"{server[0]} {cut}", **length)(handler)

    faults["/a.txt"] = send
    with contextlib.suppress(UsageError):
        assert text_in(f"{server[0]}/a.txt") == "whole\n"
    faults["/a.txt"] = answer(200, b"whole", ETag=f"{server[0]} {cut}", **length)
    assert text_in(f"{server[0]}/a.txt") == "whole\n"


def test_a_busy_server_is_asked_again(server, tmp_path, faults):
    (tmp_path / "a.txt").write_text(server[0])
    refusals = iter([answer(429, Retry_After="0"), answer(503)])
    faults["/a.txt"] = lambda handler: handler.command == "GET" and next(refusals, lambda _: False)(handler)
    assert (text_in(f"{server[0]}/a.txt"), next(refusals, None)) == (f"{server[0]}\n", None)


def reset(handler, after=b""):
    handler.wfile.write(after)
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(handler.connection.detach())
    return True


@pytest.mark.parametrize("path", ["", "/a.txt"], ids=["listing", "file"])
@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nwrong"], ids=["at once", "midway"])
def test_a_connection_that_is_reset_is_made_again(server, tmp_path, faults, path, sent):
    (tmp_path / "a.txt").write_text(server[0])
    resets = iter(range(5))
    faults[path] = lambda handler: handler.command == "GET" and next(resets, None) is not None and reset(handler, sent)
    assert (text_in(f"{server[0]}/"), next(resets, None)) == (f"{server[0]}\n", None)
    faults[path] = reset
    with pytest.raises(UsageError, match=r"Cannot read .*(reset|disconnected)"):
        text_in(f"{server[0]}/")


def test_a_port_that_refuses_is_not_waited_for(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(web, "FIRST_WAIT", None)  # To wait would be another error.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Cannot connect"):
            text_in(f"http://127.0.0.1:{deaf.getsockname()[1]}/a.txt")


def index_page(*links):
    return "".join(f'<a href="{link}">link</a>' for link in links)


@pytest.mark.parametrize("place", ["web/", "web/**/*.txt"])
def test_only_the_links_that_lead_into_a_folder_are_followed(server, tmp_path, place):
    for name in ("web/a.txt", "web/b.txt", "web/deep/c.txt", "other/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    itself = ["./", ".", ".//", "%2E/", "../web/", "deep/../", "/web/", "/web/./", f"{server[0]}/web/", "?sort=/", "#/"]
    outside = ["../", "..", "./../", "/", "../other/", "../other/d.txt", "/web/../other/", "mailto:a@b.txt"]
    inside = ["a.txt", "a.txt#top", "./b.txt", "../web/deep/", "deep/?sort=name"]
    (tmp_path / "web/index.html").write_text(index_page(*itself, *outside, *inside))
    (tmp_path / "web/deep/index.html").write_text(index_page("./", "../", "../../", "../a.txt", "c.txt"))
    files, _ = list_url(f"{server[0]}/{place}")
    assert [file.place for file in files] == [f"{server[0]}/web/{name}" for name in ("a.txt", "b.txt", "deep/c.txt")]


@pytest.mark.parametrize("place", ["", "**/*.txt"])
def test_a_page_may_link_files_and_folders_of_one_name_further_down(server, tmp_path, place):
    names = ["en/a.txt", "en/more/b.txt", "fr/a.txt", "fr/more/b.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "index.html").write_text(index_page("en/a.txt", "fr/a.txt", "en/more/", "fr/more/"))
    assert [file.place for file in list_url(f"{server[0]}/{place}")[0]] == [f"{server[0]}/{name}" for name in names]


def test_a_folder_that_holds_itself_under_another_name_is_refused(server, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "latest").symlink_to(".")
    with pytest.raises(UsageError, match=r"leads back.*latest/latest"):
        text_in(f"{server[0]}/")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_gzip_as_the_content_encoding(server, faults, name):
    faults[f"/{name}"] = answer(200, gzip.compress(b"packed"), Content_Encoding="gzip")
    assert text_in(f"{server[0]}/{name}") == "packed\n"


def test_a_download_goes_through_the_proxy_takes_any_time_and_leaves_no_file(server, faults, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", server[0])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    faults["http://corpus.invalid/a.txt"] = answer(200, b"by proxy")
    with DataFile("http://corpus.invalid/a.txt", 8).opened() as file:
        assert (file.read(), list(tmp_path.iterdir())) == (b"by proxy", [])
    assert web.Web()._session.timeout.total is None


@pytest.mark.parametrize(
    ("name", "message"),
    [("{}/absent.txt", "Cannot read .*absent.txt.*404"), ("{}/*.txt", "matches nothing"), ("nope://a/b", "not known")],
)
def test_what_cannot_be_had_is_named(server, name, message):
    with pytest.raises(UsageError, match=f"data.path: .*{message}"):
        load_corpus(name.format(server[0]), 0.1)


@pytest.mark.parametrize("recipe", ["fineweb_one_gpu", "fineweb_eight_gpus"])
def test_a_recipe_prepares_a_copy_of_finewebs_layout_and_fetches_no_more_than_it_needs(
    server, tmp_path, recipe, capsys
):
    url, sent = server
    shipped = load_config(CONFIGS / f"{recipe}.yaml")
    pattern = shipped.data.path.removeprefix("hf://")
    (folder := (tmp_path / pattern).parent).mkdir(parents=True)
    texts = [json.loads(line)["text"] for line in (FIXTURES / "letters/a.jsonl").read_text().splitlines()] * 90
    texts = [f"{text} {number}" for number, text in enumerate(texts)]
    for number in range(3):
        rows = {"text": texts, "id": [str(number)] * len(texts), "score": np.ones(len(texts))}
        pyarrow.parquet.write_table(pyarrow.table(rows), folder / f"00{number}_00000.parquet")
    keys = [
        f"data.path={url}/{pattern}",
        f"data.tokenizer={FIXTURES / 'llama'}",
        "data.max_tokens=3e4",
        "train.seq_len=4",
    ]
    assert cli.main(["prepare", str(CONFIGS / f"{recipe}.yaml"), *keys]) == 0
    said = capsys.readouterr()
    assert "Data: 30,000 training" in said.out
    assert "times over" in said.err
    assert len([name for name in sent if name.endswith(".parquet")]) < 3
    assert resolve(load_config(CONFIGS / f"{recipe}.yaml", keys)).train.document_end == 3
    assert shipped.train.tokens <= shipped.data.max_tokens
