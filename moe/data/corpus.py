"""All the files of a run as tokens: those to train on, the held-out ones and the named sets, mapped from the cache."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from moe.data import finding, readers, roles, template
from moe.data import special_tokens as specials
from moe.data import tokenizer as tokenizing
from moe.data.chat_rows import Chats, NoneHeldOutFits, Packer
from moe.data.conversations import Conversation
from moe.data.file_sets import Entry, FileSet, history_of, read_all
from moe.data.finding import TRAIN, VALIDATION, Finder, Paths
from moe.data.prepared import HeldOutTokens, Joined, Prepared, Tokens, hash_of, prepare, trained_bpe
from moe.data.readers import Reader
from moe.data.record import Record, Recorder
from moe.data.special_tokens import AUTO, Choice, SpecialTokens
from moe.data.template import ChatTemplate
from moe.data.versions import NEWEST, RULES
from moe.errors import UsageError
from moe.files import is_url

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Part = Mapping[str, Any]  # It has a path, and may have a column. One of a mix may also have a weight.

VAL_PATH = "data.val_path"


@dataclasses.dataclass(frozen=True)
class Corpus:
    parts: dict[str, Prepared]  # Those that are trained on, under their dotted keys.
    held_out: HeldOutTokens
    val_sets: dict[str, HeldOutTokens]
    files: int
    documents: int
    vocab_size: int  # Every id is below it.
    tokenizer_file: Path | None
    special_tokens: SpecialTokens
    sha256: str  # Of the tokens, and of a mix's weights.
    history: Path  # What it trains on.
    trained_before: Path | None  # What the runs before it did.
    record: Record  # What was decided about the files.
    chats: Chats | None = None

    @property
    def train(self) -> Tokens:
        first, *others = (part.train for part in self.parts.values())
        return Joined([first, *others]) if others else first

    @property
    def trains_on_chats(self) -> bool:
        return self.chats is not None and bool(self.chats.tallies)

    @property
    def hashes(self) -> dict[str, str]:
        return {"sha256": self.sha256, "held_out_sha256": self.held_out.sha256}


def load_corpus(path: Paths | None, val_fraction: float, *, version: int = NEWEST, **keys: Any) -> Corpus:
    """Returns the corpus that the `data` keys of a config describe. `keys` are the fields of `Loader`."""
    return RULES[version].loader(path, val_fraction, **keys).load()


@dataclasses.dataclass(frozen=True)
class Loader:
    """The steps from the `data` keys of a config to its corpus.

    Attributes:
      seq_len: Chats are packed to it.
      day: The date that a chat template prints.
      trained_before: The history of earlier runs. Nothing in it is held out.
      record: That of an earlier run, which is followed for files that are still the same.
    """

    path: Paths | None
    val_fraction: float
    val_path: Paths | None = None
    mix: Mapping[str, Part] | None = None
    val_sets: Mapping[str, Part] | None = None
    column: str = "text"
    token_dtype: str | None = None
    max_tokens: int | None = None
    tokenizer: str | None = None
    bpe_size: int = 4096
    start_token: Choice = AUTO
    end_token: Choice = AUTO
    cut: Sequence[str] = ()
    chat_template: str | None = None
    chat_loss: str = "assistant"
    seq_len: int = 2048
    day: datetime.date | None = None
    trained_before: Path | None = None
    record: Record | None = None

    VERSION: ClassVar[int] = NEWEST
    READER: ClassVar[type[Reader]] = Reader
    FINDER: ClassVar[type[Finder]] = Finder
    FILE_SET: ClassVar[type[FileSet]] = FileSet
    PACKER: ClassVar[type[Packer]] = Packer

    @staticmethod
    def special_tokens(name: str | None, start: Choice, end: Choice) -> SpecialTokens:
        """Returns the start and end tokens for `data.tokenizer=name`."""
        return specials.of_tokenizer(name, start, end)

    @staticmethod
    def declared_tokens(folder: Path, tokenizer: "Tokenizer | None") -> SpecialTokens:
        """Returns the start and end tokens that the files of a run or a model declare."""
        return specials.of_folder(folder, tokenizer)

    @property
    def trained(self) -> dict[str, Part]:
        """The parts to train on, by their keys."""
        if self.mix and self.path is not None:
            raise UsageError("data.mix and data.path both name the training data. Set one of them to null.")
        of_mix = {f"data.mix.{name}": part for name, part in sorted((self.mix or {}).items())}
        return of_mix or {"data.path": {"path": self.path or str(finding.default_folder())}}

    def _finder(self, key: str, part: Part) -> Finder:
        return self.FINDER(key, self.READER(part.get("column", self.column), self.token_dtype))

    def holds_chats(self) -> bool:
        """Tells whether any part that is trained on begins with a chat. It reads no more, and fetches nothing."""

        def begins_with_a_chat(finder: Finder, paths: Paths) -> bool:
            for path in filter(is_url, [paths] if isinstance(paths, str) else paths):
                if finder.reader.listed_kind(path) in (readers.TEXT, readers.TOKENS):
                    return False
                raise UsageError(f"{finder.key}: {path} would have to be fetched to tell whether it holds chats.")
            for source in finder.by_split(finder.listings(paths))[TRAIN]:
                if finder.reader.kind_of(source) in (readers.TEXT, readers.TOKENS):
                    return False
                with finder.reader.opened(source) as file:
                    for record in filter(None, finder.reader.records(file, source)):
                        return isinstance(record, Conversation)
            return False

        return any(begins_with_a_chat(self._finder(key, part), part["path"]) for key, part in self.trained.items())

    def held_out_set(self, key: str, part: Part, recorder: Recorder) -> FileSet:
        finder = self._finder(key, part)
        found = recorder.find(finder, part["path"], lambda listings: {VALIDATION: finder.files(listings)})
        return self.FILE_SET(key, finder.reader, held_out_files=found[VALIDATION])

    def file_sets(self, recorder: Recorder, end_token: int | None) -> dict[str, FileSet]:
        """Returns the sets by their keys. Files that are held out are taken out of those that are trained on."""
        held_out = {f"data.val_sets.{name}": part for name, part in (self.val_sets or {}).items()}
        held_out |= {VAL_PATH: {"path": self.val_path}} if self.val_path else {}
        sets = {key: self.held_out_set(key, part, recorder) for key, part in held_out.items()}
        taken = {file.address: key for key, own in sets.items() for file in own.held_out_files}
        trained = []
        for key, part in self.trained.items():
            finder = self._finder(key, part)
            found = recorder.find(finder, part["path"], finder.by_split)
            fraction = 0 if self.val_path or VALIDATION in found else self.val_fraction
            trained.append(self.FILE_SET(key, finder.reader, found[TRAIN], fraction=fraction))
            if VALIDATION in found and not self.val_path:
                name = _validation_of(key)
                sets[name] = self.FILE_SET(name, finder.reader, held_out_files=found[VALIDATION])
                taken = {file.address: name for file in found[VALIDATION]} | taken
        cut = sorted(int(digest, 16) for digest in self.cut)
        for own in trained:
            if not (files := [file for file in own.files if file.address not in taken]):
                covering = taken[own.files[0].address]
                raise UsageError(f"{covering} covers every file of {own.key}, so nothing is left to train on.")
            sets[own.key] = dataclasses.replace(own, files=files, max_tokens=self.max_tokens, cut=cut)
        # Text has no use for the end token, and so is read once for all tokenizers.
        return sets | {
            key: dataclasses.replace(own, end_token=end_token) for key, own in sets.items() if own.are_tokens
        }

    def find_template(
        self, model: str | None, tokenizer: "Tokenizer | None", special_tokens: SpecialTokens
    ) -> ChatTemplate:
        """Returns `data.chat_template`, or else the template of the `model` that the tokenizer comes from."""
        return template.find_template(
            self.chat_template, template.folder_of(model) if model else None, tokenizer, special_tokens
        )

    def _packer(self, file: Path | None, special_tokens: SpecialTokens) -> Packer:
        model = self.tokenizer if file and self.tokenizer != tokenizing.BPE else None
        found = self.find_template(model, tokenizing.read_tokenizer(file) if file else None, special_tokens)
        dated = dataclasses.replace(found, day=self.day or datetime.date.today())
        return self.PACKER(dated, file, special_tokens, self.chat_loss == "all", self.seq_len)

    def _tokenizer_file(self, entries: Mapping[str, Entry]) -> Path | None:
        examples = {bool(entry.about["largest"]): key for key, entry in entries.items()}
        if self.tokenizer is None and len(examples) > 1:
            raise UsageError(f"{examples[True]} has token ids and {examples[False]} text. Name their data.tokenizer.")
        if self.tokenizer is None or self.tokenizer == tokenizing.BYTES:
            return None
        if self.tokenizer != tokenizing.BPE:
            return tokenizing.find_tokenizer(self.tokenizer)
        trained_on = [entries[key] for key in self.trained]
        if any(entry.about["largest"] for entry in trained_on):
            raise UsageError(f"data.tokenizer={self.tokenizer} is trained on text, and the data holds token files.")
        return trained_bpe(trained_on, self.bpe_size)

    def load(self) -> Corpus:
        special_tokens = self.special_tokens(self.tokenizer, self.start_token, self.end_token)
        recorder = Recorder(self.record, self.VERSION)
        return self._load(self.file_sets(recorder, special_tokens.end), special_tokens, recorder)

    def _load(self, sets: Mapping[str, FileSet], special_tokens: SpecialTokens, recorder: Recorder) -> Corpus:
        entries = read_all(sets, self.trained_before)
        file, packer = self._tokenizer_file(entries), None
        prepared = {}
        for key, own in sets.items():
            if not entries[key].has_chats:
                prepared[key] = prepare(own, entries[key], self.tokenizer, file, special_tokens)
                continue
            packer = packer or self._packer(file, special_tokens)
            try:
                prepared[key] = packer.prepare(own, entries[key])
            except NoneHeldOutFits:
                again = dataclasses.replace(own, holds_shortest=own.holds_shortest + 1)
                return self._load({**sets, key: again}, special_tokens, recorder)
        parts = [prepared[key] for key in self.trained]
        main = [prepared.get(_validation_of(key), prepared[key]) for key in self.trained]
        main = [prepared[VAL_PATH]] if VAL_PATH in prepared else main
        weights = [Fraction(str(keys.get("weight", 1))) for keys in self.trained.values()]
        shares = [str(weight / sum(weights)) for weight in weights]
        return Corpus(
            parts=dict(zip(self.trained, parts, strict=True)),
            held_out=_joined([part.held_out for part in main], self.seq_len),
            val_sets={name: prepared[f"data.val_sets.{name}"].held_out for name in self.val_sets or {}},
            files=sum(entry.about["files_read"] for entry in entries.values()),
            documents=sum(entry.about["documents"] for entry in entries.values()),
            vocab_size=max(part.vocab_size for part in prepared.values()),
            tokenizer_file=file,
            special_tokens=special_tokens,
            sha256=hash_of([part.sha256 for part in (*parts, *main)], shares) if self.mix else parts[0].sha256,
            history=history_of(list(entries.values())),
            trained_before=self.trained_before,
            record=recorder.record(used for own in sets.values() for used in own.all_files),
            chats=packer.summary(prepared) if packer else None,
        )


def _validation_of(key: str) -> str:
    return f"the validation split of {key}"


def _end_to_end(parts: Sequence[HeldOutTokens], seq_len: int) -> Joined:
    """Joins held-out tokens. Chats come after any text, with each row at the start of a window."""
    texts = [part.tokens for part in parts if not part.has_chats]
    rows = [np.asarray(part.tokens)[:-1] for part in parts if part.has_chats]
    if not rows:
        return Joined(texts)
    filler = np.full(-sum(map(len, texts)) % seq_len, roles.PADDING)
    return Joined([*texts, filler, *rows, np.array([roles.PADDING])])


def _joined(parts: Sequence[HeldOutTokens], seq_len: int) -> HeldOutTokens:
    if len(parts) == 1:
        return parts[0]
    sizes = [part.text_bytes for part in parts if part.text_bytes is not None]
    return HeldOutTokens(
        _end_to_end(parts, seq_len),
        sum(sizes) if len(sizes) == len(parts) else None,
        sum(part.scored for part in parts),
        hash_of([part.sha256 for part in parts]),
        any(part.has_chats for part in parts),
    )
