"""The local folder that stands for a URL. It has the small files, and gets a checkpoint's arrays when they are read."""

import contextlib
import functools
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock

from moe.buckets import layout
from moe.buckets.client import Bucket, checked_url, is_bucket
from moe.buckets.lease import Lease
from moe.errors import RunError, UsageError, warn
from moe.files import cache_folder, is_url, read_json, write_json

FILES_AT_ONCE = 8

Stamp = str  # It changes when a local file does.


class Entry(NamedTuple):
    """An object in the bucket, with the stamp of the local file that equals it, if that was ever here."""

    tag: str
    stamp: Stamp | None


def _stamp(status: os.stat_result) -> Stamp:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"


def _root() -> Path:
    return cache_folder().resolve() / "buckets"


class Mirror:
    """The bucket decides what the folder holds, except while the lease names this mirror as the writer.

    Attributes:
      home: It holds `folder`, and beside it the locks and the index of what the bucket has.
    """

    def __init__(self, url: str, home: Path | None = None) -> None:
        self.url = url
        # Two servers may each have a bucket of one name.
        servers = sorted(value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
        self.home = home or _root() / hashlib.sha256(repr([url, servers]).encode()).hexdigest()[:16]
        self.folder = self.home / "files" / url.rpartition("/")[2]
        self.writer_lock = filelock.FileLock(self.home / "writer.lock", timeout=0)
        self._index = self.home / "index.json"

    @classmethod
    def around(cls, path: Path) -> "Mirror | None":
        """Returns the mirror that a local path lies in, if any."""
        path, root = path.absolute(), _root()
        home = next((parent for parent in path.parents if parent.parent == root), None)
        return cls(read_json(home / "index.json")["url"], home) if home else None

    @functools.cached_property
    def bucket(self) -> Bucket:
        return Bucket(self.url)

    def lease(self) -> Lease:
        return Lease(self.url, self.home / "claim.json")

    @contextlib.contextmanager
    def index(self) -> Iterator[dict[str, Entry]]:
        """Yields the entries by key, and saves any change to them. Other threads and processes wait meanwhile."""
        try:
            with filelock.FileLock(self.home / "index.lock"):
                stored = read_json(self._index)["entries"] if self._index.exists() else {}
                before = {key: Entry(*entry) for key, entry in stored.items()}
                entries = dict(before)
                try:
                    yield entries
                finally:
                    if entries != before or not self._index.exists():
                        write_json(self._index, {"url": self.url, "entries": entries})
        except OSError as error:
            raise RunError(f"Cannot mirror {self.url} in {self.home}: {error}. XDG_CACHE_HOME moves that.") from error

    def stamps(self) -> dict[str, Stamp]:
        """Returns the stamp of each local file, by its key. Symbolic links are left out."""
        found = {}
        for folder, _, names in os.walk(self.folder):
            for path in (Path(folder, name) for name in names):
                key = path.relative_to(self.folder).as_posix()
                with contextlib.suppress(FileNotFoundError):
                    if not layout.is_passing(key) and stat.S_ISREG((status := path.lstat()).st_mode):
                        found[key] = _stamp(status)
        return found

    def tags(self) -> dict[str, str]:
        """Returns the tag of each object, but for those of other runs whose URLs lie below this one."""
        tags = self.bucket.tags()
        others = tuple(key.removesuffix(layout.LEASE) for key in tags if key.endswith(f"/{layout.LEASE}"))
        return {key: tag for key, tag in tags.items() if not key.startswith(others) and not layout.is_passing(key)}

    def holds_results(self) -> bool:
        return any(map(self.bucket.read, layout.MANIFESTS))

    def is_intact(self, entries: dict[str, Entry]) -> bool:
        """Returns False if the folder has lost files that no run deletes, as when the cache was cleaned."""
        stamps = self.stamps()
        here = layout.whole_checkpoints(stamps)
        has_manifest = all(name in stamps for name in layout.MANIFESTS if name in entries)
        return has_manifest and all(layout.is_superseded(own, here) for own in layout.whole_checkpoints(entries))

    def is_written(self) -> bool:
        """Returns whether a job on this machine is the writer. Call it under `index`, or a new job may be refused."""
        try:
            with self.writer_lock:
                return False
        except filelock.Timeout:
            return True

    def refresh(self) -> None:
        """Brings the small files up to date, unless this mirror has the newer ones."""
        with self.index() as entries:
            if self.is_written():
                return
            lease = self.lease()
            if lease.claim.leads and lease.claim.holds(lease.look()) and self.is_intact(entries):
                return
            self.follow(entries, layout.is_needed_to_read)
            if lease.claim.leads:
                lease.set_leading(False)
                warn(f"{self.url} is not as this machine left it. Whatever was not uploaded from here is dropped.")

    def follow(self, entries: dict[str, Entry], is_needed: Callable[[str], bool]) -> None:
        """Deletes each local file that the bucket does not have just so, and downloads the needed ones."""
        tags = self.tags() if self.holds_results() else {}
        whole = {None, *layout.whole_checkpoints(tags)}
        tags = {key: tag for key, tag in tags.items() if layout.checkpoint_of(key) in whole}
        stamps = self.stamps()
        same = {key for key, stamp in stamps.items() if key in tags and entries.get(key) == (tags[key], stamp)}
        wanted = [key for key in tags if key not in same and is_needed(key)]
        for key in stamps.keys() - same - {*wanted}:
            (self.folder / key).unlink()
        for folder, _, _ in os.walk(self.folder, topdown=False):
            if not any(Path(folder).iterdir()):
                Path(folder).rmdir()
        entries.clear()
        entries |= {key: Entry(tag, stamps[key] if key in same else None) for key, tag in tags.items()}
        self.download(entries, wanted)

    def download(self, entries: dict[str, Entry], keys: Sequence[str]) -> bool:
        """Returns whether all of the objects were still there."""
        bucket, drafts = self.bucket, self.home / "downloads"

        def one(number: int, key: str) -> bool:
            draft, target = drafts / str(number), self.folder / key
            tag, checkpoint = bucket.download(key, draft), layout.checkpoint_of(key)
            was_pruned = checkpoint and key != checkpoint.marker and not (self.folder / checkpoint.marker).exists()
            if tag is None or was_pruned:
                target.unlink(missing_ok=True)
                return False
            target.parent.mkdir(parents=True, exist_ok=True)
            entries[key] = Entry(tag, _stamp(draft.replace(target).stat()))
            return True

        drafts.mkdir(exist_ok=True)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, drafts)
            pool = cleanup.enter_context(ThreadPoolExecutor(FILES_AT_ONCE))
            return all([*pool.map(one, range(len(keys)), keys)])


