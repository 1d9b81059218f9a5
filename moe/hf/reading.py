"""From a Hugging Face model to a `Transformer`."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.typing import DTypeLike

from moe.errors import UsageError
from moe.files import read_json
from moe.hf import hub, settings
from moe.hf.tensors import Tensors
from moe.layers import parts
from moe.model import weights
from moe.model.rotary import longest_context
from moe.model.transformer import Transformer
from moe.routing.capacity import check_capacity_factor
from moe.routing.types import DropRule

MAX_CONFIG_BYTES = 1 << 20


class Pretrained:
    """A model's files. Making it checks the config; the weights are fetched and checked when first needed."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self._name, self.folder = name, hub.find_folder(name, revision)
        self.config = read_json(self.folder / "config.json", MAX_CONFIG_BYTES)
        try:
            self.settings = settings.from_config(self.config)
            model = settings.outline(self.settings)
        except (ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"{self.folder / 'config.json'}: {error}") from error
        self.shapes = {name: array.shape for name, array in weights.named(model).items()}

    @functools.cached_property
    def files(self) -> list[Path]:
        return hub.weight_files(self._name, self.folder)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files, settings.family_of(self.config), self.shapes, settings.fp8_block(self.config))

    def read(self, targets: Mapping[str, jax.ShapeDtypeStruct], dtype: DTypeLike = "float32") -> dict[str, jax.Array]:
        """One array at a time. A process reads only the experts that its own devices hold."""
        wanted = {name: target.shape for name, target in targets.items()}
        for name in sorted(wanted | self.shapes):
            if wanted.get(name) != self.shapes.get(name):
                was, now = (list(shapes[name]) if name in shapes else "absent" for shapes in (self.shapes, wanted))
                raise UsageError(f"{self._name} does not fit the config: {name} was {was} and is {now}.")

        def place(name: str, target: Any) -> jax.Array:
            # A selection bias tells experts apart by less than 16 bits can hold.
            read = functools.partial(self.tensors.read, name, "float32" if name.endswith("selection_bias") else dtype)
            if jax.sharding.get_abstract_mesh().empty:
                # Tied to no device, like a model made here, so that it can be used under a mesh later.
                return jax.device_put(read((slice(None),) * target.ndim))
            return jax.make_array_from_callback(target.shape, target.sharding, read)

        return {name: jax.block_until_ready(place(name, target)) for name, target in targets.items()}


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    capacity_factor: float | None = None,
    drop: str | DropRule = "position",
    dtype: DTypeLike = "float32",
    revision: str | None = None,
) -> Transformer:
    """A model of a known family, in evaluation mode, on the current mesh.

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
    source, dtype = Pretrained(folder_or_hub_id, revision), parts.compute_type(dtype) or "float32"
    changes: dict[str, Any] = {"dtype": dtype}
    if "moe.top_k" in source.settings:
        changes |= {"moe.capacity_factor": capacity_factor, "moe.eval_capacity_factor": capacity_factor}
        changes |= {"moe.drop": drop}
    elif capacity_factor is not None:
        raise UsageError(f"{folder_or_hub_id} is dense, so it has no capacity. moe.upcycle gives it experts.")
    make_model = functools.partial(settings.build, source.settings | changes)
    model = weights.opened(make_model, source.shapes, functools.partial(source.read, dtype=dtype))
    model.context = longest_context(source.settings["rope_scaling"], hub.declared_context(source.folder), None)
    return model
