"""The one job that writes under a URL. It holds the lease, and uploads in the background."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from moe.buckets import layout, lease
from moe.buckets.client import BucketError
from moe.buckets.lease import Lost
from moe.buckets.mirror import Mirror, address
from moe.buckets.upload import upload
from moe.errors import RunError, Stopped, UsageError, note, warn

UPLOAD_SECONDS = 30.0  # Between uploads of the small files.
PATIENCE_SECONDS = 300.0  # With a bucket that fails as the job ends.


@contextlib.contextmanager
def on_sigterm(handler: Callable[..., object]) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        yield


class Writer:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._lease = mirror.lease()
        self._is_due = threading.Event()
        self._is_ending = threading.Event()
        self._is_over = threading.Event()
        self._uploads = threading.Thread(target=self._keep_uploading, daemon=True)
        self._lost: Lost | None = None
        self._failure: Exception | None = None
        self._has_warned = False

    def upload_soon(self) -> None:
        self._is_due.set()

    def check(self) -> None:
        """Raises if the lease is lost, and warns once of each outage. It waits for nothing."""
        if self._lost:
            raise self._lost
        failure = self._failure
        if failure and not self._has_warned:
            warn(f"{failure} The work goes on in {self._mirror.folder}, and is uploaded once that is possible.")
        elif self._has_warned and not failure:
            note(f"{self._mirror.url} has caught up.")
        self._has_warned = bool(failure)

    def begin(self, manifest: str) -> None:
        mirror = self._mirror
        if not mirror.bucket.read(manifest) and not mirror.bucket.is_empty(but_for=layout.LEASE):
            raise UsageError(f"run_dir: {mirror.url} holds other files, and no {manifest}. Choose another folder.")
        self._lease.take()
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        with mirror.index() as entries:
            if not (self._lease.claim.leads and mirror.is_intact(entries)):
                self._lease.set_leading(False)
                mirror.follow(entries, layout.is_needed_to_write)
                self._lease.set_leading(True)
        self._uploads.start()

    def finish(self) -> None:
        """Uploads the rest, and gives the lease back. Only Ctrl-C cuts it short."""
        words = f"Waiting for the upload to {self._mirror.url}. A failed one is tried for {PATIENCE_SECONDS:.0f} s."
        notice = threading.Timer(3, note, [words])
        with on_sigterm(lambda *_: None), contextlib.ExitStack() as cleanup:
            notice.start()
            cleanup.callback(notice.cancel)
            self._is_ending.set()
            self._is_due.set()
            self._uploads.join()
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not self._upload() and not self._lost and time.monotonic() < deadline:
                time.sleep(lease.RENEW_SECONDS / 2)
            if self._lost:
                raise self._lost
            if self._failure:
                raise RunError(
                    f"{self._failure} The newest results are only in {self._mirror.folder}. "
                    "The same command on this machine uploads them."
                )
            self.end_threads()
            self._lease.set_leading(False)
            with contextlib.suppress(BucketError, Lost):  # It then runs out by itself.
                self._lease.give_back()

    def end_threads(self) -> None:
        for event in (self._is_over, self._is_ending, self._is_due):
            event.set()

    def _check_lease(self) -> None:
        if self._is_over.is_set():
            raise Lost("The job has ended.")
        self._lease.renew()

    def _keep_renewing(self) -> None:
        while not self._is_over.wait(lease.RENEW_SECONDS):
            try:
                self._check_lease()
            except Lost as error:
                self._lost = error
                return
            except Exception:
                pass  # The next upload fails alike, and says why.

    def _keep_uploading(self) -> None:
        pause = UPLOAD_SECONDS
        while not self._lost:
            self._is_due.wait(pause)
            self._is_due.clear()
            if self._is_ending.is_set():
                return
            began = time.monotonic()
            is_sent = self._upload()
            took = time.monotonic() - began if is_sent else 0
            pause = min(max(UPLOAD_SECONDS, 10 * took), 600)  # A long metrics.jsonl is sent whole each time.

    def _upload(self) -> bool:
        try:
            upload(self._mirror, self._check_lease)
        except Lost as error:
            self._lost = error
        except Exception as error:
            self._failure = error
        else:
            self._failure = None
        return not (self._lost or self._failure)


def _is_left_to_a_sweep(folder: Path, mirror: Mirror) -> bool:
    """Refuses any other folder inside a mirror, which nothing would upload."""
    if folder == mirror.folder:
        return False
    with mirror.index():
        if (mirror.folder / "sweep.json").exists() and mirror.is_written():
            return True
    raise UsageError(f"run_dir: {address(folder)} is taken for a part of {mirror.url}. Choose another folder.")


@contextlib.contextmanager
def writing(folder: Path, manifest: str) -> Iterator[Writer | None]:
    """Uploads a mirror's folder while the block runs, and the rest when it ends. Any other folder gives None.

    Args:
      manifest: The file by which the bucket's files are known to be ours.
    """
    mirror = Mirror.around(folder)
    if mirror is None or _is_left_to_a_sweep(folder, mirror):
        yield None
        return
    with contextlib.ExitStack() as cleanup:
        with mirror.index():
            try:
                cleanup.enter_context(mirror.writer_lock)
            except filelock.Timeout:
                raise UsageError(f"run_dir: another job is training in {mirror.url}. Choose another folder.") from None
        writer = Writer(mirror)
        cleanup.callback(writer.end_threads)
        writer.begin(manifest)
        try:
            yield writer
        except BaseException as error:
            try:
                writer.finish()
            except RunError as failure:
                if isinstance(error, Stopped):  # Whose words promise that the step is safe.
                    raise
                if not isinstance(error, Lost):
                    warn(str(failure))
            raise
        writer.finish()
