"""Opens a model with its config, tokenizer and mesh, so that every check can come before the weights are read."""

import dataclasses
import fnmatch
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from moe import sharding
from moe.buckets.mirror import address, local_path
from moe.config import kernels
from moe.config.building import build_mesh
from moe.config.keys import Tree
from moe.config.loading import to_config
from moe.config.models import abstract_model, model_factory
from moe.config.overrides import Changes, Overrides, as_changes, dotted, with_keys
from moe.config.parts import imported_parts
from moe.config.schema import Config
from moe.data import template
from moe.data.chats import ChatFormat
from moe.data.readers import Reader
from moe.errors import UsageError
from moe.hf import settings
from moe.layers import parts
from moe.model import interface, weights
from moe.model.interface import Model
from moe.model.transformer import Transformer
from moe.routing.capacity import check_capacity_factor
from moe.routing.types import DropRule
from moe.runs import provenance
from moe.runs.folder import Row, RunFolder
from moe.runtime import compilation_cache
from moe.sources.source import HFSource, RunSource, Source, Step, find_source
from moe.sources.text import TextFormat, format_of_source, format_of_tokenizer
from moe.sources.warm_start import find_lora_base

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PathLike = str | os.PathLike[str]

_LONGEST_DEFAULT = 2048  # Tokens in a window, where no run says what the model was trained on.
_CAPACITIES = ("model.moe.capacity_factor", "model.moe.eval_capacity_factor")
_DATA = ("column", "token_dtype", "start_token", "end_token", "chat_template", "chat_loss")
_KEYS_IN_MEMORY = tuple(f"data.{name}" for name in _DATA)
_KEYS_ON_DISK = ("mesh.*", "model.*", *_KEYS_IN_MEMORY, "data.tokenizer")


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A model and all that is known about it. Only `load` reads weights.

    Attributes:
      source: Where the weights are stored, or None for a model in memory.
      config: The source's `model` keys, and the overrides.
      abstract: The model, with shapes for weights unless it is in memory.
      mesh: That of the `mesh` overrides. Without any it is the current one, or else all devices as copies.
      trained_length: The `train.seq_len` of the run that trained it.
      capacity_override: The key of an override that sets a capacity.
    """

    name: str
    source: Source | None
    config: Config
    abstract: Model
    text: TextFormat
    mesh: Mesh
    trained_length: int | None
    capacity_override: str | None = None

    @property
    def seq_len(self) -> int:
        """The default length of a window."""
        return self.trained_length or min(self.text.context or _LONGEST_DEFAULT, _LONGEST_DEFAULT)

    @property
    def reader(self) -> Reader:
        return Reader(self.config.data.column, self.config.data.token_dtype)

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        text, given = self.text, self.config.data.chat_template
        if self.source is None:
            self.check_reads_text()
            if given is None and text.folder is None:
                raise UsageError(
                    "For a chat template, give a model's folder or hub id as tokenizer=, or data.chat_template."
                )
        folder = self.source.folder if self.source else None
        if text.tokenizer_name is not None:
            folder = template.folder_of(text.tokenizer_name)
        chosen = template.find_template(given, folder, text.tokenizer, text.special_tokens)
        return ChatFormat(chosen, text.tokenizer, text.special_tokens)

    def check_reads_text(self) -> None:
        if self.text.reads_text:
            return
        if self.source is None:
            raise UsageError("To read text, a model in memory needs tokenizer=: 'bytes', a tokenizer.json or a hub id.")
        raise UsageError(f"{self.name} has no tokenizer.json. Name one with data.tokenizer=FILE, a hub id or bytes.")

    def load(self) -> Model:
        """Returns the model with its weights, on its mesh. A stored one is in evaluation mode."""
        if self.source is None:
            return self.abstract
        with jax.set_mesh(self.mesh):
            model = _read_model(self.source, self.config, allow_import=True)  # `open_model` has asked.
        model.set_attributes(sequence_parallel=self.config.mesh.sequence_parallel, raise_if_not_found=False)
        return model


def open_model(
    model: PathLike | Model,
    tokenizer: "PathLike | Tokenizer | None" = None,
    overrides: Overrides = None,
    *,
    allow_import: bool = False,
) -> OpenedModel:
    """Opens a run, a step in its checkpoints, a Hugging Face folder or hub id, or a model in memory."""
    compilation_cache.check_shared()
    changes = as_changes(overrides)
    if isinstance(model, Model):
        interface.check_model(model)
        _check_keys(changes, _KEYS_IN_MEMORY, "to a model in memory")
        config = to_config(with_keys({}, changes))
        text = format_of_tokenizer(tokenizer, config.data)
        text = dataclasses.replace(text, context=interface.context(model) or text.context)
        return OpenedModel(
            "the model", None, config, model, text, jax.sharding.get_mesh(), interface.trained_length(model)
        )

    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"model must be a run, a folder, a hub id or a model in memory, got {type(model).__name__}.")
    if tokenizer is not None:
        raise UsageError("tokenizer= is for a model in memory. To replace a named model's, override data.tokenizer.")
    _check_keys(changes, _KEYS_ON_DISK, "here")
    source = find_source(name := os.fspath(model))
    if (code := imported_parts(source.config.model)) and not (allow_import or getattr(model, "allow_import", False)):
        raise UsageError(
            f"{name} names code to import: {code[0][1]}. "
            "If you trust it, add --allow-import, or in Python pass allow_import=True."
        )
    provenance.lend_code(source.folder, source.config.model)
    own = source.config.model_dump(exclude={"mesh", "data"})
    own["data"] = {"chat_loss": source.config.data.chat_loss}  # So that it scores what its run did.
    config = to_config(with_keys(own, changes))
    text = format_of_source(source, config)
    mesh = jax.sharding.get_mesh()
    if mesh.empty or config.mesh.model_fields_set:
        mesh = build_mesh(config.mesh, jax.devices())
    with jax.set_mesh(mesh):
        abstract = abstract_model(config.model)
    capacity = next((key for key, value in dotted(dict(changes)) if key in _CAPACITIES and value), None)
    return OpenedModel(name, source, config, abstract, text, mesh, source.trained_length, capacity)


def _check_keys(changes: Changes, known: Sequence[str], where: str) -> None:
    for key, _ in changes:
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in known):
            raise UsageError(f"{key} does not apply {where}. These do: {', '.join(known)}.")


def _read_model(source: Source, config: Config, *, allow_import: bool) -> Model:
    """Returns the model in evaluation mode. `config` may differ from the source's, so long as the weights fit."""
    if isinstance(source, RunSource):
        model = _read_checkpoint(source, config, allow_import)
    else:
        assert isinstance(source, HFSource)
        # Refuses a kernel that cannot run here. Only the user's overrides can have named one, or any code.
        kernels.kernels_of(
            abstract_model(config.model), jax.default_backend(), seq_len=config.train.seq_len, is_packed=False
        )
        read = functools.partial(source.read, dtype=config.model.dtype)
        model = weights.opened(model_factory(config.model, allow_import=True), source.shapes, read)
    interface.set_lengths(model, source.context(config.model), source.trained_length)
    return model


