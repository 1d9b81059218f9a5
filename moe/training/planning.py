"""What `moe plan`, `moe doctor` and `moe tune` can learn of a run's data without waiting for it."""

import contextlib
from collections.abc import Iterator

from moe.config.schema import Config, ResolvedConfig
from moe.data import finding, readers
from moe.data.dataset import Dataset
from moe.data.readers import Reader
from moe.decompression import uncompressed
from moe.errors import UsageError, warn
from moe.files import is_url
from moe.sources import corpus, dataset
from moe.training import branch, budgets
from moe.training.resolving import resolve

_QUICK_TO_PREPARE = 64 << 20  # Bytes.


def resolve_for_a_plan(config: Config) -> tuple[ResolvedConfig, dataset.OpenData]:
    """Resolves a config without waiting for a large corpus, and returns it with the way to its data."""
    open_data = dataset.remembering(data_for_a_plan)
    if config.train.epochs is not None:  # Without the corpus there is no telling, so every capacity counts.
        train = config.train.model_copy(update={"epochs": None, "steps": budgets.MAX_STEPS})
        config = config.model_copy(update={"train": train})
    return resolve(config, open_data=open_data), open_data


def warnings_about(config: Config, data: Dataset) -> Iterator[str]:
    """Yields a warning for each part that would be read many times, by its files' sizes if it has not been read."""
    if data.sources:
        yield from budgets.warnings_about(config, data, branch.ancestors_of(config))
        return
    parts, train = config.data.trained_on, config.train
    tokens = train.steps * train.batch_size * train.seq_len / sum(keys.get("weight", 1) for keys in parts.values())
    try:
        sizes = _sizes(config)
    except UsageError as error:
        yield f"The epochs are not counted. {error}"
        return
    for key, keys in parts.items():
        if limit := min(filter(None, (sizes.get(key), config.data.max_tokens)), default=None):
            yield from budgets.warnings_of_epochs({key: tokens * keys.get("weight", 1) / limit}, "at least ")
        else:
            yield f"The epochs of {key} are not counted, since that takes reading it. `moe prepare` does."


def data_for_a_plan(config: Config) -> Dataset:
    """Returns the run's data if that is quick to prepare, and otherwise only the kind of its batches."""
    if config.data.files_alone() is None:
        return dataset.open_data(config)
    with contextlib.suppress(UsageError):  # Its files need not be there.
        if all(size is not None and size <= _QUICK_TO_PREPARE for size in _sizes(config).values()):
            return dataset.open_data(config)
    try:
        has_chats = corpus.holds_chats(config.model_copy(update={"data": config.data.files_alone()}))
    except UsageError as error:
        has_chats = config.data.chat_template is not None
        warn(f"The data is taken to be {'chats' if has_chats else 'plain text'}, without a look at it. {error}")
    return dataset.without_files(config, has_chats)


def _sizes(config: Config) -> dict[str, int | None]:
    """Returns the most tokens that each set of files can hold."""
    data = config.data
    named = {f"data.val_sets.{name}": keys for name, keys in (data.val_sets or {}).items()} | data.trained_on
    places = {
        key: keys.get("path", str(finding.default_folder())) for key, keys in named.items() if "source" not in keys
    }
    places |= {"data.val_path": data.val_path} if data.val_path else {}
    return {key: _most_tokens(key, place, Reader(data.column, data.token_dtype)) for key, place in places.items()}


def _most_tokens(key: str, place: str | list[str], reader: Reader) -> int | None:
    """Returns the files' bytes, which bound their tokens, or None if they are remote, or large and compressed."""
    if any(map(is_url, [place] if isinstance(place, str) else place)):
        return None
    files = finding.find_files(key, place, reader)
    size = sum(file.size for file in files)
    packed = (readers.PARQUET, readers.ARROW)
    is_compressed = any(uncompressed(file.name) != file.name or reader.kind(file.name) in packed for file in files)
    return None if is_compressed and size > _QUICK_TO_PREPARE else size
