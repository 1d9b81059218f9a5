"""A run's checkpoint as a model."""

from typing import Literal

import jax
from flax import nnx

from moe import sharding
from moe.model.transformer import Transformer
from moe.training import kernels, lora_base
from moe.training.build import model_factory
from moe.training.config import Config
from moe.training.run_folder import RunFolder
from moe.training.step import split_weights


def open_run(
    folder: RunFolder, config: Config, step: int | Literal["best"] | None, *, allow_import: bool
) -> Transformer:
    """`config` is the run's own, or differs from it in ways that leave the weights fitting."""
    make_model = model_factory(kernels.runnable_here(config.model), allow_import=allow_import)
    model = nnx.eval_shape(lambda: make_model(rngs=nnx.Rngs(0)))
    params, frozen, buffers = split_weights(model)
    if frozen:
        lora_base.find(folder, config, model).fill(model)
    nnx.update(model, folder.read_model(sharding.placed(nnx.merge_state(params, buffers)), step))
    if jax.sharding.get_abstract_mesh().empty:
        # Tied to no device, like a model made here, so that it can be used under a mesh later.
        nnx.update(model, jax.device_put(jax.device_get(nnx.state(model))))
    model.eval()
    return model
