"""RMSNorm as Pallas Triton kernels. A program holds whole rows, as two halves where they are turned."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe.ops.norm import Inputs, Results, Turn
from moe.ops.tiling import Index, Tiles, loop
from moe.ops.triton import Launch, Ref, Rows, load, load_vector, store
from moe.ops.varying import shaped_like

_TILE = 2048  # Elements of each array that a program holds at once, unless one row has more.
_SHARES = 1024  # The most programs in the backward pass. Each writes its own share of the scale's gradient.

Parts = list[Float[Array, "height width"]]


class _Tiling(NamedTuple):
    height: int
    width: int  # Of a part.
    parts: int

    @classmethod
    def of(cls, inputs: Inputs) -> "_Tiling":
        width, parts = pl.next_power_of_2(inputs.x.shape[-1]), 1 if inputs.turn is None else 2
        return cls(max(1, _TILE // width), width // parts, parts)

    def launch(self, name: str, interpret: bool) -> Launch:
        warps = 4 if self.width <= _TILE else 8
        return Launch(name, Tiles(self.height, self.width, depth=1, warps=warps, stages=1), interpret)

    def read(self, ref: Ref, start: Index) -> Parts:
        return [load(ref, (start, part * self.width), self[:2]).astype(jnp.float32) for part in range(self.parts)]

    def write(self, ref: Ref, start: Index, values: Parts) -> None:
        for part, value in enumerate(values):
            store(ref, (start, part * self.width), value)

    def scales(self, ref: Ref) -> Parts:
        parts = (load_vector(ref, (part * self.width,), self.width, ref.shape[0]) for part in range(self.parts))
        return [part.astype(jnp.float32)[None, :] for part in parts]

    def turned(self, turn: Turn | None, start: Index, values: Parts, direction: int) -> Parts:
        if turn is None:
            return values
        end, (low, high) = turn.positions.shape[0], values
        positions = load_vector(turn.positions, (start,), self.height, end)
        cos, sin = (Rows(table).read(positions, (start, 0), self[:2], end) for table in (turn.cos, turn.sin))
        return [low * cos - direction * high * sin, high * cos + direction * low * sin]


def _mean_product(left: Parts, right: Parts, size: int) -> Float[Array, "height 1"]:
    return functools.reduce(jnp.add, map(jnp.multiply, left, right)).sum(1, keepdims=True) / size


def _flat(x: Float[Array, "*rows d"] | None) -> Float[Array, "rows d"] | None:
    return None if x is None else x.reshape(-1, x.shape[-1])


def _flat_turn(turn: Turn | None) -> Turn | None:
    return turn and turn._replace(positions=jnp.clip(turn.positions.ravel(), 0, len(turn.cos) - 1).astype(jnp.int32))


def forward(inputs: Inputs, epsilon: float, interpret: bool = False) -> Results:
    tiling, shape = _Tiling.of(inputs), inputs.x.shape
    rows, size = inputs.x.size // shape[-1], shape[-1]

    def kernel(x: Ref, scale: Ref, update: Ref | None, turn: Turn | None, results: tuple[Ref, Ref]) -> None:
        stream, out = results
        start = pl.program_id(0) * tiling.height
        values = tiling.read(x, start)
        if update is not None:
            # Rounded as it is stored, since the backward pass starts from that.
            sums = map(jnp.add, values, tiling.read(update, start))
            values = [total.astype(x.dtype).astype(jnp.float32) for total in sums]
            tiling.write(stream, start, values)
        factor = lax.rsqrt(_mean_product(values, values, size) + epsilon)
        normed = [value * factor * gain for value, gain in zip(values, tiling.scales(scale), strict=True)]
        tiling.write(out, start, tiling.turned(turn, start, normed, 1))

    like = shaped_like(inputs.x, (rows, size))
    operands = _flat(inputs.x), inputs.scale, _flat(inputs.update), _flat_turn(inputs.turn)
    results = (None if inputs.update is None else like), like
    stream, normed = tiling.launch("norm_forward", interpret)(kernel, pl.cdiv(rows, tiling.height), results, *operands)
    if inputs.turn is not None:
        return Results(None, normed.reshape(shape))
    return Results(inputs.x if stream is None else stream.reshape(shape), normed.reshape(shape))


def backward(
    inputs: Inputs, stream: Float[Array, "*rows d"], grads: Results, epsilon: float, interpret: bool = False
) -> tuple[Float[Array, "*rows d"], Float[Array, " d"]]:
    tiling, size = _Tiling.of(inputs), stream.shape[-1]
    rows = stream.size // size
    tiles = pl.cdiv(rows, tiling.height)
    each = pl.cdiv(tiles, _SHARES)

    def kernel(stream: Ref, scale: Ref, turn: Turn | None, grads: Results, results: tuple[Ref, Ref]) -> None:
        share, gains = pl.program_id(0), tiling.scales(scale)

        def add(step: Array, scale_grad: Parts) -> Parts:
            start = (share * each + step) * tiling.height
            values = tiling.read(stream, start)
            factor = lax.rsqrt(_mean_product(values, values, size) + epsilon)
            units = [value * factor for value in values]
            y_grad = tiling.turned(turn, start, tiling.read(grads.normed, start), -1)
            unit_grad = list(map(jnp.multiply, y_grad, gains))
            along = _mean_product(unit_grad, units, size)
            x_grad = [factor * (grad - along * unit) for grad, unit in zip(unit_grad, units, strict=True)]
            if grads.stream is not None:
                x_grad = list(map(jnp.add, x_grad, tiling.read(grads.stream, start)))
            tiling.write(results[0], start, x_grad)
            return [total + grad * unit for total, grad, unit in zip(scale_grad, y_grad, units, strict=True)]

        zeros = [jnp.zeros(tiling[:2], jnp.float32) for _ in gains]
        totals = loop(jnp.minimum(each, tiles - share * each), add, zeros)
        tiling.write(results[1], share, [total.sum(0, keepdims=True) for total in totals])

    shares = pl.cdiv(tiles, each)
    results = shaped_like(stream, (rows, size)), shaped_like(stream, (shares, size), jnp.float32)
    operands = _flat(stream), inputs.scale, _flat_turn(inputs.turn), jax.tree.map(_flat, grads)
    x_grad, scale_grads = tiling.launch("norm_backward", interpret)(kernel, shares, results, *operands)
    return x_grad.reshape(stream.shape), scale_grads.sum(0).astype(inputs.scale.dtype)
