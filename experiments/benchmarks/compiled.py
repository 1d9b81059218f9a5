"""Bytes, memory and exchanges of programs compiled for H100s. Nothing runs, so this needs no GPU and gives no time."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

import moe
from experiments.benchmarks.cases import FINE_GRAINED, Case
from moe import sharding
from moe.config.loading import load_config
from moe.diagnostics.deviceless import gpu_devices
from moe.diagnostics.hlo import bytes_moved
from moe.diagnostics.plan import Plan, plan
from moe.model.vocabulary import Head
from moe.ops.sample import with_gradients
from moe.training.resolving import resolve

CONFIGS = Path(__file__).parents[2] / "configs"
_GIB = 2**30


class Figure(NamedTuple):
    case: str
    form: str
    name: str
    value: float


def _on_one_h100(f: Callable[..., PyTree], make_inputs: Callable[[], tuple]) -> jax.stages.Compiled:
    mesh = jax.sharding.Mesh(np.array(gpu_devices("h100", 1)), ("data",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(f).lower(*sharding.placed(jax.eval_shape(make_inputs), mesh)).compile()


def forward_and_backward(f: Callable[..., PyTree], make_inputs: Callable[[], tuple]) -> jax.stages.Compiled:
    """Compiles `f` with its gradients. The incoming gradient is an argument, like the inputs."""
    return _on_one_h100(functools.partial(with_gradients, f), lambda: (f(*make_inputs()), *make_inputs()))


def _layers(case: Case, depth: int, implementation: str | None) -> tuple[list[moe.MoE], Array]:
    """Returns dropless layers and their input. The experts' weights have the compute type, as in the timed suite."""
    sizes = case.width, case.hidden, case.experts, case.top_k
    layers = [moe.MoE(*sizes, None, implementation=implementation, rngs=nnx.Rngs(0)) for _ in range(depth)]
    for layer in layers:
        layer.experts = jax.tree.map(lambda weights: weights.astype(case.dtype), layer.experts)
    return layers, jnp.zeros((case.batch, case.seq, case.width), case.dtype)


def _in_turn(layers: list[moe.MoE], x: Array) -> tuple[Array, Array]:
    aux_loss = jnp.zeros(())
    for layer in layers:
        x, stats = layer(x)
        aux_loss += stats.aux_loss
    return x, aux_loss


def moved_bytes(case: Case, implementation: str | None = None) -> int:
    compiled = forward_and_backward(_in_turn, functools.partial(_layers, case, 1, implementation))
    return bytes_moved(compiled.as_text() or "")


def growth_bytes(case: Case, implementation: str | None = None) -> float:
    """Returns how much the temporaries grow with each further layer.

    The results are the gradients' sums. Given whole gradients to return, XLA hides what a layer keeps in their space.
    """

    def sums(layers: list[moe.MoE], x: Array) -> list[Array]:
        (y, aux_loss), pull_back = jax.vjp(_in_turn, layers, x)
        return [grad.sum() for grad in jax.tree.leaves(pull_back((y, aux_loss)))]

    two, four = (_on_one_h100(sums, functools.partial(_layers, case, depth, implementation)) for depth in (2, 4))
    return (temporaries(four) - temporaries(two)) / 2


def temporaries(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def _of_layer(case: Case) -> Iterator[Figure]:
    for implementation in ("triton", "mosaic", "triton_separate"):
        figure = functools.partial(Figure, f"Layer, {case}", f"`{implementation}`")
        yield figure("GiB moved", moved_bytes(case, implementation) / _GIB)
        yield figure("GiB of temporaries for each further layer", growth_bytes(case, implementation) / _GIB)


def _of_loss(tokens: int, width: int, vocab_size: int, remat: bool) -> Iterator[Figure]:
    def make_inputs() -> tuple[Head, Array]:
        return Head(width, vocab_size, rngs=nnx.Rngs(0)), jnp.zeros((1, tokens, width), jnp.bfloat16)

    def losses(head: Head, x: Array) -> Array:
        return head.losses(x, x[..., 0].astype(jnp.int32), sequence_parallel=False, remat=remat)

    compiled = forward_and_backward(losses, make_inputs)
    figure = functools.partial(
        Figure, f"Loss, {tokens} tokens x {width}, {vocab_size} ids", f"`model.remat={str(remat).lower()}`"
    )
    yield figure("GiB moved", bytes_moved(compiled.as_text() or "") / _GIB)
    yield figure("GiB of temporaries", temporaries(compiled) / _GIB)


def exchanges(step: Plan) -> int:
    return sum(collective.runs for collective in step.collectives if collective.kind == "ragged-all-to-all")


def eight_gpus(*overrides: str) -> Plan:
    return plan(resolve(load_config(CONFIGS / "eight_gpus.yaml", overrides)), "h100", 8)


def _of_step() -> Iterator[Figure]:
    for remat in ("false", "selective", "true"):
        figure = functools.partial(Figure, "`eight_gpus.yaml`", f"`model.remat={remat}`")
        one, three = (eight_gpus(f"model.remat={remat}", f"model.num_layers={depth}") for depth in (1, 3))
        yield figure("exchanges of rows per layer", (exchanges(three) - exchanges(one)) / 2)
        yield figure("GiB moved per layer", (three.moved_bytes - one.moved_bytes) / 2 / _GIB)
    one, three = (eight_gpus("model.norms=plain", f"model.num_layers={depth}") for depth in (1, 3))
    moved = (three.moved_bytes - one.moved_bytes) / 2 / _GIB
    yield Figure("`eight_gpus.yaml`", "`model.norms=plain`", "GiB moved per layer", moved)


def figures() -> Iterator[Figure]:
    yield from _of_layer(FINE_GRAINED)
    for remat in (False, True):  # On one card of fineweb_eight_gpus.yaml.
        yield from _of_loss(tokens=32_768, width=2048, vocab_size=50_304, remat=remat)
    yield from _of_step()


def write_table(folder: Path) -> None:
    lines = [
        f"Forward plus backward in bfloat16, compiled for H100s with JAX {jax.__version__} and **not run**.\n",
        "| Case | Form | Figure | Value |\n|---|---|---|--:|",
    ]
    print(*lines, sep="\n", flush=True)
    for case, form, name, value in figures():
        lines.append(f"| {case} | {form} | {name} | {value:.3g} |")
        print(lines[-1], flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "compiled.md").write_text("\n".join(["# Compiled figures\n", *lines, ""]))
