"""Opening a trained model."""

import os

import jax
from flax import nnx

from moe.errors import UsageError
from moe.model.transformer import Transformer


def load(run_dir: str | os.PathLike[str], *, step: int | None = None, allow_import: bool = False) -> Transformer:
    """The model of a run, in evaluation mode, on the current mesh or else the default device.

    Args:
      step: Which checkpoint; by default the newest.
      allow_import: Lets the run's config import the router, drop rule or experts that it names. That runs code.
    """
    # Imported here, so that `import moe` loads no Orbax and no trainer.
    from moe.training import machine
    from moe.training.build import model_factory
    from moe.training.run_folder import RunFolder
    from moe.training.step import placed

    folder = RunFolder(os.fspath(run_dir))
    make_model = model_factory(machine.runnable_here(folder.config().model), allow_import=allow_import)
    steps = folder.checkpoints.steps()
    if not steps or step not in (None, *steps):
        wanted = "" if step is None else f" of step {step}"
        raise UsageError(f"{folder.path} has no checkpoint{wanted}. Its steps are {steps}.")

    graph, abstract = nnx.split(nnx.eval_shape(lambda: make_model(rngs=nnx.Rngs(0))))
    mesh = jax.sharding.get_mesh()
    target = placed(abstract, jax.sharding.Mesh(jax.local_devices()[:1], ("one",)) if mesh.empty else mesh)
    state = folder.checkpoints.restore(steps[-1] if step is None else step, model=target)["model"]
    if mesh.empty:
        # Tied to no device, like a model made here, so that it can be used under a mesh later.
        state = jax.device_put(jax.device_get(state))
    model = nnx.merge(graph, state)
    model.eval()
    return model
