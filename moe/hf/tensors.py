"""Reads our arrays from safetensors files, whatever their layout there. An expert's part is read by itself."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from moe.errors import UsageError, import_extra
from moe.hf.families import Family
from moe.hf.layouts import Stored

Shapes = Mapping[str, tuple[int, ...]]

_FLOATS = ("F16", "BF16", "F32", "F64")
_FP8, _FP8_SCALES = "F8_E4M3", "_scale_inv"
_EXPONENTS = ("F8_E8M0", "U8")  # Scales that are powers of two, in a byte each.
MXFP4_BLOCK = 32
_E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)


def layouts(family: Family, name: str) -> list[Stored]:
    block = re.match(r"blocks\.(\d+)\.", name)
    known = family.weights[name.replace(block[0], "blocks.{block}.") if block else name]
    return [
        stored._replace(name=stored.name.replace("{block}", block[1]) if block else stored.name) for stored in known
    ]


def outputs(stored: Stored, width: int) -> slice:
    """Returns where our `width` outputs lie among the stored ones."""
    parts = {"first": slice(width), "second": slice(width, None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
    return parts.get(stored.part, slice(None))


def stored_shapes(stored: Stored, shape: Sequence[int]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the tensors that hold an array of `shape`."""
    *rest, width = shape
    width *= 1 if stored.part == "whole" else 2
    shape = (*rest[:-1], width, rest[-1]) if stored.transposed else (*rest, width)
    if stored.mxfp4:
        scales = (*shape[:-1], math.ceil(shape[-1] / MXFP4_BLOCK))
        yield from ((f"{stored.name}_blocks", (*scales, MXFP4_BLOCK // 2)), (f"{stored.name}_scales", scales))
    elif "{expert}" in stored.name:
        yield from ((stored.name.format(expert=expert), shape[1:]) for expert in range(shape[0]))
    else:
        yield stored.name, shape


def placeholders(family: Family, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the empty shared experts that some families store for a model without any."""
    found: dict[str, tuple[int, ...]] = {}
    for layer in (name.removesuffix("router.kernel") for name in shapes if name.endswith(".router.kernel")):
        d_model, _ = shapes[f"{layer}router.kernel"]
        sizes = {"up": (d_model, 0), "gate": (d_model, 0), "down": (0, d_model), "output_gate": (d_model, 1)}
        for part, shape in sizes.items():
            is_known = f"blocks.{{block}}.feed_forward.shared.{part}.kernel" in family.weights
            if is_known and f"{layer}shared.up.kernel" not in shapes:
                found[f"{layer}shared.{part}.kernel"] = shape
    return found


class Tensors:
    """A model's safetensors files. Their headers must show the arrays of `shapes`, and nothing else."""

    def __init__(
        self, files: Sequence[Path], family: Family, shapes: Shapes, fp8_block: tuple[int, int] | None
    ) -> None:
        library, self._shapes, self._where = import_extra("safetensors", "Reading a model"), shapes, files[0].parent
        self._fp8_block = fp8_block
        self._files: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        for path in files:
            try:
                file = library.safe_open(path, "numpy")
            except (library.SafetensorError, OSError) as error:
                raise UsageError(f"{path} is damaged, or no safetensors file: {error}") from error
            if twice := self._files.keys() & file.keys():
                raise UsageError(f"{self._where} holds the tensor {min(twice)} in two files.")
            self._files |= dict.fromkeys(file.keys(), file)
            self._paths |= dict.fromkeys(file.keys(), path)
        self._in_fp8 = {name for name in self._files if self._type(name) == _FP8}

        known = {name: layouts(family, name) for name in shapes}
        if "head.kernel" not in shapes:  # Tied weights may be stored under either name.
            known["embed.embedding"] += [Stored(family.weights["head.kernel"][0].name)]
        self._layouts = {name: self._find(known[name], shape) for name, shape in shapes.items()}
        used = {tensor for name, shape in shapes.items() for tensor, _ in stored_shapes(self._layouts[name], shape)}
        used |= {name + _FP8_SCALES for name in used & self._in_fp8}
        for name, shape in placeholders(family, shapes).items():
            ((tensor, expected),) = stored_shapes(layouts(family, name)[0], shape)
            if tensor in self._files and tuple(self._files[tensor].get_slice(tensor).get_shape()) == expected:
                used.add(tensor)
        if unused := sorted(name for name in self._files.keys() - used if not self._can_skip(name, family)):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise UsageError(f"{self._where} holds the tensor {unused[0]}{more}, for which its config.json has no use.")

    def _type(self, name: str) -> str:
        return self._files[name].get_slice(name).get_dtype()

    def _find(self, known: list[Stored], shape: tuple[int, ...]) -> Stored:
        stored = next((s for s in known if next(stored_shapes(s, shape))[0] in self._files), known[0])
        for name, expected in stored_shapes(stored, shape):
            if name in self._in_fp8 and self._fp8_block and len(expected) > 1:
                blocks = [math.ceil(size / step) for size, step in zip(expected[-2:], self._fp8_block, strict=True)]
                self._check(name, expected, (_FP8,))
                self._check(name + _FP8_SCALES, (*expected[:-2], *blocks), _FLOATS + _EXPONENTS)
            else:
                self._check(name, expected, ("U8",) if stored.mxfp4 else _FLOATS)
        return stored

    def _check(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
        if name not in self._files:
            raise UsageError(f"{self._where} lacks the tensor {name}.")
        header = self._files[name].get_slice(name)
        if tuple(header.get_shape()) != shape:
            raise UsageError(
                f"{self._where}: {name} has shape {header.get_shape()}, and config.json implies {list(shape)}."
            )
        if header.get_dtype() not in types:
            raise UsageError(f"{self._where}: {name} has the type {header.get_dtype()}, which is not supported.")

    def _can_skip(self, name: str, family: Family) -> bool:
        """Returns whether a tensor repeats what we have: rotary frequencies, or a second copy of a tied head."""
        if name == family.weights["head.kernel"][0].name:
            return np.array_equal(self._tensor(name), self._tensor(self._layouts["embed.embedding"].name))
        block = re.match(r"model\.layers\.(\d+)\.", name)
        is_ahead = block and family.predicts_ahead and self._predicts_ahead(int(block[1]))
        return bool(is_ahead) or name.endswith(".rotary_emb.inv_freq")

    def _predicts_ahead(self, block: int) -> bool:
        """Returns whether a block is one for multi-token prediction, which lie past the model's own."""
        is_past = f"blocks.{block}.attention_norm.scale" not in self._shapes
        return is_past and f"model.layers.{block}.eh_proj.weight" in self._files

    def _tensor(self, name: str, expert: int | None = None) -> np.ndarray:
        def in_bytes() -> np.ndarray:
            values = mapped_bytes(self._paths[name], name)
            return values if expert is None else values[expert]

        if name in self._in_fp8 and self._fp8_block:
            return from_fp8(in_bytes(), self._tensor(name + _FP8_SCALES, expert), self._fp8_block)
        if name.endswith(_FP8_SCALES) and self._type(name) in _EXPONENTS:
            return from_e8m0(in_bytes())
        file = self._files[name]
        return file.get_tensor(name) if expert is None else file.get_slice(name)[expert : expert + 1][0]

    def _one(self, name: str, expert: int | None) -> np.ndarray:
        stored = self._layouts[name]
        if stored.mxfp4:
            array = from_mxfp4(*(self._tensor(f"{stored.name}_{part}", expert) for part in ("blocks", "scales")))
        elif "{expert}" in stored.name:
            array = self._tensor(stored.name.format(expert=expert))
        else:
            array = self._tensor(stored.name, expert)
        return (array.T if stored.transposed else array)[..., outputs(stored, self._shapes[name][-1])]

    def read(self, name: str, dtype: Any, index: tuple[slice, ...]) -> np.ndarray:
        """Returns the part `index` of our array `name`."""
        if ".experts." not in name:
            return np.array(self._one(name, None)[index], dtype, order="C")
        experts = range(self._shapes[name][0])[index[0]]
        return np.stack([self._one(name, expert)[index[1:]].astype(dtype) for expert in experts])


def from_mxfp4(
    blocks: UInt8[np.ndarray, "rows n 16"], scales: UInt8[np.ndarray, "rows n"]
) -> Float[np.ndarray, "rows _"]:
    """Unpacks MXFP4: two values to a byte, the low half first, and for each 32 an exponent that is stored plus 127."""
    values = _E2M1[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, MXFP4_BLOCK)
    return np.ldexp(values, scales[..., None].astype(np.int32) - 127).reshape(len(values), -1)


def from_fp8(
    values: UInt8[np.ndarray, "rows columns"], scales: Float[np.ndarray, "_ _"], block: tuple[int, int]
) -> Float[np.ndarray, "rows columns"]:
    """Unpacks FP8, in which each block shares a scale. Those at the edges may be cut short."""
    rows, columns = (np.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values.view(jnp.float8_e4m3fn).astype(np.float32) * scales.astype(np.float32)[np.ix_(rows, columns)]


def from_e8m0(exponents: UInt8[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    return exponents.view(jnp.float8_e8m0fnu).astype(np.float32)


def mapped_bytes(path: Path, name: str) -> UInt8[np.ndarray, "..."]:
    """Maps a tensor of one-byte values into memory. `safetensors` has checked the file, but gives NumPy no FP8."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(header_size))[name]
    start = 8 + header_size + entry["data_offsets"][0]
    return np.memmap(path, np.uint8, "r", start, tuple(entry["shape"]))
