"""Compressed files, by their endings."""

import bz2
import functools
import gzip
import io
import lzma
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import BinaryIO, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # That of `zstd --long=31`.
_AT_ONCE = 1 << 16

_Decompressor = lzma.LZMADecompressor | bz2.BZ2Decompressor | zstd.ZstdDecompressor


class _Streams(io.RawIOBase):
    """Reads a file's streams in turn. The libraries' own readers take a damaged one for the end of the file."""

    def __init__(self, begin: Callable[[], _Decompressor], file: BinaryIO) -> None:
        self._begin, self._file, self._stream = begin, file, begin()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while (data := self._input()) is not None:
            if found := self._stream.decompress(data, len(buffer)):
                buffer[: len(found)] = found
                return len(found)
        return 0

    def _input(self) -> bytes | None:
        """Returns the next compressed bytes, or None after the last stream."""
        if self._stream.eof:
            data = self._stream.unused_data
            while not (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
                if not (data := self._file.read(_AT_ONCE)):
                    return None
            self._stream = self._begin()
            return data
        if not self._stream.needs_input:
            return b""
        if data := self._file.read(_AT_ONCE):
            return data
        raise EOFError("it ended before its compressed data did")


_ZSTD = functools.partial(_Streams, functools.partial(zstd.ZstdDecompressor, options=_LONGEST_WINDOW))
Readers = Mapping[str, Callable[[BinaryIO], io.IOBase]]  # By a file's ending.
READERS: Readers = {
    ".gz": gzip.open,
    ".zst": _ZSTD,
    ".zstd": _ZSTD,
    ".xz": functools.partial(_Streams, lzma.LZMADecompressor),
    ".bz2": functools.partial(_Streams, bz2.BZ2Decompressor),
}


def uncompressed(name: str) -> str:
    """Returns a file's name without the ending of its compression."""
    stem, dot, ending = name.rpartition(".")
    return stem if f"{dot}{ending}".lower() in READERS else name


def decompressed(file: BinaryIO, name: str, readers: Readers = READERS) -> io.BufferedReader:
    reader = readers.get(PurePath(name).suffix.lower())
    return io.BufferedReader(reader(file)) if reader else cast(io.BufferedReader, file)  # type: ignore[arg-type]
