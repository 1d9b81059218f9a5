"""A run's files, and the rules for picking a run up again."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TextIO

import filelock

from moe.data.corpus import Corpus
from moe.data.tokenizer import read_tokenizer
from moe.errors import UsageError, check_format
from moe.files import read_json, write_json, write_text
from moe.hf import hub
from moe.training import checkpoint, config_file, processes
from moe.training.checkpoint import FORMAT_VERSION
from moe.training.checkpoints import Checkpoints
from moe.training.config import Config, flatten

# What may change between the parts of one run. The data is compared by its hashes, not its keys.
_FREE_KEYS = (
    "run_dir",
    "mesh",
    "checkpoint",
    *(f"model.{key}" for key in ("remat", "scan_blocks", "attention", "moe.implementation", "moe.transport")),
    *(f"train.{key}" for key in ("steps", "log_every", "eval_every", "eval_tokens", "sample_tokens")),
    *(f"train.{key}" for key in ("profile_steps", "check_kernels", "compilation_cache", "max_skips_in_a_row")),
)
_OUR_NAMES = ("config.yaml", "metrics.jsonl", "summary.json", "checkpoints", hub.KEPT, *hub.COMPANIONS)


def _is_among(key: str, keys_and_sections: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in keys_and_sections)


class RunFolder:
    def __init__(self, path: str | Path, keep: int | None = None, keep_best: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints", keep, keep_best)
        self._manifest, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            raise UsageError(f"{self.path} is no run folder: it has no run.json.")
        manifest = read_json(self._manifest)
        check_format(manifest.get("format_version"), FORMAT_VERSION, self.path)
        return manifest

    def config(self) -> Config:
        self.manifest()
        return config_file.load_config(self.path / "config.yaml")

    @property
    def tokenizer_file(self) -> Path | None:
        return file if (file := self.path / "tokenizer.json").exists() else None

    def read_model(self, abstract: Any, step: int | Literal["best"] | None) -> Any:
        """For readers, which may come while the run trains. They take no lock and move nothing."""
        if step == "best" and (best := self.checkpoints.best()):
            step = best[0]
        if not (steps := self.checkpoints.steps()) or step not in (None, *steps):
            wanted = "" if step is None else f" of step {step!r}"
            raise UsageError(f"{self.path} has no checkpoint{wanted}. Its steps are {steps}.")
        if step is not None:
            return checkpoint.restore(self.checkpoints.path(int(step)), {"model": abstract})["model"]
        found = self.checkpoints.newest_whole({"model": abstract})
        for why in found.damaged.values():
            warnings.warn(f"{why}. Step {found.step} is loaded instead.", stacklevel=3)
        return found.trees["model"]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The leader holds the lock for all. The system frees it when its holder dies, however it dies."""
        with contextlib.ExitStack() as stack:
            if processes.is_leader():
                self._lock(stack)
            processes.gather(None)
            yield

    def _lock(self, stack: contextlib.ExitStack) -> None:
        if not self._manifest.exists() and (taken := [n for n in _OUR_NAMES if (self.path / n).exists()]):
            raise UsageError(f"run_dir: {self.path} is no run folder, and its {taken[0]} would be overwritten.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise UsageError(f"run_dir: another job is training in {self.path}. Choose another folder.") from error
        except OSError as error:
            raise UsageError(f"run_dir: cannot write to {self.path}: {error.strerror}.") from error

    def is_resumed_by(self, config: Config, corpus: Corpus) -> bool:
        """False for a new run. Refuses to continue one run as another."""
        manifest = self.manifest() if self._manifest.exists() else {}
        if not self.checkpoints.exist():
            if (self.path / "summary.json").exists():
                raise UsageError(
                    f"{self.path} holds a finished run without checkpoints. Set run_dir to start a new one."
                )
            return False
        before, now = flatten(self.config()), flatten(config)
        same_data = manifest.get("data") == corpus.hashes
        free = (*_FREE_KEYS, *["data"] * same_data)
        # A LoRA run checks its base by content, so that may move.
        free += ("init_from",) * (config.init_from is None or config.model.lora.rank is not None)
        changes = [
            f"{key} was {before[key]!r} and is {now[key]!r}"
            for key in now
            if key in before and before[key] != now[key] and not _is_among(key, free)
        ]
        changes += ["model.moe was switched on or off"] * (before.keys() != now.keys())
        changes += ["the text at data.path differs"] * (not same_data)
        if changes:
            raise UsageError(
                f"{self.path} holds another run: {'; '.join(changes)}. "
                "Set run_dir to start a new one, and init_from to start it from these weights."
            )
        return True

    def begin(self, config: Config, corpus: Corpus, step: int, base: dict[str, Any] | None) -> None:
        """Forgets what was logged after `step`, since those steps run again. `base` is for LoRA."""
        if not processes.is_leader():
            return
        self.checkpoints.prune()  # First, since an unfinished save may be what fills the disk.
        rows = "".join(json.dumps(row) + "\n" for row in self.rows() if row["step"] <= step)
        write_json(
            self._manifest, {"format_version": FORMAT_VERSION, "data": corpus.hashes} | ({"base": base} if base else {})
        )
        write_text(self.path / "config.yaml", config_file.to_yaml(config))
        if corpus.tokenizer_file is not None:
            write_text(self.path / "tokenizer.json", read_tokenizer(corpus.tokenizer_file).to_str())
        elif not step:
            (self.path / "tokenizer.json").unlink(missing_ok=True)
        if step < config.train.steps:
            (self.path / "summary.json").unlink(missing_ok=True)
        write_text(self._metrics, rows)

    def keep_companions(self, source: Path | None) -> None:
        """For a new run: the special token ids and the chat template of the model that it starts from."""
        if not processes.is_leader():
            return
        for name in {hub.KEPT, *hub.COMPANIONS} - {"tokenizer.json"}:
            (self.path / name).unlink(missing_ok=True)
        if source is not None and (keys := hub.lasting_keys(source)):
            hub.copy_companions(source, self.path)
            write_json(self.path / hub.KEPT, keys)

    def rows(self) -> list[dict[str, Any]]:
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                # A kill or a power cut can spoil only the last line.
                if number < len(lines):
                    raise UsageError(f"{self._metrics}, line {number} is damaged. Delete that line.") from error
        return rows

    def open_metrics(self) -> TextIO:
        return self._metrics.open("a", encoding="utf-8", buffering=1)

    def summary(self) -> dict[str, Any] | None:
        """Only a finished run has one."""
        return read_json(path) if (path := self.path / "summary.json").exists() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        if processes.is_leader():
            write_json(self.path / "summary.json", summary)
