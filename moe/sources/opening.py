"""A source's weights as a model."""

import functools
import os

import jax
from flax import nnx

from moe import sharding
from moe.config import kernels
from moe.config.models import abstract_model, model_factory
from moe.config.schema import Config
from moe.model import interface, weights
from moe.model.interface import Model
from moe.sources import lora_base
from moe.sources.source import PretrainedSource, RunSource, Source, Step, context_of, trained_length


def load(run_dir: str | os.PathLike[str], *, step: Step = None, allow_import: bool = False) -> Model:
    """The model of a run, in evaluation mode, on the current mesh or else the default device.

    Args:
      step: Which checkpoint, or "best" for that of the lowest held-out loss. By default it is the newest whole one.
      allow_import: Lets the run's config import the architecture, mixer or other parts that it names. That runs code.

    Returns:
      A `Transformer`, or the architecture that the run names.

    Example:
      model = moe.load("runs/tiny", step="best")
    """
    source = RunSource(run_dir, step)
    # An objective may load its teacher while it is traced, and in `moe plan` under a mesh that is not there.
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.get_mesh().abstract_mesh):
        model = open_model(source, source.config, allow_import=allow_import)
    return nnx.clone(model)  # NNX ties a variable to the trace that made it.


def open_model(source: Source, config: Config, *, allow_import: bool) -> Model:
    """In evaluation mode. `config` is the source's own, or differs from it in ways that leave the weights fitting."""
    if isinstance(source, PretrainedSource):
        model = _pretrained(source, config)
    else:
        model = _of_run(source, config, allow_import)
    interface.set_lengths(model, context_of(source, config.model), trained_length(source))
    return model


def _of_run(source: RunSource, config: Config, allow_import: bool) -> Model:
    make_model = model_factory(kernels.runnable_here(config.model), allow_import=allow_import)
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))
    trained, frozen, buffers = weights.split(model, config.model.lora.rank)
    if frozen:
        lora_base.find(source.run, config, model).fill(model)
    is_new = weights.new_beside(source.identity) if config.model != source.config.model else nnx.Nothing()
    stored = nnx.merge_state(trained, nnx.filter_state(buffers, nnx.Not(is_new)))
    nnx.update(model, source.read(sharding.placed(stored)))
    weights.start_afresh(model, make_model, is_new)
    if jax.sharding.get_abstract_mesh().empty:
        # Tied to no device, like a model made here, so that it can be used under a mesh later.
        nnx.update(model, jax.device_put(jax.device_get(nnx.state(model))))
    model.eval()
    return model


def _pretrained(source: PretrainedSource, config: Config) -> Model:
    """Its weights take the type of the activations. Any code that `config` names is the user's own choice."""
    kernels.chosen_kernels(config, abstract_model(config.model), jax.default_backend())  # Refuses what cannot run.
    make_model = model_factory(config.model, allow_import=True)
    read = functools.partial(source.read, dtype=config.model.dtype)
    return weights.opened(make_model, source.shapes, read)
