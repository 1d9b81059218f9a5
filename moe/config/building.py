"""From a config to the objects that it describes: the mesh and the data."""

import dataclasses
import datetime
import math
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from moe import sharding
from moe.config.schema import Config, MeshConfig
from moe.data.corpus import Corpus, Loader
from moe.data.record import Record
from moe.errors import UsageError


def mesh_shape(config: MeshConfig, count: int, platform: str) -> dict[str, int]:
    """Returns the size of each axis of the mesh on `count` devices."""
    needed = config.fewest_devices
    shape = {axis: getattr(config, axis) or max(1, count // needed) for axis in sharding.MESH_AXES}
    split = [f"mesh.{axis}={size}" for axis, size in shape.items() if size > 1 and getattr(config, axis)]
    named = " x ".join(split)
    if needed > count:
        message = f"{named} needs {needed} devices, and there {'is' if count == 1 else 'are'} {count}."
        if platform == "cpu":
            message += f" To try it on CPU, set JAX_NUM_CPU_DEVICES={needed}."
        raise UsageError(message)
    if config.data is None and count % needed:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        fix = "Use one of" if len(split) == 1 else "Make their product one of"
        raise UsageError(f"{named} does not divide the {count} devices. {fix} {divisors}.")
    return shape


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    shape = mesh_shape(config, len(devices), devices[0].platform)
    size = math.prod(shape.values())
    if jax.process_count() > 1 and size < len(devices):
        raise UsageError(f"The mesh has {size} of the processes' {len(devices)} devices. Set mesh.data=null.")
    return Mesh(np.array(devices[:size]).reshape(*shape.values()), tuple(shape))


def build_loader(config: Config) -> Loader:
    known = {field.name for field in dataclasses.fields(Loader)}
    keys = {name: value for name, value in config.data if name in known}
    return config.data.rules.loader(**keys, seq_len=config.train.seq_len)


def build_corpus(
    config: Config, day: datetime.date | None = None, trained_before: Path | None = None, record: Record | None = None
) -> Corpus:
    """Returns the config's corpus. `day` is the date that a chat template prints, unless the config has one."""
    day = datetime.date.fromisoformat(config.data.date) if config.data.date else day
    return dataclasses.replace(build_loader(config), day=day, trained_before=trained_before, record=record).load()
