"""Each Triton kernel with made-up operands, for the tile sweep."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from moe.diagnostics.load import Load
from moe.diagnostics.tune import Workload
from moe.ops.activations import Activation
from moe.ops.dot import tiled, triton
from moe.ops.fused.network import Projection
from moe.ops.fused.triton_kernels import Kernels
from moe.ops.tiling import Tiles
from moe.ops.triton.access import Rows


def of_ragged_dot(load: Load) -> Iterator[Workload]:
    """The three products of a ragged dot and its gradients."""

    def workload(product: str, k: int, n: int, left: Array, right: Array) -> Workload:
        function = "outer" if product == "outer" else "matmul"
        options = {} if product == "outer" else {"transpose_rhs": product == "matmul_transposed"}

        def run(tiles: Tiles, *operands: Array) -> Array:
            return getattr(triton, function)(*operands, **options, tiles=tiles, interpret=load.interpret)

        truth = functools.partial(getattr(tiled, function), **options)
        return Workload(product, k, n, 2 * load.rows * k * n, run, truth, (left, right, load.group_sizes()))

    k, n = load.d_model, load.d_hidden
    lhs, rhs, grad = load.normal(0, load.rows, k), load.normal(1, load.groups, k, n), load.normal(2, load.rows, n)
    yield workload("matmul", k, n, lhs, rhs)
    yield workload("matmul_transposed", n, k, grad, rhs)
    yield workload("outer", k, n, lhs, grad)


@dataclasses.dataclass(frozen=True)
class _Plain:
    """The methods of `Kernels`, without biases, on the tiled products."""

    sizes: Int[Array, " groups"]
    activation: Activation

    def _multiply(self, rows: Array, matrices: Array, transposed: bool = False) -> Array:
        return tiled.matmul(rows, matrices, self.sizes, transpose_rhs=transposed).astype(jnp.float32)

    def up(self, x: Rows, inner: tuple[Projection, ...]) -> PyTree:
        projections = [self._multiply(_gathered(x), kernel) for kernel, _ in inner]
        return self.activation(*projections), projections

    def down(self, hidden: Array, down: Projection, gates: Array) -> Array:
        return self._multiply(hidden, down.kernel) * gates[:, None]

    def hidden_grad(self, y_grad: Rows, down: Array, saved: list[Array], gates: Array) -> PyTree:
        grad = self._multiply(_gathered(y_grad), down, transposed=True)
        hidden, pull_back = jax.vjp(self.activation.__call__, *(part.astype(jnp.float32) for part in saved))
        return pull_back(gates[:, None] * grad), gates[:, None] * hidden, (grad * hidden).sum(1)

    def input_grad(self, grads: list[Array], inner: list[Array]) -> Array:
        terms = [self._multiply(grad, kernel, transposed=True) for grad, kernel in zip(grads, inner, strict=True)]
        return functools.reduce(jnp.add, terms)

    def inner_grad(self, x: Rows, grads: list[Array]) -> list[Array]:
        return [tiled.outer(_gathered(x), grad, self.sizes) for grad in grads]

    def down_grad(self, gated_hidden: Array, y_grad: Rows) -> Array:
        return tiled.outer(gated_hidden, _gathered(y_grad), self.sizes)


def _gathered(rows: Rows) -> Float[Array, "rows d"]:
    return rows.matrix if rows.order is None else rows.matrix[rows.order]


def of_fused_experts(load: Load, activation: Activation) -> Iterator[Workload]:
    def workload(product: str, k: int, n: int, products: int, *operands: PyTree) -> Workload:
        def run(tiles: Tiles, sizes: Array, *operands: PyTree) -> PyTree:
            return getattr(Kernels(sizes, activation, load.interpret, tiles), product)(*operands)

        def truth(sizes: Array, *operands: PyTree) -> PyTree:
            return getattr(_Plain(sizes, activation), product)(*operands)

        flops = 2 * products * load.rows * k * n
        return Workload(product, k, n, flops, run, truth, (load.group_sizes(), *operands), activation.name)

    d, h, count = load.d_model, load.d_hidden, 2 if activation.is_gated else 1
    x = Rows(load.normal(0, load.tokens, d), load.plan().token_of_row)
    gates = load.normal(1, load.rows).astype(jnp.float32)
    hidden = [load.normal(2 + index, load.rows, h) for index in range(count)]
    inner = [load.normal(4 + index, load.groups, d, h) * d**-0.5 for index in range(count)]
    down = load.normal(6, load.groups, h, d) * h**-0.5
    yield workload("up", d, h, count, x, tuple(Projection(kernel, None) for kernel in inner))
    yield workload("down", h, d, 1, hidden[0], Projection(down, None), gates)
    yield workload("hidden_grad", d, h, 1, x, down, hidden, gates)
    yield workload("input_grad", h, d, count, hidden, inner)
    yield workload("inner_grad", d, h, count, x, hidden)
    yield workload("down_grad", h, d, 1, hidden[0], x)
