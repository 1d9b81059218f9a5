"""Reading text however it was saved, and writing it so that a crash leaves the old or the new."""

import codecs
import contextlib
import errno
import functools
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe.decompression import decompressed
from moe.errors import RunError, UsageError

# UTF-32's marks begin as UTF-16's do, so they come first.
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_CHUNK = 1 << 20
_ESCAPE = 0xDC00


def _escaped(error: UnicodeError) -> tuple[str, int]:
    """Escapes any bad byte as `surrogateescape` would, so that it shows in the text, where its line is known."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(_ESCAPE + error.object[error.start]), error.end


codecs.register_error(__name__, _escaped)


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def marked_encoding(start: bytes) -> str:
    """Returns the encoding whose byte order mark a file starts with, or else UTF-8."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), "utf-8")


def stream_text(
    source: io.BufferedReader,
    path: str | Path,
    *,
    line_limit: int | None = None,
    encoding_of: Callable[[bytes], str] = marked_encoding,
) -> Iterator[str]:
    """Yields a file's text in pieces, with `\\n` for every line end. `encoding_of` is given its first bytes.

    With a `line_limit` each piece is a line, of up to so many characters.
    """
    line = 1
    with contextlib.ExitStack() as cleanup:
        try:
            encoding = encoding_of(source.peek(4))
            text = io.TextIOWrapper(source, "utf-8-sig" if encoding == "utf-8" else encoding, errors=__name__)
            cleanup.callback(lambda: text.closed or text.detach())  # Or it would close the caller's file.
            read = functools.partial(text.readline, line_limit + 1) if line_limit else lambda: text.read(_CHUNK)
            while piece := read():
                if "\0" in piece:
                    raise _not_text(path)
                piece.encode()  # It raises at an escaped byte.
                if line_limit and len(piece) > line_limit and not piece.endswith("\n"):
                    raise UsageError(f"{path}, line {line} is longer than the limit of {line_limit:,} characters.")
                yield piece
                line += piece.count("\n")
        except UnicodeEncodeError as error:
            line += piece.count("\n", 0, error.start)
            cause = f"byte 0x{ord(piece[error.start]) - _ESCAPE:02x} is not valid {encoding.upper()}"
            raise UsageError(f"{path}, line {line}: {cause}. Save the file as UTF-8 text.") from error
        except UsageError:
            raise
        except Exception as error:  # Each compression has errors of its own.
            raise UsageError(f"Cannot read {path}: {error}.") from error


def _not_text(path: str | Path) -> UsageError:
    return UsageError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a mark. Save it as UTF-8 text.")


def read_text(path: Path, max_bytes: int) -> str:
    chunks, size = [], 0
    with open_file(path) as file:
        if not (too_big := os.fstat(file.fileno()).st_size > max_bytes):
            for chunk in stream_text(decompressed(file, path.name), path):
                chunks.append(chunk)
                if too_big := (size := size + len(chunk)) > max_bytes:  # A pipe or an archive tells no size.
                    break
    if too_big:
        raise UsageError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return "".join(chunks)


def is_url(place: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", place))


def writable_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns a local path. It refuses a URL, of which `Path` would make a folder named "gs:"."""
    if is_url(os.fspath(path)):
        raise UsageError(f"{name} is {os.fspath(path)}, a URL. Give a local path, and upload what is written there.")
    return Path(path).expanduser()


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)  # It takes no room while the original lasts.
    except OSError:
        shutil.copyfile(source, target)


def read_json(path: Path, max_bytes: int = 256 << 20) -> dict[str, Any]:
    text = read_text(path, max_bytes)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def with_null_for_nan(value: dict[str, Any]) -> dict[str, Any]:
    """Replaces NaN and infinities by None, since JSON has neither."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def printable(text: str) -> str:
    """Makes text safe for a terminal, since a model can draw control characters."""
    text, encoding = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text), sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def is_watched() -> bool:
    """Returns whether output goes to a terminal or a notebook, and not to a log file."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def progress_pace() -> float:
    """Seconds between a progress bar's updates. A log file gets a line now and then, not five a second."""
    return 0.2 if is_watched() else 15


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. TMPDIR moves that folder."
        ) from error


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ragged-moe"
