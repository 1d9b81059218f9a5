"""The fused operation as six Pallas Triton kernels: the default on NVIDIA GPUs from Ampere on.

Rows are gathered as a product reads them, and activated before it writes them. The gates' gradient comes from the
hidden units, so the experts' output is never kept. No kernel reads or writes a dead row.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, PyTree

from moe.ops import triton
from moe.ops.activations import Activation
from moe.ops.dispatch import Permutation, collect
from moe.ops.fused import reference
from moe.ops.fused.network import Inputs, Network, Projection, Saved
from moe.ops.precision import wide_type
from moe.ops.sample import Sample, Workload, on_device
from moe.ops.tiling import Tiles
from moe.ops.triton import Launch, Ref, Rows, RowTile, store
from moe.ops.tuning import choose_tiles
from moe.ops.varying import shaped_like

Hidden = Float[Array, "rows d_hidden"]
Gates = Float[Array, " rows"]


def _project(tile: RowTile, rows: Rows, projections: tuple[Projection, ...]) -> list[Array]:
    totals = tile.multiply(rows, [kernel for kernel, _ in projections])
    pairs = zip(totals, projections, strict=True)
    return [total if bias is None else total + tile.per_column(bias) for total, (_, bias) in pairs]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Each method is one launch over rows in these groups. `tiles` replaces the tuned sizes of all of them."""

    group_sizes: Int[Array, " experts"]
    activation: Activation
    interpret: bool = False
    tiles: Tiles | None = None

    def _launch(self, product: str, like: Array, k: int, n: int, shape: tuple[int, int, int]) -> Launch:
        """Returns a launch with the tiles tuned for `k` and `n`, fitted to the rows, columns and depth in `shape`."""
        tiles = self.tiles or choose_tiles(product, like.dtype, k, n, self.activation.name)
        return Launch(f"experts_{product}", tiles.fit(*shape), self.interpret)

    def _launch_over(self, product: str, rows: Rows, columns: int) -> Launch:
        return self._launch(product, rows.matrix, rows.width, columns, (rows.length, columns, rows.width))

    def up(self, x: Rows, inner: tuple[Projection, ...], saves: bool = True) -> tuple[Hidden, Saved]:
        """Returns the hidden units and, if `saves`, the projections that they come from."""

        def body(tile: RowTile, x: Rows, inner: tuple[Projection, ...], results: tuple[Ref, list[Ref]]) -> None:
            hidden, saved = results
            projections = _project(tile, x, inner)
            for ref, projection in zip(saved, projections, strict=False):
                tile.store(ref, projection)
            tile.store(hidden, self.activation.in_kernel(*projections))

        shape = x.length, inner[0].kernel.shape[2]
        hidden = shaped_like(x.matrix, shape)
        results = hidden, [hidden for _ in inner if saves]
        launch = self._launch_over("up", x, shape[1])
        return triton.over_rows(launch, body, self.group_sizes, shape, results, x, inner)

    def down(self, hidden: Hidden, down: Projection, gates: Gates) -> Float[Array, "rows d"]:
        """Returns each row's result, times its gate."""

        def body(tile: RowTile, hidden: Rows, down: Projection, gates: Ref, out: Ref) -> None:
            tile.store(out, _project(tile, hidden, (down,))[0] * tile.per_row(gates))

        shape = len(hidden), down.kernel.shape[2]
        launch = self._launch_over("down", Rows(hidden), shape[1])
        out = shaped_like(hidden, shape)
        return triton.over_rows(launch, body, self.group_sizes, shape, out, Rows(hidden), down, gates)

    def hidden_grad(
        self, y_grad: Rows, down: Float[Array, "experts d_hidden d"], saved: Saved, gates: Gates
    ) -> tuple[list[Hidden], Hidden, Gates]:
        """Returns the projections' gradients, the gated hidden units, and the gates' gradient without a bias."""

        def body(tile: RowTile, y_grad: Rows, down: Ref, saved: list[Ref], gates: Ref, results: tuple) -> None:
            projection_grads, gated_hidden, gate_grads = results
            grad = tile.multiply_back([y_grad], [down])
            projections = [tile.load(ref).astype(grad.dtype) for ref in saved]
            hidden, pull_back = self.activation.in_kernel_vjp(*projections)
            gate = tile.per_row(gates).astype(grad.dtype)
            store(gate_grads, (tile.start, tile.column_tile), (grad * hidden).sum(1, keepdims=True), tile.end)
            tile.store(gated_hidden, gate * hidden)
            for ref, projection_grad in zip(projection_grads, pull_back(gate * grad), strict=True):
                tile.store(ref, projection_grad)

        rows, d_hidden = saved[0].shape
        launch = self._launch_over("hidden_grad", y_grad, d_hidden)
        hidden = shaped_like(saved[0], (rows, d_hidden))
        # A part for each tile of columns. Atomic sums would differ from run to run.
        parts = shaped_like(gates, (rows, pl.cdiv(d_hidden, launch.tiles.columns)), wide_type(saved[0]))
        results = [hidden for _ in saved], hidden, parts
        projection_grads, gated_hidden, gate_grads = triton.over_rows(
            launch, body, self.group_sizes, (rows, d_hidden), results, y_grad, down, saved, gates
        )
        return projection_grads, gated_hidden, gate_grads.sum(1)

    def input_grad(
        self, grads: list[Hidden], inner: list[Float[Array, "experts d d_hidden"]]
    ) -> Float[Array, "rows d"]:
        """Returns the sum over the projections of their gradient times their transposed kernel."""

        def body(tile: RowTile, grads: list[Rows], inner: list[Ref], out: Ref) -> None:
            tile.store(out, tile.multiply_back(grads, inner))

        shape = len(grads[0]), inner[0].shape[1]
        rows = [Rows(grad) for grad in grads]
        launch = self._launch_over("input_grad", rows[0], shape[1])
        return triton.over_rows(launch, body, self.group_sizes, shape, shaped_like(grads[0], shape), rows, inner)

    def inner_grad(self, x: Rows, grads: list[Hidden]) -> list[Float[Array, "experts d d_hidden"]]:
        return self._outer("inner_grad", x, [Rows(grad) for grad in grads])

    def down_grad(self, gated_hidden: Hidden, y_grad: Rows) -> Float[Array, "experts d_hidden d"]:
        return self._outer("down_grad", Rows(gated_hidden), [y_grad])[0]

    def _outer(self, product: str, left: Rows, rights: list[Rows]) -> list[Array]:
        k, n = left.width, rights[0].width
        launch = self._launch(product, left.matrix, k, n, (k, n, left.length))
        return triton.outer(launch, left, rights, self.group_sizes)

    def bias_term(self, y_grad: Rows, bias: Float[Array, "experts d"]) -> Gates:
        """Returns what the down projection's bias adds to the gates' gradient."""

        def body(tile: RowTile, y_grad: Rows, bias: Ref, out: Ref) -> None:
            tile.store(out, tile.multiply_back([y_grad], [bias]))

        shape = y_grad.length, 1
        out = shaped_like(y_grad.matrix, shape, wide_type(bias))
        launch = self._launch_over("bias_term", y_grad, 1)
        return triton.over_rows(launch, body, self.group_sizes, shape, out, y_grad, bias[:, None])[:, 0]


