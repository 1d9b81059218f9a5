"""What a checkpoint says about itself, beside its arrays. Reading it needs no Orbax."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from moe.errors import UsageError, check_format
from moe.files import read_json

FORMAT_VERSION = 1  # Of a checkpoint. The run folder around it has its own.
MARKER = "_CHECKPOINT_METADATA"

# Counts of skipped steps, the callbacks' states, and any evaluation of the step.
Progress = dict[str, Any]


class Damaged(UsageError):
    """A checkpoint is not as it was written."""


class StoredArray(TypedDict):
    type: str  # Such as float32[4, 8].
    checksum: int


class Record(TypedDict):
    format_version: int
    step: int
    progress: Progress
    arrays: dict[str, dict[str, StoredArray]]  # By tree, then by dotted name.
    digest: str


def digest(record: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps({**record, "digest": None}, sort_keys=True).encode()).hexdigest()


def make_record(step: int, progress: Progress, arrays: dict[str, dict[str, StoredArray]]) -> Record:
    record = Record(format_version=FORMAT_VERSION, step=step, progress=progress, arrays=arrays, digest="")
    record["digest"] = digest(record)
    return record


def read_record(path: Path) -> Record:
    try:
        record: Record = read_json(path / MARKER)["custom_metadata"]
        version = record["format_version"]
    except (UsageError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: its {MARKER} is missing or unreadable") from error
    # Every version keeps this digest, so that a flipped bit is not taken for a newer format.
    if record.get("digest") != digest(record):
        raise Damaged(f"{path} is damaged: its {MARKER} has changed")
    check_format(version, FORMAT_VERSION, path)
    if record["step"] != int(path.name):
        raise Damaged(f"{path} is misnamed: it holds step {record['step']}")
    return record


def shape_of(array: StoredArray) -> tuple[int, ...]:
    text = array["type"]
    return tuple(json.loads(text[text.index("[") :]))


def dtype_of(array: StoredArray) -> str:
    return array["type"].partition("[")[0]


def without_random_streams(arrays: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    """Leaves out each pair of uint32 arrays named `key` and `count`. A user's weights may have either name too."""

    def is_stream(name: str) -> bool:
        owner = name.rpartition(".")[0]
        pair = f"{owner}.key", f"{owner}.count"
        return name in pair and all(part in arrays and arrays[part]["type"].startswith("uint32") for part in pair)

    return {name: array for name, array in arrays.items() if not is_stream(name)}
