"""The right to write under a URL: one small object, which its holder keeps rewriting with conditional writes."""

import contextlib
import dataclasses
import datetime
import json
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

from moe.buckets.client import Bucket, Conflict
from moe.buckets.layout import LEASE
from moe.errors import RunError, UsageError, note
from moe.files import read_json, write_json

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0


class Lost(RunError):
    """The lease has gone to another writer, or was deleted."""


class Seen(NamedTuple):
    """The lease as the bucket has it. One that was given back has no holder."""

    tag: str | None = None
    age: float = 0
    holder: str | None = None
    host: str = ""
    renewals: int = 0


@dataclasses.dataclass
class Claim:
    """What a mirror remembers of its lease.

    Attributes:
      renewals: Their count shows that a mirror was restored from an older copy of the disk.
      leads: Whether the mirror may hold what the bucket lacks.
    """

    holder: str = ""
    renewals: int = 0
    leads: bool = False

    def holds(self, seen: Seen) -> bool:
        return seen.holder == self.holder and seen.renewals <= self.renewals


class Lease:
    def __init__(self, url: str, file: Path) -> None:
        self._bucket = Bucket(url, patience=10)
        self._file = file
        self._lock = threading.Lock()
        self._renewed = 0.0  # By the wall clock, which goes on while a machine sleeps.
        self.claim = Claim(**read_json(file)) if file.exists() else Claim()

    def look(self) -> Seen:
        if (found := self._bucket.read(LEASE)) is None:
            return Seen()
        age = (datetime.datetime.now(datetime.UTC) - found.written).total_seconds()
        try:
            return Seen(found.tag, max(age, 0), **json.loads(found.content))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self._bucket.url}/{LEASE} is damaged. Delete it, if no job writes there.") from error

    def take(self) -> None:
        """Takes the lease. If another has it, it waits to see whether that one renews it or is dead."""
        url, seen = self._bucket.url, self.look()
        if not self.claim.holds(seen):
            seen = self._once_free(seen)
            self.claim = Claim(secrets.token_hex(16))
        try:
            content = self._write(seen, self.claim.holder)
        except Conflict:
            raise UsageError(f"run_dir: another job has just begun in {url}. Choose another folder.") from None
        with contextlib.suppress(Conflict):
            self._bucket.write(LEASE, content, replaces=None)
            raise UsageError(f"The server of {url} ignores conditional writes, so two jobs could ruin one run there.")

    def _once_free(self, first: Seen) -> Seen:
        seen, left = first, EXPIRY_SECONDS - first.age
        deadline = time.monotonic() + left
        if seen.holder and left > 0:
            note(f"{self._bucket.url} is held by {seen.host!r}. Waiting up to {left:.0f} s to see if that job lives.")
        while seen.holder and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 10)
            if (seen := self.look()).holder and seen.tag != first.tag:
                raise UsageError(
                    f"run_dir: another job is training in {self._bucket.url}, on {seen.host!r}. Choose another folder."
                )
        return seen

    def renew(self) -> None:
        """Returns only if no other writer has had the lease since it was taken, and none can for a while."""
        with self._lock:
            seen = self._own()
            if time.time() - self._renewed >= RENEW_SECONDS / 2:  # Google takes one write a second to an object.
                self._write(seen, self.claim.holder)

    def give_back(self) -> None:
        with self._lock:
            self._write(self._own(), None)

    def _own(self) -> Seen:
        if not self.claim.holds(seen := self.look()):
            cause = f"A job on {seen.host!r} has taken over" if seen.tag else "Someone has deleted"
            raise Lost(f"{cause} {self._bucket.url}, so this job stops, and uploads nothing more.")
        return seen

    def set_leading(self, leads: bool) -> None:
        with self._lock:
            self.claim.leads = leads
            write_json(self._file, dataclasses.asdict(self.claim))

    def _write(self, seen: Seen, holder: str | None) -> bytes:
        self.claim.renewals += 1
        write_json(self._file, dataclasses.asdict(self.claim))  # First, since the reply may never come.
        content = json.dumps({"holder": holder, "host": socket.gethostname(), "renewals": self.claim.renewals}).encode()
        sent = time.time()
        self._bucket.write(LEASE, content, replaces=seen.tag)
        self._renewed = sent
        return content
