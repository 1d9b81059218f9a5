"""Times the ways to even out devices under a skewed router: on all cards, or on two processes with a core each."""

import argparse
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import moe
from experiments.benchmarks.report import hardware_name
from moe import sharding
from moe.diagnostics.timing import interleaved
from moe.layers.loans import DeviceLoad
from moe.layers.packing import packed_order
from moe.runtime import hardware, processes, setup
from moe.study.document import Table, to_markdown

EVEN, DROPLESS = "Even routing, the limit", "Dropless"


class Shape(NamedTuple):
    """The layer's sizes. `experts` and `batch` are those of each device."""

    width: int
    hidden: int
    experts: int
    top_k: int
    batch: int
    seq: int
    dtype: str = "float32"


SHAPES = {
    "cpu": Shape(256, 2048, 4, 2, 8, 1024),
    "gpu": Shape(2048, 1024, 8, 4, 16, 2048, "bfloat16"),  # A layer of eight_gpus.yaml.
    "smoke": Shape(16, 16, 4, 2, 1, 64),
}


class Arm(NamedTuple):
    """How a layer treats the load.

    Attributes:
      skew: The first device's part of the router's probabilities, over an even share. None is a perfectly even routing.
      hidden: The share of their width that the experts keep.
    """

    factor: float | None = None
    guests: int = 0
    is_pooled: bool = False
    is_repacked: bool = False
    skew: float | None = 1.5
    hidden: float = 1.0
    transport: str | None = None
    axis: str = "expert"


ARMS = {
    EVEN: Arm(factor=1.0, skew=None),  # Which drops nothing, and has the smallest buffers.
    DROPLESS: Arm(),
    "Dropless in rounds": Arm(transport="rounds"),
    "Dropless, with a better balanced router": Arm(skew=1.125),
    "Repacked": Arm(is_repacked=True),
    "One guest": Arm(guests=1),
    "One guest, and experts of 0.75 the width": Arm(guests=1, hidden=0.75),
    "Pooled paced at 1.0": Arm(factor=1.0, is_pooled=True),
    "Pooled paced at 0.75": Arm(factor=0.75, is_pooled=True),
    "FSDP, without expert parallelism": Arm(axis="fsdp"),
}
_AT_SMOKE_SIZE = EVEN, DROPLESS, "One guest"


def tokens(shape: Shape, devices: int, arm: Arm) -> Float[np.ndarray, "batch seq width"]:
    """Returns tokens whose first features are the router's logits. A device's experts are popular by Zipf's law."""
    rng, experts, skew = np.random.default_rng(0), devices * shape.experts, arm.skew or 1
    x = rng.standard_normal((devices * shape.batch, shape.seq, shape.width), np.float32)
    by_device = [skew, *[(devices - skew) / (devices - 1)] * (devices - 1)]
    popularity = np.outer(by_device, 1 / np.arange(1, shape.experts + 1)).ravel()
    if arm.is_repacked:
        popularity = popularity[packed_order(popularity, devices)]
    logits = rng.gumbel(np.log(popularity), size=(*x.shape[:2], experts))
    if arm.skew is None:  # Each ranking comes in every rotation.
        rankings = logits[:, ::experts].argsort()
        logits = np.concatenate([np.roll(rankings, shift, -1) for shift in range(experts)], axis=1) / experts
    x[..., :experts] = logits
    return x


@jax.jit
def _forward_and_backward(layer: moe.MoE, x: Float[Array, "batch seq width"]) -> tuple[object, moe.Stats]:
    def loss(layer: moe.MoE, x: Array) -> tuple[Array, moe.Stats]:
        y, stats = layer(x)
        return jnp.square(y.astype(jnp.float32)).mean(), sharding.replicate(stats)

    return jax.grad(loss, (0, 1), has_aux=True)(layer, x)


