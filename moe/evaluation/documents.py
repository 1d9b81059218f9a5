"""Evaluation on whole documents: `moe.evaluate` and `moe eval`."""

import contextlib
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import jax
import numpy as np
from tqdm import tqdm

from moe.config.capacity import as_written
from moe.config.overrides import Overrides, as_tree
from moe.data import chats, copying, documents, roles, sources
from moe.data.batch import Batch, count_tokens
from moe.data.places import DataFile
from moe.errors import RunError, UsageError, check_counts, first_of, warn
from moe.evaluation.leaks import keeps_documents_apart
from moe.evaluation.scoring import Score, at_capacity, score
from moe.evaluation.subject import Place, Subject, checked_capacities, subject_of
from moe.files import progress_pace, writing_temporary_files
from moe.layers.load import FIGURES
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.runs.folder import Row
from moe.runtime import processes

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_BATCH_TOKENS = 1 << 22
_BY_EXPERT = ("requested", "kept", "dropped", "tokens_dropped")


class Report(TypedDict):
    model: str
    data: list[str]
    documents: int
    too_long: int | None  # Conversations that were left out. None without any chat.
    tokens: int
    bytes: int | None
    seq_len: int
    start_token: int | None
    end_token: int | None
    results: list[Row]


def evaluate(
    model: Place | Model,
    data: Place | Sequence[Place],
    *,
    capacity_factors: Iterable[Capacity] = (),
    tokenizer: "Place | Tokenizer | None" = None,
    seq_len: int | None = None,
    batch_size: int = 8,
    by_file: bool = False,
    overrides: Overrides = None,
    allow_import: bool = False,
) -> list[Row]:
    """A row for each capacity, with the loss, the bits per byte and the routing on all of `data`.

    Args:
      model: A run, a step in its checkpoints, a Hugging Face folder or hub id, or a model in memory.
      data: Files, folders or patterns, of any kind that training reads.
      capacity_factors: Each is a factor, None for dropless, or a list by MoE layer. By default, dropless and the
        model's own.
      tokenizer: For a model in memory: "bytes", a `tokenizer.json`, a model's folder or hub id, or a tokenizer object.
      seq_len: By default a run's own, or else up to 2048.
      by_file: Gives each file rows of its own, with its name under "file".
      overrides: The `data` keys that say how files are read, and for a named model those under `mesh` and `model`.
      allow_import: Lets a run import the code that it names. That runs code.

    Returns:
      A dictionary for each capacity, with `capacity_factor`, `loss` in nats, `bits_per_byte`, `drop_rate` and the other
      figures of `moe eval --json`.

    Example:
      rows = moe.evaluate("runs/tiny", "README.md", capacity_factors=[1.0, None])
      print([row["bits_per_byte"] for row in rows])
    """
    subject = subject_of(model, tokenizer, overrides, allow_import=allow_import)
    places = checked_places(data)
    if isinstance(capacity_factors, str) or not isinstance(capacity_factors, Iterable | None):
        raise UsageError(f"capacity_factors must be a list such as [0.5, 1.25, None], got {capacity_factors!r}.")
    asked = [] if capacity_factors is None else list(capacity_factors)
    asked = as_tree({"capacity_factors": asked})["capacity_factors"]
    return report(subject, places, asked, seq_len, batch_size, by_file)["results"]  # type: ignore[arg-type]


def checked_places(data: object) -> list[str]:
    places = data if isinstance(data, list | tuple) else [data]
    if not places or not all(isinstance(place, str | os.PathLike) for place in places):
        raise UsageError(f"data must be a file, a folder or a pattern, or a list of them; got {data!r:.60}.")
    return [os.fspath(place) for place in places]  # type: ignore[arg-type]


def checked_length(subject: Subject, seq_len: int | None, batch_size: int) -> int:
    seq_len = subject.seq_len if seq_len is None else seq_len
    check_counts(seq_len=seq_len, batch_size=batch_size)
    if seq_len * batch_size > MAX_BATCH_TOKENS:
        raise UsageError(f"seq_len times batch_size is past the limit of {MAX_BATCH_TOKENS:,} tokens.")
    return seq_len


class Opened(NamedTuple):
    model: Model
    parts: dict[int, documents.Documents]  # By the number of each group of files that is not blank.
    batches: Callable[[documents.Documents], Iterator[Batch]]


@contextlib.contextmanager
def opened(subject: Subject, groups: Sequence[Sequence[DataFile]], seq_len: int, batch_size: int) -> Iterator[Opened]:
    """Under the model's mesh. The files are read before the weights are."""
    if not copying.are_tokens([file for group in groups for file in group], subject.reading):
        subject.check_reads_text()
    subject.verify_kernels(seq_len, packed=[False, True])
    with writing_temporary_files(), tempfile.TemporaryDirectory(prefix="moe-") as scratch, jax.set_mesh(subject.mesh):
        _check_that_processes_agree(len(groups))
        parts = dict(_read_each(subject, groups, Path(scratch), seq_len))
        model = subject.opened(seq_len)
        packs = keeps_documents_apart(model, seq_len)
        rows = max(
            documents.count_rows(found, at_most=batch_size, seq_len=seq_len, packs=packs) for found in parts.values()
        )
        batch_size = rows + -rows % interface.batch_unit(model)

        def batches(found: documents.Documents) -> Iterator[Batch]:
            return _with_progress(
                documents.batches(found, batch_size=batch_size, seq_len=seq_len, packs=packs), found.targets
            )

        yield Opened(model, parts, batches)


