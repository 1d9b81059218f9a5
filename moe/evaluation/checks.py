"""The checks that evaluation, benchmarks and inspection share. All but `load_checked` need no weights."""

import os
from collections.abc import Collection, Sequence

import jax

from moe.config.capacity import in_one_form
from moe.doctor.verification import verify_kernels
from moe.errors import UsageError, check_counts, warn
from moe.evaluation import leaks
from moe.layers.finding import moe_layers
from moe.model.interface import Model
from moe.routing.capacity import Capacity, factors_by_layer
from moe.sources.opening import OpenedModel

MAX_BATCH_TOKENS = 1 << 22


def checked_paths(data: object) -> list[str]:
    paths = data if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"data must be a file, a folder or a pattern, or a list of them; got {data!r:.60}.")
    return [os.fspath(path) for path in paths]  # type: ignore[arg-type]


def checked_length(opened: OpenedModel, seq_len: int | None, batch_size: int) -> int:
    seq_len = opened.seq_len if seq_len is None else seq_len
    check_counts(seq_len=seq_len, batch_size=batch_size)
    if seq_len * batch_size > MAX_BATCH_TOKENS:
        raise UsageError(f"seq_len times batch_size is past the limit of {MAX_BATCH_TOKENS:,} tokens.")
    return seq_len


def checked_capacities(model: Model, asked: Sequence[Capacity]) -> list[Capacity]:
    """Returns the distinct capacities to evaluate at. By default they are dropless and the model's own."""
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


def check_kernels(opened: OpenedModel, seq_len: int, packed: Collection[bool]) -> None:
    with jax.set_mesh(opened.mesh):
        verify_kernels(opened.abstract, seq_len, packed)


def warn_of_leaks(opened: OpenedModel, capacities: Sequence[Capacity]) -> None:
    if opened.source is not None:
        leak = leaks.leak_when_evaluated(opened.config, opened.abstract, capacities)
    else:
        leak = leaks.leak_of_layers(moe_layers(opened.abstract), capacities)
    if leak:
        warn(f"The model is not causal here: {leak}.")


def load_checked(opened: OpenedModel, seq_len: int) -> Model:
    """Returns the model with its weights, and warns if a user's own code in it is not causal."""
    model = opened.load()
    with jax.set_mesh(opened.mesh):
        if leak := leaks.leak_of_model(model, min(seq_len, opened.seq_len), in_training=False):
            warn(f"The model is not causal: {leak}.")
    return model
