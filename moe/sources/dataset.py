"""From the `data` keys to a dataset. Files and a user's functions alike become sequences of examples."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import cast

import jax

from moe.config import parts
from moe.config.schema import Config, DataConfig, NamedSet
from moe.data import examples, tokenizer
from moe.data.batch import Boundary, Collator, Examples
from moe.data.corpus import Corpus
from moe.data.dataset import Dataset, HeldOut, Source
from moe.data.examples import Checked, Windows
from moe.data.prepared import HeldOutTokens, hash_of
from moe.errors import UsageError, warn
from moe.sources.corpus import corpus_of

_OF_FILES = ("column", "token_dtype", "chat_template", "chat_loss")

OpenCorpus = Callable[[Config], Corpus]
OpenData = Callable[[Config], Dataset]


def check_keys(config: Config) -> None:
    """Refuses `data` keys that contradict each other."""
    data = config.data
    if len(given := [f"data.{key}" for key in ("mix", "source", "path") if getattr(data, key)]) > 1:
        raise UsageError(f"{given[0]} and {given[1]} both name the training data. Set one of them to null.")
    if data.source_options and not data.source:
        raise UsageError("data.source_options is set, but data.source is not.")
    if data.files_alone() is not None:
        return
    sets = {f"data.val_sets.{name}": "path" in keys for name, keys in (data.val_sets or {}).items()}
    needs_files = {"data.val_path": bool(data.val_path), "data.tokenizer=bpe": data.tokenizer == tokenizer.BPE} | sets
    if key := next((key for key, is_set in needs_files.items() if is_set), None):
        raise UsageError(
            f"{key} is for a run that trains on files, and all of this one's data comes from a source. Set it to null."
        )
    if unused := [f"data.{key}" for key in _OF_FILES if getattr(data, key) != getattr(DataConfig(), key)]:
        warn(f"All of the data comes from a source, so nothing here reads {', '.join(unused)}.")


def plain_collator(config: Config, seq_len: int | None = None) -> Collator:
    """Returns the collator for full windows of text. `config` is resolved."""
    data, token, seq_len = config.data, config.train.document_end, seq_len or config.train.seq_len
    if not isinstance(token, int):
        return Collator(seq_len)
    # Where no start token follows an end, a document's first token is predicted from that end, as in evaluation.
    before = data.end_token if data.start_token is None else data.start_token
    return Collator(seq_len, Boundary(token, opens=data.rules.marks_documents and token == before))


def _called(config: Config, key: str, keys: NamedSet, split: str) -> Checked | None:
    name, seq_len = keys["source"], config.train.seq_len
    key = key if key.endswith(".source") else f"{key}.source"
    function = parts.import_part(key, name)
    function = parts.with_options(key, name, function, keys.get("source_options", {}), given=("split", "seq_len"))
    parts.check_arguments(key, name, function, "split", "seq_len")
    try:
        with parts.importing_late(config), jax.set_mesh(None):
            given = function(split, seq_len)
    except OSError as error:
        raise UsageError(f"{key}={name} cannot read its data: {error}") from error
    if given is None and split == "validation":
        return None
    return Checked(given, f"the {split} split of {key}={name}", seq_len, config.model.vocab_size or tokenizer.BYTE_IDS)


def _training_split(config: Config, key: str) -> Checked:
    return cast(Checked, _called(config, key, config.data.functions[key], "train"))


def _splits(config: Config, key: str, whole: Checked) -> tuple[Examples, HeldOut]:
    """Returns those of a function's examples to train on, and those to hold out."""
    held_out = _called(config, key, config.data.functions[key], "validation")
    if held_out is not None and examples.digest(held_out) != examples.digest(whole):
        return whole, _held_out(config, held_out, held_out.has_segments)
    if held_out is not None:
        warn(f"{key} gives the same examples for both splits, so data.val_fraction of them are held out.")
    train, rest = examples.split(whole, config.data.val_fraction)
    if not len(train):
        raise UsageError(f"All examples of {key} would be held out. Add more, or lower data.val_fraction.")
    return train, _held_out(config, rest, whole.has_segments)


