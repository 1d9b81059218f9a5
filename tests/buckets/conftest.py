"""A real S3 server on loopback, behind a proxy that can fail."""

import http.client
import http.server
import importlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.parse
from pathlib import Path

import pytest

from moe.buckets import client, lease, writer
from moe.files import cache_folder

BUCKET = "runs"
_numbers = itertools.count()


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [own.getsockname()[1] for own in sockets]
    for own in sockets:
        own.close()
    return ports


def _store(port, prefix=None):
    from obstore.store import S3Store

    options = {"retry_config": {"max_retries": 0}, "client_options": {"allow_http": True}}
    return S3Store(BUCKET, prefix=prefix, endpoint=f"http://127.0.0.1:{port}", **options)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The port of SeaweedFS, which checks signatures and conditions."""
    if not shutil.which("weed"):
        pytest.skip("needs weed, of SeaweedFS")
    importlib.import_module("obstore")  # Or the wait below would take its absence for a slow server.
    folder = tmp_path_factory.mktemp("weed")
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-dir=.", "-master.telemetry=false"]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=64"]
    flags += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=32", "-volume.minFreeSpace=0"]
    flags += ["-master.electionTimeout=1s", *(f"-{name}={port}" for name, port in ports.items())]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(["weed", "server", *flags], cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                _store(ports["s3.port"]).put("ready", b"yes")  # The first write makes the bucket.
                _store(ports["s3.port"]).put(f"ready-{next(_numbers)}", b"yes", mode="create")
                break
            except Exception:
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        proxy, headers = self.server, dict(self.headers)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = urllib.parse.unquote(self.path.partition("?")[0]).removeprefix(f"/{BUCKET}/{proxy.prefix}/")
        if proxy.cuts(self.command, key):
            return
        proxy.requests.append((self.command, key))
        connection = http.client.HTTPConnection("127.0.0.1", proxy.target)
        connection.request(self.command, self.path, body, headers)
        reply = connection.getresponse()
        content = proxy.alters(reply.read())
        connection.close()
        if proxy.cuts_reply(self.command, key):
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, len(content) if content and name.lower() == "content-length" else value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Remote(http.server.ThreadingHTTPServer):
    """An empty folder in the bucket, and the proxy through which the product reaches it.

    Attributes:
      cuts: Given a method and a key, says whether to drop the connection. It may also hold the request up.
      cuts_reply: The same, once the server has done what was asked.
      alters: Changes the body of a reply.
      store: Reaches the folder without the proxy.
    """

    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.requests = target, []
        self.prefix = f"test {next(_numbers)}/r[ü]n+%41"
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.store = _store(target, self.prefix)
        self.mend()

    def mend(self):
        self.cuts = self.cuts_reply = lambda method, key: False
        self.alters = lambda content: content

    def fail(self):
        self.cuts = lambda method, key: True

    def names(self):
        return {meta["path"] for batch in self.store.list() for meta in batch} - {".lease"}

    def read(self, key):
        return bytes(self.store.get(key).bytes())

    def files(self):
        return {key: self.read(key) for key in self.names()}

    def steps(self):
        markers = (Path(key) for key in self.names() if key.endswith("_CHECKPOINT_METADATA"))
        return sorted(int(key.parts[1]) for key in markers if key.parts[0] == "checkpoints" and key.parts[1].isdigit())

    def downloaded(self):
        return {key for method, key in self.requests if method == "GET"}


@pytest.fixture
def remote(server, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 0)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(writer, "PATIENCE_SECONDS", 0)
    with Remote(server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Moves to the machine of this name. Only the native kernels are shared, which take long to build."""
    (kernels := cache_folder() / "native").mkdir(parents=True, exist_ok=True)

    def move(machine):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        if not cache_folder().exists():
            cache_folder().mkdir(parents=True)
            (cache_folder() / "native").symlink_to(kernels)

    move("first")
    return move


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
