"""All the data of a run: its sources, its held-out tokens and its named sets, mapped from the cache."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe.data import chat_rows, copying, preparing, roles, splitting, token_files
from moe.data import markers as marking
from moe.data import tokenizer as tokenizing
from moe.data.chat_rows import Chats
from moe.data.markers import AUTO, Choice, Markers
from moe.data.prepared import HeldOut, Prepared, hash_of
from moe.data.preparing import Entry, Request
from moe.data.sampler import Joined, Source, Tokens
from moe.data.splitting import VAL_PATH, Files, Named, Places
from moe.data.versions import NEWEST, RULES
from moe.errors import UsageError, warn

_COUNTED_AT_ONCE = 1 << 24


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: Tokens
    sources: list[Source]  # The parts of `train`.
    held_out: HeldOut
    val_sets: dict[str, HeldOut]
    files: int
    documents: int
    vocab_size: int  # Every id is below it.
    tokenizer_file: Path | None
    markers: Markers
    sha256: str  # Of the tokens, and of a mix's weights.
    history: Path  # What it trains on.
    trained_before: Path | None  # What the runs before it did.
    chats: Chats | None = None

    @property
    def trains_on_chats(self) -> bool:
        return self.chats is not None and bool(self.chats.tallies)

    @property
    def hashes(self) -> dict[str, str]:
        return {"sha256": self.sha256, "held_out_sha256": self.held_out.sha256}


class _Encoding(NamedTuple):
    """The keys that turn text and chats into tokens."""

    tokenizer: str | None
    bpe_size: int
    markers: Markers
    chat_template: str | None
    scores_all: bool
    seq_len: int
    day: datetime.date | None


def load_corpus(
    path: Places | None,
    val_fraction: float,
    *,
    val_path: Places | None = None,
    mix: Named | None = None,
    val_sets: Named | None = None,
    column: str = "text",
    token_dtype: str | None = None,
    max_tokens: int | None = None,
    tokenizer: str | None = None,
    bpe_size: int = 4096,
    start_token: Choice = AUTO,
    end_token: Choice = AUTO,
    cut: Sequence[str] = (),
    version: int = NEWEST,
    chat_template: str | None = None,
    chat_loss: str = "assistant",
    seq_len: int = 2048,
    day: datetime.date | None = None,
    trained_before: Path | None = None,
) -> Corpus:
    """Takes the `data` keys of a config. Chats are packed to `seq_len`, and rendered as on that `day`.

    Nothing that the history `trained_before` lists is held out.
    """
    markers = marking.of_tokenizer(tokenizer, start_token, end_token, RULES[version])
    files = Files(path, val_fraction, val_path, mix, val_sets, column, token_dtype, max_tokens, cut, version)
    trained, requests = files.trained, files.requests(markers.end)
    encoding = _Encoding(tokenizer, bpe_size, markers, chat_template, chat_loss == "all", seq_len, day)
    entries, tokenizer_file, prepared, found = _prepare_all(requests, trained_before, encoding)
    parts = [prepared[key] for key in trained]
    main = [prepared.get(splitting.validation_of(key), prepared[key]) for key in trained]
    main = [prepared[VAL_PATH]] if VAL_PATH in prepared else main
    mixed = _sources(trained, parts)
    shares = [str(source.share) for source in mixed]
    return Corpus(
        train=Joined([part.train for part in parts]) if mix else parts[0].train,
        sources=mixed,
        held_out=_joined([part.held_out for part in main], seq_len),
        val_sets={name: prepared[f"data.val_sets.{name}"].held_out for name in val_sets or {}},
        files=sum(entry.about["files_read"] for entry in entries.values()),
        documents=sum(entry.about["documents"] for entry in entries.values()),
        vocab_size=max(part.vocab_size for part in prepared.values()),
        tokenizer_file=tokenizer_file,
        markers=markers,
        sha256=hash_of([part.sha256 for part in (*parts, *main)], shares) if mix else parts[0].sha256,
        history=preparing.history_of(list(entries.values())),
        trained_before=trained_before,
        chats=found,
    )


def _prepare_all(
    requests: Mapping[str, Request], trained_before: Path | None, encoding: _Encoding
) -> tuple[dict[str, Entry], Path | None, dict[str, Prepared], Chats | None]:
    """Returns each source as it was read, the tokenizer's file, each source as tokens, and what the chats share."""
    tokenizer, bpe_size, markers, chat_template, scores_all, seq_len, day = encoding
    entries = splitting.read(requests, trained_before)
    examples = {bool(entry.about["largest"]): key for key, entry in entries.items()}
    if tokenizer is None and len(examples) > 1:
        raise UsageError(f"{examples[True]} has token ids and {examples[False]} text. Name their data.tokenizer.")
    file = _tokenizer_file(tokenizer, bpe_size, [entries[key] for key, own in requests.items() if own.files])
    prepared, found = {}, None
    for key, request in requests.items():
        if not entries[key].has_chats:
            prepared[key] = _prepare(request, entries[key], tokenizer, file, markers)
            continue
        found = found or chat_rows.with_template(chat_template, tokenizer, file, markers, day, request.reading.rules)
        try:
            prepared[key], found = chat_rows.prepare(request, entries[key], file, found, scores_all, seq_len)
        except chat_rows.NoneHeldOutFits:
            again = {**requests, key: dataclasses.replace(request, holds_shortest=request.holds_shortest + 1)}
            return _prepare_all(again, trained_before, encoding)
    return entries, file, prepared, found