def contender(arm: Arm, shape: Shape) -> Callable[[], moe.Stats]:
    devices = jax.device_count()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (arm.axis,))
    with jax.set_mesh(mesh):
        layer = moe.MoE(
            shape.width,
            round(arm.hidden * shape.hidden),
            devices * shape.experts,
            shape.top_k,
            arm.factor,
            "paced" if arm.is_pooled else "position",
            sequences_per_group="batch" if arm.is_pooled else 1,
            capacity_pool=shape.experts if arm.is_pooled else 1,
            guest_experts=arm.guests,
            transport=arm.transport,
            rngs=nnx.Rngs(0),
        )
        layer.router.kernel.set_value(jnp.eye(shape.width, layer.num_experts))
    whole = tokens(shape, devices, arm).astype(jnp.dtype(shape.dtype))
    x = jax.make_array_from_callback(whole.shape, jax.NamedSharding(mesh, jax.P(arm.axis)), whole.__getitem__)

    def call() -> moe.Stats:
        with jax.set_mesh(mesh):
            return jax.block_until_ready(_forward_and_backward(layer, x))[1]

    return call


def measure(arms: dict[str, Arm], shape: Shape, rounds: int) -> Table:
    calls = {name: contender(arm, shape) for name, arm in arms.items()}
    seconds = {name: np.array(own) for name, own in interleaved(calls, rounds).items()}
    ratios = {name: np.percentile(own / seconds[EVEN], [25, 50, 75]) for name, own in seconds.items()}
    rows = []
    for name, arm in arms.items():
        stats, (low, ratio, high), dropless = jax.device_get(calls[name]()), ratios[name], ratios[DROPLESS][1]
        load = DeviceLoad.of(np.asarray(stats.requested), np.asarray(stats.kept), jax.device_count(), arm.guests)
        busiest, imbalance = load.figures().values() if arm.axis == "expert" else (1, 1)
        loads = f"{arm.hidden * busiest:.2f}", f"{imbalance:.2f}"
        times = f"{1e3 * np.median(seconds[name]):,.1f}", f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        won_back = f"{(dropless - ratio) / (dropless - 1):.0%}"
        rows.append([name, *loads, f"{stats.drop_rate:.1%}", *times, won_back])
    header = ["Setting", "Busiest device's FLOPs", "Device imbalance", "Dropped"]
    return Table([*header, "Median ms", "Over the limit (quartiles)", "Gap won back"], rows)


def _on_two_cores(argv: Sequence[str]) -> int:
    cores = sorted(os.sched_getaffinity(0))[:2]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, *argv, "--worker", address, str(index)],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
            preexec_fn=functools.partial(os.sched_setaffinity, 0, {cores[index % len(cores)]}),
        )
        for index in range(2)
    ]
    return int(any([worker.wait() for worker in workers]))  # noqa: C419 (waits for both)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks.balance", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, which measure nothing")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/balance.md"))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    is_on_cards = len(hardware.usable_cards()) > 1
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not (is_on_cards or arguments.worker):
        if len(os.sched_getaffinity(0)) < 2 and not arguments.smoke:
            parser.error("This needs two cards or two cores.")
        return _on_two_cores(argv)
    setup.quiet_logs()
    setup.keep_freed_memory()
    if arguments.worker:
        processes.connect(arguments.worker[0], 2, int(arguments.worker[1]), None)
    shape = SHAPES["smoke" if arguments.smoke else "gpu" if is_on_cards else "cpu"]
    arms = {name: arm for name, arm in ARMS.items() if name in _AT_SMOKE_SIZE or not arguments.smoke}
    table = measure(arms, shape, arguments.rounds)
    if processes.is_leader():
        devices = jax.device_count()
        machine = f"{devices} x {hardware_name()}" if is_on_cards else f"two processes on {hardware_name()}"
        setting = (
            f"A layer's forward plus backward pass: {devices * shape.batch * shape.seq:,} tokens, "
            f"{devices * shape.experts} experts of {shape.width} x {shape.hidden}, top-{shape.top_k}, in "
            f"{shape.dtype}. {arguments.rounds} rounds with JAX {jax.__version__}, by {machine}."
        )
        page = to_markdown([setting, table])
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(page, encoding="utf-8")
        print(page)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
