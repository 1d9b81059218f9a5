"""The text of single tokens, which may hold only part of a character."""

import bisect
import itertools
import re
from collections.abc import Sequence

from moe.sources.text import TextFormat

LONGEST_CHARACTER = 4  # Bytes.

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(n): byte for n, byte in enumerate(_UNPRINTABLE, 0x100)}


def _bytes_of(text: TextFormat, id_: int) -> bytes:
    if text.tokenizer is None:
        return bytes([id_]) if text.reads_bytes and id_ < 256 else f"<{id_}>".encode()
    spelled = text.continuation(text.ids("a"), [id_])  # After a letter, since some tokenizers drop a first space.
    if spelled and "\ufffd" not in spelled:
        return spelled.encode()
    entry = text.tokenizer.id_to_token(id_) or f"<{id_}>"
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", entry):
        return bytes.fromhex(byte[1])
    if set(entry) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[letter] for letter in entry)
    return (spelled or entry).encode()


def _with_bytes_named(characters: str) -> str:
    """Python decodes a byte that is part of no character as a surrogate."""
    return re.sub("[\udc80-\udcff]", lambda found: f"<0x{ord(found[0]) - 0xDC00:02X}>", characters)


def of_id(text: TextFormat, id_: int) -> str:
    """Returns a token's text. Part of a character is shown as its bytes, such as `<0xD0>`."""
    return _with_bytes_named(_bytes_of(text, id_).decode(errors="surrogateescape"))


def of_passage(text: TextFormat, ids: Sequence[int], *, before: Sequence[int], after: Sequence[int]) -> list[str]:
    """Returns the text of each of `ids`. A character that takes several of them belongs to the last.

    The tokens `before` and `after` complete the characters that the passage's edges cut.
    """
    head, tail = (b"".join(_bytes_of(text, id_) for id_ in own) for own in (before, after))
    pieces = [_bytes_of(text, id_) for id_ in ids]
    ends = list(itertools.accumulate(map(len, pieces)))
    spelled, end = [""] * len(ids), -len(head)
    for character in b"".join([head, *pieces, tail]).decode(errors="surrogateescape"):
        start, end = end, end + len(character.encode(errors="surrogateescape"))
        if end > 0 and start < ends[-1]:
            spelled[bisect.bisect_left(ends, min(end, ends[-1]))] += _with_bytes_named(character)
    return spelled
