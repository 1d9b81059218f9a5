"""A source of chats as packed rows, through the cache."""

import collections
import dataclasses
import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from moe.data import chats, packing, roles, template
from moe.data import tokenizer as tokenizing
from moe.data.cache import About, cached, content_hash
from moe.data.markers import Markers
from moe.data.prepared import HeldOut, Prepared, hash_of
from moe.data.preparing import PARTS, Entry, Request, digest_of
from moe.data.template import ChatTemplate
from moe.data.versions import Rules
from moe.errors import UsageError, note, warn
from moe.files import progress_pace

_ANY_DAY = datetime.date(2000, 1, 1)
_MOST_RETRIES = 8  # Each holds out one more of the shortest conversations, which may have no answer.


class NoneHeldOutFits(Exception):
    """The conversations that chance holds out of a source are all too long, or have nothing to score."""


class Chats(NamedTuple):
    template: ChatTemplate
    markers: Markers
    end_tokens: list[int]
    tallies: dict[str, chats.Tally]  # Of the training part of each source.


def packed_chats(
    text: Entry,
    tokenizer_file: Path | None,
    template: ChatTemplate,
    markers: Markers,
    rules: Rules,
    scores_all: bool,
    seq_len: int,
    max_tokens: int | None,
) -> Entry:
    """Each part is whole rows, and then the one token more that the last window takes."""

    def pack(folder: Path) -> About:
        tokenizer = tokenizing.read_tokenizer(tokenizer_file) if tokenizer_file else None
        form = chats.ChatFormat(template, tokenizer, markers, rules)
        tallies: dict[str, chats.Tally] = {part: collections.Counter() for part in PARTS}
        for part, tally in tallies.items():
            usable = form.usable(text.folder / part, tally, scores_all=scores_all, limit=seq_len)
            if max_tokens and part == "train":
                usable = packing.up_to(usable, max_tokens)
            with (
                (folder / f"{part}.bin").open("wb") as file,
                tqdm(usable, "Tokenising", unit=" chats", delay=2, mininterval=progress_pace()) as shown,
            ):
                file.writelines(row.astype("<i4").tobytes() for row in packing.packed(shown, seq_len))
                file.write(np.array([roles.PADDING] * bool(tally["kept"]), "<i4").tobytes())
        return {"dtype": "<i4", "sha256": digest_of(folder, *PARTS), "tallies": tallies, "end_tokens": form.end_tokens}

    day = template.is_dated and str(template.day)
    of_template = [template.source, template.for_tools, sorted(template.tokens.items()), template.special, day]
    of_tokenizer = tokenizer_file and content_hash(tokenizer_file)
    facts = ["chats", text.folder.name, of_tokenizer, of_template, markers, rules, scores_all, seq_len, max_tokens]
    return Entry(*cached(facts, pack))


def with_template(
    named: str | None,
    tokenizer: str | None,
    file: Path | None,
    markers: Markers,
    day: datetime.date | None,
    rules: Rules,
) -> Chats:
    """Returns what all sources of chats share, before any is prepared."""
    folder = template.folder_of(tokenizer, rules) if file and tokenizer and tokenizer != tokenizing.BPE else None
    found = template.find_template(named, folder, tokenizing.read_tokenizer(file) if file else None, markers, rules)
    return Chats(dataclasses.replace(found, day=day or datetime.date.today()), markers, [], {})


def prepare(
    request: Request, read: Entry, file: Path | None, found: Chats, scores_all: bool, seq_len: int
) -> tuple[Prepared, Chats]:
    def packed(template: ChatTemplate) -> Entry:
        return packed_chats(
            read, file, template, found.markers, request.reading.rules, scores_all, seq_len, request.max_tokens
        )

    # What identifies the data must not change overnight, or a sweep would do all its runs again.
    entry, timeless = packed(found.template), packed(dataclasses.replace(found.template, day=_ANY_DAY))
    trained, held_out = (collections.Counter(entry.about["tallies"][part]) for part in ("train", "held_out"))
    can_retry = request.fraction and trained["kept"] > 1 and request.holds_shortest < _MOST_RETRIES
    if can_retry and held_out and not held_out["kept"]:
        raise NoneHeldOutFits
    for where, tally in {request.key: trained, f"{request.key}, held out": held_out}.items():
        if tally:
            chats.report(where, tally, f"train.seq_len={seq_len}")
    if trained and not found.template.source:
        note(f"{request.key}: the model has no chat template, so each completion directly follows its prompt.")
    elif trained and not entry.about["end_tokens"] and request.reading.rules.reads_chats_whole:
        raise UsageError(
            f"{request.key}: the chat template and the tokenizer have no end token, so no model could learn to stop. "
            "Set data.end_token, or give a template that ends a turn with a token."
        )
    elif trained and not entry.about["end_tokens"]:
        warn(f"{request.key}: this data.version adds no end token to the chat template, so no model learns to stop.")
    scored_text = hash_of(read.about["held_out_sha256"], scores_all, timeless.about["tallies"]["held_out"].get("kept"))
    own = HeldOut(entry.tokens("held_out"), held_out["bytes"], held_out["scored"], scored_text, has_chats=True)
    vocab_size = tokenizing.vocab_size(tokenizing.read_tokenizer(file)) if file else tokenizing.BYTE_IDS
    tallies = found.tallies | ({request.key: trained} if trained else {})
    prepared = Prepared(entry.tokens("train"), own, vocab_size, timeless.about["sha256"])
    end_tokens = list(dict.fromkeys([*found.end_tokens, *entry.about["end_tokens"]]))
    return prepared, found._replace(end_tokens=end_tokens, tallies=tallies)