def _tokenizer_file(name: str | None, bpe_size: int, trained_on: Sequence[Entry]) -> Path | None:
    if name is None or name == tokenizing.BYTES:
        return None
    if name != tokenizing.BPE:
        return tokenizing.find_tokenizer(name)
    if any(entry.about["largest"] for entry in trained_on):
        raise UsageError(f"data.tokenizer={name} is trained on text, and the data holds token files.")
    return preparing.trained_bpe(trained_on, bpe_size)


def _prepare(request: Request, read: Entry, name: str | None, file: Path | None, markers: Markers) -> Prepared:
    entry = read
    vocab_size = tokenizing.vocab_size(tokenizing.read_tokenizer(file)) if file else tokenizing.BYTE_IDS
    text_bytes: int | None = read.size("held_out")
    if copying.are_tokens([*request.files, *request.held_out_files], request.reading):
        holder, largest = max(read.about["largest"].items(), key=lambda item: item[1])
        if request.files and request.reading.rules.marks_documents:
            _warn_of_absent_markers(request.key, read.tokens("train"), markers)
        if name is None:
            vocab_size, text_bytes = largest + 1, None
        elif largest >= vocab_size:
            raise UsageError(
                f"{holder} holds the id {largest}, beyond the {vocab_size:,} of data.tokenizer={name}. "
                f"If the tokenizer is right and the file has no header: {token_files.SAY_THE_WIDTH}"
            )
        else:
            text_bytes = preparing.held_out_bytes(read, file, markers) if file else len(read.tokens("held_out"))
    elif file is not None:
        entry = preparing.tokenised(read, file, markers, request)
    elif markers != Markers():
        raise UsageError("Bytes have no start or end token: a document ends in a newline. Name a data.tokenizer.")
    train, sha256 = entry.tokens("train"), entry.about["sha256"]
    if request.max_tokens and len(train) > request.max_tokens:
        train, sha256 = train[: request.max_tokens], hash_of(sha256, request.max_tokens)
    tokens = entry.tokens("held_out")
    held_out = HeldOut(tokens, text_bytes, len(tokens) - _count(tokens, markers.start), read.about["held_out_sha256"])
    return Prepared(train, held_out, vocab_size, sha256)


def _warn_of_absent_markers(key: str, tokens: np.ndarray, markers: Markers) -> None:
    """Evaluation and generation would rest on a token that training never shows."""
    sample = tokens[:_COUNTED_AT_ONCE]
    for name, id_ in markers.as_keys().items():
        if id_ is not None and id_ not in sample:
            warn(
                f"data.{name} is {id_}, and the first {len(sample):,} tokens of {key} hold none. "
                "Set it to what marks their documents, or to null."
            )


def _count(tokens: np.ndarray, id_: int | None) -> int:
    if id_ is None:
        return 0
    firsts = range(0, len(tokens), _COUNTED_AT_ONCE)
    return sum(int(np.count_nonzero(tokens[first : first + _COUNTED_AT_ONCE] == id_)) for first in firsts)


def _sources(trained: Named, parts: Sequence[Prepared]) -> list[Source]:
    weights = [Fraction(str(keys.get("weight", 1))) for keys in trained.values()]
    found, first = [], 0
    for key, weight, part in zip(trained, weights, parts, strict=True):
        found.append(Source(key, first, len(part.train), weight / sum(weights), part.sha256))
        first += len(part.train)
    return found


def _end_to_end(parts: Sequence[HeldOut], seq_len: int) -> Joined:
    """Chats come after any text, with each row at the start of a window."""
    texts = [part.tokens for part in parts if not part.has_chats]
    rows = [np.asarray(part.tokens)[:-1] for part in parts if part.has_chats]
    if not rows:
        return Joined(texts)
    filler = np.full(-sum(map(len, texts)) % seq_len, roles.PADDING)
    return Joined([*texts, filler, *rows, np.array([roles.PADDING])])


def _joined(parts: Sequence[HeldOut], seq_len: int) -> HeldOut:
    if len(parts) == 1:
        return parts[0]
    sizes = [part.text_bytes for part in parts if part.text_bytes is not None]
    return HeldOut(
        _end_to_end(parts, seq_len),
        sum(sizes) if len(sizes) == len(parts) else None,
        sum(part.scored for part in parts),
        hash_of([part.sha256 for part in parts]),
        any(part.has_chats for part in parts),
    )
