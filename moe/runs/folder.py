"""A run's files, and the rules for picking a run up again."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import filelock

from moe.buckets.mirror import Mirror, address, fetch, local_path
from moe.buckets.writer import writing
from moe.config.keys import Policy, Tree
from moe.config.loading import load_config
from moe.config.schema import Config, ResolvedConfig, changes, function_of, keys_with
from moe.config.yaml_text import read_mapping, to_yaml
from moe.data import history
from moe.data.corpus import Corpus
from moe.data.record import Record
from moe.data.special_tokens import declared_ids
from moe.data.tokenizer import read_tokenizer
from moe.errors import Diverged, RunError, Stopped, UsageError, check_format
from moe.files import link_or_copy, read_json, with_null_for_nan, write_json, write_text
from moe.hf import hub
from moe.optimizers.averages import averaged_by
from moe.runs.checkpoint import Trees
from moe.runs.record import Progress, read_record
from moe.runs.store import Checkpoints
from moe.runtime import processes

Row = dict[str, Any]  # Of metrics.jsonl, or the summary.

FORMAT_VERSION = 2
_BASE = "frozen_weights"
_HISTORY, _TRAINED_BEFORE = "trained_on.npy", "trained_before.npy"
FILES = "files.json"
_FAILURE, _LAST_FINITE = "failure.json", "last_finite"
_OF_THE_RUN = (
    "config.yaml",
    "metrics.jsonl",
    _BASE,
    FILES,
    _HISTORY,
    _TRAINED_BEFORE,
    hub.KEPT,
    hub.MORE_TEMPLATES,
    *hub.COMPANIONS,
)
_OUR_NAMES = (*_OF_THE_RUN, "summary.json", "checkpoints", _FAILURE, _LAST_FINITE)

_MEANING_OF_A_DOCUMENT = {"data.start_token", "data.end_token", "data.version"}


class Trunk(TypedDict):
    location: str
    step: int
    config: Tree
    ancestors: NotRequired[list[Tree]]  # The steps of the trunk and of its own trunks, with what set their size.


class Offset(TypedDict):
    """How far into one part of the data a run begins."""

    sha256: str
    share: str  # A fraction. It is 0 for a source that only an earlier run read.
    offset: int


class Lineage(TypedDict, total=False):
    """What `run.json` holds beside the format version and the hashes of the data."""

    base: dict[str, str]  # The location and the hash of the weights under LoRA's adapters.
    trunk: Trunk  # The checkpoint that a branch left.
    optimizer: str  # A hash of the one that was given in Python.
    code: dict[str, str]  # Digests of the user's functions and settings, and of the files that options name.
    places: list[Offset]  # The run's own sources come first, in their order.
    context: int  # That of the model that it started from.
    day: str  # What its chat template takes for today.


class RunFolder:
    """A run's files. For a bucket's URL, `path` is its mirror, and messages name the URL."""

    def __init__(self, path: str | Path, keep: int | None = None, keep_best: bool = False) -> None:
        self.path = local_path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints", keep, keep_best)
        self._root = self.path.absolute()  # A callback may change the working folder.
        self.base = self._root / _BASE
        self._manifest = self._root / "run.json"
        self._metrics = self._root / "metrics.jsonl"
        self._summary = self._root / "summary.json"

    def __str__(self) -> str:
        return address(self.path)

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            raise UsageError(f"{self} is no run folder: it has no run.json.")
        manifest = read_json(self._manifest)
        check_format(manifest.get("format_version"), FORMAT_VERSION, self)
        return manifest

    def has_begun(self) -> bool:
        return self._manifest.exists() and self.checkpoints.exist()

    def lineage(self) -> Lineage:
        """Returns what the run descends from, or nothing where no run has begun."""
        manifest = self.manifest() if self._manifest.exists() else {}
        return cast(Lineage, {name: manifest[name] for name in Lineage.__annotations__ if name in manifest})

    def config(self) -> ResolvedConfig:
        version, file = self.manifest()["format_version"], self._root / "config.yaml"
        if missing := {"data", "model", "train", "optimizer"} - read_mapping(file).keys():
            raise UsageError(f"{file} is damaged: it has no {min(missing)} section. Restore it from a backup.")
        return ResolvedConfig(load_config(file, {"data.version": 1} if version == 1 else None))

    @property
    def tokenizer_file(self) -> Path | None:
        file = self._root / "tokenizer.json"
        return file if file.exists() else None

    @property
    def history(self) -> Path | None:
        """The file that lists the documents that the run trains on. An older run may have none."""
        return file if (file := fetch(self._root / _HISTORY)).exists() else None

    @property
    def trained_before(self) -> Path | None:
        return file if (file := fetch(self._root / _TRAINED_BEFORE)).exists() else None

    def file_record(self) -> Record | None:
        """Returns what was decided about the run's data files when it began, if it wrote that down."""
        return Record.read(file) if (file := self._root / FILES).exists() else None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder, in the leading process alone. The system frees it when its holder dies, however it dies.

        A mirror is uploaded meanwhile, and all processes wait for the last upload, since one that left would end it.
        """
        is_mirror = Mirror.around(self._root) is not None
        if is_mirror and not processes.see_one_folder(self._root.parents[1]):
            raise UsageError(
                f"run_dir: the hosts write {self} to the cache first, and do not all see the same one. "
                "Set XDG_CACHE_HOME to a shared folder."
            )
        try:
            with contextlib.ExitStack() as stack:
                if processes.is_leader():
                    self.checkpoints.writer = stack.enter_context(writing(self._root, "run.json"))
                    self._lock(stack)
                processes.gather(None)
                yield
        except (Stopped, Diverged):  # Which all processes raise together.
            if is_mirror:
                processes.gather(None)
            raise
        if is_mirror:
            processes.gather(None)

    def _lock(self, stack: contextlib.ExitStack) -> None:
        taken = [name for name in _OUR_NAMES if (self._root / name).exists()]
        if taken and not self._manifest.exists():
            raise UsageError(f"run_dir: {self} is no run folder, and its {taken[0]} would be overwritten.")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(self._root / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise UsageError(f"run_dir: another job is training in {self}. Choose another folder.") from error
        except OSError as error:
            raise UsageError(f"run_dir: cannot write to {self}: {error.strerror}.") from error

    def keys_of_given_optimizer(self) -> list[str]:
        """Returns the keys that only describe an optimizer given in Python, whose hash is compared in their place."""
        described = ("name", "options", "weight_decay", "clip_norm", "b1", "b2", "b3", "eps")
        was_given = self._manifest.exists() and "optimizer" in self.lineage()
        return [f"optimizer.{key}" for key in described] if was_given else []

    def is_resumed_by(self, config: Config, hashes: Mapping[str, str], changed_files: Sequence[str] = ()) -> bool:
        """Returns False for a new run, and refuses to continue one run as another.

        Args:
          hashes: Those of the data.
          changed_files: `Record.changes`, which the message names if the hashes differ.
        """
        manifest = self.manifest() if self._manifest.exists() else {}
        if not self.checkpoints.exist():
            if self._summary.exists():
                raise UsageError(f"{self} holds a finished run without checkpoints. Set run_dir to start a new one.")
            return False
        free = {*keys_with(Policy.RESUME), *self.keys_of_given_optimizer()}
        if same_data := manifest.get("data") == hashes:
            free |= {f"data.{name}" for name, _ in config.data} - _MEANING_OF_A_DOCUMENT
        if not config.data.rules.marks_documents:  # They follow from the tokenizer, and may not be recorded.
            free |= {"data.start_token", "data.end_token"}
        if config.branch_from is None:
            free.add("branch_from")
        if config.init_from is None or config.model.lora.rank:  # LoRA checks its base by content, so that may move.
            free.add("init_from")
        differences = changes(before := self.config(), config, free)
        # The hash of a function's examples is only a sample.
        was, now = ([function_of(keys) for keys in own.data.trained_on.values()] for own in (before, config))
        if same_data and was != now:
            differences.append("its data comes from another source, or from other source_options")
        if (day := manifest.get("day")) and config.data.date not in (None, day):
            differences.append(f"its chat template printed the date {day}, and data.date is {config.data.date}")
        if not same_data:
            cause = f" ({', '.join(changed_files)})" if changed_files else ", or what is held out of it"
            differences.append(f"its data differs{cause}")
        if differences:
            raise UsageError(
                f"{self} holds another run: {'; '.join(differences)}. "
                "Set run_dir to start a new one, and branch_from or init_from to start it from this one."
            )
        return True

    def begin(
        self,
        config: ResolvedConfig,
        hashes: Mapping[str, str],
        tokenizer_file: Path | None,
        step: int,
        rows: Sequence[Row],
        lineage: Lineage,
    ) -> None:
        """Writes the files of a run that starts or resumes after `step`. The `rows` of later steps are dropped."""
        if not processes.is_leader():
            return
        self.checkpoints.prune()  # First, since an unfinished save may be what fills the disk.
        documents = config.data.model_dump(include={"start_token", "end_token", "version"})
        manifest = {"format_version": FORMAT_VERSION, "data": dict(hashes), "documents": documents}
        if not self._manifest.exists():  # It makes this a run folder, so it comes before any other file.
            write_json(self._manifest, manifest | dict(lineage))
        # A run of an earlier version must not count as upgraded before its config says how it reads its data.
        write_text(self._root / "config.yaml", to_yaml(config))
        write_json(self._manifest, manifest | dict(lineage))
        if tokenizer_file is not None:
            write_text(self._root / "tokenizer.json", read_tokenizer(tokenizer_file).to_str())
        elif not step:
            (self._root / "tokenizer.json").unlink(missing_ok=True)
        if step < config.train.steps:
            self._summary.unlink(missing_ok=True)
        (self._root / _FAILURE).unlink(missing_ok=True)
        write_text(self._metrics, "".join(_line(row) for row in rows if row["step"] <= step))

    def keep_inputs(self, source: Path | None, corpus: Corpus | None, trained_before: Path | None) -> None:
        """Copies what a new run needs of the model in `source`, of its corpus, and of what earlier runs trained on."""
        if processes.is_leader():
            (self._root / FILES).unlink(missing_ok=True)
            if corpus is not None:
                write_text(self._root / FILES, corpus.record.to_json())
            self._keep_history(corpus.history if corpus else history.kept("nothing", []), trained_before)
            self._keep_companions(source, corpus)

    def _keep_history(self, own: Path, before: Path | None) -> None:
        for name, file in {_HISTORY: own, _TRAINED_BEFORE: before}.items():
            (self._root / name).unlink(missing_ok=True)
            if file is not None:
                link_or_copy(file, self._root / name)

    def _keep_companions(self, source: Path | None, corpus: Corpus | None) -> None:
        """Keeps the special token ids of the model in `source`, and the chat template."""
        names = set(hub.COMPANIONS) - {"tokenizer.json"}  # The run may have another tokenizer, or none.
        for name in (hub.KEPT, *names):
            (self._root / name).unlink(missing_ok=True)
        shutil.rmtree(self._root / hub.MORE_TEMPLATES, ignore_errors=True)
        if source is not None and (keys := hub.lasting_keys(source)):
            hub.copy_companions(source, self._root, names)
            write_json(self._root / hub.KEPT, keys)
        elif source is not None and (source / "run.json").exists():
            hub.copy_companions(source, self._root, names)
        if corpus is not None and corpus.chats is not None and corpus.trains_on_chats:
            tokenizer = read_tokenizer(corpus.tokenizer_file) if corpus.tokenizer_file else None
            stops = [corpus.special_tokens.end, *declared_ids(self._root, "eos", tokenizer), *corpus.chats.end_tokens]
            corpus.chats.template.save(self._root, [id_ for id_ in dict.fromkeys(stops) if id_ is not None])

    def keep_base(self, run: Path, checkpoint: Path) -> None:
        """Copies the weights under LoRA's adapters, which their own run would prune, as a run folder in this one."""
        if not processes.is_leader() or run.resolve() == self.base.resolve():
            return
        if self.base.exists() and not (self.base / "run.json").exists():
            raise UsageError(f"{self.base} is in the way of the run's copy of its base. Move it elsewhere.")
        draft = self.base.with_suffix(".tmp")
        shutil.rmtree(draft, ignore_errors=True)
        kept = draft / "checkpoints" / checkpoint.name
        arrays = read_record(checkpoint)["arrays"]
        unused = [] if averaged_by(arrays["model"], arrays["optimizer"]) else ["optimizer"]
        shutil.copytree(checkpoint, kept, ignore=shutil.ignore_patterns(*unused), copy_function=link_or_copy)
        for name in ("run.json", "config.yaml", "tokenizer.json"):
            if (run / name).exists():
                shutil.copyfile(run / name, draft / name)
        shutil.rmtree(self.base, ignore_errors=True)
        draft.rename(self.base)

    def rows(self) -> list[Row]:
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError:
                if number == len(lines):  # A kill or a power cut can spoil only the last line.
                    break
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("step"), int):
                raise UsageError(f"{self._metrics}, line {number} is damaged: it is no row with a step. Delete it.")
            rows.append(row)
        return rows

    def append_row(self, row: Row) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def add_missing_rows(self, rows: Sequence[Row]) -> None:
        """Puts each row in its place, unless its step has one."""
        if processes.is_leader():
            by_step = {row["step"]: row for row in (*rows, *self.rows())}
            write_text(self._metrics, "".join(_line(by_step[step]) for step in sorted(by_step)))

    def failure(self) -> Row | None:
        """Returns the `step` at which the run diverged and the `error`, or None if it did not."""
        return read_json(file) if (file := self._root / _FAILURE).exists() else None

    def write_failure(self, failure: Row) -> None:
        if processes.is_leader():
            write_json(self._root / _FAILURE, with_null_for_nan(failure))

    def keep_last_finite(self, step: int, trees: Trees, progress: Progress) -> Path:
        """Saves a diverged run's state as a run folder in this one, since it is not fit to replace a checkpoint."""
        kept = self._root / _LAST_FINITE
        if processes.is_leader():
            shutil.rmtree(kept, ignore_errors=True)
            kept.mkdir(exist_ok=True)
        processes.gather(None)
        checkpoints = Checkpoints(kept / "checkpoints")
        try:
            checkpoints.save(step, trees, progress)
            checkpoints.wait()
        except RunError:
            shutil.rmtree(kept, ignore_errors=True)
            raise
        for name in (*_OF_THE_RUN, "run.json") if processes.is_leader() else ():
            if (own := self._root / name).is_dir():
                shutil.copytree(own, kept / name, copy_function=link_or_copy)
            elif own.exists():
                shutil.copyfile(own, kept / name)
        processes.gather(None)  # A process that left now would end the leader.
        return self.path / _LAST_FINITE

    def sync_rows(self) -> None:
        """Flushes the rows to disk, so that not even a power cut loses those before a checkpoint."""
        if processes.is_leader():
            with self._metrics.open("ab") as file:
                os.fsync(file.fileno())

    def summary(self) -> Row | None:
        """Returns the summary, or None until the run has come to an end."""
        return read_json(self._summary) if self._summary.exists() else None

    def write_summary(self, summary: Row) -> None:
        if processes.is_leader():
            write_json(self._summary, with_null_for_nan(summary))


def _line(row: Row) -> str:
    return json.dumps(with_null_for_nan(row)) + "\n"
