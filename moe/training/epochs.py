"""How often a run would read its data, and how much a plan can learn of that data without waiting for it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from moe.config.schema import Config
from moe.data import finding, readers
from moe.data.dataset import Dataset, Source
from moe.data.readers import Reader
from moe.decompression import uncompressed
from moe.errors import UsageError, warn
from moe.files import is_url
from moe.sources import corpus, dataset

MANY = 4
_QUICK_TO_PREPARE = 64 << 20  # Bytes.


def by_source(sources: Sequence[Source], config: Config, steps: int) -> dict[str, float]:
    train = config.train
    return {
        source.key: float((steps * train.batch_size * source.share + source.offset) * train.seq_len / source.tokens)
        for source in sources
    }


def _warnings(epochs: Mapping[str, float], bound: str = "") -> Iterator[str]:
    for key, count in epochs.items():
        if count > MANY:
            yield (
                f"The run reads {key} {bound}{count:,.1f} times over. Past about {MANY} epochs, repeated text teaches "
                "less and less: add data, or shorten the run."
            )


def warnings_about(config: Config, data: Dataset) -> Iterator[str]:
    if data.sources:
        yield from _warnings(by_source(data.sources, config, config.train.steps))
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
            yield from _warnings({key: tokens * keys.get("weight", 1) / limit}, "at least ")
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