def _rows(x: Float[Array, "tokens d"], plan: Permutation) -> Rows:
    return Rows(x, plan.token_of_row.astype(jnp.int32))


def forward(inputs: Inputs, saves: bool, interpret: bool = False) -> tuple[Float[Array, "tokens d"], Saved]:
    network, x, gates, plan = inputs
    kernels = Kernels(plan.group_sizes, network.activation, interpret)
    hidden, saved = kernels.up(_rows(x, plan), network.inner, saves)
    return collect(kernels.down(hidden, network.down, plan.per_row(gates)[:, 0]), plan), saved


def backward(
    inputs: Inputs, saved: Saved, y_grad: Float[Array, "tokens d"], wanted: Inputs, interpret: bool = False
) -> Inputs:
    """Returns every gradient. XLA drops the kernels whose results are not wanted."""
    network, x, gates, plan = inputs
    kernels = Kernels(plan.group_sizes, network.activation, interpret)
    out_grad = _rows(y_grad, plan)
    row_gates = plan.per_row(gates)
    grads, gated_hidden, gate_grads = kernels.hidden_grad(out_grad, network.down.kernel, saved, row_gates[:, 0])
    x_grad = collect(kernels.input_grad(grads, [inner.kernel for inner in network.inner]), plan)

    # A bias is a kernel of one row, whose input is 1 on the way up and the gate on the way down.
    kernel_grads = kernels.inner_grad(_rows(x, plan), grads)
    bias_grads = kernels.inner_grad(Rows(jnp.ones_like(row_gates, x.dtype)), grads)
    inner = [
        Projection(kernel_grad, None if projection.bias is None else bias_grad[:, 0])
        for projection, kernel_grad, bias_grad in zip(network.inner, kernel_grads, bias_grads, strict=True)
    ]
    down = Projection(kernels.down_grad(gated_hidden, out_grad), None)
    if network.down.bias is not None:
        down = down._replace(bias=kernels.down_grad(row_gates.astype(x.dtype), out_grad)[:, 0])
        gate_grads += kernels.bias_term(out_grad, network.down.bias)

    network_grad = Network(tuple(inner), down, network.activation)
    return Inputs(network_grad, x_grad, plan.per_slot(gate_grads).astype(gates.dtype), plan)


def workloads(sample: Sample, interpret: bool = False) -> Iterator[Workload]:
    """Yields the six kernels, for `moe tune`. Each starts from the reference's results of the steps before it."""
    plan, y_grad, network, x, gates = operands = jax.device_put(sample.operands)
    want: reference.Steps = on_device(reference.steps, *operands)
    activation, d, h, count = network.activation, x.shape[1], network.d_hidden, len(network.inner)

    def workload(product: str, k: int, n: int, matrices: int, operands: tuple, expected: PyTree) -> Workload:
        def run(sizes: Array, *operands: PyTree, tiles: Tiles) -> PyTree:
            return getattr(Kernels(sizes, activation, interpret, tiles), product)(*operands)

        flops = 2 * matrices * plan.order.size * k * n
        return Workload(product, k, n, flops, run, (plan.sizes, *operands), expected, activation.name)

    rows, out_grad, row_gates = Rows(x, plan.tokens), Rows(y_grad, plan.tokens), gates.ravel()[plan.order]
    grads, kernels = want.projection_grads, [inner.kernel for inner in network.inner]
    of_hidden = grads, want.gated_hidden, want.gate_grads[:, 0]
    yield workload("up", d, h, count, (rows, network.inner), (want.hidden, want.projections))
    yield workload("down", h, d, 1, (want.hidden, network.down, row_gates), want.gated_out)
    yield workload("hidden_grad", d, h, 1, (out_grad, network.down.kernel, want.projections, row_gates), of_hidden)
    yield workload("input_grad", h, d, count, (grads, kernels), want.rows_grad)
    yield workload("inner_grad", d, h, count, (rows, grads), want.network_grad.inner)
    yield workload("down_grad", h, d, 1, (want.gated_hidden, out_grad), want.network_grad.down)
