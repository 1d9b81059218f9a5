"""Another model's weights, for a run that starts from them."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from moe import sharding
from moe.buckets.mirror import address
from moe.config import parts
from moe.config.keys import Policy, Tree, flatten
from moe.config.overrides import with_keys
from moe.config.schema import Config, ModelConfig, MoEConfig, keys_with
from moe.data.tokenizer import are_alike
from moe.errors import UsageError, warn
from moe.layers.finding import moe_layers
from moe.model import weights
from moe.model.interface import Model
from moe.model.upcycling import Upcycling, with_normalized_gates
from moe.routing.routers import ROUTERS, SinkhornRouter, TopKRouter
from moe.runs.folder import RunFolder
from moe.sources.source import RunSource, Source, find_source


def find_init_from(config: Config) -> Source:
    try:
        return find_source(str(config.init_from))
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from error


def supplied_keys(source: Config) -> Tree:
    """Returns the source's `model` keys, dotted, without those that only suit a machine."""
    keys = flatten(source.model, "model.")
    return {key: value for key, value in keys.items() if key not in keys_with(Policy.NOT_FROM_SOURCE)}


def inherited_keys(source: Config, given: Config) -> Tree:
    """Returns the `model` keys of a warm start where `given` sets none. With more experts, they keep the logits."""
    keys = with_keys({}, supplied_keys(source).items())["model"]
    asked = given.model.moe if "moe" in given.model.model_fields_set else None
    if asked and source.model.moe is None:
        keys["moe"] = _from_dense(source.model, asked.router)
    elif asked and source.model.moe and "num_experts" in asked.model_fields_set:
        keys["moe"] |= _with_more_experts(source.model.moe, asked)
    return keys


def _from_dense(dense: ModelConfig, router: str) -> Tree:
    return {
        "d_hidden": dense.d_hidden or 4 * dense.d_model,
        "use_bias": dense.dense_bias,
        "activation": dense.activation,
        "activation_options": dense.activation_options,
        # Copies add up to the dense network only while none is dropped, and under gates that sum to one.
        "capacity_factor": None,
        "router": router,
        "router_options": getattr(with_normalized_gates(router), "keywords", {}),
    }


def _with_more_experts(before: MoEConfig, asked: MoEConfig) -> Tree:
    """Returns the keys under which a token picks all copies of the experts that it had, with the same gates."""
    sizes = asked.num_experts, before.num_experts, before.top_k, before.null_experts
    if len(set(map(np.size, sizes)) - {1}) > 1:
        return {}  # The model refuses a list of the wrong length.
    factor, rest = np.divmod(asked.num_experts, before.num_experts)
    if np.any(rest) or np.all(factor == 1):
        return {}
    options, most = dict(before.router_options), int(np.max(factor))
    is_trusted = before.router in (*ROUTERS, asked.router)  # A user's own has to be named again.
    router = parts.find_part("model.moe.router", before.router, ROUTERS, allow_import=True) if is_trusted else None
    takes = parts.parameters_of(router) if router else {}
    can_normalize = "normalize" in takes and options.get("score") != "softmax_after_top_k"
    if can_normalize and options.get("normalize") is None and np.all(np.equal(before.top_k, 1)):
        options["normalize"] = False  # As it is by default at top_k=1 alone.
    if "scores_per_group" in takes and options.get("expert_groups"):
        options["scores_per_group"] = most * options.get("scores_per_group", 2)
    return {
        "top_k": np.multiply(factor, before.top_k).tolist(),
        "null_experts": np.multiply(factor, before.null_experts).tolist() if before.null_experts else 0,
        "router_options": options,
    }


def check_tokenizer(key: str, source: Source, file: Path | None) -> None:
    """Refuses a source whose tokenizer is not the one in `file`."""
    theirs = source.tokenizer_file
    is_known = theirs is not None or isinstance(source, RunSource)
    if is_known and not are_alike(theirs, file):
        fix = address(theirs) if theirs else "bytes"
        raise UsageError(f"{key}: {address(source.folder)} has another tokenizer. Set data.tokenizer={fix}.")


