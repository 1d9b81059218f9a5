"""Tuning the GPU kernels that a config's experts run on: first Triton's tiles, then Triton against Mosaic."""

import math
from collections.abc import Iterator, Mapping, Sequence

import jax

from moe import sharding
from moe.config.building import mesh_shape
from moe.config.kernels import products_of
from moe.config.models import abstract_model
from moe.config.schema import Config
from moe.diagnostics import contest, tune
from moe.diagnostics.load import Load
from moe.errors import RunError, UsageError
from moe.layers.experts.networks import Experts, implementation_of
from moe.layers.finding import moe_layers
from moe.model import interface
from moe.model.interface import Model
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


def tune_experts(
    model: Model, *, microbatch: int, seq_len: int, mesh: Mapping[str, int], candidates: int | None = None
) -> Iterator[tune.Tuned | contest.Contest | str]:
    """Tunes for each distinct MoE layer of `model`, which needs no weights. Saves and yields each result when found.

    Args:
      mesh: The size of each mesh axis in training.
      candidates: How many tile sizes to try. By default, all.
    """
    if not moe_layers(model):
        raise UsageError("model.moe is null, so there are no experts to tune for.")
    tokens = max(1, microbatch * seq_len // math.prod(mesh[axis] for axis in sharding.RULES["batch"]))
    tuned = set()
    for layer in moe_layers(model):
        implementation = implementation_of(layer.experts)
        interpret = implementation is not None and RAGGED_DOT[implementation].is_interpreted
        if jax.default_backend() != "gpu" and not interpret:
            raise UsageError(f"moe tune times GPU kernels, and JAX is on {jax.default_backend()}.")
        for table, problem in products_of(layer, interface.dtype(model), "cuda", mesh["tensor"]):
            if problem in tuned:  # A tuning is saved by widths, whatever the number of experts and rows.
                continue
            tuned.add(problem)
            k, n = problem.widths
            load = Load(
                tokens=tokens,
                slots=layer.top_k,
                groups=max(1, layer.num_experts // mesh["expert"]),
                d_model=k,
                d_hidden=n,
                dtype=problem.dtype,
                interpret=interpret,
            )
            is_fused = table is FUSED and isinstance(layer.experts, Experts)
            activation = layer.experts.activation if is_fused else None
            if not TRITON.why_not(problem):
                yield from _sweep_tiles(load, activation, tune.CANDIDATES[:candidates])
            result = contest.hold(table, problem, load, activation)
            yield result
            if result.winner is None:
                raise RunError(f"No GPU back end of {table.op} is right here. Run `moe doctor`.")
            save_tuning(Tuning(fastest={result.key: result.winner}))


def tune_kernels(config: Config, candidates: Sequence[Tiles]) -> Iterator[tune.Tuned | contest.Contest | str]:
    mesh = mesh_shape(config.mesh, max(jax.device_count(), config.mesh.fewest_devices), "gpu")
    microbatch = config.train.batch_size // config.train.microbatches
    model = abstract_model(config.model)
    return tune_experts(
        model, microbatch=microbatch, seq_len=config.train.seq_len, mesh=mesh, candidates=len(candidates)
    )