def _held_out(config: Config, found: Examples, has_segments: bool) -> HeldOut:
    collate = dataclasses.replace(plain_collator(config), has_segments=has_segments, is_padded=True)
    return HeldOut(found, collate, len(found) * collate.seq_len, examples.digest(found))


def held_out_windows(config: Config, text: HeldOutTokens, seq_len: int | None = None) -> HeldOut:
    collate = dataclasses.replace(plain_collator(config, seq_len), has_segments=text.has_chats, is_padded=True)
    start = config.data.start_token
    windows = Windows(text.tokens, collate.seq_len, unscored=start if isinstance(start, int) else None)
    bytes_per_target = text.text_bytes / text.scored if text.text_bytes and text.scored else None
    return HeldOut(windows, collate, len(text.tokens), text.sha256, bytes_per_target)


def _joined(sets: Sequence[HeldOut]) -> HeldOut:
    if len(sets) == 1:
        return sets[0]
    collate = dataclasses.replace(sets[0].collate, has_segments=any(own.collate.has_segments for own in sets))
    chain = examples.Chain([own.examples for own in sets])
    return HeldOut(chain, collate, sum(own.tokens for own in sets), hash_of([own.sha256 for own in sets]))


def _collator(config: Config, has_chats: bool, made: dict[str, Checked]) -> Collator:
    extras: dict[str, jax.ShapeDtypeStruct] = {}
    for key, own in made.items():
        for name, shape in own.extras.items():
            if extras.setdefault(name, shape) != shape:
                raise UsageError(f"{name!r} has another shape or type in {key} than in the sources before it.")
    has_segments = has_chats or any(own.has_segments for own in made.values())
    return dataclasses.replace(
        plain_collator(config), has_segments=has_segments, is_padded=has_chats or bool(made), extras=extras
    )


def _val_sets(config: Config, corpus: Corpus | None) -> Iterator[tuple[str, HeldOut]]:
    for name, keys in (config.data.val_sets or {}).items():
        if corpus is not None and "path" in keys:
            yield name, held_out_windows(config, corpus.val_sets[name])
        elif found := _called(config, f"data.val_sets.{name}", keys, "validation"):
            yield name, _held_out(config, found, found.has_segments)
        else:
            raise UsageError(f"data.val_sets.{name}: {keys['source']} returns no validation split.")


def _check_corpus(config: Config, corpus: Corpus) -> None:
    seq_len, vocab_size = config.train.seq_len, config.model.vocab_size or tokenizer.BYTE_IDS
    if corpus.vocab_size > vocab_size:
        raise UsageError(
            f"The data has token ids up to {corpus.vocab_size - 1:,}, beyond the model's vocabulary of {vocab_size:,}. "
            "Raise model.vocab_size, or for token files name their data.tokenizer and check data.token_dtype."
        )
    fewer = "lower train.seq_len"
    least, fix = (1, fewer) if config.data.mix else (config.train.batch_size, f"{fewer} or train.batch_size")
    needs = [(key, "training", len(part.train), least, fix) for key, part in corpus.parts.items()]
    needs.append(("the data", "held-out", len(corpus.held_out.tokens), 1, f"raise data.val_fraction or {fewer}"))
    needs += [(f"data.val_sets.{name}", "held-out", len(own.tokens), 1, fewer) for name, own in corpus.val_sets.items()]
    for key, part, tokens, windows, fix in needs:
        if tokens <= windows * seq_len:
            raise UsageError(
                f"Too little data: {key} gives {tokens:,} {part} tokens, and {windows * seq_len + 1:,} are needed. "
                f"Add text, or {fix}."
            )


