"""How often a run would read its data."""

from collections.abc import Iterator, Mapping, Sequence

from moe.config.building import build_corpus
from moe.config.schema import Config
from moe.data import kinds, sources
from moe.data.corpus import Corpus
from moe.data.kinds import Reading
from moe.data.sampler import Source
from moe.errors import UsageError
from moe.files import is_url

MANY = 4
_QUICK_TO_PREPARE = 64 << 20  # Bytes.


def _tokens(config: Config) -> int:
    return config.train.steps * config.train.batch_size * config.train.seq_len


def by_source(sources: Sequence[Source], config: Config, steps: int) -> dict[str, float]:
    train = config.train
    windows = {source: steps * train.batch_size * source.share + source.offset for source in sources}
    return {source.key: float(count * train.seq_len / source.tokens) for source, count in windows.items()}


def _warnings(epochs: Mapping[str, float], bound: str = "") -> Iterator[str]:
    for key, count in epochs.items():
        if count > MANY:
            yield (
                f"The run reads {key} {bound}{count:,.1f} times over. Past about {MANY} epochs, repeated text teaches "
                "less and less: add data, or shorten the run."
            )


def warnings_about(config: Config, corpus: Corpus) -> Iterator[str]:
    return _warnings(by_source(corpus.sources, config, config.train.steps))


def warnings_ahead(config: Config) -> Iterator[str]:
    """For a plan, which must not wait for a large corpus, nor need it to be there."""
    data = config.data
    mix = data.mix or {}
    places = {f"data.mix.{name}": keys["path"] for name, keys in mix.items()}
    places = places or {"data.path": data.path or str(sources.default_folder())}
    weights = [keys.get("weight", 1) for keys in mix.values()] or [1]
    reading = Reading(data.column, data.token_dtype)
    try:
        most_tokens = {key: _most_tokens(key, place, reading) for key, place in places.items()}
        held_out = [data.val_path or [], *(keys["path"] for keys in (data.val_sets or {}).values())]
        sizes = [*most_tokens.values(), *(_most_tokens("held out", place, reading) for place in held_out)]
        if all(size is not None and size <= _QUICK_TO_PREPARE for size in sizes):
            yield from warnings_about(config, build_corpus(config))
            return
    except UsageError as error:
        yield f"The epochs are not counted. {error}"
        return
    epochs = {}
    for (key, size), weight in zip(most_tokens.items(), weights, strict=True):
        if limit := min(filter(None, (size, data.max_tokens)), default=None):
            epochs[key] = _tokens(config) * weight / sum(weights) / limit
        else:
            yield f"The epochs of {key} are not counted, since that takes reading it. `moe prepare` does."
    yield from _warnings(epochs, "at least ")


def _most_tokens(key: str, place: str | list[str], reading: Reading) -> int | None:
    """A token takes a byte or more. Of a large compressed file, the size tells nothing."""
    if any(map(is_url, [place] if isinstance(place, str) else place)):
        return None
    files = sources.find_files(key, place, reading)
    size = sum(file.size for file in files)
    packed = (kinds.PARQUET, kinds.ARROW)
    is_compressed = any(
        kinds.uncompressed(file.name) != file.name or reading.kind(file.name) in packed for file in files
    )
    return None if is_compressed and size > _QUICK_TO_PREPARE else size
