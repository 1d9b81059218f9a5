"""Tuning the GPU kernels that a config's experts run on: first Triton's tiles, then Triton against Mosaic."""

from collections.abc import Iterator, Sequence

import jax

from moe.config.building import mesh_shape
from moe.config.kernels import products_of
from moe.config.models import abstract_model
from moe.config.schema import Config
from moe.diagnostics import contest, tune
from moe.diagnostics.load import Load
from moe.errors import RunError, UsageError
from moe.layers.experts.networks import Experts, implementation_of
from moe.layers.finding import moe_layers
from moe.ops.activations import Activation
from moe.ops.table import FUSED, RAGGED_DOT, TRITON
from moe.ops.tiling import Tiles
from moe.ops.tuning import Tuning, save_tuning


def _sweep_tiles(load: Load, activation: Activation | None, candidates: Sequence[Tiles]) -> Iterator[tune.Tuned | str]:
    from moe.diagnostics import workloads  # It needs Pallas Triton.

    for workload in workloads.of_fused_experts(load, activation) if activation else workloads.of_ragged_dot(load):
        try:
            tuned = tune.sweep(workload, load.dtype, candidates)
        except RunError as error:  # Mosaic may still be right.
            yield str(error)
        else:
            save_tuning(Tuning(tiles={tuned.key: tuned.tiles}))
            yield tuned


def tune_kernels(config: Config, candidates: Sequence[Tiles]) -> Iterator[tune.Tuned | contest.Contest | str]:
    """Each result is saved as soon as it is found."""
    model, train = abstract_model(config.model), config.train
    if not moe_layers(model):
        raise UsageError("model.moe is null, so there are no experts to tune for.")
    layer = moe_layers(model)[0]
    implementation = implementation_of(layer.experts)
    interpret = implementation is not None and RAGGED_DOT[implementation].is_interpreted
    if jax.default_backend() != "gpu" and not interpret:
        raise UsageError(f"moe tune times GPU kernels, and JAX is on {jax.default_backend()}.")

    mesh = mesh_shape(config.mesh, max(jax.device_count(), config.mesh.fewest_devices), "gpu")
    batch = train.batch_size // train.microbatches
    tokens = max(1, batch * train.seq_len // (mesh["data"] * mesh["fsdp"] * mesh["expert"]))
    groups = max(1, layer.num_experts // mesh["expert"])
    for table, problem in products_of(layer, config.model.dtype, "cuda", mesh["tensor"]):
        k, n = problem.widths
        load = Load(
            tokens=tokens,
            slots=layer.top_k,
            groups=groups,
            d_model=k,
            d_hidden=n,
            dtype=problem.dtype,
            interpret=interpret,
        )
        is_fused = table is FUSED and isinstance(layer.experts, Experts)
        activation = layer.experts.activation if is_fused else None
        if not TRITON.why_not(problem):
            yield from _sweep_tiles(load, activation, candidates)
        result = contest.hold(table, problem, load, activation)
        yield result
        if result.winner is None:
            raise RunError(f"No GPU back end of {table.op} is right here. Run `moe doctor`.")
        save_tuning(Tuning(fastest={result.key: result.winner}))
