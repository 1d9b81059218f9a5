"""Another model's weights, for a run that starts from them."""

from collections.abc import Mapping
from pathlib import Path

import jax

from moe.config.keys import Policy, Tree, flatten
from moe.config.schema import Config, keys_with
from moe.data.tokenizer import are_alike
from moe.errors import UsageError
from moe.layers.finding import moe_layers
from moe.model import weights
from moe.model.interface import Model
from moe.model.upcycling import as_experts, count_parts, hidden_axis, match_dense
from moe.sources.source import RunSource, Source, find_source, tokenizer_file


def find_init_from(config: Config) -> Source:
    try:
        return find_source(str(config.init_from))
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from error


def supplied_keys(source: Config) -> Tree:
    """The dotted keys that `init_from` supplies."""
    keys = flatten(source.model, "model.")
    return {key: value for key, value in keys.items() if key not in keys_with(Policy.NOT_FROM_SOURCE)}


def check_tokenizer(key: str, source: Source, file: Path | None) -> None:
    """`file` is that of the new run."""
    theirs = tokenizer_file(source)
    is_known = theirs is not None or isinstance(source, RunSource)
    if is_known and not are_alike(theirs, file):
        raise UsageError(f"{key}: {source.folder} has another tokenizer. Set data.tokenizer={theirs or 'bytes'}.")


class WarmStart:
    """The weights of `init_from`, for `model`. Making it checks that they fit.

    Attributes:
      changes: In words, the keys in which the source differs.
      upcycles: The source is dense, and each expert starts as a copy of its block's network, or of one of its `parts`.
    """

    def __init__(self, config: Config, model: Model, tokenizer: Path | None) -> None:
        self.source = find_init_from(config)
        if config.model.lora.rank:  # Adapters need the very weights that they record, and no other step may stand in.
            self.source = find_source(self.source.location)
        theirs, ours = supplied_keys(self.source.config), flatten(config)
        self.changes = [f"{key} was {value!r}" for key, value in theirs.items() if ours.get(key, value) != value]
        self.upcycles = self.source.config.model.moe is None and config.model.moe is not None
        if self.source.config.model.lora.rank:
            raise UsageError(
                f"init_from: {config.init_from} holds only adapters. Merge them in with moe.hf.save first."
            )
        if self.upcycles and config.model.lora.rank:
            raise UsageError(
                "model.lora would freeze the new routers of an upcycled model. Upcycle in a run of its own."
            )
        self.parts = 1
        if self.upcycles and (moe := config.model.moe):
            dense = self.source.config.model
            self.parts = count_parts(dense.d_hidden or 4 * dense.d_model, moe.d_hidden, moe.num_experts, moe.top_k)
        self._targets = weights.targets(model)
        self._names = self._match({name: target.shape for name, target in self._targets.items()}, config)
        check_tokenizer("init_from", self.source, tokenizer)

    def _dense_shape(self, name: str, stack: tuple[int, ...]) -> tuple[int, ...]:
        shape = list(stack[1:])
        if (axis := hidden_axis(name)) is not None:
            shape[axis] *= self.parts
        return tuple(shape)

    def _dense_target(self, name: str) -> jax.ShapeDtypeStruct:
        stack = self._targets[name]
        layout = jax.NamedSharding(stack.sharding.mesh, jax.P(*stack.sharding.spec[1:]))
        return jax.ShapeDtypeStruct(self._dense_shape(name, stack.shape), stack.dtype, sharding=layout)

    def _match(self, shapes: Mapping[str, tuple[int, ...]], config: Config) -> dict[str, str]:
        """The name in the source of each array that does not start fresh."""
        stored = self.source.shapes
        names, wrong = {}, []
        for name, shape in shapes.items():
            if ".adapter." in name or (self.upcycles and ".router." in name):
                continue
            if name not in stored and weights.can_start_afresh(name):
                continue
            theirs = name
            if self.upcycles and ".experts." in name:
                theirs, shape = name.replace(".experts.", "."), self._dense_shape(name, shape)
            names[name] = theirs
            if stored.get(theirs) != shape:
                was = list(stored[theirs]) if theirs in stored else "absent"
                wrong.append(f"{theirs} was {was} and is {list(shape)}")
        wrong += [f"{name} has no place" for name in sorted(stored.keys() - names.values())]
        if wrong:
            reasons = "; ".join([*self.changes, wrong[0]])
            raise UsageError(f"init_from: the weights of {config.init_from} do not fit: {reasons}.")
        return names

    def fill(self, model: Model) -> None:
        """Replaces the arrays of `model` that the source has."""
        for name, array in weights.named(model).items():
            if name in self._names and isinstance(array, jax.Array):
                array.delete()  # Or two copies would have to fit.
        wanted = {
            theirs: self._targets[name] if name == theirs else self._dense_target(name)
            for name, theirs in self._names.items()
        }
        stored = self.source.read(wanted)
        arrays, variables = {}, weights.variables(model)
        for name, theirs in self._names.items():
            array = stored.pop(theirs)
            if name != theirs:
                array = as_experts(name, array, self._targets[name])
            if getattr(variables[name], "starts_with_each_run", False):
                array = 0 * array  # A count of steps, which a schedule goes by.
            arrays[name] = array
        weights.assign(model, arrays)
        for layer in moe_layers(model) if self.upcycles else ():
            match_dense(layer, self.parts)
