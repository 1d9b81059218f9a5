"""Keeps a bucket in step with its mirror, in an order that leaves a whole run there wherever it is cut off."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from moe.buckets import layout
from moe.buckets.client import PART_BYTES
from moe.buckets.layout import Checkpoint
from moe.buckets.mirror import FILES_AT_ONCE, Entry, Mirror, Stamp
from moe.errors import RunError
from moe.files import link_or_copy

MOST_IN_ONE_REQUEST = 32 << 20


def upload(mirror: Mirror, check_lease: Callable[[], None]) -> None:
    """Uploads what has changed, and deletes what has gone. `check_lease` raises if another writer has taken over."""
    # Each write replaces only an object of this listing. If the lease is ours after it, none of them is a successor's.
    tags = mirror.tags()
    check_lease()
    work = _Upload(mirror, tags, check_lease)
    try:
        work.run()
    finally:
        work.save_index()
        shutil.rmtree(work.outbox, ignore_errors=True)


def _in_order(stamps: dict[str, Stamp]) -> dict[str, Stamp]:
    """Returns the files that must agree with each other."""
    return {key: stamp for key, stamp in stamps.items() if layout.checkpoint_of(key) or layout.is_ending(key)}


class _Upload:
    def __init__(self, mirror: Mirror, tags: dict[str, str], check_lease: Callable[[], None]) -> None:
        self._mirror = mirror
        self._tags = tags
        self._check_lease = check_lease
        self._done: dict[str, Entry | None] = {}
        self.outbox = mirror.home / "outbox"

    def run(self) -> None:
        stamps, changed, entries = self._snapshot()
        here, known = layout.whole_checkpoints(stamps), layout.whole_checkpoints(entries)
        loose = [key for key in changed if not layout.checkpoint_of(key)]
        # One without a stamp is missing only because it was never downloaded.
        gone = [key for key in entries.keys() - stamps.keys() if entries[key].stamp and not layout.checkpoint_of(key)]

        self._delete(filter(layout.is_ending, [*gone, *loose]))
        self._send(key for key in loose if key in layout.MANIFESTS)
        rest = [key for key in loose if key not in layout.MANIFESTS and not layout.is_ending(key)]
        self._send(filter(layout.is_needed_to_write, rest))
        for checkpoint in sorted(here, key=lambda own: (not own.is_base, bool(own.suffix), -own.step)):
            self._send_checkpoint(checkpoint, [key for key in changed if layout.checkpoint_of(key) == checkpoint])
        self._send(key for key in rest if not layout.is_needed_to_write(key))
        self._send(filter(layout.is_ending, loose))
        self.save_index()

        whole = layout.whole_checkpoints(self._tags)
        old = {own for own in known - here if layout.is_superseded(own, here & whole)}
        cut_off = set(filter(None, map(layout.checkpoint_of, self._tags))) - whole - here
        self._delete(own.marker for own in old)
        self._delete(key for key in self._tags | entries if layout.checkpoint_of(key) in old | cut_off)
        self._delete(key for key in gone if not layout.is_ending(key))

    def _snapshot(self) -> tuple[dict[str, Stamp], list[str], dict[str, Entry]]:
        """Returns the files of one moment, those that have changed, and the index.

        The changed ones are linked into the outbox, where the run cannot delete them.
        """
        with self._mirror.index() as entries:
            while True:
                earlier, stamps = self._mirror.stamps(), self._mirror.stamps()
                if any(name in entries and name not in stamps for name in layout.MANIFESTS):
                    raise RunError(f"{self._mirror.folder} was deleted.")
                changed = [key for key in stamps if key not in entries or entries[key].stamp != stamps[key]]
                shutil.rmtree(self.outbox, ignore_errors=True)
                missed = {key: stamps[key] for key in changed if not self._link(key)}
                if _in_order(earlier) == _in_order(stamps) and not _in_order(missed):
                    self._stamps = stamps
                    return stamps, [key for key in changed if key not in missed], dict(entries)

    def _link(self, key: str) -> bool:
        (self.outbox / key).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            link_or_copy(self._mirror.folder / key, self.outbox / key)
        return (self.outbox / key).exists()

    def _send_checkpoint(self, checkpoint: Checkpoint, keys: list[str]) -> None:
        if not keys:
            return
        if checkpoint.marker in keys and not self._is_stored(checkpoint):  # Any objects are from an earlier attempt.
            self._delete([checkpoint.marker])
            stored = (key for key in self._tags if layout.checkpoint_of(key) == checkpoint)
            self._delete(key for key in stored if key not in self._stamps)
        self._send(key for key in keys if key != checkpoint.marker)
        self._check_lease()
        self._send(key for key in keys if key == checkpoint.marker)

    def _is_stored(self, checkpoint: Checkpoint) -> bool:
        """Goes by the marker's content. Copying a mirror changes its stamp, and the arrays may not be here."""
        stored = self._mirror.bucket.read(checkpoint.marker) if checkpoint.marker in self._tags else None
        return stored is not None and stored.content == (self.outbox / checkpoint.marker).read_bytes()

    def _send(self, keys: Iterable[str]) -> None:
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(self._send_file, keys))

    def _send_file(self, key: str) -> None:
        bucket = self._mirror.bucket
        with (self.outbox / key).open("rb") as file:
            if os.fstat(file.fileno()).st_size <= MOST_IN_ONE_REQUEST:
                self._tags[key] = bucket.write(key, file.read(), replaces=self._tags.get(key))
            else:
                self._tags[key] = bucket.write_parts(key, self._parts(file))
        self._done[key] = Entry(self._tags[key], self._stamps[key])

    def _parts(self, file: BinaryIO) -> Iterator[bytes]:
        while part := file.read(PART_BYTES):
            yield part
        with ThreadPoolExecutor(1) as thread:  # The library is calling us, and takes no second request in this thread.
            thread.submit(self._check_lease).result()

    def _delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        if stored := [key for key in keys if key in self._tags]:
            self._check_lease()
            self._mirror.bucket.delete(stored)
        for key in keys:
            self._tags.pop(key, None)
            self._done[key] = None

    def save_index(self) -> None:
        with self._mirror.index() as entries:
            while self._done:
                key, entry = self._done.popitem()
                if entry is None:
                    entries.pop(key, None)
                else:
                    entries[key] = entry