def _read_checkpoint(source: RunSource, config: Config, allow_import: bool) -> Model:
    make_model = model_factory(kernels.runnable_here(config.model), allow_import=allow_import)
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))
    trained, frozen, buffers = weights.split(model, config.model.lora.rank)
    if frozen:
        find_lora_base(source.run, config, model).fill(model)
    is_new = weights.new_beside(source.identity) if config.model != source.config.model else nnx.Nothing()
    stored = nnx.merge_state(trained, nnx.filter_state(buffers, nnx.Not(is_new)))
    nnx.update(model, source.read(sharding.placed(stored)))
    weights.start_afresh(model, make_model, is_new)
    if jax.sharding.get_abstract_mesh().empty:
        # Tied to no device, like a model made here, so that it can be used under a mesh later.
        nnx.update(model, jax.device_put(jax.device_get(nnx.state(model))))
    model.eval()
    return model


def load(run_dir: str | os.PathLike[str], *, step: Step = None, allow_import: bool = False) -> Model:
    """Loads the model of a run, in evaluation mode, on the current mesh or else the default device.

    Args:
      run_dir: A folder, or an `s3://` or `gs://` URL, of the run or of one step in its `checkpoints`.
      step: Which checkpoint, or "best" for that of the lowest held-out loss. By default it is the newest whole one.
      allow_import: Imports, and so executes, any architecture, mixer or other part that the run's config names.

    Returns:
      A `Transformer`, or the architecture that the run names.

    Example:
      model = moe.load("runs/tiny", step="best")
    """
    source = RunSource(run_dir, step)
    if allow_import:
        provenance.lend_code(source.folder, source.config.model)
    # An objective may load its teacher while it is traced, and in `moe plan` under a mesh that is not there.
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.get_mesh().abstract_mesh):
        model = _read_model(source, source.config, allow_import=allow_import)
    return nnx.clone(model)  # NNX ties a variable to the trace that made it.


