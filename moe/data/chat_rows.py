"""Split chats as packed rows of tokens, through the cache."""

import bisect
import collections
import dataclasses
import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from moe.data import chats, roles
from moe.data.cache import About, cached, content_hash
from moe.data.file_sets import PARTS, Entry, FileSet, digest_of
from moe.data.prepared import HeldOutTokens, Prepared, hash_of, vocab_size_of
from moe.data.roles import Marked
from moe.data.special_tokens import SpecialTokens
from moe.data.template import ChatTemplate
from moe.data.tokenizer import read_tokenizer
from moe.errors import UsageError, note
from moe.files import progress_pace

_PACKED_AT_ONCE = 4096  # Conversations.
_ANY_DAY = datetime.date(2000, 1, 1)
_MOST_RETRIES = 8  # Each holds out one more of the shortest conversations, which may have no answer.


class NoneHeldOutFits(Exception):
    """The conversations that chance holds out of a set are all too long, or have nothing to score."""


class Chats(NamedTuple):
    template: ChatTemplate
    special_tokens: SpecialTokens
    end_tokens: list[int]
    tallies: dict[str, chats.Tally]  # Of the training split of each part.


def packed(conversations: Iterable[Marked], seq_len: int) -> Iterator[Int[np.ndarray, " seq"]]:
    """Yields rows with padding at their end. The longest goes first, each into the fullest row that has room."""
    stream = iter(conversations)
    while some := sorted(itertools.islice(stream, _PACKED_AT_ONCE), key=len, reverse=True):
        rows: list[list[Marked]] = []
        rooms: list[tuple[int, int]] = []  # What is left of each row, and which it is.
        for tokens in some:
            if (at := bisect.bisect_left(rooms, (len(tokens), 0))) == len(rooms):
                rooms.append((seq_len, len(rows)))
                rows.append([])
            room, row = rooms.pop(at)
            rows[row].append(tokens)
            bisect.insort(rooms, (room - len(tokens), row))
        for joined in map(np.concatenate, rows):
            yield np.pad(joined, (0, seq_len - len(joined)), constant_values=roles.PADDING)


def _up_to(conversations: Iterable[Marked], tokens: float) -> Iterator[Marked]:
    """Yields conversations up to the one that reaches so many tokens."""
    for own in conversations:
        yield own
        if (tokens := tokens - len(own)) <= 0:
            return


@dataclasses.dataclass(frozen=True)
class Packer:
    """Renders, tokenises and packs the chats of a run."""

    template: ChatTemplate
    tokenizer_file: Path | None
    special_tokens: SpecialTokens
    scores_all: bool
    seq_len: int

    FORMAT: ClassVar[type[chats.ChatFormat]] = chats.ChatFormat

    def _rows(self, text: Entry, template: ChatTemplate, max_tokens: int | None) -> Entry:
        """Returns an entry whose splits are whole rows, and then the one token more that the last window takes."""

        def pack(folder: Path) -> About:
            tokenizer = read_tokenizer(self.tokenizer_file) if self.tokenizer_file else None
            form = self.FORMAT(template, tokenizer, self.special_tokens)
            tallies: dict[str, chats.Tally] = {part: collections.Counter() for part in PARTS}
            for part, tally in tallies.items():
                usable = form.usable(text.folder / part, tally, scores_all=self.scores_all, limit=self.seq_len)
                if max_tokens and part == "train":
                    usable = _up_to(usable, max_tokens)
                with (
                    (folder / f"{part}.bin").open("wb") as file,
                    tqdm(usable, "Tokenising", unit=" chats", delay=2, mininterval=progress_pace()) as shown,
                ):
                    file.writelines(row.astype("<i4").tobytes() for row in packed(shown, self.seq_len))
                    file.write(np.array([roles.PADDING] * bool(tally["kept"]), "<i4").tobytes())
            sha256 = digest_of(folder, *PARTS)
            return {"dtype": "<i4", "sha256": sha256, "tallies": tallies, "end_tokens": form.end_tokens}

        day = template.is_dated and str(template.day)
        facts = [self.FORMAT.__name__, text.folder.name, self.tokenizer_file and content_hash(self.tokenizer_file)]
        of_template = [template.source, template.for_tools, sorted(template.tokens.items()), template.special, day]
        return Entry(
            *cached([facts, of_template, self.special_tokens, self.scores_all, self.seq_len, max_tokens], pack)
        )

    def without_end_token(self, key: str) -> None:
        raise UsageError(
            f"{key}: the chat template and the tokenizer have no end token, so no model could learn to stop. "
            "Set data.end_token, or give a template that ends a turn with a token."
        )

    def prepare(self, file_set: FileSet, read: Entry) -> Prepared:
        key, entry = file_set.key, self._rows(read, self.template, file_set.max_tokens)
        # What identifies the data must not change overnight, or a sweep would do all its runs again.
        timeless = self._rows(read, dataclasses.replace(self.template, day=_ANY_DAY), file_set.max_tokens)
        trained, held_out = (collections.Counter(entry.about["tallies"][part]) for part in PARTS)
        can_retry = file_set.fraction and trained["kept"] > 1 and file_set.holds_shortest < _MOST_RETRIES
        if can_retry and held_out and not held_out["kept"]:
            raise NoneHeldOutFits
        for where, tally in {key: trained, f"{key}, held out": held_out}.items():
            if tally:
                chats.report(where, tally, f"train.seq_len={self.seq_len}")
        if trained and not self.template.source:
            note(f"{key}: the model has no chat template, so each completion directly follows its prompt.")
        elif trained and not entry.about["end_tokens"]:
            self.without_end_token(key)
        kept = timeless.about["tallies"]["held_out"].get("kept")
        scored_text = hash_of(read.about["held_out_sha256"], self.scores_all, kept)
        return Prepared(
            train=entry.tokens("train"),
            held_out=HeldOutTokens(entry.tokens("held_out"), held_out["bytes"], held_out["scored"], scored_text, True),
            vocab_size=vocab_size_of(self.tokenizer_file),
            sha256=timeless.about["sha256"],
            tally=trained,
            end_tokens=entry.about["end_tokens"],
        )

    def summary(self, prepared: Mapping[str, Prepared]) -> Chats:
        end_tokens = list(dict.fromkeys(id_ for part in prepared.values() for id_ in part.end_tokens))
        tallies = {key: part.tally for key, part in prepared.items() if part.tally}
        return Chats(self.template, self.special_tokens, end_tokens, tallies)
