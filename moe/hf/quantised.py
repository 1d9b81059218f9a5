"""Unpacking the quantised weights that are published."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

MXFP4_BLOCK = 32
_E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)


def from_mxfp4(
    blocks: UInt8[np.ndarray, "rows n 16"], scales: UInt8[np.ndarray, "rows n"]
) -> Float[np.ndarray, "rows _"]:
    """Each byte holds two values, the low half first. A block of 32 shares a power of two, stored plus 127."""
    values = _E2M1[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, MXFP4_BLOCK)
    return np.ldexp(values, scales[..., None].astype(np.int32) - 127).reshape(len(values), -1)


def from_fp8(
    values: UInt8[np.ndarray, "rows columns"], scales: Float[np.ndarray, "_ _"], block: tuple[int, int]
) -> Float[np.ndarray, "rows columns"]:
    """Each block shares a scale. Those at the edges may be cut short."""
    rows, columns = (np.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values.view(jnp.float8_e4m3fn).astype(np.float32) * scales.astype(np.float32)[np.ix_(rows, columns)]


def from_e8m0(exponents: UInt8[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    return exponents.view(jnp.float8_e8m0fnu).astype(np.float32)


def mapped_bytes(path: Path, name: str) -> UInt8[np.ndarray, "..."]:
    """Of a tensor with a byte for each value. `safetensors` has checked the file, but gives NumPy no FP8."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(header_size))[name]
    start = 8 + header_size + entry["data_offsets"][0]
    return np.memmap(path, np.uint8, "r", start, tuple(entry["shape"]))
