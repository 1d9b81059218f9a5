"""Which kernels a config's model runs on, read from the model and the ops' own tables."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moe.config.schema import Config, ModelConfig
from moe.errors import UsageError
from moe.layers.experts.networks import Experts, implementation_of, is_fused, traits_of
from moe.layers.finding import moe_layers
from moe.layers.moe import MoE
from moe.model import interface
from moe.model.attention import BaseAttention
from moe.model.interface import Model
from moe.ops import cards
from moe.ops.back_ends import Problem, Table
from moe.ops.table import ATTENTION, FUSED, NORMS, RAGGED_DOT, SEPARATE, transport_in_use


class Kernels(NamedTuple):
    """Names of back ends, for the ops that a model has."""

    attention: str | None
    experts: str | None = None  # That of the fused operation, or "separate" for a ragged dot at a time.
    ragged_dot: str | None = None
    transport: str | None = None

    def in_use(self) -> dict[str, str]:
        return {op: name for op, name in self._asdict().items() if name is not None}


def _choose(section: str, table: Table, name: str | None, problem: Problem) -> str:
    try:
        return table.choose(name, problem).name
    except UsageError as error:
        raise UsageError(f"In {section}: {error}") from error


def attention_in(model: Model) -> list[BaseAttention]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, BaseAttention)]


def of_attention(mixer: BaseAttention, dtype: str, platform: str, seq_len: int, has_segments: bool) -> str:
    is_plain = mixer.sinks is None and not has_segments
    problem = Problem(platform, dtype, seq=seq_len, head_dim=mixer.head_dim, is_plain=is_plain)
    return _choose("model", ATTENTION, mixer.implementation, problem)


def products_of(layer: MoE, dtype: str, platform: str, tensor_devices: int) -> list[tuple[Table, Problem]]:
    """What a device's experts compute in a model of `dtype`: the fused operation, or a ragged dot each way."""
    experts = layer.experts
    dtype = jnp.dtype(getattr(experts, "dtype", None) or layer.dtype or dtype).name
    d_hidden = layer.d_hidden // tensor_devices if traits_of(experts).splits else layer.d_hidden
    widths = layer.d_model, d_hidden
    if isinstance(experts, Experts) and is_fused(experts, dtype, platform):
        return [(FUSED, Problem(platform, dtype, widths=widths, activation=experts.activation.name))]
    return [(RAGGED_DOT, Problem(platform, dtype, widths=way)) for way in dict.fromkeys([widths, widths[::-1]])]


def chosen_kernels(config: Config, model: Model, platform: str, has_chats: bool = False) -> Kernels:
    """Those of the training step. `model` needs no weights. Refuses a named kernel that cannot run on `platform`."""
    platform, train = cards.platform_name(platform), config.train
    dtype, is_packed = interface.dtype(model), has_chats or train.document_end is not None
    name = next((of_attention(mixer, dtype, platform, train.seq_len, is_packed) for mixer in attention_in(model)), None)
    if not moe_layers(model):
        return Kernels(name)
    layer = moe_layers(model)[0]
    implementation = implementation_of(layer.experts)
    if implementation is not None:
        _choose("model.moe", RAGGED_DOT, implementation, Problem(platform, dtype))
    table, problem = products_of(layer, dtype, platform, config.mesh.tensor)[0]
    chosen = table.choose(implementation, problem).name
    experts = chosen if table is FUSED else SEPARATE.name
    return Kernels(name, experts, chosen, transport_in_use(layer.transport) if config.mesh.expert > 1 else None)


def _cannot_run_here(table: Table, name: object) -> bool:
    if name not in table.names:
        return False
    row = table[str(name)]
    return bool(row.why_not_on(cards.platform_name(jax.default_backend())) or row.why_missing())


def runnable_here(model: ModelConfig) -> ModelConfig:
    """For loading: the kernels that a run named give way to the defaults, if this machine cannot run them."""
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
        warnings.warn(
            f"This run names the kernels {dropped}, which cannot run here. It uses the defaults.", stacklevel=3
        )
    return model
