"""Before a model computes anything on a GPU: check the very kernels that it will use, and replace those that fail."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moe import doctor, sharding
from moe.config import kernels
from moe.doctor import Check, Result, passes
from moe.errors import RunError, note, warn
from moe.layers.experts.networks import Experts, implementation_of
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.attention import Attention
from moe.model.interface import Model
from moe.model.norm import RMSNorm
from moe.ops import cards, norm
from moe.ops.attention.reference import Features
from moe.ops.back_ends import Op
from moe.ops.table import ATTENTION, FUSED, NORMS, PLAIN_NORM, RAGGED_DOT, TRANSPORTS, transport_in_use
from moe.runtime import processes

_OPS = {op.name: op for op in (ATTENTION, FUSED, NORMS, RAGGED_DOT, TRANSPORTS)}
# The links between cards differ from job to job, so the exchange's passes last only as long as the process.
_exchanges_passed: set[tuple[str, str, jax.sharding.Mesh]] = set()


class Use(NamedTuple):
    """A back end that a model runs on, and its check."""

    op: Op
    back_end: str
    is_named: bool
    check: Check


class _Failure(NamedTuple):
    """A failed check, in a form that processes can tell each other."""

    op: str
    back_end: str
    is_named: bool
    fault: str
    report: str


def _of_attention(model: Model, seq_len: int, packed: Collection[bool]) -> Iterator[Use]:
    for mixer, has_segments in itertools.product(kernels.attention_in(model), packed):
        name = kernels.of_attention(mixer, interface.dtype(model), cards.expected_platform(), seq_len, has_segments)
        features = Features(seq_len % 2 == 1, mixer.window is not None, has_segments, sinks=mixer.sinks is not None)
        check = doctor.attention_check(name, interface.dtype(model), mixer.head_dim, features)
        yield Use(ATTENTION, name, mixer.implementation is not None, check)


def _of_norms(model: Model) -> Iterator[Use]:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Attention):
            dtype, width, named = interface.dtype(model), module.head_dim, module.norms
            back_end = module.norm_back_end(dtype)
        elif isinstance(module, RMSNorm):
            dtype, width, named = jnp.dtype(module.dtype or "float32").name, module.num_features, module.implementation
            back_end = norm.choose(named, dtype, width)
        else:
            continue
        if back_end is not PLAIN_NORM:
            check = doctor.norm_check(back_end.name, dtype, width, turns=isinstance(module, Attention))
            yield Use(NORMS, back_end.name, named is not None, check)


def _of_layer(layer: MoE, dtype: str) -> Iterator[Use]:
    is_named = implementation_of(layer.experts) is not None
    for op, problem in kernels.products_of(layer, dtype, cards.expected_platform(), sharding.shard_count("d_hidden")):
        name = op.choose(implementation_of(layer.experts), problem).name
        if op is FUSED and isinstance(experts := layer.experts, Experts):
            use_bias = experts.down.bias is not None
            check = doctor.experts_check(name, problem.dtype, *problem.widths, experts.activation, use_bias)
        else:
            check = doctor.ragged_dot_check(name, problem.dtype, *problem.widths)
        yield Use(op, name, is_named, check)
    if sharding.shard_count("num_experts") > 1:
        name = transport_in_use(layer.transport)
        check = doctor.exchange_check(name, dtype, jax.sharding.get_mesh(), layer.guest_experts)
        yield Use(TRANSPORTS, name, layer.transport is not None, check)


def uses(model: Model, seq_len: int = 0, packed: Collection[bool] = ()) -> list[Use]:
    """Returns the back ends that `model` runs on under the current mesh, each with its check. It needs no weights.

    Args:
      packed: Whether attention gets segments, in each way that it will be called. Generation uses no kernel for it.
    """
    found = [*_of_attention(model, seq_len, packed), *_of_norms(model)]
    for layer in moe_layers(model):
        found += _of_layer(layer, interface.dtype(model))
    return list({(use.check.name, use.check.dtype, use.is_named): use for use in found}.values())


def is_on_gpu() -> bool:
    return cards.expected_platform() == "cuda"


def _result(use: Use, afresh: bool) -> Result | None:
    """Runs a check, or returns None if it has passed before."""
    check, is_exchange = use.check, use.op is TRANSPORTS
    on_mesh = check.name, check.dtype, jax.sharding.get_mesh()
    if not afresh and (on_mesh in _exchanges_passed if is_exchange else passes.has_passed(check)):
        return None
    if processes.is_leader():
        note(f"Checking {check.name}, {check.dtype}")
    with jax.set_mesh(None):
        result = doctor.run_check(check) if is_exchange else passes.run_and_remember(check)
    if is_exchange and result.passed:
        _exchanges_passed.add(on_mesh)
    return result


def _failures(in_use: list[Use], afresh: bool) -> list[_Failure]:
    """Returns the failures of all processes on the mesh, which must go on with the same kernels."""
    failures = [
        _Failure(use.op.name, use.back_end, use.is_named, result.fault, str(result))
        for use in in_use
        if (result := _result(use, afresh)) and not result.passed
    ]
    mesh = jax.sharding.get_mesh()
    if mesh.empty or not mesh.is_multi_process:
        return failures
    return [_Failure(*failure) for theirs in processes.gather(failures) for failure in theirs]


def verify_kernels(model: Model, seq_len: int = 0, packed: Collection[bool] = (), *, afresh: bool = False) -> bool:
    """On a GPU, runs those checks of `uses` that have not passed here before. `afresh` runs all, on any device.

    A default that fails gives way to the next, which is then checked too. One that the user named raises.

    Returns:
      Whether any gave way. What was traced before then still has it.
    """
    has_changed = False
    while (afresh or is_on_gpu()) and (failures := _failures(uses(model, seq_len, packed), afresh)):
        has_changed = True
        if named := next((failure for failure in failures if failure.is_named), None):
            raise RunError(
                f"The {named.op} back end that you named, {named.back_end}, {named.fault} here.\n{named.report}"
            )
        for failure in {(failure.op, failure.back_end): failure for failure in failures}.values():
            if processes.is_leader():
                what = f"The default {failure.op} back end, {failure.back_end}, {failure.fault} here"
                warn(f"{what}, so it gives way to the next.\n{failure.report}")
            _OPS[failure.op].give_up(failure.back_end)
    return has_changed
