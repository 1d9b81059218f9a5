"""What was decided about a run's files. The run follows it from then on, so that a better guess changes no run."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, Self

import pydantic
from typing_extensions import TypedDict  # Pydantic takes no other before Python 3.12.

from moe.data.data_file import DataFile
from moe.data.finding import BySplit, Finder, Listing, Paths
from moe.errors import UsageError, first_line
from moe.files import read_json

_DIGEST_LENGTH = 16


class RecordedFile(TypedDict):
    """A file that was found. Only one that is used has a digest and decisions."""

    path: int  # Which of the key's paths it lies under.
    name: str
    size: int
    split: str | None  # None for a file that holds no data.
    digest: NotRequired[str]
    read_as: NotRequired[dict[str, object]]


class RecordedKey(TypedDict):
    """The files that a key of the config names, in the order in which they are read."""

    settings: dict[str, object]  # The decisions hold for these.
    patterns: list[str]
    files: list[RecordedFile]


class Record(NamedTuple):
    """The decisions by the config's key, and the `changes` that kept an earlier record from being followed."""

    keys: Mapping[str, RecordedKey]
    changes: Sequence[str] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(pydantic.TypeAdapter(dict[str, RecordedKey]).validate_python(read_json(path, 1 << 40)))
        except ValueError as error:
            raise UsageError(
                f"{path} is damaged: {first_line(error)}. Restore it, or delete it to have the files judged anew."
            ) from error

    def to_json(self) -> str:
        """Returns JSON with a line for each file."""

        def block(key: str, own: RecordedKey) -> str:
            head = f'"settings": {json.dumps(own["settings"])}, "patterns": {json.dumps(own["patterns"])}'
            files = ",\n".join(f"    {json.dumps(file)}" for file in own["files"])
            return f'  {json.dumps(key)}: {{{head}, "files": [\n{files}\n  ]}}'

        return "{\n" + ",\n".join(block(key, own) for key, own in self.keys.items()) + "\n}\n"


_Named = dict[tuple[int, str], DataFile]  # By the number of the path that a file lies under, and its name there.


class _Found(NamedTuple):
    settings: dict[str, object]
    patterns: list[str]
    named: _Named
    by_split: BySplit


def _digest(file: DataFile) -> str:
    return file.digest[:_DIGEST_LENGTH]


def _is_same(recorded: RecordedFile, file: DataFile) -> bool:
    return recorded["size"] == file.size and ("digest" not in recorded or recorded["digest"] == _digest(file))


def _changes(recorded: RecordedKey, found: _Found, finder: Finder) -> Iterator[str]:
    """Yields how the files differ from the recorded ones, in ways that could change the data."""
    before = {(own["path"], own["name"]): own for own in recorded["files"]}
    for (path, name), own in before.items():
        if own["split"] and (path, name) not in found.named:
            yield f"{name} is gone"
    for (path, name), file in found.named.items():
        then = before.get((path, name))
        is_data = (then and then["split"]) or found.patterns[path] or finder.may_be_data(file)
        if is_data and then is None:
            yield f"{file} is new"
        elif is_data and then and not _is_same(then, file):
            yield f"{file} has changed"


def _lines(found: _Found, used: set[int]) -> Iterator[RecordedFile]:
    names = {file.place: name for name, file in reversed(found.named.items())}
    left_out = dict(found.named)
    for split, files in found.by_split.items():
        for file in files:
            path, name = names[file.place]
            left_out.pop((path, name), None)
            line = RecordedFile(path=path, name=name, size=file.size, split=split)
            yield {**line, "digest": _digest(file), "read_as": file.decisions} if id(file) in used else line
    for (path, name), file in left_out.items():
        yield RecordedFile(path=path, name=name, size=file.size, split=None)


class Recorder:
    """Finds files as an `earlier` record has them, or by guessing where that does not fit, and makes a new record."""

    def __init__(self, earlier: Record | None, version: int) -> None:
        self._earlier, self._version = earlier.keys if earlier else {}, version
        self._found: dict[str, _Found] = {}
        self._changes: list[str] = []

    def find(self, finder: Finder, paths: Paths, guess: Callable[[Sequence[Listing]], BySplit]) -> BySplit:
        listings = finder.listings(paths)
        named = {
            (number, listing.name_of(file)): file
            for number, listing in enumerate(listings)
            for match in listing.matches
            for file in match.files
        }
        settings = {"version": self._version, **dataclasses.asdict(finder.reader)}
        found = self._found[finder.key] = _Found(settings, [listing.pattern for listing in listings], named, {})
        recorded = self._earlier.get(finder.key)
        change = recorded and next(_changes(recorded, found, finder), None)
        if change:
            self._changes.append(change)
        if recorded and not change and (recorded["settings"], recorded["patterns"]) == (settings, found.patterns):
            for own in recorded["files"]:
                if own["split"]:
                    found.by_split.setdefault(own["split"], []).append(file := named[own["path"], own["name"]])
                    file.decisions, file.is_recorded = dict(own.get("read_as", {})), "read_as" in own
        else:
            found.by_split.update(guess(listings))
            self._recall(found)
        return found.by_split

    def _recall(self, found: _Found) -> None:
        """Gives each file the decisions that were made about its content, under any key and any name."""
        alike = [own["files"] for own in self._earlier.values() if own["settings"] == found.settings]
        lines = [own for files in alike for own in files if "digest" in own]
        known = {(DataFile(own["name"], 0).ending, own["size"], own["digest"]): own["read_as"] for own in lines}
        sizes = {size for _, size, _ in known}  # To spare the hashing of other files.
        for file in (file for files in found.by_split.values() for file in files if file.size in sizes):
            if decisions := known.get((file.ending, file.size, _digest(file))):
                file.decisions, file.is_recorded = dict(decisions), True

    def record(self, used: Iterable[DataFile]) -> Record:
        """Returns the record of all that was found, once the files that are `used` have been read."""
        ids = set(map(id, used))
        keys = {
            key: RecordedKey(settings=own.settings, patterns=own.patterns, files=list(_lines(own, ids)))
            for key, own in self._found.items()
        }
        return Record(keys, self._changes)
