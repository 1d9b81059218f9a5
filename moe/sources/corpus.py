"""A run's corpus, with what it takes from the runs before it: what they trained on, and decided about their files."""

import datetime
from collections.abc import Iterator
from pathlib import Path

import jax

from moe.buckets.mirror import local_path
from moe.config.building import build_corpus, build_loader
from moe.config.schema import Config, DataConfig
from moe.data import history
from moe.data.corpus import Corpus
from moe.errors import UsageError, warn
from moe.files import is_url
from moe.runs.folder import RunFolder
from moe.runtime import processes


def _run_before(config: Config) -> RunFolder | None:
    """Returns the run that `config` starts from, if that is one."""
    if (name := config.branch_from or config.init_from) is None:
        return None
    path = local_path(name)
    folder = path.parents[1] if path.name.isdecimal() and path.parent.name == "checkpoints" else path
    return RunFolder(folder) if (folder / "run.json").exists() else None


def _paths(data: DataConfig) -> list[str]:
    named = [keys["path"] for keys in (*(data.mix or {}).values(), *(data.val_sets or {}).values())]
    return jax.tree.leaves([data.path, data.val_path, named])


def _history_made_again(run: RunFolder, config: Config) -> Iterator[Path]:
    """Yields the history of a run that kept none, if its data can still be prepared."""
    try:
        if any(map(is_url, _paths(config.data))):
            raise UsageError("Its data is remote.")
        corpus = build_corpus(config, record=run.file_record())
        yield corpus.history
        if corpus.hashes != run.manifest().get("data"):
            raise UsageError("Its data has changed.")
    except UsageError as error:
        warn(f"{run} has no list of what it trained on, so some of that may be held out here. {error}")


def _histories(run: RunFolder | None, seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the histories of a run and of all before it."""
    if run is None or run.path.resolve() in seen:
        return
    if run.history is not None:
        yield from filter(None, (run.history, run.trained_before))
        return
    yield from _history_made_again(run, config := run.config())
    yield from _histories(_run_before(config), seen | {run.path.resolve()})


def history_of(run: RunFolder | None) -> Path | None:
    """Returns what a run and all before it trained on."""
    return history.merged(list(_histories(run)))


def trained_before(config: Config) -> Path | None:
    """Returns the history of all runs that a new one with this config descends from."""
    return history_of(_run_before(config))


def corpus_of(config: Config, folder: RunFolder | None = None) -> Corpus:
    """Returns the corpus of the run in `folder`, by default the config's. One that has begun has all that it needs."""
    folder = folder or RunFolder(str(config.run_dir))
    has_begun = folder.checkpoints.exist()
    continued = folder if has_begun else _run_before(config) if config.branch_from else None
    day = processes.gather((continued and continued.lineage().get("day")) or str(datetime.date.today()))[0]
    before = folder.trained_before if has_begun else trained_before(config)
    record = continued.file_record() if continued else None
    return build_corpus(config, datetime.date.fromisoformat(day), before, record)


def holds_chats(config: Config) -> bool:
    """Tells whether a config trains on chats, from the first record of each part. It refuses to fetch any file."""
    return build_loader(config).holds_chats()
