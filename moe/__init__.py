"""Token-dropping mixture-of-experts layers for Flax NNX, on ragged dot and ragged all-to-all."""

from moe import ops
from moe.errors import UsageError
from moe.layers.experts import Experts
from moe.layers.moe import MoE
from moe.routing.capacity import expert_capacity, keep_highest
from moe.routing.routers import ExpertChoiceRouter, HashRouter, SinkhornRouter, TopKRouter
from moe.routing.stats import Stats
from moe.routing.types import Routing, RoutingContext

__version__ = "0.1.0"

__all__ = [
    "ExpertChoiceRouter",
    "Experts",
    "HashRouter",
    "MoE",
    "Routing",
    "RoutingContext",
    "SinkhornRouter",
    "Stats",
    "TopKRouter",
    "UsageError",
    "expert_capacity",
    "keep_highest",
    "ops",
]
