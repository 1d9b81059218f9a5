"""Token-dropping mixture-of-experts layers for Flax NNX, on ragged dot and ragged all-to-all."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe import hf, ops
    from moe.causality import CausalityReport, check_causality
    from moe.data.batch import Batch
    from moe.errors import RunError, UsageError, UsageWarning
    from moe.evaluation.documents import evaluate
    from moe.evaluation.generating import generate
    from moe.evaluation.ranking import rank_experts
    from moe.evaluation.tasks import lm_eval_model
    from moe.inspection.counts import Inspection
    from moe.inspection.inspecting import inspect
    from moe.layers.experts.networks import MLP, Experts, ExpertTraits
    from moe.layers.experts.tensor_train import TensorTrainExperts
    from moe.layers.moe import MoE
    from moe.model.attention import Attention
    from moe.model.block import Block, BlockContext
    from moe.model.lora import add_lora, merge_lora
    from moe.model.norm import RMSNorm
    from moe.model.pruning import prune_experts
    from moe.model.transformer import Transformer
    from moe.model.upcycling import upcycle
    from moe.optimizers.came import came
    from moe.routing.capacity import expert_capacity, keep_highest
    from moe.routing.drop import drop_rule
    from moe.routing.routers import ExpertChoiceRouter, HashRouter, SinkhornRouter, ThresholdRouter, TopKRouter
    from moe.routing.stats import Stats, stack_stats
    from moe.routing.traits import RouterTraits, RuleTraits
    from moe.routing.types import Routing, RoutingContext
    from moe.sharding import axis_names
    from moe.sources.opening import Run, load
    from moe.sources.saving import save
    from moe.study.sweeping import sweep
    from moe.training.callbacks import Callback, Event
    from moe.training.trackers import MLflowCallback, WandbCallback
    from moe.training.trainer import train

# Each is imported at its first use. So the layer alone loads no trainer, and `moe --help` not even JAX.
_HOMES = {
    "Attention": "moe.model.attention",
    "Batch": "moe.data.batch",
    "Block": "moe.model.block",
    "BlockContext": "moe.model.block",
    "Callback": "moe.training.callbacks",
    "CausalityReport": "moe.causality",
    "Event": "moe.training.callbacks",
    "ExpertChoiceRouter": "moe.routing.routers",
    "ExpertTraits": "moe.layers.experts.networks",
    "Experts": "moe.layers.experts.networks",
    "HashRouter": "moe.routing.routers",
    "Inspection": "moe.inspection.counts",
    "MLP": "moe.layers.experts.networks",
    "MLflowCallback": "moe.training.trackers",
    "MoE": "moe.layers.moe",
    "RMSNorm": "moe.model.norm",
    "RouterTraits": "moe.routing.traits",
    "Routing": "moe.routing.types",
    "RoutingContext": "moe.routing.types",
    "RuleTraits": "moe.routing.traits",
    "Run": "moe.sources.opening",
    "RunError": "moe.errors",
    "SinkhornRouter": "moe.routing.routers",
    "Stats": "moe.routing.stats",
    "TensorTrainExperts": "moe.layers.experts.tensor_train",
    "ThresholdRouter": "moe.routing.routers",
    "TopKRouter": "moe.routing.routers",
    "Transformer": "moe.model.transformer",
    "UsageError": "moe.errors",
    "UsageWarning": "moe.errors",
    "WandbCallback": "moe.training.trackers",
    "add_lora": "moe.model.lora",
    "axis_names": "moe.sharding",
    "came": "moe.optimizers.came",
    "check_causality": "moe.causality",
    "drop_rule": "moe.routing.drop",
    "evaluate": "moe.evaluation.documents",
    "expert_capacity": "moe.routing.capacity",
    "generate": "moe.evaluation.generating",
    "inspect": "moe.inspection.inspecting",
    "keep_highest": "moe.routing.capacity",
    "lm_eval_model": "moe.evaluation.tasks",
    "load": "moe.sources.opening",
    "merge_lora": "moe.model.lora",
    "prune_experts": "moe.model.pruning",
    "rank_experts": "moe.evaluation.ranking",
    "save": "moe.sources.saving",
    "stack_stats": "moe.routing.stats",
    "sweep": "moe.study.sweeping",
    "train": "moe.training.trainer",
    "upcycle": "moe.model.upcycling",
}

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "Block",
    "BlockContext",
    "Callback",
    "CausalityReport",
    "Event",
    "ExpertChoiceRouter",
    "ExpertTraits",
    "Experts",
    "HashRouter",
    "Inspection",
    "MLflowCallback",
    "MoE",
    "RMSNorm",
    "RouterTraits",
    "Routing",
    "RoutingContext",
    "RuleTraits",
    "Run",
    "RunError",
    "SinkhornRouter",
    "Stats",
    "TensorTrainExperts",
    "ThresholdRouter",
    "TopKRouter",
    "Transformer",
    "UsageError",
    "UsageWarning",
    "WandbCallback",
    "add_lora",
    "axis_names",
    "came",
    "check_causality",
    "drop_rule",
    "evaluate",
    "expert_capacity",
    "generate",
    "hf",
    "inspect",
    "keep_highest",
    "lm_eval_model",
    "load",
    "merge_lora",
    "ops",
    "prune_experts",
    "rank_experts",
    "save",
    "stack_stats",
    "sweep",
    "train",
    "upcycle",
]


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"moe.{name}")
    raise AttributeError(f"module 'moe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
