"""Checks each kernel's values and gradients against NumPy, on the devices that are present."""

import jax
from jax.sharding import Mesh

from moe.doctor.attention import Features, attention_check
from moe.doctor.check import Check, Result, run_check
from moe.doctor.exchange import exchange_check
from moe.doctor.norm import norm_check
from moe.doctor.products import experts_check, ragged_dot_check
from moe.ops import cards
from moe.ops.activations import Activation
from moe.ops.back_ends import Problem, Table
from moe.ops.table import ATTENTION, FUSED, NORMS, PLAIN_NORM, RAGGED_DOT, SEPARATE, TRANSPORTS, TRITON_SEPARATE
from moe.sharding import EXPERT_AXIS

__all__ = [
    "Check",
    "Features",
    "Result",
    "all_checks",
    "attention_check",
    "exchange_check",
    "experts_check",
    "norm_check",
    "ragged_dot_check",
    "run_check",
]

# For each type that a back end takes. Between them they reach every path, without a compile for each combination.
_ATTENTION_CASES = {
    "float32": [Features(), Features(odd_length=True, segments=True, padding=True, sinks=True)],
    "bfloat16": [Features(odd_length=True), Features(window=True, segments=True, padding=True, sinks=True)],
    "float16": [Features(window=True)],
}
# The activation, and whether there are biases.
_EXPERTS_CASES = {
    "float32": [("swiglu", False), ("relu2", True)],
    "bfloat16": [("swiglu", False), ("geglu", True)],
    "float16": [("gelu", False), ("clamped_swiglu", True)],
}


def _runnable(table: Table, dtype: str, is_plain: bool = True) -> list[str]:
    rows = table.suited(Problem(cards.expected_platform(), dtype, is_plain=is_plain))
    return [row.name for row in rows if not row.is_interpreted and not row.why_missing()]


def _checks_in(dtype: str, mesh: Mesh) -> list[Check]:
    products = _runnable(RAGGED_DOT.without(TRITON_SEPARATE.name), dtype)
    checks = [ragged_dot_check(name, dtype) for name in products]
    for name in _runnable(FUSED.without(SEPARATE.name), dtype):
        for activation, use_bias in _EXPERTS_CASES[dtype]:
            checked = Activation.checked(activation, None)
            checks.append(experts_check(name, dtype, activation=checked, use_bias=use_bias))
    for features in _ATTENTION_CASES[dtype]:
        is_plain = not (features.segments or features.padding or features.sinks)
        checks += [attention_check(name, dtype, features=features) for name in _runnable(ATTENTION, dtype, is_plain)]
    for name in _runnable(NORMS.without(PLAIN_NORM.name), dtype):
        checks += [norm_check(name, dtype, 1536), norm_check(name, dtype, 128, turns=True)]
    if mesh.size > 1:
        guests = int(dtype == "bfloat16")  # One type is enough to try lending.
        checks += [exchange_check(name, dtype, mesh, guests) for name in TRANSPORTS.names]
    return checks


def all_checks() -> list[Check]:
    """Everything that can run on the devices present. What can hang comes last."""
    mesh = Mesh(jax.devices(), (EXPERT_AXIS,))
    checks = [check for dtype in ("float32", "bfloat16", "float16") for check in _checks_in(dtype, mesh)]
    return sorted(checks, key=lambda check: check.can_hang)
