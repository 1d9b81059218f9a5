"""All the data of a run: its sources, its held-out tokens and its named sets, mapped from the cache."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from moe.data import chat_rows, copying, preparing, roles, sources, token_files
from moe.data import markers as marking
from moe.data import tokenizer as tokenizing
from moe.data.chat_rows import Chats
from moe.data.kinds import Reading
from moe.data.markers import AUTO, Choice, Markers
from moe.data.places import DataFile
from moe.data.prepared import HeldOut, Prepared, hash_of
from moe.data.preparing import Entry, Request
from moe.data.sampler import Joined, Source, Tokens
from moe.data.versions import NEWEST, RULES
from moe.errors import UsageError, counted, note, warn

Places = str | Sequence[str]
Named = Mapping[str, Mapping[str, Any]]  # Each has a path, and may have a column. One of a mix also has a weight.

_COUNTED_AT_ONCE = 1 << 24
_VAL_PATH = "data.val_path"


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
    cut: list[str]  # What `data.cut` must be for a run that goes on from one on this corpus.
    chats: Chats | None = None

    @property
    def trains_on_chats(self) -> bool:
        return self.chats is not None and bool(self.chats.tallies)

    @property
    def hashes(self) -> dict[str, str]:
        return {"sha256": self.sha256, "held_out_sha256": self.held_out.sha256}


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
) -> Corpus:
    """The arguments are the `data` keys of a config. Chats are packed to `seq_len`, and rendered as on that `day`."""
    if mix and path is not None:
        raise UsageError("data.mix and data.path both name the training data. Set one of them to null.")
    rules = RULES[version]
    markers = marking.of_tokenizer(tokenizer, start_token, end_token, rules)
    held_out = {f"data.val_sets.{name}": keys for name, keys in (val_sets or {}).items()}
    if val_path:
        held_out[_VAL_PATH] = {"path": val_path}
    trained = {f"data.mix.{name}": keys for name, keys in sorted((mix or {}).items())}
    trained = trained or {"data.path": {"path": path or str(sources.default_folder())}}
    like = Request("", Reading(column, token_dtype, rules), fraction=0 if val_path else val_fraction)
    like = dataclasses.replace(like, max_tokens=max_tokens, cut=sorted(int(digest, 16) for digest in cut))
    requests = _requests(trained, held_out, like, markers.end if rules.keeps_sides else None)

    entries = _read(requests, compares=rules.keeps_sides)
    examples = {bool(entry.about["largest"]): key for key, entry in entries.items()}
    if tokenizer is None and len(examples) > 1:
        raise UsageError(f"{examples[True]} has token ids and {examples[False]} text. Name their data.tokenizer.")
    tokenizer_file = _tokenizer_file(tokenizer, bpe_size, [entries[key] for key in trained])
    prepared, found = {}, None
    for key, entry in entries.items():
        if not entry.has_chats:
            prepared[key] = _prepare(requests[key], entry, tokenizer, tokenizer_file, markers)
            continue
        found = found or chat_rows.with_template(chat_template, tokenizer, tokenizer_file, markers, day, rules)
        prepared[key], found = chat_rows.prepare(
            requests[key], entry, tokenizer_file, found, chat_loss == "all", seq_len
        )
    parts = [prepared[key] for key in trained]
    main = [prepared.get(_validation_of(key), prepared[key]) for key in trained]
    main = [prepared[_VAL_PATH]] if _VAL_PATH in prepared else main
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
        cut=sorted({*cut, *(f"{digest:016x}" for entry in entries.values() for digest in entry.about["cut"])}),
        chats=found,
    )


def _validation_of(key: str) -> str:
    return f"the validation split of {key}"


def _requests(trained: Named, held_out: Named, like: Request, end_token: int | None) -> dict[str, Request]:
    """Files that are held out are taken out of those that are trained on. `like` has what all sources share."""
    rules = like.reading.rules

    def reading_of(keys: Mapping[str, Any]) -> Reading:
        return dataclasses.replace(like.reading, column=keys.get("column", like.reading.column))

    requests = {}
    for key, keys in held_out.items():
        reading = reading_of(keys)
        if key != _VAL_PATH and not rules.knows_formats:  # No run of version 1 began with named sets.
            reading = dataclasses.replace(reading, rules=RULES[2])
        requests[key] = Request(key, reading, held_out_files=sources.find_files(key, keys["path"], reading))
    taken = {file.address: key for key, request in requests.items() for file in request.held_out_files}
    found = {key: sources.find_splits(key, keys["path"], reading_of(keys)) for key, keys in trained.items()}
    for key, (_, validation) in found.items():
        if validation and _VAL_PATH not in held_out:
            name = _validation_of(key)
            requests[name] = Request(name, reading_of(trained[key]), held_out_files=validation)
            taken = {file.address: name for file in validation} | taken
    for key, (every, validation) in found.items():
        if not (files := [file for file in every if file.address not in taken]):
            raise UsageError(f"{taken[every[0].address]} covers every file of {key}, so nothing is left to train on.")
        fraction = 0 if validation else like.fraction
        requests[key] = dataclasses.replace(
            like, key=key, reading=reading_of(trained[key]), files=files, fraction=fraction
        )
    if not rules.keeps_sides and {"data.path", _VAL_PATH} <= requests.keys():  # A stored run has one hash for both.
        own = requests.pop(_VAL_PATH).held_out_files
        requests["data.path"] = dataclasses.replace(requests["data.path"], held_out_files=own)
    return {key: _with_end_token(request, end_token) for key, request in requests.items()}


def _with_end_token(request: Request, end_token: int | None) -> Request:
    """Text has no use for it, and is read once for all tokenizers."""
    are_tokens = copying.are_tokens([*request.files, *request.held_out_files], request.reading)
    return dataclasses.replace(request, end_token=end_token if are_tokens else None)


def _read(requests: Mapping[str, Request], *, compares: bool) -> dict[str, Entry]:
    """If it `compares` documents, no source trains on one that is held out anywhere."""
    identities = {key: request.identities() for key, request in requests.items()}
    trained_on: dict[str, DataFile] = {}
    for key, request in requests.items():
        trained_on |= dict(zip(identities[key][0], request.files, strict=True))
    for request, (_, of_held_out) in zip(requests.values(), identities.values(), strict=True):
        for file, identity in zip(request.held_out_files, of_held_out, strict=True):
            if identity in trained_on:
                raise UsageError(
                    f"The held-out {file} holds a copy of {trained_on[identity]}, which is trained on. Remove one."
                )
    first = {key: preparing.read(request, identities[key]) for key, request in requests.items()}
    entries = dict(first)
    for key, request in requests.items():
        copying.note_textless(first[key].about["textless"], request.reading.column, first[key].has_chats)
        others = [entry for other, entry in first.items() if other != key]
        if compares and request.files and others and (leaks := preparing.leaks(first[key], others)):
            note(f"{key}: left out {counted(len(leaks), 'document')} that other data holds out.")
            entries[key] = preparing.read(dataclasses.replace(request, left_out=leaks), identities[key])
    return entries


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
