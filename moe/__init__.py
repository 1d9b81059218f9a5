"""Token-dropping mixture-of-experts layers for Flax NNX, on ragged dot and ragged all-to-all."""

from moe import hf, ops
from moe.causality import CausalityReport, check_causality
from moe.errors import UsageError
from moe.layers.experts import Experts
from moe.layers.moe import MoE
from moe.layers.tensor_train import TensorTrainExperts
from moe.layers.traits import ExpertTraits
from moe.model.generation import generate
from moe.model.lora import add_lora, merge_lora
from moe.model.transformer import Transformer
from moe.model.upcycling import upcycle
from moe.optimizers.came import came
from moe.routing.capacity import expert_capacity, keep_highest
from moe.routing.routers import ExpertChoiceRouter, HashRouter, SinkhornRouter, TopKRouter
from moe.routing.stats import Stats
from moe.routing.types import Routing, RoutingContext
from moe.training.load import load

__version__ = "0.1.0"

__all__ = [
    "CausalityReport",
    "ExpertChoiceRouter",
    "ExpertTraits",
    "Experts",
    "HashRouter",
    "MoE",
    "Routing",
    "RoutingContext",
    "SinkhornRouter",
    "Stats",
    "TensorTrainExperts",
    "TopKRouter",
    "Transformer",
    "UsageError",
    "add_lora",
    "came",
    "check_causality",
    "expert_capacity",
    "generate",
    "hf",
    "keep_highest",
    "load",
    "merge_lora",
    "ops",
    "upcycle",
]