def local_path(place: str | os.PathLike[str]) -> Path:
    """Returns a path as it is, and for a bucket's URL the same place in an up-to-date mirror.

    The URL names a run or a sweep, or a run's step, tokenizer or chat template. Otherwise the path does not exist.
    """
    if not is_bucket(place):
        if is_url(name := os.fspath(place)):
            raise UsageError(f"A run is in a folder, or at s3:// or gs://. Mount {name.partition(':')[0]}:// as one.")
        return Path(place).expanduser()
    url, inner = layout.split(checked_url(place))
    mirror = Mirror(url)
    mirror.refresh()
    return mirror.folder / inner


def address(path: str | os.PathLike[str]) -> str:
    """Returns the name to show or to record for a local path. For one in a mirror, that is its URL."""
    if (mirror := Mirror.around(Path(path))) is None:
        return os.fspath(path)
    return "/".join([mirror.url, *Path(path).absolute().relative_to(mirror.folder).parts])


def fetch(path: Path, *, without: Sequence[str] = ()) -> Path:
    """Downloads what a mirror lacks of a file or folder, but for the subfolders `without`. Returns `path`."""
    if mirror := Mirror.around(path):
        own = path.absolute().relative_to(mirror.folder).as_posix()
        skipped = tuple(f"{own}/{name}/" for name in without)
        with mirror.index() as entries:
            keys = [key for key in entries if f"{key}/".startswith(f"{own}/") and not key.startswith(skipped)]
            missing = [key for key in keys if entries[key].stamp is None and not (mirror.folder / key).exists()]
            is_whole = not missing or mirror.download(entries, missing)
        if not is_whole:  # The run has gone on, and deleted this step.
            mirror.refresh()
    return path
