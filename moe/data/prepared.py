"""Split text or token files as the tokens that a run trains and evaluates on, through the cache."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int, Integer
from tqdm import tqdm

from moe.data import chats, encoding, store, token_files
from moe.data import tokenizer as tokenizing
from moe.data.cache import About, cached, content_hash
from moe.data.file_sets import PARTS, Entry, FileSet, digest_of
from moe.data.special_tokens import SpecialTokens
from moe.errors import UsageError, warn

_COUNTED_AT_ONCE = 1 << 24


class Joined:
    """Arrays of tokens end to end, without a copy."""

    def __init__(self, parts: Sequence["Tokens"]) -> None:
        self._parts = parts
        self._firsts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, places: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        owners = np.searchsorted(self._firsts, places, side="right") - 1
        found = np.empty(places.shape, np.int32)
        for owner in np.unique(owners):
            found[owners == owner] = self._parts[owner][places[owners == owner] - self._firsts[owner]]
        return found


Tokens: TypeAlias = np.ndarray | Joined


class HeldOutTokens(NamedTuple):
    tokens: Tokens
    text_bytes: int | None  # Unknown for token files without their tokenizer.
    scored: int  # The tokens that are no start token, or in a chat those that have a weight.
    sha256: str  # Before tokenising.
    has_chats: bool = False


class Prepared(NamedTuple):
    train: Integer[np.ndarray, " tokens"]
    held_out: HeldOutTokens
    vocab_size: int
    sha256: str
    tally: chats.Tally | None = None  # Of the chats that are trained on.
    end_tokens: Sequence[int] = ()  # Those that end the turns of chats.


def hash_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def vocab_size_of(tokenizer_file: Path | None) -> int:
    return tokenizing.vocab_size(tokenizing.read_tokenizer(tokenizer_file)) if tokenizer_file else tokenizing.BYTE_IDS


def _shown(passages: Iterator[encoding.Passage], bar: tqdm) -> Iterator[encoding.Passage]:
    for passage in passages:
        yield passage
        bar.update(len(passage.text.encode()))


def _training_text(entry: Entry) -> store.Pieces:
    if not entry.has_chats:
        return store.pieces(entry.folder / "train")
    return (
        (own["content"].encode(), True) for chat in chats.read_stored(entry.folder / "train") for own in chat.messages
    )


def trained_bpe(texts: Sequence[Entry], size: int) -> Path:
    """Returns the `tokenizer.json` that is learned from the training split of all these."""

    def train(folder: Path) -> About:
        total = sum(text.size("train") for text in texts)
        pieces = itertools.chain.from_iterable(map(_training_text, texts))
        with store.progress_bar("Training the tokenizer", total) as bar:
            passages = (passage.text for passage in _shown(encoding.passages(pieces), bar))
            tokenizing.train_bpe(passages, total, size).save(str(folder / "tokenizer.json"), pretty=False)
        return {}

    folder, _ = cached(["bpe", [text.folder.name for text in texts], size], train)
    return folder / "tokenizer.json"


def _tokenised(file_set: FileSet, text: Entry, tokenizer_file: Path, special_tokens: SpecialTokens) -> Entry:
    def tokenise(folder: Path) -> About:
        tokenizer = tokenizing.read_tokenizer(tokenizer_file)
        dtype = "<u2" if tokenizing.vocab_size(tokenizer) <= 1 << 16 else "<u4"
        with store.progress_bar("Tokenising", sum(map(text.size, PARTS))) as bar:
            for part, limit in zip(PARTS, (file_set.max_tokens, None), strict=True):
                passages = _shown(file_set.passages(store.pieces(text.folder / part), tokenizer), bar)
                written = 0
                with (folder / f"{part}.bin").open("wb") as file:
                    for ids, _ in encoding.encode(tokenizer, special_tokens, passages):
                        file.write(np.array(ids, dtype).data)
                        written += len(ids)
                        if limit and written > limit:
                            break
        return {"dtype": dtype, "sha256": digest_of(folder, *PARTS)}

    return Entry(*cached([text.folder.name, content_hash(tokenizer_file), special_tokens], tokenise))


def _held_out_bytes(ids: Entry, tokenizer_file: Path, special_tokens: SpecialTokens) -> int:
    """Returns the size of the text that the held-out ids of token files spell."""

    def count(_: Path) -> About:
        tokenizer = tokenizing.read_tokenizer(tokenizer_file)
        return {"bytes": encoding.count_bytes(tokenizer, special_tokens, ids.tokens("held_out"))}

    _, about = cached(["bytes", ids.folder.name, content_hash(tokenizer_file), special_tokens], count)
    return about["bytes"]


def prepare(
    file_set: FileSet, read: Entry, name: str | None, file: Path | None, special_tokens: SpecialTokens
) -> Prepared:
    """Returns the tokens of a set that has been `read`. `name` and `file` are the tokenizer's."""
    entry = read
    vocab_size = vocab_size_of(file)
    text_bytes: int | None = read.size("held_out")
    if file_set.are_tokens:
        holder, largest = max(read.about["largest"].items(), key=lambda item: item[1])
        if file_set.files:
            _warn_of_absent_tokens(file_set.key, read.tokens("train"), special_tokens)
        if name is None:
            vocab_size, text_bytes = largest + 1, None
        elif largest >= vocab_size:
            raise UsageError(
                f"{holder} holds the id {largest}, beyond the {vocab_size:,} of data.tokenizer={name}. "
                f"If the tokenizer is right and the file has no header: {token_files.SAY_THE_WIDTH}"
            )
        else:
            text_bytes = _held_out_bytes(read, file, special_tokens) if file else len(read.tokens("held_out"))
    elif file is not None:
        entry = _tokenised(file_set, read, file, special_tokens)
    elif special_tokens != SpecialTokens():
        raise UsageError("Bytes have no start or end token: a document ends in a newline. Name a data.tokenizer.")
    train, sha256 = entry.tokens("train"), entry.about["sha256"]
    if file_set.max_tokens and len(train) > file_set.max_tokens:
        train, sha256 = train[: file_set.max_tokens], hash_of(sha256, file_set.max_tokens)
    tokens = entry.tokens("held_out")
    held_out = HeldOutTokens(
        tokens, text_bytes, len(tokens) - _count(tokens, special_tokens.start), read.about["held_out_sha256"]
    )
    return Prepared(train, held_out, vocab_size, sha256)


def _warn_of_absent_tokens(key: str, tokens: Integer[np.ndarray, " n"], special_tokens: SpecialTokens) -> None:
    """Warns of a start or end token that evaluation and generation would rest on, and that training never shows."""
    sample = tokens[:_COUNTED_AT_ONCE]
    for name, id_ in special_tokens.as_keys().items():
        if id_ is not None and id_ not in sample:
            warn(
                f"data.{name} is {id_}, and the first {len(sample):,} tokens of {key} hold none. "
                "Set it to what marks their documents, or to null."
            )


def _count(tokens: Integer[np.ndarray, " n"], id_: int | None) -> int:
    if id_ is None:
        return 0
    firsts = range(0, len(tokens), _COUNTED_AT_ONCE)
    return sum(int(np.count_nonzero(tokens[first : first + _COUNTED_AT_ONCE] == id_)) for first in firsts)
