"""A file of data, on this machine or at a URL that fsspec reads."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from moe.data.cache import content_hash
from moe.decompression import uncompressed
from moe.errors import RunError, UsageError, first_line
from moe.files import is_url, open_file, writing_temporary_files

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

# What the file systems for the web, the hub, S3 and GCS tell of a file's version.
_VERSION_FIELDS = ("ETag", "Content-MD5", "Digest", "Last-Modified", "blob_id", "md5Hash", "generation", "etag")
_BLOCK = 64 << 20


@dataclasses.dataclass
class DataFile:
    """A local or remote file, with what has been decided about how to read it.

    Attributes:
      place: Its path or URL.
      version: What a server says of it, if that also tells the size of a whole download.
      decisions: The answers that `decide` has given, as JSON.
      is_recorded: The decisions come from a run's record.
    """

    place: str
    size: int
    version: str | None = None
    decisions: dict[str, object] = dataclasses.field(default_factory=dict, compare=False)
    is_recorded: bool = dataclasses.field(default=False, compare=False)
    _downloads: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)  # Their hashes.

    @classmethod
    def local(cls, path: Path) -> "DataFile":
        return cls(str(path), path.stat().st_size)

    def __str__(self) -> str:
        return self.place

    @property
    def is_remote(self) -> bool:
        return is_url(self.place)

    @property
    def name(self) -> str:
        return PurePosixPath(urllib.parse.urlsplit(self.place).path).name if self.is_remote else Path(self.place).name

    @property
    def ending(self) -> str:
        """The end of its name in lower case, such as `.jsonl.zst`."""
        plain = uncompressed(self.name)
        return self.name[len(plain) - len(PurePosixPath(plain).suffix) :].lower()

    @property
    def address(self) -> str:
        """A place that is the same for all ways to name the file."""
        return self.place if self.is_remote else str(Path(self.place).resolve())

    def decide(self, question: str, guess: Callable[[], T]) -> T:
        """Returns the answer that was recorded or given before, or else guesses. All guesses come through here."""
        if question not in self.decisions:
            self.decisions[question] = guess()
        return cast(T, self.decisions[question])

    def with_suffix(self, suffix: str) -> "DataFile | None":
        """Returns the file beside it that has this ending, if there is one."""
        if not self.is_remote:
            beside = Path(self.place).with_suffix(suffix)
            return DataFile.local(beside) if beside.is_file() else None
        url = self.place.replace(self.name, str(PurePosixPath(self.name).with_suffix(suffix)))
        with _reaching(url) as (system, path):
            try:
                return _described(system, path)
            except FileNotFoundError:
                return None

    @functools.cached_property
    def digest(self) -> str:
        """A hash that changes with the content. A remote file is fetched for it only if its server names no version."""
        if not self.is_remote:
            return content_hash(Path(self.place))
        if self.version:
            return hashlib.sha256(json.dumps([self.place, self.size, self.version]).encode()).hexdigest()
        with self.opened():
            return min(self._downloads)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens it. A remote file is fetched into a nameless temporary one, as not every server lets a reader seek."""
        with tempfile.TemporaryFile() if self.is_remote else open_file(Path(self.place)) as file:
            if self.is_remote:
                self._fetch(file)
            yield file

    def _fetch(self, target: BinaryIO) -> None:
        with _reaching(self.place) as (system, path), writing_temporary_files():
            if _is_on_the_web(self.place):
                system.download(path, target, is_gzip=self.name.lower().endswith(".gz"))
            else:
                with system.open(path, "rb", block_size=_BLOCK) as source:
                    shutil.copyfileobj(source, target, _BLOCK)
            target.flush()
        if self.size not in (0, size := target.tell()):
            raise UsageError(
                f"{self} was cut short or changed on the way, at {size:,} of {self.size:,} bytes. Try again."
            )
        if not self.version:
            target.seek(0)
            self._downloads.add(hashlib.file_digest(target, "sha256").hexdigest())  # type: ignore[call-overload]
            if len(self._downloads) > 1:
                raise UsageError(f"{self} was cut short or changed on the way: two downloads differ. Try again.")
        target.seek(0)


def _is_on_the_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[tuple["AbstractFileSystem", str]]:
    import fsspec  # Here, since local data needs none of it.

    from moe.data.web import Web

    try:
        yield (Web(), url) if _is_on_the_web(url) else fsspec.url_to_fs(url)
    except RunError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        raise UsageError(f"Cannot read {url}: {type(cause).__name__}, {first_line(cause)}") from error


def _described(system: "AbstractFileSystem", path: str, listed: Mapping[str, object] | None = None) -> DataFile:
    def version(facts: Mapping[str, object]) -> str:
        return " ".join(str(facts[field]) for field in _VERSION_FIELDS if facts.get(field))

    facts: Mapping[str, Any] = listed if listed and version(listed) else system.info(path)
    is_told = version(facts) and facts.get("size") is not None
    return DataFile(system.unstrip_protocol(path), facts.get("size") or 0, version(facts) if is_told else None)


def list_url(url: str) -> tuple[list[DataFile], bool]:
    """Returns the files at a URL, sorted by name, and whether it is a folder."""
    with _reaching(url) as (system, path):
        system.invalidate_cache()
        # On the web, a question mark begins a query.
        is_pattern = bool(re.search(r"[*]" if _is_on_the_web(url) else r"[*?\[]", path))
        if not is_pattern and not url.endswith("/") and system.info(path)["type"] != "directory":
            return [_described(system, path)], False
        found = system.glob(path, detail=True) if is_pattern else system.find(path, detail=True)
        root = re.split(r"[*?\[]", path)[0].rpartition("/")[0] if is_pattern else path
        names = [name for name, facts in found.items() if facts["type"] == "file" and "/." not in name[len(root) - 1 :]]
        return [_described(system, name, found[name]) for name in sorted(names)], not is_pattern
