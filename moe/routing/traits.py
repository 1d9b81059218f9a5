"""What routers and drop rules declare about themselves. Whatever declares nothing gets the cautious defaults."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable

from flax import nnx

from moe.routing.types import DropRule

_HOOKS = {"update_balance", "after_step", "penalty"}  # They are no part of a call.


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
    export: bool = False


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


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    """Returns the names of the methods and properties that a call of a `kind` may go through."""
    own = set(dir(kind)) - set(dir(nnx.Module)) - _HOOKS
    members = {name: inspect.getattr_static(kind, name) for name in own if name == "__call__" or name[:2] != "__"}
    return frozenset(name for name, member in members.items() if hasattr(member, "__get__"))


def behaves_as(part: object, kind: type, methods: Iterable[str] | None = None) -> bool:
    """Whether `part` is a `kind` that replaces none of its `methods`: by default all but the constructor and hooks."""
    names = _methods(kind) if methods is None else set(methods)
    if not isinstance(part, kind) or names & getattr(part, "__dict__", {}).keys():
        return False
    own = type(part)
    return own is kind or all(_member(own, name) is _member(kind, name) for name in names)


def _member(kind: type, name: str) -> object:
    return next((vars(ancestor)[name] for ancestor in kind.__mro__ if name in vars(ancestor)), None)


def router_traits(router: object) -> RouterTraits:
    """A subclass may do anything, so it inherits the form of the routing and none of the promises."""
    traits = getattr(type(router), "traits", None)
    if not isinstance(traits, RouterTraits):
        return RouterTraits()
    if "traits" in vars(type(router)):
        return traits
    return RouterTraits(slot_per_expert=traits.slot_per_expert, experts_choose=traits.experts_choose)