def report(
    subject: Subject, data: list[str], asked: Sequence[Capacity], seq_len: int | None, batch_size: int, by_file: bool
) -> Report:
    seq_len = checked_length(subject, seq_len, batch_size)
    capacities = checked_capacities(subject.outline, asked)
    files = sources.find_files("DATA", data, subject.reading)
    subject.warn_of_leaks(capacities)
    results: list[Row] = []
    groups = [[file] for file in files] if by_file else [files]
    with opened(subject, groups, seq_len, batch_size) as (model, parts, batches):
        models = [at_capacity(model, capacity) for capacity in capacities]
        for number, found in parts.items():
            scores = score(models, batches(found))
            origin = {"file": str(files[number])} if by_file else {}
            results += [origin | _row(*pair, found.text_bytes) for pair in zip(capacities, scores, strict=True)]
    if not all(math.isfinite(result["loss"]) for result in results):
        raise RunError(f"The loss of {subject.name} is not finite.")
    sizes = [found.text_bytes for found in parts.values() if found.text_bytes is not None]
    tallies = [found.tally for found in parts.values() if found.tally is not None]
    return Report(
        model=subject.name,
        data=data,
        documents=sum(len(found.lengths) for found in parts.values()),
        too_long=sum(tally["too_long"] for tally in tallies) if tallies else None,
        tokens=sum(found.scored for found in parts.values()),
        bytes=sum(sizes) if sizes else None,
        seq_len=seq_len,
        start_token=next(iter(parts.values())).before,
        end_token=subject.text.markers.end,
        results=results,
    )


def _check_that_processes_agree(facts: object) -> None:
    """Before the first batch, since with different numbers of them they would wait for each other for good."""
    if len(set(map(str, processes.gather(facts)))) > 1:
        raise UsageError("The processes read different data.")


def _read_each(
    subject: Subject, groups: Sequence[Sequence[DataFile]], scratch: Path, seq_len: int
) -> Iterator[tuple[int, documents.Documents]]:
    """Each group that is not blank, after its number."""
    blank = 0
    for number, group in enumerate(groups):
        try:
            yield number, _read(subject, group, scratch / str(number), seq_len)
        except documents.Blank as error:
            blank += 1
            if blank == len(groups):
                raise
            warn(str(error))


def _read(subject: Subject, files: Sequence[DataFile], scratch: Path, seq_len: int) -> documents.Documents:
    def usable_chats(stored: Path, tally: chats.Tally) -> Iterator[roles.Marked]:
        yield from subject.chat_format().usable(
            stored, tally, scores_all=subject.data.chat_loss == "all", limit=seq_len
        )
        chats.report(first_of(files), tally, f"the window of {seq_len:,} tokens, which seq_len sets", documents.Blank)

    scratch.mkdir()
    text = subject.text
    found = documents.read_documents(files, subject.reading, text.tokenizer, text.markers, scratch, usable_chats)
    if text.reads_bytes and found.text_bytes is None:
        found = found._replace(text_bytes=found.scored)
    largest = max(int(found.tokens().max()) if found.tally is None else _largest_id(found), found.before or 0)
    if largest >= (vocab_size := interface.vocab_size(subject.outline)):
        raise UsageError(f"The data has the token id {largest}, outside the vocabulary of {vocab_size}.")
    if jax.process_count() > 1:
        _check_that_processes_agree([zlib.crc32(array.data) for array in (found.tokens(), found.lengths)])
    if not found.scored:
        raise UsageError(f"Nothing comes before a document of {files[0]}, and none has a second token to predict.")
    return found


def _largest_id(found: documents.Documents) -> int:
    tokens = found.tokens()
    return max(int(roles.ids_of(part).max()) for part in np.array_split(tokens, 1 + len(tokens) // MAX_BATCH_TOKENS))


def _with_progress(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    hidden = not processes.is_leader()
    with tqdm(total=tokens, unit=" tokens", delay=2, mininterval=progress_pace(), disable=hidden) as bar:
        for rows in batches:
            yield rows
            bar.update(count_tokens(rows))


def _row(capacity: Capacity, result: Score, text_bytes: int | None) -> Row:
    row: Row = {
        "capacity_factor": as_written(capacity),
        "loss": result.loss,
        "perplexity": math.exp(min(result.loss, 700)),
        "bits_per_byte": result.nats / math.log(2) / text_bytes if text_bytes else None,
        "tokens": result.tokens,
    }
    if not result.layers:
        return row
    load = result.counts["requested"]
    return row | {
        "drop_rate": result.drop_rate,
        "token_drop_rate": result.token_drop_rate,
        "load_imbalance": float(np.mean(load.max(1) / np.maximum(load.mean(1), 1e-9))),
        **dict.fromkeys(FIGURES) | result.load.figures(),
        "dead_experts": int((load == 0).sum()),
        "entropy": result.entropy,
        "layers": {name: result.counts[name].tolist() for name in _BY_EXPERT},
    }
