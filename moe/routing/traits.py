"""What routers and drop rules declare about themselves. Whatever declares nothing gets the cautious defaults."""

import dataclasses

from moe.routing.types import DropRule


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterTraits:
    """Set as `traits` on a router's class.

    Attributes:
      trusted: It gives a token distinct experts, draws only in training, and leaks only as declared here. Otherwise the
        layer makes room for repeats, and the trainer tries its causality out.
      slot_per_expert: A token may get any number of experts, so the routing has a slot for each in place of `top_k`.
      experts_choose: Each expert fills its capacity with tokens. There is then no drop rule, no dropless form and no
        generation.
      leaks_in_training: Later tokens change where earlier ones go.

    Example:
      class EveryExpert(moe.ThresholdRouter):
          traits = moe.RouterTraits(slot_per_expert=True)
    """

    trusted: bool = False
    slot_per_expert: bool = False
    experts_choose: bool = False
    leaks_in_training: bool = False
    leaks_in_evaluation: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleTraits:
    """Listed beside a drop rule in `moe.routing.drop`.

    Attributes:
      trusted: It keeps to the capacity, changes nothing where nothing could overflow, and leaks only as declared here.
      uses_key: It draws from `context.key`.
      leaks_from_top_k: From this `top_k` on, a later token can take an earlier one's slot. `None` is causal.
      across_devices: A form of it for groups that span devices. It keeps the same assignments, and takes the routing by
        sequence, so that no device has to gather a whole group.
    """

    trusted: bool = False
    uses_key: bool = False
    leaks_from_top_k: int | None = None
    across_devices: DropRule | None = None

    def leaks(self, slots_per_token: int) -> bool:
        return self.leaks_from_top_k is not None and slots_per_token >= self.leaks_from_top_k


def router_traits(router: object) -> RouterTraits:
    """A subclass may do anything, so it inherits the form of the routing and none of the promises."""
    traits = getattr(type(router), "traits", None)
    if not isinstance(traits, RouterTraits):
        return RouterTraits()
    if "traits" in vars(type(router)):
        return traits
    return RouterTraits(slot_per_expert=traits.slot_per_expert, experts_choose=traits.experts_choose)
