"""From a config to the objects it names: the mesh, the data and the model."""

import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from moe import sharding
from moe.data import tokenizer
from moe.data.corpus import Corpus, load_corpus
from moe.errors import UsageError, suggest
from moe.layers.moe import EXPERTS, MoE
from moe.model.lora import add_lora
from moe.model.transformer import Transformer
from moe.routing.drop import DROP_RULES
from moe.routing.routers import ROUTERS
from moe.training.config import Config, LoRAConfig, MeshConfig, ModelConfig, MoEConfig

_PARTS: dict[str, Mapping[str, Any]] = {"router": ROUTERS, "drop": DROP_RULES, "experts": EXPERTS}
_GIVEN_BY_THE_LAYER = {"self", "d_model", "d_hidden", "num_experts", "top_k", "rngs", "routing", "context"}


def mesh_shape(config: MeshConfig, count: int, platform: str) -> dict[str, int]:
    """On `count` devices."""
    shape = {axis: getattr(config, axis) or max(1, count // config.fewest_devices) for axis in sharding.MESH_AXES}
    split = {axis: size for axis, size in shape.items() if size > 1 and getattr(config, axis)}
    named, needed = " x ".join(f"mesh.{axis}={size}" for axis, size in split.items()), config.fewest_devices
    if needed > count:
        trick = f" To try it on CPU, set JAX_NUM_CPU_DEVICES={needed}." * (platform == "cpu")
        raise UsageError(f"{named} needs {needed} devices, and there {'is' if count == 1 else 'are'} {count}.{trick}")
    if config.data is None and count % needed:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        fix = "Use one of" if len(split) == 1 else "Make their product one of"
        raise UsageError(f"{named} does not divide the {count} devices. {fix} {divisors}.")
    return shape


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    shape = mesh_shape(config, len(devices), devices[0].platform)
    if jax.process_count() > 1 and (size := math.prod(shape.values())) < len(devices):
        raise UsageError(f"The mesh has {size} of the processes' {len(devices)} devices. Set mesh.data=null.")
    return Mesh(np.reshape(np.array(devices[: math.prod(shape.values())]), list(shape.values())), tuple(shape))


def build_corpus(config: Config) -> Corpus:
    return load_corpus(**dict(config.data))


def with_vocabulary(config: Config) -> Config:
    """Fills in the keys that follow from the tokenizer, without reading the corpus."""
    model, train = config.model, config.train
    if model.vocab_size is None:
        # A multiple of 128 suits kernels and the tensor axis.
        size = -(-tokenizer.size_of(config.data.tokenizer, config.data.bpe_size) // 128) * 128
        model = model.model_copy(update={"vocab_size": size})
    if train.document_end == "tokenizer":
        if (end := tokenizer.end_of(config.data.tokenizer)) is None:
            raise UsageError("train.document_end=tokenizer, but data.tokenizer has no end-of-text token. Give an id.")
        train = train.model_copy(update={"document_end": end})
    if isinstance(train.document_end, int) and train.document_end >= (model.vocab_size or 0):
        raise UsageError(f"train.document_end={train.document_end} is outside the vocabulary of {model.vocab_size}.")
    return config.model_copy(update={"model": model, "train": train})


def check_batch(config: Config) -> None:
    """Under the mesh."""
    train = config.train
    microbatch, left = divmod(train.batch_size, train.microbatches)
    if left:
        raise UsageError(
            f"train.microbatches={train.microbatches} does not divide train.batch_size={train.batch_size}."
        )
    name = "train.batch_size" + " / train.microbatches" * (train.microbatches > 1)
    sharding.check_divides(name, microbatch, "batch")
    if config.mesh.sequence_parallel:
        sharding.check_divides("With mesh.sequence_parallel, train.seq_len", train.seq_len, "seq")
    if (moe := config.model.moe) and moe.sequences_per_group != "batch" and microbatch % moe.sequences_per_group:
        raise UsageError(
            f"model.moe.sequences_per_group={moe.sequences_per_group} does not divide {name}, which is {microbatch}."
        )


def _import(key: str, path: str) -> Any:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    # Last, so that a file in the working folder shadows no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UsageError(f"Cannot import {key}={path!r}: {error}. Write it as module:name.") from error


def imported_parts(config: ModelConfig) -> dict[str, str]:
    """The user's own router, drop rule and experts, by key."""
    names = {key: getattr(config.moe, key, None) for key in _PARTS}
    return {key: name for key, name in names.items() if name and name not in _PARTS[key]}


def imported_files(config: ModelConfig) -> list[Path]:
    parts = [_import(key, name) for key, name in imported_parts(config).items()]
    files = (getattr(inspect.getmodule(getattr(part, "func", part)), "__file__", None) for part in parts)
    return [Path(file) for file in files if file]


def _check_options(key: str, name: str, part: Any, options: Mapping[str, Any]) -> None:
    accepted: list[str] = []
    for function in [vars(c)["__init__"] for c in getattr(part, "__mro__", ()) if "__init__" in vars(c)] or [part]:
        parameters = inspect.signature(function).parameters.values()
        accepted += [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name not in _GIVEN_BY_THE_LAYER]
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            for option in options.keys() - accepted:
                choices = suggest(option, accepted) if accepted else "It takes none."
                raise UsageError(f"{key}_options.{option} is no option of {key}={name!r}. {choices}")
            return


def _resolve(key: str, name: str | None, options: Mapping[str, Any], allow_import: bool) -> Any:
    if name is None:
        if options:
            raise UsageError(f"{key}_options is set, but {key} is not.")
        return None
    if name in _PARTS[key]:
        part = _PARTS[key][name]
    elif ":" not in name and "." not in name:
        raise UsageError(f"{key}={name!r} is unknown. {suggest(name, [*_PARTS[key], 'module:name'])}")
    elif not allow_import:
        raise UsageError(f"{key}={name!r} names code to import. If you trust this run, pass allow_import=True.")
    else:
        part = _import(key, name)
    if not options or not callable(part):
        return part
    _check_options(key, name, part, options)
    bound = functools.partial(part, **options)
    return bound if inspect.isclass(part) else functools.update_wrapper(bound, part)


def layer_factory(config: MoEConfig, dtype: str, *, allow_import: bool) -> functools.partial[MoE]:
    settings = dict(config)
    for key in _PARTS:
        settings[key] = _resolve(key, settings[key], settings.pop(f"{key}_options"), allow_import)
    return functools.partial(MoE, **settings, dtype=dtype)


def _make_model(lora: LoRAConfig, *, rngs: nnx.Rngs, **settings: Any) -> Transformer:
    model = Transformer(**settings, rngs=rngs)
    return model if lora.rank is None else add_lora(model, **dict(lora), rngs=rngs)


def model_factory(config: ModelConfig, *, allow_import: bool) -> Callable[..., Transformer]:
    """Takes `rngs=`. Settings are checked here, under the current mesh, without compiling or allocating."""
    section = "model.moe"
    try:
        layer = None
        if config.moe is not None:
            layer = layer_factory(config.moe, config.dtype, allow_import=allow_import)
            nnx.eval_shape(lambda: layer(d_model=config.d_model, rngs=nnx.Rngs(0)))
        settings: dict[str, Any] = dict(config) | {"moe": layer, "vocab_size": config.vocab_size or tokenizer.BYTE_IDS}
        settings["scan_blocks"] = bool(config.scan_blocks)
        section, factory = "model", functools.partial(_make_model, **settings)
        nnx.eval_shape(lambda: factory(rngs=nnx.Rngs(0)))
    except UsageError as error:
        raise UsageError(f"In {section}: {error}") from error
    return factory


def abstract_model(config: ModelConfig) -> Transformer:
    """With shapes for weights."""
    make_model = model_factory(config, allow_import=True)
    return nnx.eval_shape(lambda: make_model(rngs=nnx.Rngs(0)))