class _Copied(NamedTuple):
    upcycling: Upcycling
    name: str  # Within its layer.


class WarmStart:
    """The weights of `init_from`, for `model`. Making it checks that they fit, and reads none."""

    def __init__(self, config: Config, model: Model, tokenizer: Path | None) -> None:
        self._name = config.init_from
        self.source = find_init_from(config)
        if config.model.lora.rank:  # Adapters need the very weights that they record, and no other step may stand in.
            self.source = find_source(self.source.location)
        if self.source.config.model.lora.rank:
            raise UsageError(f"init_from: {self._name} holds only adapters. Merge them in with moe.save first.")
        theirs, ours = supplied_keys(self.source.config), flatten(config)
        self.changes = [f"{key} was {value!r}" for key, value in theirs.items() if ours.get(key, value) != value]
        self._targets = weights.targets(model)
        self._layers: dict[int, Upcycling] = {}
        self._copied: dict[str, _Copied] = {}
        self._origins = {name: name for name in self._targets if ".adapter." not in name}
        self._plan_copies(model)
        if self._layers and config.model.lora.rank:
            raise UsageError(
                "model.lora would freeze the new routers of an upcycled model. Upcycle in a run of its own."
            )
        self._check_shapes()
        check_tokenizer("init_from", self.source, tokenizer)
        warnings = itertools.chain((own.warning for own in self._layers.values()), self._shared_options(model))
        if warning := next(filter(None, warnings), None):
            warn(warning)

    def __str__(self) -> str:
        changes = f", where {', '.join(self.changes)}" if self.changes else ""
        copies = dict.fromkeys(map(str, self._layers.values()))
        return ". ".join([f"The weights come from {self._name}{changes}", *copies])

    def _plan_copies(self, model: Model) -> None:
        """Finds the layers that have more experts than the source's, or that were dense there."""
        stored, before, layers = self.source.shapes, self.source.config.model.moe, moe_layers(model)
        paths = {id(module): ".".join(map(str, path)) for path, module in nnx.iter_modules(model)}
        variables = weights.variables(model)
        top_ks = np.resize(before.top_k if before else 1, len(layers)).tolist()

        def arrays_of(part: object) -> dict[str, str]:
            prefix = f"{paths.get(id(part))}."
            return {name: name.removeprefix(prefix) for name in self._origins if name.startswith(prefix)}

        for index, layer in enumerate(layers):
            dense = paths[id(layer)]
            down = stored.get(f"{paths[id(layer.experts)]}.down.kernel") or stored.get(f"{dense}.down.kernel")
            if down is None or down[:-2] == (layer.num_experts,):
                continue
            upcycling = self._layers[index] = Upcycling.checked(layer, down, top_ks[index])
            for name, inner in arrays_of(layer.experts).items():
                if sharding.has_expert_axis(variables[name]):
                    self._copied[name] = _Copied(upcycling, f"experts.{inner}")
                    self._origins[name] = name if upcycling.originals else f"{dense}.{inner}"
            for name, inner in arrays_of(layer.router).items():
                if upcycling.originals is None:
                    del self._origins[name]
                elif (
                    self._targets[name].shape[-1:] == (layer.choices,) and stored.get(name) != self._targets[name].shape
                ):
                    self._copied[name] = _Copied(upcycling, f"router.{inner}")

    def _shared_options(self, model: Model) -> Iterator[str]:
        """Yields a warning for each layer that grows, or is left behind, under a router option that suits others."""
        if (before := self.source.config.model.moe) is None or not self._layers:
            return
        options, layers = before.router_options, moe_layers(model)
        for index, (layer, top_k) in enumerate(zip(layers, np.resize(before.top_k, len(layers)), strict=True)):
            router, grown = layer.router, self._layers.get(index)
            if not isinstance(router, TopKRouter | SinkhornRouter) or (grown and grown.originals is None):
                continue
            end = f"so MoE layer {index} starts with other outputs than the source's."
            is_by_default = options.get("normalize") is None and router.normalize is None
            if is_by_default and top_k == 1 < layer.top_k and getattr(router, "score", "") != "softmax_after_top_k":
                yield f"Gates are normalised by default at top_k={layer.top_k}, and were not at top_k=1, {end}"
            needed = options.get("scores_per_group", 2) * (grown.copies * grown.parts if grown else 1)
            if isinstance(router, TopKRouter) and router.expert_groups and router.scores_per_group != needed:
                yield f"scores_per_group is {router.scores_per_group} in every layer, and not {needed}, {end}"

    def _check_shapes(self) -> None:
        stored, wrong = self.source.shapes, []
        for name, origin in list(self._origins.items()):
            if origin not in stored and weights.can_start_afresh(name):
                del self._origins[name]
            elif stored.get(origin) != (shape := self._source_target(name).shape):
                was = list(stored[origin]) if origin in stored else "absent"
                wrong.append(f"{origin} was {was} and is {list(shape)}")
        wrong += [f"{name} has no place" for name in sorted(stored.keys() - self._origins.values())]
        if wrong:
            reasons = "; ".join([*self.changes, wrong[0]])
            raise UsageError(f"init_from: the weights of {self._name} do not fit: {reasons}.")

    def _source_target(self, name: str) -> jax.ShapeDtypeStruct:
        """Returns the shape and the sharding in which to read what the array `name` is made from."""
        target = self._targets[name]
        if name not in self._copied:
            return target
        upcycling, inner = self._copied[name]
        shape, spec = upcycling.source_shape(inner, target.shape), target.sharding.spec
        if inner.startswith("router."):
            spec = jax.P()
        elif upcycling.originals is None:
            spec = jax.P(*spec[1:])
        elif upcycling.originals % sharding.shard_count("num_experts"):
            spec = jax.P(None, *spec[1:])
        return jax.ShapeDtypeStruct(shape, target.dtype, sharding=jax.NamedSharding(target.sharding.mesh, spec))

    def fill(self, model: Model) -> None:
        """Replaces the arrays of `model` that come from the source."""
        for name, array in weights.named(model).items():
            if name in self._origins and isinstance(array, jax.Array):
                array.delete()  # Or two models would have to fit.
        stored = self.source.read({origin: self._source_target(name) for name, origin in self._origins.items()})
        arrays, variables = {}, weights.variables(model)
        for name, origin in self._origins.items():
            array = stored.pop(origin)
            if name in self._copied:
                upcycling, inner = self._copied[name]
                array = upcycling.copied(inner, array, self._targets[name])
            if getattr(variables[name], "starts_with_each_run", False):
                array = 0 * array  # A count of steps, which a schedule goes by.
            arrays[name] = array
        weights.assign(model, arrays)
        for index, upcycling in self._layers.items():
            if upcycling.originals is None:
                upcycling.fit_new_router(moe_layers(model)[index])


