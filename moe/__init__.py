"""Token-dropping mixture-of-experts layers for Flax NNX, on ragged dot and ragged all-to-all."""

import importlib
from typing import TYPE_CHECKING

from moe import hf, ops
from moe.causality import CausalityReport, check_causality
from moe.errors import RunError, UsageError
from moe.layers.experts.networks import Experts
from moe.layers.experts.tensor_train import TensorTrainExperts
from moe.layers.experts.traits import ExpertTraits
from moe.layers.moe import MoE
from moe.model.lora import add_lora, merge_lora
from moe.model.pruning import prune_experts
from moe.model.transformer import Transformer
from moe.model.upcycling import upcycle
from moe.optimizers.came import came
from moe.routing.capacity import expert_capacity, keep_highest
from moe.routing.routers.expert_choice import ExpertChoiceRouter
from moe.routing.routers.hashed import HashRouter
from moe.routing.routers.sinkhorn import SinkhornRouter
from moe.routing.routers.threshold import ThresholdRouter
from moe.routing.routers.top_k import TopKRouter
from moe.routing.stats import Stats, stack_stats
from moe.routing.types import Routing, RoutingContext
from moe.sharding import axis_names

if TYPE_CHECKING:
    from moe.evaluation.documents import evaluate
    from moe.evaluation.generating import generate
    from moe.evaluation.ranking import rank_experts
    from moe.evaluation.tasks import lm_eval_model
    from moe.sources.opening import load
    from moe.sources.run import Run
    from moe.study.sweeping import sweep
    from moe.training.callbacks import Callback, Event
    from moe.training.objective import Batch
    from moe.training.trackers import MLflowCallback, WandbCallback
    from moe.training.trainer import train

# Imported at their first use, so that the layer alone loads no trainer.
_LATER = {
    "Batch": "moe.training.objective",
    "Callback": "moe.training.callbacks",
    "Event": "moe.training.callbacks",
    "MLflowCallback": "moe.training.trackers",
    "Run": "moe.sources.run",
    "WandbCallback": "moe.training.trackers",
    "evaluate": "moe.evaluation.documents",
    "generate": "moe.evaluation.generating",
    "lm_eval_model": "moe.evaluation.tasks",
    "load": "moe.sources.opening",
    "rank_experts": "moe.evaluation.ranking",
    "sweep": "moe.study.sweeping",
    "train": "moe.training.trainer",
}

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Callback",
    "CausalityReport",
    "Event",
    "ExpertChoiceRouter",
    "ExpertTraits",
    "Experts",
    "HashRouter",
    "MLflowCallback",
    "MoE",
    "Routing",
    "RoutingContext",
    "Run",
    "RunError",
    "SinkhornRouter",
    "Stats",
    "TensorTrainExperts",
    "ThresholdRouter",
    "TopKRouter",
    "Transformer",
    "UsageError",
    "WandbCallback",
    "add_lora",
    "axis_names",
    "came",
    "check_causality",
    "evaluate",
    "expert_capacity",
    "generate",
    "hf",
    "keep_highest",
    "lm_eval_model",
    "load",
    "merge_lora",
    "ops",
    "prune_experts",
    "rank_experts",
    "stack_stats",
    "sweep",
    "train",
    "upcycle",
]


def __getattr__(name: str) -> object:
    if name not in _LATER:
        raise AttributeError(f"module 'moe' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