def load_hf(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    capacity_factor: float | None = None,
    drop: str | DropRule = "position",
    dtype: DTypeLike = "float32",
    revision: str | None = None,
) -> Transformer:
    """Loads a Hugging Face model of a known family, in evaluation mode, on the current mesh. Needs the `hf` extra.

    Args:
      capacity_factor: For evaluation and training alike. `None` is dropless, as these models are published.
      dtype: The type of the activations and of the weights. MXFP4 and FP8 weights are unpacked to it.
      revision: A branch, tag or commit on the hub.

    Returns:
      A `Transformer` with the published weights.

    Example:
      granite = moe.hf.load("ibm-granite/granite-3.1-1b-a400m-instruct", capacity_factor=1.25, drop="paced")
    """
    check_capacity_factor("capacity_factor", capacity_factor)
    source, dtype = HFSource(os.fspath(folder_or_hub_id), revision), parts.compute_type(dtype) or "float32"
    changes: settings.Settings = {"dtype": dtype}
    if "moe.top_k" in source.settings:
        changes |= {"moe.capacity_factor": capacity_factor, "moe.eval_capacity_factor": capacity_factor}
        changes |= {"moe.drop": drop}
    elif capacity_factor is not None:
        raise UsageError(f"{folder_or_hub_id} is dense, so it has no capacity. moe.upcycle gives it experts.")
    make_model = functools.partial(settings.build, source.settings | changes)
    model = weights.opened(make_model, source.shapes, functools.partial(source.read, dtype=dtype))
    model.context = source.context(source.config.model)
    return model


class Run:
    """A run folder, as `moe.train` returns it. Each use reads the folder anew, so it follows a run that still trains.

    You can pass it in place of its `path` to `moe.load`, `moe.evaluate`, `init_from` and `branch_from`.

    Args:
      path: A folder, or an `s3://` or `gs://` URL. For a URL, the attribute `path` is the run's folder in the cache.
      allow_import: Lets `model` import, and so execute, the code that the run's config names.

    Example:
      run = moe.Run("runs/tiny")
      losses = [row["loss"] for row in run.metrics]
    """

    def __init__(self, path: str | os.PathLike[str], *, allow_import: bool = False) -> None:
        self.path = local_path(path).absolute()
        self.allow_import = allow_import
        self._address = address(self.path)
        RunFolder(self.path).manifest()

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self._address)

    @property
    def config(self) -> Tree:
        """Every key, nested as in YAML."""
        return self._folder.config().model_dump(mode="json")

    @property
    def metrics(self) -> list[Row]:
        """The rows of `metrics.jsonl`."""
        return self._folder.rows()

    @property
    def summary(self) -> Row | None:
        """What `summary.json` holds, or None until the run has come to an end."""
        return self._folder.summary()

    def model(self, step: Step = None) -> Model:
        """Loads the model as `moe.load` does. `step` is a number or "best"; by default the newest."""
        return load(self, step=step, allow_import=self.allow_import)

    def __fspath__(self) -> str:
        return self._address

    def __repr__(self) -> str:
        return f"moe.Run({self._address!r})"
