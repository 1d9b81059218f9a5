"""Which kernels a model runs on, read from the model and the ops' own tables."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moe import sharding
from moe.config.schema import ModelConfig
from moe.errors import UsageError, warn
from moe.layers.experts.networks import Experts, implementation_of, is_fused, traits_of
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.attention import BaseAttention
from moe.model.interface import Model
from moe.ops import cards
from moe.ops.back_ends import Op, Problem
from moe.ops.table import ATTENTION, FUSED, NORMS, RAGGED_DOT, SEPARATE, transport_in_use


class Kernels(NamedTuple):
    """The back end of each op that a model has. Where its layers differ, the names are joined by "+"."""

    attention: str | None
    experts: str | None = None  # That of the fused operation, or "separate" for a ragged dot at a time.
    ragged_dot: str | None = None
    transport: str | None = None

    def in_use(self) -> dict[str, str]:
        return {op: name for op, name in self._asdict().items() if name is not None}


def _choose(section: str, op: Op, name: str | None, problem: Problem) -> str:
    try:
        return op.choose(name, problem).name
    except UsageError as error:
        raise UsageError(f"In {section}: {error}") from error


def attention_in(model: Model) -> list[BaseAttention]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, BaseAttention)]


def of_attention(mixer: BaseAttention, dtype: str, platform: str, seq_len: int, has_segments: bool) -> str:
    is_plain = mixer.sinks is None and not has_segments
    problem = Problem(platform, dtype, seq=seq_len, head_dim=mixer.head_dim, is_plain=is_plain)
    return _choose("model", ATTENTION, mixer.implementation, problem)


def products_of(layer: MoE, dtype: str, platform: str, tensor_devices: int) -> list[tuple[Op, Problem]]:
    """Returns what a device's experts compute in a model of `dtype`: the fused operation, or a ragged dot each way."""
    experts = layer.experts
    dtype = jnp.dtype(getattr(experts, "dtype", None) or layer.dtype or dtype).name
    d_hidden = layer.d_hidden // tensor_devices if traits_of(experts).splits else layer.d_hidden
    widths = layer.d_routed, d_hidden
    if isinstance(experts, Experts) and is_fused(experts, dtype, platform):
        return [(FUSED, Problem(platform, dtype, widths=widths, activation=experts.activation.name))]
    return [(RAGGED_DOT, Problem(platform, dtype, widths=way)) for way in dict.fromkeys([widths, widths[::-1]])]


def _joined(names: Iterable[str]) -> str | None:
    return "+".join(dict.fromkeys(names)) or None


def kernels_of(model: Model, platform: str, *, seq_len: int, is_packed: bool) -> Kernels:
    """Returns the kernels of a training step on the current mesh, which may be abstract. `model` needs no weights.

    Raises:
      UsageError: If the model names a kernel that cannot run on `platform`.
    """
    platform, dtype = cards.platform_name(platform), interface.dtype(model)
    attention = [of_attention(mixer, dtype, platform, seq_len, is_packed) for mixer in attention_in(model)]
    experts, products, transports = [], [], []
    for layer in moe_layers(model):
        implementation = implementation_of(layer.experts)
        if implementation is not None:
            _choose("model.moe", RAGGED_DOT, implementation, Problem(platform, dtype))
        for op, problem in products_of(layer, dtype, platform, sharding.shard_count("d_hidden")):
            products.append(op.choose(implementation, problem).name)
            experts.append(products[-1] if op is FUSED else SEPARATE.name)
        if sharding.shard_count("num_experts") > 1:
            transports.append(transport_in_use(layer.transport))
    return Kernels(*map(_joined, (attention, experts, products, transports)))


def _cannot_run_here(op: Op, name: object) -> bool:
    if name not in op.names:
        return False
    back_end = op[str(name)]
    return bool(back_end.why_not_on(cards.platform_name(jax.default_backend())) or back_end.why_missing())


def runnable_here(model: ModelConfig) -> ModelConfig:
    """Returns `model` with the defaults in place of any named kernels that this machine cannot run, and warns."""
    dropped = []
    if _cannot_run_here(ATTENTION, model.attention):
        dropped.append(model.attention)
        model = model.model_copy(update={"attention": None})
    if _cannot_run_here(NORMS, model.norms):
        dropped.append(model.norms)
        model = model.model_copy(update={"norms": None})
    if moe := model.moe:
        if _cannot_run_here(RAGGED_DOT, moe.implementation):
            dropped.append(moe.implementation)
            moe = moe.model_copy(update={"implementation": None})
        options = dict(moe.experts_options)
        if _cannot_run_here(RAGGED_DOT, options.get("implementation")):
            dropped.append(options.pop("implementation"))
        model = model.model_copy(update={"moe": moe.model_copy(update={"experts_options": options})})
    if dropped:
        warn(f"This run names the kernels {dropped}, which cannot run here. It uses the defaults.")
    return model
