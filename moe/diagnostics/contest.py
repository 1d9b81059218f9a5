"""Triton against Mosaic: which of an op's GPU back ends is right and fastest on this card, forward plus backward."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from moe.diagnostics import tune
from moe.diagnostics.load import Load
from moe.errors import RunError, first_line
from moe.ops import dot, fused
from moe.ops.activations import Activation
from moe.ops.back_ends import Problem, Table
from moe.ops.fused.network import Network, Projection
from moe.ops.table import MOSAIC, TRITON
from moe.runtime.isolation import isolated


class Contest(NamedTuple):
    key: str
    tflops: dict[str, float]
    out: dict[str, str]  # Why each of the others has no time.

    @property
    def winner(self) -> str | None:
        return max(self.tflops, key=self.tflops.__getitem__, default=None)

    def __str__(self) -> str:
        lines = [f"  {name}: {tflops:.0f} TFLOP/s" for name, tflops in self.tflops.items()]
        lines += [f"  {name} {reason}" for name, reason in self.out.items()]
        verdict = f"{self.winner} is the default" if self.winner else "neither is right"
        return "\n".join([f"{self.key}, forward plus backward: {verdict}", *lines])


def _operation(load: Load, activation: Activation | None) -> tuple[Callable[..., Array], PyTree, PyTree, Array]:
    """`f(implementation, fixed, *inputs)`, those arguments, and a gradient. No activation means ragged dot."""
    k, n = load.d_model, load.d_hidden
    if activation is None:
        inputs = load.normal(0, load.rows, k), load.normal(1, load.groups, k, n)
        grad = load.normal(2, load.rows, n)
        return lambda name, sizes, lhs, rhs: dot.ragged_dot(lhs, rhs, sizes, name), load.group_sizes(), inputs, grad

    def projection(seed: int, d_in: int, d_out: int) -> Projection:
        return Projection(load.normal(seed, load.groups, d_in, d_out) * d_in**-0.5, None)

    inner = tuple(projection(seed, k, n) for seed in range(2 if activation.is_gated else 1))
    plan = load.plan()
    x, grad = (load.normal(seed, load.tokens, k) for seed in (3, 4))
    gates = load.normal(5, *plan.kept.shape).astype(jnp.float32)
    network = Network(inner, projection(2, n, k), activation)
    return lambda name, plan, net, x, gates: fused.mix(net, x, gates, plan, name), plan, (network, x, gates), grad


def _race(names: list[str], load: Load, activation: Activation | None) -> tuple[dict[str, float], dict[str, str]]:
    """The TFLOP/s of those that give the result of `tiled`, and the others' faults."""
    f, *operands = _operation(load, activation)

    @functools.partial(jax.jit, static_argnums=0)
    def run(name: str, fixed: PyTree, inputs: PyTree, grad: Array) -> PyTree:
        out, pull_back = jax.vjp(functools.partial(f, name, fixed), *inputs)
        return out, pull_back(grad)

    want = run("tiled", *operands)
    calls, faults = {}, {}
    for name in names:
        call = functools.partial(run, f"{name}_interpret" if load.interpret else name, *operands)
        try:
            if tune.agree(call(), want):
                calls[name] = call
            else:
                faults[name] = "gives wrong results"
        except Exception as error:  # A kernel that cannot compile or launch is a finding like any other.
            faults[name] = f"cannot run. {type(error).__name__}: {first_line(error)}"
    matrices = 1 if activation is None else 3 if activation.is_gated else 2
    flops = 6 * matrices * load.rows * load.d_model * load.d_hidden
    return {name: flops / seconds / 1e12 for name, seconds in tune.seconds_per_call(calls).items()}, faults


def hold(table: Table, problem: Problem, load: Load, activation: Activation | None) -> Contest:
    suffix = "_interpret" if load.interpret else ""
    reasons = {name: table[name + suffix].why_not(problem) for name in (TRITON.name, MOSAIC.name)}
    out = {name: reason for name, reason in reasons.items() if reason}
    if MOSAIC.name not in out:
        entrants = [name for name in reasons if name not in out]
        try:
            tflops, faults = isolated(functools.partial(_race, entrants, load, activation))
            return Contest(table.tuning_key(problem), tflops, out | faults)
        except RunError as error:
            out[MOSAIC.name] = f"cannot run. {error}"
    tflops, faults = ({}, {}) if TRITON.name in out else _race([TRITON.name], load, activation)
    return Contest(table.tuning_key(problem), tflops, out | faults)
