"""Files of token ids. A header is believed, and checked against the length. Nothing is unpickled."""

import math
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Integer

from moe.data.data_file import DataFile
from moe.decompression import uncompressed
from moe.errors import UsageError

_AT_ONCE = 1 << 20
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the first word of the header, which modded-nanogpt shares.
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # A mark, a version, a type, and the counts of sequences and documents.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SAY_THE_WIDTH = "Set data.token_dtype to the type of its ids, such as uint16, uint32 or int64."


class Layout(NamedTuple):
    """Where the ids lie in a file, and their NumPy type."""

    dtype: str
    offset: int
    tokens: int

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def end(self) -> int:
        return self.offset + self.tokens * self.width


def size_of(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def own_header(file: BinaryIO, source: DataFile) -> Layout | None:
    """Returns what a header of NumPy or llm.c says, or None if the file has neither."""
    if uncompressed(source.name) != source.name:
        raise UsageError(f"{source} is compressed, and token files are read as they lie. Unpack it.")
    file.seek(0)
    start = file.read(12)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _of_numpy(file, source)
    dtype = _LLMC_TYPES.get(int.from_bytes(start[:4], "little"))
    return Layout(dtype, _LLMC_HEADER, int.from_bytes(start[8:], "little")) if dtype else None


def check_size(layout: Layout, size: int, source: DataFile) -> None:
    if size != layout.end:
        fault = "is cut short" if size < layout.end else "is longer than its header says"
        raise UsageError(
            f"{source} {fault}: {layout.tokens:,} token ids take {layout.end:,} bytes, and it has {size:,}."
        )


def _of_numpy(file: BinaryIO, source: DataFile) -> Layout:
    file.seek(0)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
    except Exception as error:  # NumPy's header parser raises all kinds.
        raise UsageError(f"{source} is damaged, or no NumPy array: {error}") from error
    if dtype.kind not in "iu":
        raise UsageError(f"{source} must hold integers, and holds {dtype}.")
    if by_column and len(shape) > 1:
        raise UsageError(f"{source} must hold its ids in row order, and holds them by column.")
    return Layout(dtype.str, file.tell(), math.prod(shape))


def megatron_header(index: DataFile) -> Layout:
    with index.opened() as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        mark, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise UsageError(f"{index} is damaged, or no index of token ids as Megatron writes them.")
        if _MEGATRON_HEADER.size + 4 * sequences > size_of(file):
            raise UsageError(f"{index} is cut short: it should list {sequences:,} sequences.")
        lengths = Layout("<i4", _MEGATRON_HEADER.size, sequences)
        tokens = sum(int(part.sum(dtype=np.int64)) for part in _arrays(file, lengths))
    return Layout(_MEGATRON_TYPES[code], 0, tokens)


def without_header(file: BinaryIO, source: DataFile, token_dtype: str | None) -> Layout:
    size = size_of(file)
    if token_dtype is None:
        if not source.name.lower().endswith(".bin"):
            raise UsageError(f"{source} has no NumPy header. If it holds raw ids, as OLMo's shards do: {SAY_THE_WIDTH}")
        file.seek(0)
        if size % 2 or _seems_wider(np.frombuffer(file.read(1 << 16), "<u2")):
            raise UsageError(f"{source} has no header, and does not seem to hold 16-bit ids. {SAY_THE_WIDTH}")
    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        raise UsageError(
            f"{source} is cut short, or does not hold data.token_dtype={token_dtype}: it has {size:,} bytes."
        )
    return Layout(dtype.str, 0, size // dtype.itemsize)


def _seems_wider(words: Integer[np.ndarray, " n"]) -> bool:
    """Tells whether every second 16-bit word is next to nothing, as the upper halves of wider ids are."""
    upper, lowest = words[1::2], words[::4]
    return bool(len(words) >= 16 and np.mean(upper < 4) > 0.95 and np.mean(lowest >= 4) > 0.5)


def _arrays(file: BinaryIO, layout: Layout) -> Iterator[Integer[np.ndarray, " n"]]:
    file.seek(layout.offset)
    for first in range(0, layout.tokens, _AT_ONCE):
        count = min(_AT_ONCE, layout.tokens - first)
        yield np.frombuffer(file.read(count * layout.width), layout.dtype)


def pieces(file: BinaryIO, source: DataFile, layout: Layout) -> Iterator[Integer[np.ndarray, " n"]]:
    for ids in _arrays(file, layout):
        if (outside := ids[(ids < 0) | (ids > 2**31 - 2)]).size:
            raise UsageError(f"{source} holds {outside[0]}, which is no token id. If it has no header: {SAY_THE_WIDTH}")
        yield ids