def describe_lora_base(base: WarmStart) -> dict[str, str]:
    """Returns what `run.json` records of the frozen weights of a LoRA run, which its checkpoints leave out."""
    digest = hashlib.sha256(json.dumps(base.source.identity, sort_keys=True).encode()).hexdigest()
    return {"location": address(base.source.location), "sha256": digest}


def find_lora_base(folder: RunFolder, config: Config, model: Model) -> WarmStart:
    """Returns the frozen weights: from the run's copy, from where it found them, or from a changed `init_from`."""
    recorded = folder.lineage().get("base", {})
    locations = [config.init_from]
    if config.init_from == folder.config().init_from:
        own = str(folder.base) if folder.base.exists() else None
        locations = [own, recorded.get("location"), config.init_from]
    problems = []
    for location in dict.fromkeys(filter(None, locations)):
        try:
            base = WarmStart(config.model_copy(update={"init_from": location}), model, folder.tokenizer_file)
            if describe_lora_base(base)["sha256"] == recorded.get("sha256"):
                return base
            problems.append(f"{address(location)} holds other weights now.")
        except UsageError as error:
            problems.append(str(error).removeprefix("init_from: "))
    raise UsageError(
        f"{folder} holds adapters, and the weights under them are not found. {' '.join(problems)} "
        "If they have moved, set init_from to the new place: in the command, or in the run's config.yaml."
    )
