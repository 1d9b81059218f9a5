"""What routers, drop rules and experts declare about themselves, and the one rule by which subclasses inherit it.

Traits are promises about a call. A subclass keeps them until it replaces a method that the call may go through. A part
that promises nothing is always handled correctly, at the price of larger buffers, checks, or a refusal.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Literal, Self, TypeVar

from flax import nnx

from moe.errors import UsageError, check_choice

_HOOKS = {"update_balance", "after_step", "penalty"}  # They are no part of a call.


class Traits:
    """The base of the declarations. Their defaults promise nothing."""

    def for_another_call(self) -> Self:
        """Returns what is left for a subclass that replaces a method."""
        return type(self)()


T = TypeVar("T", bound=Traits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterTraits(Traits):
    """What a router promises about its routing. Set it as the router's attribute `traits`.

    Every subclass inherits `slot_per_expert` and `experts_choose`. It loses the others once it overrides a method.

    Attributes:
      slot_per_expert: A token may get any number of experts, so the routing has a slot for each in place of `top_k`.
      experts_choose: Each expert fills its capacity with tokens. There is then no drop rule, no dropless form and no
        generation.
      distinct_experts: No token gets one expert twice. Without this promise, the buffers on a mesh are larger.
      within_capacity: No pool gets more than its slots, so the layer need not drop anything.
      leaks: Whether later tokens change where earlier ones go: "never", "in_training" or "always". If this is `None`,
        the trainer and the evaluator run `check_causality`.
      per_token: In evaluation, a token's routing depends on no other token and not on its position, so generation may
        use a cache. Without this promise, generation tests for it.
      draws_in_evaluation: With `uses_key`, it needs `context.key` after `eval()` too.
      prune: `moe.prune_experts` may cut each array whose last axis is as long as the experts, and set `num_experts`.
      export: It routes as the `TopKRouter` that it derives from, so `moe.hf.save` may write it.

    Example:
      class Sharper(moe.TopKRouter):
          traits = moe.RouterTraits(distinct_experts=True, leaks="never", prune=True)

          def __call__(self, x, context):
              return super().__call__(2 * x, context)
    """

    slot_per_expert: bool = False
    experts_choose: bool = False
    distinct_experts: bool = False
    within_capacity: bool = False
    leaks: Literal["never", "in_training", "always"] | None = None
    per_token: bool = False
    draws_in_evaluation: bool = True
    prune: bool = False
    export: bool = False

    def __post_init__(self) -> None:
        if self.leaks is not None:
            check_choice("RouterTraits.leaks", self.leaks, ("never", "in_training", "always"))

    def for_another_call(self) -> Self:
        return type(self)(slot_per_expert=self.slot_per_expert, experts_choose=self.experts_choose)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleTraits(Traits):
    """What a drop rule promises about its result. Set it as the rule's attribute `traits`.

    Attributes:
      distinct_experts: It moves no token to an expert that the token already has.
      overflow_only: It keeps to `context.slots`, and changes nothing where all assignments fit. The layer then neither
        checks it nor calls it when dropless.
      leaks: Whether a later token can take an earlier one's slot: "never", "above_top_1" or "always". If this is
        `None`, the trainer and the evaluator run `check_causality`.
      generates: Given one token at a time, with the slots that are left as `context.slots`, it decides as it does for
        the whole group. Generation with a capacity needs this, and tests it first.

    Example:
      def earliest(routing, context):
          return moe.drop_rule("position")(routing, context)

      earliest.traits = moe.RuleTraits(distinct_experts=True, overflow_only=True, leaks="never", generates=True)
    """

    distinct_experts: bool = False
    overflow_only: bool = False
    leaks: Literal["never", "above_top_1", "always"] | None = None
    generates: bool = False

    def __post_init__(self) -> None:
        if self.leaks is not None:
            check_choice("RuleTraits.leaks", self.leaks, ("never", "above_top_1", "always"))


def declaring_class(kind: type, name: str) -> type | None:
    """Returns the class from which `kind` has the attribute `name`."""
    return next((ancestor for ancestor in kind.__mro__ if name in vars(ancestor)), None)


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    """Returns the names of the methods and properties that a call of a `kind` may go through."""
    names = {name for name in dir(kind) if not name.startswith("__")} - set(dir(nnx.Module)) - _HOOKS
    return frozenset({"__call__"} | {name for name in names if hasattr(_member(kind, name), "__get__")})


def _member(kind: type, name: str) -> object:
    return vars(declaring_class(kind, name) or object).get(name)


def behaves_as(part: object, kind: type, methods: Iterable[str] | None = None) -> bool:
    """Whether `part` is a `kind` that replaces none of its `methods`: by default all but the constructor and hooks."""
    names = _methods(kind) if methods is None else set(methods)
    if not isinstance(part, kind) or names & getattr(part, "__dict__", {}).keys():
        return False
    return type(part) is kind or all(_member(type(part), name) is _member(kind, name) for name in names)


def traits_in_force(part: object, kind: type[T]) -> T:
    """Returns the traits that `part` declares or inherits, or else those that promise nothing."""
    traits = getattr(part, "traits", None)
    if isinstance(part, functools.partial) and "traits" not in vars(part):
        return traits_in_force(part.func, kind)
    if not isinstance(traits, Traits):
        return kind()
    if not isinstance(traits, kind):
        raise UsageError(f"{name_of(part)} declares moe.{type(traits).__name__}, where it needs moe.{kind.__name__}.")
    if "traits" in getattr(part, "__dict__", {}):
        # `functools.wraps` copies them onto a function that may do anything.
        wrapped = None if isinstance(part, functools.partial) else getattr(part, "__wrapped__", None)
        holds = traits is not getattr(wrapped, "traits", None)
    else:
        holds = behaves_as(part, declaring_class(type(part), "traits") or type(part))
    return traits if holds else traits.for_another_call()


def name_of(part: object) -> str:
    part = part.func if isinstance(part, functools.partial) else part
    return getattr(part, "__name__", type(part).__name__)


def uses_key(part: object) -> bool:
    """Whether a router or drop rule draws from `context.key`."""
    return getattr(part, "uses_key", isinstance(part, functools.partial) and uses_key(part.func))
