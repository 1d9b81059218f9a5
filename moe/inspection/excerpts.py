"""The text that an inspection shows: single tokens, and passages put back together from their windows."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe.data import roles
from moe.data.batch import Batch
from moe.data.dataset import HeldOut
from moe.data.documents import Documents
from moe.inspection.counts import Choices, Excerpt
from moe.sources.text import TextFormat

_LONGEST_CHARACTER = 4  # Bytes.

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
    """Writes out each byte that is part of no character, which Python has decoded as a surrogate."""
    return re.sub("[\udc80-\udcff]", lambda found: f"<0x{ord(found[0]) - 0xDC00:02X}>", characters)


def decode_token(text: TextFormat, id_: int) -> str:
    """Returns a token's text. Part of a character is shown as its bytes, such as `<0xD0>`."""
    return _with_bytes_named(_bytes_of(text, id_).decode(errors="surrogateescape"))


def _decode_passage(text: TextFormat, ids: Sequence[int], *, before: Sequence[int], after: Sequence[int]) -> list[str]:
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


class TokenSet(NamedTuple):
    """A set to inspect. Its batches have the extra `offsets`: each target's index, as `ids_between` counts."""

    batches: Callable[[], Iterator[Batch]]
    ids_between: Callable[[int, int], list[int]]


def set_of_documents(documents: Documents, batches: Callable[[Documents], Iterator[Batch]]) -> TokenSet:
    def ids_between(start: int, stop: int) -> list[int]:
        return roles.ids_of(documents.tokens()[start:stop].astype(np.int64)).tolist()

    return TokenSet(functools.partial(batches, documents), ids_between)


def set_of_held_out(held_out: HeldOut, batch_size: int, most_tokens: int | None) -> TokenSet:
    seq_len = held_out.collate.seq_len

    def batches() -> Iterator[Batch]:
        indices = held_out.indices(most_tokens)
        by_batch = np.pad(indices, (0, -len(indices) % batch_size)).reshape(-1, batch_size, 1)
        for batch, own in zip(held_out.batches(batch_size, most_tokens), by_batch, strict=True):
            yield batch._replace(extras={"offsets": own * seq_len + np.arange(1, seq_len + 1)})

    def ids_between(start: int, stop: int) -> list[int]:
        places = (divmod(offset, seq_len) for offset in range(start, min(stop, len(held_out.examples) * seq_len)))
        return [
            id_ for index, place in places for id_ in held_out.examples[index]["tokens"][place : place + 1].tolist()
        ]

    return TokenSet(batches, ids_between)


def excerpts_of(
    name: str, token_set: TokenSet, routed: Sequence[tuple[Batch, Choices]], text: TextFormat, count: int
) -> Iterator[Excerpt]:
    """Yields an excerpt for each unbroken passage among the first `count` tokens of `routed`, in the set's order."""
    batches, choices = zip(*routed, strict=True)
    fields = ((own.tokens, own.targets, own.mask, own.extras["offsets"]) for own in batches)
    inputs, targets, mask, offsets = map(np.concatenate, zip(*fields, strict=True))
    choices = Choices(*(np.concatenate(field, axis=1) for field in zip(*choices, strict=True)))

    shown = np.argwhere(mask)[:count]
    shown = shown[offsets[*shown.T].argsort()]
    earlier, later = tuple(shown[:-1].T), tuple(shown[1:].T)
    is_gap = (offsets[earlier] + 1 != offsets[later]) | (targets[earlier] != inputs[later])
    context = _LONGEST_CHARACTER - 1
    for passage in np.split(shown, np.flatnonzero(is_gap) + 1):
        row, position = passage.T
        ids = inputs[row, position].tolist()
        start, stop = offsets[*passage[0]] - 1, offsets[*passage[-1]]
        tokens = _decode_passage(
            text,
            ids,
            before=token_set.ids_between(max(start - context, 0), max(start, 0)),
            after=token_set.ids_between(stop, stop + context),
        )
        yield Excerpt(name, tokens, choices.at(row, position), ids, position.tolist())
