"""From a `Transformer` to a folder that `transformers` loads."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import yaml
from flax import nnx

from moe.data.tokenizer import BYTE_IDS, BYTES
from moe.errors import UsageError, import_extra, warn
from moe.files import read_text, writable_path, write_json
from moe.hf import hub, settings, tokenizer_files
from moe.hf.families import Family
from moe.hf.matching import arrays_for, matching_config
from moe.hf.tensors import layouts, outputs, placeholders
from moe.model.lora import merge_lora
from moe.model.rotary import longest_context
from moe.model.transformer import Transformer

SHARD_BYTES = 5 << 30


def _tensors(model: Transformer, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    halves: dict[str, np.ndarray] = {}
    arrays = arrays_for(model, family)
    for name, shape in placeholders(family, {name: array.shape for name, array in arrays.items()}).items():
        arrays[name] = np.zeros(shape, model.embed.embedding.dtype)
    for name, array in arrays.items():
        stored, array = layouts(family, name)[0], np.asarray(array)
        if stored.part != "whole":
            is_first, width = stored.name not in halves, array.shape[-1]
            joined = np.empty((*array.shape[:-1], 2 * width), array.dtype) if is_first else halves.pop(stored.name)
            joined[..., outputs(stored, width)], array = array, joined
            if is_first:
                halves[stored.name] = joined
                continue
        array = np.ascontiguousarray(array.mT if stored.transposed else array)
        if "{expert}" in stored.name:
            yield from ((stored.name.format(expert=expert), matrix) for expert, matrix in enumerate(array))
        else:
            yield stored.name, array


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    library = import_extra("safetensors.numpy", "Saving a model")
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    size = total = 0

    def flush() -> None:
        library.save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, array in tensors:
        if pending and size + array.nbytes > SHARD_BYTES:
            flush()
            size = 0
        pending[name], size, total = array, size + array.nbytes, total + array.nbytes
    flush()
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for index, file in enumerate(files if len(files) > 1 else [hub.SINGLE]):
        (folder / str(index)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if len(files) > 1:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / hub.INDEX, {"metadata": {"total_size": total}, "weight_map": where})


def _run_keys(source: Path | None) -> dict[str, Any]:
    """Returns the config of `source`, if it is a run."""
    if source is None or not (source / "run.json").exists():
        return {}
    try:
        return dict(yaml.safe_load(read_text(source / "config.yaml", hub.MAX_CONFIG_BYTES)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"{source / 'config.yaml'} is damaged: {error}") from error


def _reads_bytes(run: dict[str, Any]) -> bool:
    data = run["data"]
    has_byte_ids = run["model"]["vocab_size"] in (None, BYTE_IDS) and not isinstance(data.get("end_token"), int)
    return data["tokenizer"] == BYTES or (data["tokenizer"] is None and has_byte_ids)


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Yields a folder that becomes `folder` once it is whole. It clears away what a killed writer left."""
    scratch = folder.with_name(f".{folder.name}.draft")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(scratch / "lock", timeout=0).acquire()
    except filelock.Timeout as error:
        raise UsageError(f"Another export is writing {folder}.") from error
    with lock:
        try:
            shutil.rmtree(draft := scratch / "model", ignore_errors=True)
            draft.mkdir()
            yield draft
            draft.replace(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def check_target(folder: str | os.PathLike[str], argument: str = "folder") -> Path:
    folder = writable_path(argument, folder).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not empty. Choose a new folder.")
    if jax.process_count() > 1:
        raise UsageError("A model is saved in one process. Load the run there with moe.load, and save it.")
    return folder


def _folder_of(like: str | os.PathLike[str]) -> Path:
    path = Path(like).expanduser()
    if not path.is_dir():
        hub_id, _, revision = os.fspath(like).partition("@")
        return hub.find_folder(hub_id, revision or None) if hub.is_hub_id(hub_id) else hub.find_folder(like)
    if path.name.isdecimal() and path.parent.name == "checkpoints":
        return path.parents[1]
    if not any((path / name).exists() for name in ("run.json", "config.json", *hub.COMPANIONS)):
        warn(f"like={path} holds no run, model or tokenizer, so the export has no tokenizer.")
    return path


def save(model: nnx.Module, folder: str | os.PathLike[str], *, like: str | os.PathLike[str] | None = None) -> None:
    """Writes `config.json` and safetensors, in the family that computes the same dropless logits.

    Adapters are merged in. `folder` must be new or empty, and appears only once it is whole.

    Args:
      like: A hub id, a model's folder or a run, whose tokenizer, special token ids and context length go along.

    Example:
      moe.hf.save(moe.load("runs/tiny"), "exported", like="runs/tiny")
    """
    folder = check_target(folder)
    if not isinstance(model, Transformer):
        raise UsageError(f"moe.hf.save takes a moe.Transformer, as moe.load gives; got {type(model).__name__}.")
    source = None if like is None else _folder_of(like)
    kept = {} if source is None else hub.lasting_keys(source)
    their_family = kept.pop("model_type", None)
    model = merge_lora(model)
    config = dict.fromkeys(hub.TOKEN_IDS) | matching_config(model, their_family) | kept
    config |= dict.fromkeys(("dtype", "torch_dtype"), model.embed.embedding.dtype.name)  # The new name and the old.
    run = _run_keys(source)
    declared = None if source is None else hub.declared_context(source)
    known = max(declared or 0, model.context or 0) or None
    scaling = dict(model.blocks[0].attention.rotary.scaling)
    if context := longest_context(scaling, known, run.get("train", {}).get("seq_len")):
        config["max_position_embeddings"] = context
    family = settings.family_of(config)
    if family.imposes_tokenizer and source is not None and their_family != config["model_type"]:
        warn(
            f"Only {config['model_type']} fits this model, and there AutoTokenizer splits text in that family's way. "
            "Open the tokenizer with PreTrainedTokenizerFast."
        )
    library = import_extra("safetensors", "Saving a model")
    try:
        with drafted(folder) as draft:
            if source is not None:
                hub.copy_companions(source, draft)
            if source is not None and run:
                config |= tokenizer_files.write_those_of_run(source, draft, reads_bytes=_reads_bytes(run))
            elif their_family != config["model_type"]:
                tokenizer_files.keep_as_it_is(draft)
            if context and context != declared:
                tokenizer_files.allow_length(draft, context)
            write_json(draft / "config.json", config)
            _write_weights(_tensors(model, family), draft)
    except (OSError, library.SafetensorError) as error:
        raise UsageError(f"Cannot write {folder}: {error}") from error
