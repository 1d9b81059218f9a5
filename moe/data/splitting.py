"""All of a run's files, read and split so that no source trains on what any holds out."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe.data import copying, preparing, sources
from moe.data.kinds import Reading
from moe.data.places import DataFile
from moe.data.preparing import Entry, Request
from moe.data.versions import RULES
from moe.errors import UsageError, counted, note

Places = str | Sequence[str]
Named = Mapping[str, Mapping[str, Any]]  # Each has a path, and may have a column. One of a mix also has a weight.

VAL_PATH = "data.val_path"


@dataclasses.dataclass(frozen=True)
class Files:
    """The `data` keys that say which files are read, and how they are split."""

    path: Places | None
    val_fraction: float
    val_path: Places | None
    mix: Named | None
    val_sets: Named | None
    column: str
    token_dtype: str | None
    max_tokens: int | None
    cut: Sequence[str]
    version: int

    @property
    def trained(self) -> Named:
        """The sources to train on, by their keys."""
        if self.mix and self.path is not None:
            raise UsageError("data.mix and data.path both name the training data. Set one of them to null.")
        of_mix = {f"data.mix.{name}": keys for name, keys in sorted((self.mix or {}).items())}
        return of_mix or {"data.path": {"path": self.path or str(sources.default_folder())}}

    @property
    def held_out(self) -> Named:
        named = {f"data.val_sets.{name}": keys for name, keys in (self.val_sets or {}).items()}
        return named | ({VAL_PATH: {"path": self.val_path}} if self.val_path else {})

    def requests(self, end_token: int | None) -> dict[str, Request]:
        rules = RULES[self.version]
        like = Request(
            "",
            Reading(self.column, self.token_dtype, rules),
            fraction=0 if self.val_path else self.val_fraction,
            max_tokens=self.max_tokens,
            cut=sorted(int(digest, 16) for digest in self.cut),
        )
        return _requests(self.trained, self.held_out, like, end_token if rules.keeps_sides else None)


def validation_of(key: str) -> str:
    return f"the validation split of {key}"


def _requests(trained: Named, held_out: Named, like: Request, end_token: int | None) -> dict[str, Request]:
    """Files that are held out are taken out of those that are trained on. `like` has what all sources share."""
    rules = like.reading.rules

    def reading_of(keys: Mapping[str, Any]) -> Reading:
        return dataclasses.replace(like.reading, column=keys.get("column", like.reading.column))

    requests = {}
    for key, keys in held_out.items():
        reading = reading_of(keys)
        if key != VAL_PATH and not rules.knows_formats:  # No run of version 1 began with named sets.
            reading = dataclasses.replace(reading, rules=RULES[2])
        requests[key] = Request(key, reading, held_out_files=sources.find_files(key, keys["path"], reading))
    taken = {file.address: key for key, request in requests.items() for file in request.held_out_files}
    found = {key: sources.find_splits(key, keys["path"], reading_of(keys)) for key, keys in trained.items()}
    for key, (_, validation) in found.items():
        if validation and VAL_PATH not in held_out:
            name = validation_of(key)
            requests[name] = Request(name, reading_of(trained[key]), held_out_files=validation)
            taken = {file.address: name for file in validation} | taken
    for key, (every, validation) in found.items():
        if not (files := [file for file in every if file.address not in taken]):
            raise UsageError(f"{taken[every[0].address]} covers every file of {key}, so nothing is left to train on.")
        fraction = 0 if validation else like.fraction
        requests[key] = dataclasses.replace(
            like, key=key, reading=reading_of(trained[key]), files=files, fraction=fraction
        )
    if not rules.keeps_sides and {"data.path", VAL_PATH} <= requests.keys():  # A stored run has one hash for both.
        own = requests.pop(VAL_PATH).held_out_files
        requests["data.path"] = dataclasses.replace(requests["data.path"], held_out_files=own)
    return {key: _with_end_token(request, end_token) for key, request in requests.items()}


def _with_end_token(request: Request, end_token: int | None) -> Request:
    """Text has no use for it, and is read once for all tokenizers."""
    are_tokens = copying.are_tokens([*request.files, *request.held_out_files], request.reading)
    return dataclasses.replace(request, end_token=end_token if are_tokens else None)


def _without_trained(request: Request, identities: list[list[str]], trained_before: Path | None) -> Request:
    """The history enters a request only where it changes something, so that other runs' entries in the cache serve."""
    if trained_before is None:
        return request
    count = preparing.held_out_and_trained_before(preparing.read(request, identities), trained_before)
    if not count:
        return request
    note(f"{request.key}: an earlier run has trained on {counted(count, 'document')} that this one would hold out.")
    return dataclasses.replace(request, trained_before=trained_before)


def _check_some_is_held_out(requests: Mapping[str, Request], entries: Mapping[str, Entry]) -> None:
    """One source of a mix may hold nothing out."""
    named = [[key] for key in entries if key.startswith("data.val_sets.")]
    for keys in [*named, [key for key in entries if [key] not in named]]:
        is_spent = [key for key in keys if requests[key].trained_before]
        if is_spent and not any(entries[key].size("held_out") for key in keys):
            raise UsageError(
                f"{is_spent[0]}: a run that this one starts from has trained on all that could be held out. "
                "Name other text in data.val_path, or give the data that that run had."
            )


def read(requests: Mapping[str, Request], trained_before: Path | None) -> dict[str, Entry]:
    """Returns the entry of each. Nothing that the history `trained_before` lists is held out."""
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
    requests = {key: _without_trained(own, identities[key], trained_before) for key, own in requests.items()}
    first = {key: preparing.read(request, identities[key]) for key, request in requests.items()}
    _check_some_is_held_out(requests, first)
    entries = dict(first)
    for key, request in requests.items():
        copying.note_textless(first[key].about["textless"], request.reading.column, first[key].has_chats)
        others = [entry for other, entry in first.items() if other != key]
        compares = request.reading.rules.keeps_sides and request.files and others
        if compares and (leaks := preparing.leaks(first[key], others)):
            note(f"{key}: left out {counted(len(leaks), 'document')} that other data holds out.")
            entries[key] = preparing.read(dataclasses.replace(request, left_out=leaks), identities[key])
    return entries
