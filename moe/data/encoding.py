"""From stored text to ids, a passage at a time, and from ids back to a count of bytes."""

import codecs
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Integer

from moe.data.special_tokens import SpecialTokens
from moe.data.store import Pieces
from moe.errors import warn

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# In characters.
_PASSAGE = 1 << 15
_LONGEST_PASSAGE = 1 << 22
_AROUND_A_CUT = 256
_BATCH = (1 << 19) * (os.cpu_count() or 1)  # The library spreads a batch over all cores.
_TRIES = 8
_IDS_AT_ONCE = 1 << 16
# The last lone space between two words. Most tokenizers split there anyway.
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_WORD_END = re.compile(r".*\w(?=\W)", re.DOTALL)  # For text without spaces.


class Passage(NamedTuple):
    """A part of a document. It is tokenised after `lead`, whose ids are dropped, so that it does not begin a text."""

    text: str
    ends: bool
    lead: str = ""
    lead_ids: int = 0


class _Cut(NamedTuple):
    place: int
    lead: str = ""
    lead_ids: int = 0


def _plain_cut(text: str, start: int) -> _Cut:
    gap = _LAST_GAP.match(text, start, start + _PASSAGE)
    return _Cut(gap.end() if gap else text.rfind("\n", start, start + _PASSAGE) + 1 or start + _PASSAGE)


def _word_ends(text: str, start: int, end: int) -> Iterator[int]:
    """Yields a few places where a word ends, the last first."""
    for pattern in (_LAST_GAP, _LAST_WORD_END):
        before = end
        for _ in range(_TRIES):
            if not (match := pattern.match(text, start, before)):
                break
            before = match.end()
            yield before


def _exact_cut(tokenizer: "Tokenizer", text: str, start: int) -> _Cut | None:
    """Returns a cut that no token reaches across, as a trial shows, or None if it takes more text to find one."""

    def ids(part: str) -> list[int]:
        return tokenizer.encode(part, add_special_tokens=False).ids

    for end in range(start + _PASSAGE, len(text) - _AROUND_A_CUT, _PASSAGE):
        for place in _word_ends(text, end - _PASSAGE, end):
            lead = text[max(start, place - _AROUND_A_CUT) : place]
            alone = ids(lead)
            if ids(lead + text[place : place + _AROUND_A_CUT])[: len(alone)] == alone:
                return _Cut(place, lead, len(alone))
        if end - start >= _LONGEST_PASSAGE:
            warn(
                f"A document has {end - start:,} characters without a word's end. Its tokens may differ at a cut there."
            )
            return _Cut(end)
    return None


def passages(pieces: Pieces, tokenizer: "Tokenizer | None" = None) -> Iterator[Passage]:
    """Cuts documents into passages. With a tokenizer, their ids add up to those of the whole document."""
    # The cut before a held-out end may go through a character, whose halves are left out.
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text, last = "", _Cut(0)
    for piece, ends in pieces:
        text += decoder.decode(piece, ends)
        start = 0
        while len(text) - start > _PASSAGE:
            cut = _plain_cut(text, start) if tokenizer is None else _exact_cut(tokenizer, text, start)
            if cut is None:
                break
            yield Passage(text[start : cut.place], False, last.lead, last.lead_ids)
            start, last = cut.place, cut
        text = text[start:]
        if ends:
            yield Passage(text, True, last.lead, last.lead_ids)
            text, last = "", _Cut(0)


def _batches(runs: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in runs:
        batch.append(passage)
        size += len(passage.text) + 64
        if size > _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def encode(
    tokenizer: "Tokenizer", special_tokens: SpecialTokens, runs: Iterable[Passage]
) -> Iterator[tuple[list[int], bool]]:
    """Yields each passage's ids, and whether it ends its document. An end token replaces the last newline."""
    start, end = ([] if id_ is None else [id_] for id_ in special_tokens)
    begins = True
    for batch in _batches(runs):
        texts = [run.lead + (run.text.removesuffix("\n") if run.ends and end else run.text) for run in batch]
        for run, encoding in zip(batch, tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True):
            ids = encoding.ids[run.lead_ids :]
            if begins:
                ids = start + ids
            if run.ends:
                ids += end
            yield ids, run.ends
            begins = run.ends


def count_bytes(tokenizer: "Tokenizer", special_tokens: SpecialTokens, tokens: Integer[np.ndarray, " n"]) -> int:
    """Returns the size of the text that these ids spell, with one byte for each end token."""

    def size(ids: list[int]) -> int:
        # Half a character decodes to a replacement, which is longer.
        return len(tokenizer.decode(ids).rstrip("\ufffd").encode())

    total = 0
    lead: list[int] = []  # The last ids of a document that goes on, since decoders treat the start of a text apart.
    for first in range(0, len(tokens), _IDS_AT_ONCE):
        ids = [id_ for id_ in tokens[first : first + _IDS_AT_ONCE].tolist() if id_ != special_tokens.start]
        for is_end, group in itertools.groupby(ids, lambda id_: id_ == special_tokens.end):
            run = list(group)
            total += len(run) if is_end else size(lead + run) - size(lead)
            lead = [] if is_end else (lead + run)[-16:]
    return total
