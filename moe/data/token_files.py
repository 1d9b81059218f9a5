"""Files of token ids. A header is believed, and checked against the length. Nothing is unpickled."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Integer

from moe.data import kinds
from moe.data.kinds import Reading
from moe.data.places import DataFile
from moe.data.versions import NEWEST
from moe.errors import UsageError, warn

_AT_ONCE = 1 << 20
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the first word of the header, which modded-nanogpt shares.
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # A mark, a version, a type, and the counts of sequences and documents.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SAY_THE_WIDTH = "Set data.token_dtype to the type of its ids, such as uint16, uint32 or int64."


class Layout(NamedTuple):
    dtype: np.dtype
    offset: int
    tokens: int


def index_of(source: DataFile, reading: Reading) -> DataFile | None:
    """Megatron keeps a file's header beside it."""
    if not reading.rules.knows_formats or not source.name.endswith(".bin"):
        return None
    try:
        return source.with_suffix(".idx")
    except UsageError as error:  # Some servers refuse to say whether a file exists.
        if reading.token_dtype:
            return None
        raise UsageError(f"{error}. If {source.name} has no such index: {SAY_THE_WIDTH}") from error


def layout_of(file: BinaryIO, source: DataFile, reading: Reading) -> Layout:
    if kinds.uncompressed(source.name) != source.name:
        raise UsageError(f"{source} is compressed, and token files are read as they lie. Unpack it.")
    size = file.seek(0, os.SEEK_END)
    if reading.rules.knows_formats or not source.name.lower().endswith(".bin") or reading.token_dtype:
        return _layout(file, source, size, reading)
    file.seek(0)
    offset = _LLMC_HEADER if int.from_bytes(file.read(4), "little") == 20240520 else 0
    as_before = Layout(np.dtype("<u2"), offset, (size - offset) // 2)
    with contextlib.suppress(UsageError):
        if _layout(file, source, size, Reading()) == as_before:
            return as_before
    if size % 2 or size < offset:
        raise UsageError(f"{source} is cut short, or does not hold 16-bit ids. {SAY_THE_WIDTH}")
    warn(f"{source} is read as 16-bit ids, as data.version=1 has it, which seems wrong. New data needs {NEWEST}.")
    return as_before


def _layout(file: BinaryIO, source: DataFile, size: int, reading: Reading) -> Layout:
    file.seek(0)
    start = file.read(12)
    first_word = int.from_bytes(start[:4], "little")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _of_numpy(file, source)
    elif first_word in _LLMC_TYPES:
        layout = Layout(np.dtype(_LLMC_TYPES[first_word]), _LLMC_HEADER, int.from_bytes(start[8:], "little"))
    elif index := index_of(source, reading):
        layout = _of_megatron(index)
    else:
        return _without_header(file, source, size, reading.token_dtype)
    expected = layout.offset + layout.tokens * layout.dtype.itemsize
    if size < expected or (size > expected and reading.rules.knows_formats):
        fault = "is cut short" if size < expected else "is longer than its header says"
        raise UsageError(f"{source} {fault}: {layout.tokens:,} token ids take {expected:,} bytes, and it has {size:,}.")
    return layout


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
    return Layout(dtype, file.tell(), math.prod(shape))


def _of_megatron(index: DataFile) -> Layout:
    with index.opened() as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        mark, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise UsageError(f"{index} is damaged, or no index of token ids as Megatron writes them.")
        if _MEGATRON_HEADER.size + 4 * sequences > file.seek(0, os.SEEK_END):
            raise UsageError(f"{index} is cut short: it should list {sequences:,} sequences.")
        lengths = Layout(np.dtype("<i4"), _MEGATRON_HEADER.size, sequences)
        tokens = sum(int(part.sum(dtype=np.int64)) for part in _arrays(file, lengths))
    return Layout(np.dtype(_MEGATRON_TYPES[code]), 0, tokens)


def _without_header(file: BinaryIO, source: DataFile, size: int, token_dtype: str | None) -> Layout:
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
    return Layout(dtype, 0, size // dtype.itemsize)


def _seems_wider(words: Integer[np.ndarray, " n"]) -> bool:
    """Of wider ids, every second 16-bit word is an upper half, and next to nothing."""
    upper, lowest = words[1::2], words[::4]
    return bool(len(words) >= 16 and np.mean(upper < 4) > 0.95 and np.mean(lowest >= 4) > 0.5)


def _arrays(file: BinaryIO, layout: Layout) -> Iterator[Integer[np.ndarray, " n"]]:
    file.seek(layout.offset)
    for first in range(0, layout.tokens, _AT_ONCE):
        count = min(_AT_ONCE, layout.tokens - first)
        yield np.frombuffer(file.read(count * layout.dtype.itemsize), layout.dtype)


def pieces(file: BinaryIO, source: DataFile, reading: Reading) -> Iterator[Integer[np.ndarray, " n"]]:
    for ids in _arrays(file, layout_of(file, source, reading)):
        if (outside := ids[(ids < 0) | (ids > 2**31 - 2)]).size:
            raise UsageError(f"{source} holds {outside[0]}, which is no token id. If it has no header: {SAY_THE_WIDTH}")
        yield ids
