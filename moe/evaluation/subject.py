"""The model under evaluation, which may be on disk or in memory."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from jax.sharding import Mesh

from moe.config.capacity import in_one_form
from moe.config.loading import to_config
from moe.config.models import abstract_model
from moe.config.overrides import Overrides, as_changes, with_keys
from moe.config.schema import DataConfig
from moe.data import template
from moe.data.chats import ChatFormat
from moe.data.kinds import Reading
from moe.doctor.verification import verify_kernels
from moe.errors import UsageError, warn
from moe.evaluation import leaks
from moe.layers.finding import moe_layers
from moe.model import interface
from moe.model.interface import Model
from moe.routing.capacity import Capacity, factors_by_layer
from moe.runtime import compilation_cache
from moe.sources import text
from moe.sources.named import DATA_KEYS, NamedModel
from moe.sources.run import Run

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Place = str | os.PathLike[str]

LONGEST_DEFAULT = 2048  # Tokens in a window, where no run says what the model was trained on.


@dataclasses.dataclass(frozen=True)
class Subject:
    """Every check can be made before `open` reads the weights.

    Attributes:
      outline: The model, perhaps with shapes for weights.
      trained_length: With `text.context`, as a loaded model has them.
      unused_capacity: An override that sets a capacity, where only an argument can.
    """

    name: str
    outline: Model
    text: text.TextFormat
    mesh: Mesh
    trained_length: int | None
    data: DataConfig
    open: Callable[[], Model]
    check_reads_text: Callable[[], None]
    leak: Callable[[Sequence[Capacity]], str | None]
    chat_format: Callable[[], ChatFormat]
    unused_capacity: str | None = None

    @property
    def seq_len(self) -> int:
        """The default length of a window."""
        return self.trained_length or min(self.text.context or LONGEST_DEFAULT, LONGEST_DEFAULT)

    @property
    def reading(self) -> Reading:
        return Reading(self.data.column, self.data.token_dtype)

    def verify_kernels(self, seq_len: int, packed: Collection[bool]) -> None:
        with jax.set_mesh(self.mesh):
            verify_kernels(self.outline, seq_len, packed)

    def warn_of_leaks(self, capacities: Sequence[Capacity]) -> None:
        if leak := self.leak(capacities):
            warn(f"The model is not causal here: {leak}.")

    def opened(self, seq_len: int) -> Model:
        """Under its mesh. A user's own code is tried for leaks, which takes the weights."""
        model = self.open()
        if leak := leaks.leak_of_model(model, min(seq_len, self.seq_len), in_training=False):
            warn(f"The model is not causal: {leak}.")
        return model


def subject_of(
    model: Place | Model, tokenizer: "Place | Tokenizer | None", overrides: Overrides, *, allow_import: bool
) -> Subject:
    compilation_cache.check_shared()
    if isinstance(model, Model):
        interface.check_model(model)
        return in_memory(model, tokenizer, overrides)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"model must be a run, a folder, a hub id or a model in memory, got {type(model).__name__}.")
    if tokenizer is not None:
        raise UsageError("tokenizer= is for a model in memory. To replace a named model's, override data.tokenizer.")
    is_trusted = allow_import or (isinstance(model, Run) and model.allow_import)
    return on_disk(os.fspath(model), overrides, allow_import=is_trusted)


def checked_capacities(model: Model, asked: Sequence[Capacity]) -> list[Capacity]:
    """Without any asked for, dropless and the model's own."""
    layers = moe_layers(model)
    if not layers:
        if any(capacity is not None for capacity in asked):
            raise UsageError("The model is dense, so it has no capacity. Leave the capacity factors out.")
        return [None]
    by_layer = [factors_by_layer("A capacity factor", capacity, len(layers)) for capacity in asked]
    fills_capacity = any(layer.router_traits.experts_choose for layer in layers)
    if not by_layer:
        in_training = tuple(layer.capacity_factor for layer in layers)
        in_evaluation = tuple(layer.eval_capacity_factor for layer in layers)
        by_layer = [(None,), in_training, in_evaluation]
        by_layer = [factors for factors in by_layer if not (fills_capacity and None in factors)]
    elif fills_capacity and any(None in factors for factors in by_layer):
        raise UsageError("router=expert_choice fills a capacity, so it has no dropless form.")
    return list(dict.fromkeys(map(in_one_form, by_layer)))


def _chat_format(data: DataConfig, folder: Path | None, found: text.TextFormat) -> ChatFormat:
    chosen = template.find_template(data.chat_template, folder, found.tokenizer, found.markers)
    return ChatFormat(chosen, found.tokenizer, found.markers)


def on_disk(name: str, overrides: Overrides, *, allow_import: bool) -> Subject:
    named = NamedModel(name, overrides, allow_import=allow_import)
    with jax.set_mesh(named.mesh):
        outline = abstract_model(named.config.model)
    return Subject(
        name=name,
        outline=outline,
        text=named.text,
        mesh=named.mesh,
        trained_length=named.trained_length,
        data=named.config.data,
        open=named.open,
        check_reads_text=named.check_reads_text,
        leak=functools.partial(leaks.leak_when_evaluated, named.config, outline),
        chat_format=functools.cache(lambda: _chat_format(named.config.data, named.folder, named.text)),
        unused_capacity=named.capacity_override,
    )


def in_memory(model: Model, tokenizer: "str | os.PathLike[str] | Tokenizer | None", overrides: Overrides) -> Subject:
    changes = as_changes(overrides)
    if others := [key for key, _ in changes if key not in DATA_KEYS]:
        raise UsageError(f"{others[0]} does not apply to a model in memory. These do: {', '.join(DATA_KEYS)}.")
    data = to_config(with_keys({}, changes)).data
    text_format = text.of_tokenizer(tokenizer, data)

    def check_reads_text() -> None:
        if not text_format.reads_text:
            raise UsageError("To read text, a model in memory needs tokenizer=: 'bytes', a tokenizer.json or a hub id.")

    def chat_format() -> ChatFormat:
        check_reads_text()
        if text_format.folder is not None:
            return _chat_format(data, template.folder_of(str(tokenizer)), text_format)
        if data.chat_template is None:
            raise UsageError(
                "For a chat template, give a model's folder or hub id as tokenizer=, or data.chat_template."
            )
        return _chat_format(data, None, text_format)

    def leak(capacities: Sequence[Capacity]) -> str | None:
        # A layer for each pairing of a router and a rule.
        kinds = {(type(layer.router), id(layer.drop)): layer for layer in moe_layers(model)}
        return next(filter(None, (leaks.leak_of_layer(layer, capacities) for layer in kinds.values())), None)

    return Subject(
        name="the model",
        outline=model,
        text=dataclasses.replace(text_format, context=interface.context(model) or text_format.context),
        mesh=jax.sharding.get_mesh(),
        trained_length=interface.trained_length(model),
        data=data,
        open=lambda: model,
        check_reads_text=check_reads_text,
        leak=leak,
        chat_format=functools.cache(chat_format),
    )