def _check_held_out(config: Config, sets: dict[str, HeldOut], made: dict[str, Checked]) -> None:
    """Reads each example that will be evaluated, so that no fault in one waits for the end of training."""
    trained = {examples.digest(own): key for key, own in made.items()}
    for name, own in sets.items():
        if own.sha256 in trained:
            raise UsageError(
                f"{name} has the training examples of {trained[own.sha256]}. Its function must heed split."
            )
        if not sum(batch.weights.sum() for batch in own.batches(config.train.batch_size, config.train.eval_tokens)):
            raise UsageError(f"No target of {name} has a weight, so there is no loss to measure.")


def _tokenizer_file(config: Config) -> Path | None:
    name, vocab_size = config.data.tokenizer, config.model.vocab_size
    if name is not None and vocab_size is not None and (size := tokenizer.size_of(name, 0)) > vocab_size:
        raise UsageError(f"data.tokenizer={name} has {size:,} ids, beyond model.vocab_size={vocab_size}. Raise that.")
    return None if name is None or name == tokenizer.BYTES else tokenizer.find_tokenizer(name)


def open_data(config: Config, open_corpus: OpenCorpus = corpus_of) -> Dataset:
    """Prepares the files of a resolved config, and calls its functions."""
    check_keys(config)
    data, seq_len, files = config.data, config.train.seq_len, config.data.files_alone()
    corpus = None if files is None else open_corpus(config.model_copy(update={"data": files}))
    file = corpus.tokenizer_file if corpus else _tokenizer_file(config)
    weights = {key: Fraction(str(keys.get("weight", 1))) for key, keys in data.trained_on.items()}
    shares = {key: weight / sum(weights.values()) for key, weight in weights.items()}

    sources, held_out, made = {}, [], {}
    if corpus is not None:
        _check_corpus(config, corpus)
        held_out.append(held_out_windows(config, corpus.held_out))
        for key, part in corpus.parts.items():
            sources[key] = Source(key, Windows(part.train, seq_len), len(part.train), shares[key], part.sha256)
    for key in (key for key in shares if key in data.functions):
        made[key] = _training_split(config, key)
        train, rest = _splits(config, key, made[key])
        if data.max_tokens:
            train = examples.Subset(train, range(min(len(train), max(1, data.max_tokens // seq_len))))
        sources[key] = Source(key, train, len(train) * seq_len, shares[key], examples.digest(train))
        held_out.append(rest)

    in_order = [sources[key] for key in shares]
    sha256 = hash_of([[own.sha256, str(own.share)] for own in in_order]) if made or not corpus else corpus.sha256
    main, val_sets = _joined(held_out), dict(_val_sets(config, corpus))
    if data.functions:
        _check_held_out(
            config, {"the held-out data": main, **{f"data.val_sets.{n}": own for n, own in val_sets.items()}}, made
        )
    collate = _collator(config, corpus is not None and corpus.trains_on_chats, made)
    return Dataset(in_order, collate, main, val_sets, sha256, file, corpus)


def without_files(config: Config, has_chats: bool = False) -> Dataset:
    """Returns a dataset that has a config's kind of batches and no examples. It reads no file."""
    check_keys(config)
    made = {key: _training_split(config, key) for key in config.data.trained_on if key in config.data.functions}
    collate = _collator(config, has_chats, made)
    return Dataset([], collate, _held_out(config, [], collate.has_segments), {}, sha256="")


def remembering(open_data: OpenData = open_data) -> OpenData:
    """Returns a function that opens the same data only once, for all the configs that name it."""
    opened: dict[str, Dataset] = {}

    def open_once(config: Config) -> Dataset:
        train = {"train": {"seq_len", "batch_size", "document_end", "eval_tokens"}, "model": {"vocab_size"}}
        key = config.model_dump_json(include={"data": True, "init_from": True, "branch_from": True, **train})  # type: ignore[arg-type]
        if key not in opened:
            opened[key] = open_data(config)
        return opened[key]

    return open_once
