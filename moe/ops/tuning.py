"""What `moe tune` measured on this machine's cards."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe.errors import UsageError
from moe.files import cache_folder, write_text
from moe.ops import cards
from moe.ops.tiling import Tiles

FORMAT_VERSION = 1


class Tuning(NamedTuple):
    """By `tuning_key`."""

    tiles: Mapping[str, Tiles] = {}  # Of a Triton kernel.
    fastest: Mapping[str, str] = {}  # Of an op's back ends, among those that gave the right result.


def tuning_file() -> Path:
    return Path(os.environ.get("MOE_TILES") or cache_folder() / "tiles.json").expanduser()


def tuning_key(name: str, dtype: jax.typing.DTypeLike, k: int, n: int, activation: str | None = None) -> str:
    """`name` is a kernel's or an op's. An activation decides how many matrices and registers fused ones need."""
    key = f"{cards.device_kind()}/{name}/{jnp.dtype(dtype).name}/{k}x{n}"
    return f"{key}/{activation}" if activation else key


def read_tuning() -> Tuning:
    path = tuning_file()
    if not path.exists():
        return Tuning()
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format version {saved['format_version']} is unknown")
        tuning = Tuning({key: Tiles(**tiles) for key, tiles in saved["tiles"].items()}, dict(saved.get("fastest", {})))
        for key, tiles in tuning.tiles.items():
            if any(type(size) is not int or size < 1 for size in tiles) or any(s & (s - 1) for s in tiles[:4]):
                raise ValueError(f"{key} needs powers of two")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot use the tuning in {path} ({error!r}). Delete it and run `moe tune`.") from error
    return tuning


def save_tuning(found: Tuning) -> None:
    """Adds to what is saved."""
    path, saved = tuning_file(), read_tuning()
    tiles = {key: value._asdict() for key, value in {**saved.tiles, **found.tiles}.items()}
    whole = {"format_version": FORMAT_VERSION, "tiles": tiles, "fastest": {**saved.fastest, **found.fastest}}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(whole, indent=1))
