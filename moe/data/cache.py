"""Prepared data on disk, found again by the content that it came from."""

import contextlib
import hashlib
import json
import platform
import shutil
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from moe.errors import RunError, UsageError, warn
from moe.files import cache_folder, open_file, read_json, write_json

About = dict[str, Any]  # What an entry says of itself.

_VERSION = 3  # Raise it when the same input would be prepared differently, as after a better guess.
_REMEMBER_FROM = 16 << 20
_ALWAYS_CHECKED = 1 << 30  # Bytes. A larger file is read again only if it has been touched.


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, facts]).encode()).hexdigest()[:32]


def content_hash(path: Path) -> str:
    """Returns a file's SHA-256. That of a large file is remembered until it is touched, and not read again."""
    with open_file(path) as file:
        status = path.stat()
        if status.st_size < _REMEMBER_FROM:
            return hashlib.file_digest(file, "sha256").hexdigest()
        facts = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        _, about = cached(facts, lambda _: {"sha256": hashlib.file_digest(file, "sha256").hexdigest()})
        return about["sha256"]


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            value = zlib.crc32(piece, value)
    return value


def _contents(folder: Path) -> dict[str, dict[str, int]]:
    return {
        file.name: {"size": file.stat().st_size, "written": file.stat().st_mtime_ns, "checksum": _checksum(file)}
        for file in sorted(folder.iterdir())
    }


def _is_whole(path: Path, noted: dict[str, int]) -> bool:
    status = path.stat()
    if status.st_size != noted["size"]:
        return False
    is_untouched = status.st_size > _ALWAYS_CHECKED and status.st_mtime_ns == noted["written"]
    return is_untouched or _checksum(path) == noted["checksum"]


def _whole_entry(folder: Path) -> About | None:
    with contextlib.suppress(UsageError, OSError):
        about = read_json(folder / "about.json")
        is_as_written = about.pop("digest", None) == _digest(about)
        if is_as_written and all(_is_whole(folder / name, noted) for name, noted in about["files"].items()):
            return about
    return None


def cached(facts: object, build: Callable[[Path], About]) -> tuple[Path, About]:
    """Returns the folder that `build` fills for these facts, and what it says about it. One job per host builds."""
    folder = cache_folder() / "data" / _digest(facts)
    if about := _whole_entry(folder):
        return folder, about
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            return folder, _whole_entry(folder) or _built(folder, build)
    except OSError as error:
        raise RunError(f"Cannot prepare data in {folder.parent}: {error}. XDG_CACHE_HOME moves the cache.") from error


def _built(folder: Path, build: Callable[[Path], About]) -> About:
    """Builds in a draft of this job's own, since a lock may hold on one host alone. The first to finish publishes."""
    of_this_host = f"{folder.name}.{_digest(platform.node())[:8]}"
    for abandoned in folder.parent.glob(f"{of_this_host}.*.tmp"):
        _remove(abandoned)
    draft = folder.with_name(f"{of_this_host}.{uuid.uuid4().hex}.tmp")
    draft.mkdir()
    try:
        about = build(draft)
        about["files"] = _contents(draft)
        write_json(draft / "about.json", about | {"digest": _digest(about)})
        if folder.exists() and _whole_entry(folder) is None:
            warn(f"The cache {folder} is damaged, and is made again.")
            _remove(folder)
        try:
            draft.rename(folder)
        except OSError:
            if (theirs := _whole_entry(folder)) is None:
                raise
            return theirs
        return about
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove(folder: Path) -> None:
    """Renames a folder before deleting it, so that nobody finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(f"{uuid.uuid4().hex}.deleting")), ignore_errors=True)
