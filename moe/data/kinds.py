"""What a file is read as, by its name."""

import dataclasses
from collections.abc import Sequence
from pathlib import PurePosixPath

from moe.data import chat_records, chats_of_version_3
from moe.data.versions import Rules
from moe.decompression import COMPRESSIONS

TEXT, RECORDS, JSON, CSV, TSV = "text", "records", "json", "csv", "tsv"
PARQUET, ARROW, TOKENS = "parquet", "arrow", "tokens"
# A folder's files of these kinds are often about the data, and no part of it.
OFTEN_METADATA = (JSON, CSV, TSV)

_COMPRESSIBLE = {
    **dict.fromkeys((".txt", ".text", ".md"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl"), RECORDS),
    ".json": JSON,
    ".csv": CSV,
    ".tsv": TSV,
}
_BINARY = {".parquet": PARQUET, ".arrow": ARROW, ".feather": ARROW, ".npy": TOKENS, ".bin": TOKENS}
ENDINGS = (*_COMPRESSIBLE, *_BINARY)
_OF_VERSION_1 = {
    **dict.fromkeys((".txt", ".text", ".md", ".txt.gz"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz", ".json.gz"), RECORDS),
    ".parquet": PARQUET,
    **dict.fromkeys((".npy", ".bin"), TOKENS),
}


def uncompressed(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    return stem if f"{dot}{ending}".lower() in COMPRESSIONS else name


@dataclasses.dataclass(frozen=True)
class Reading:
    """The `data` keys that say how files are read."""

    column: str = "text"
    token_dtype: str | None = None
    rules: Rules = dataclasses.field(default_factory=Rules)

    @property
    def finds_chats(self) -> bool:
        """Not under a column of the user's, or a mistake in its name would train on something else."""
        return self.rules.reads_chats and self.column in (Reading.column, "messages")

    @property
    def chat_shapes(self) -> Sequence[Sequence[str]]:
        """The sets of fields that make a record a chat."""
        shapes = chat_records.SHAPES if self.rules.reads_chats_whole else chats_of_version_3.SHAPES
        return shapes if self.finds_chats else ()

    @property
    def chat_fields(self) -> Sequence[str]:
        return chat_records.FIELDS if self.rules.reads_chats_whole else chats_of_version_3.FIELDS

    def listed_kind(self, name: str) -> str | None:
        """None for a file that a folder leaves out."""
        name = name.lower()
        if not self.rules.knows_formats:
            return next((kind for ending, kind in _OF_VERSION_1.items() if name.endswith(ending)), None)
        return _BINARY.get(PurePosixPath(name).suffix) or _COMPRESSIBLE.get(PurePosixPath(uncompressed(name)).suffix)

    def kind(self, name: str) -> str:
        """Of a file that is read whatever its ending, as one that was named outright is."""
        if kind := self.listed_kind(name):
            return kind
        if name.lower().endswith(".json"):
            return RECORDS
        # Version 1 read as text whatever was text, so only what it refused may be read better.
        is_binary = name.lower().endswith((".zst", ".zstd", ".xz", ".bz2", ".arrow", ".feather"))
        if is_binary and (kind := Reading().listed_kind(name)):
            return kind
        return TEXT if self.token_dtype is None else TOKENS
