"""How operations show themselves to the count of FLOPs, which traces a model and reads its products."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

# Within `counting(True)`, programs are traced to be counted, and never run. It is part of jit's key.
counting = jax.make_user_context(False)

PRODUCT, ASSIGNMENTS, LAYER = _KINDS = "counted_product", "counted_assignments", "counted_layer"


def counted_as(plain: Callable[..., T]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes an operation count as `plain`, which takes the same arguments and has the same products in plain JAX."""

    def decorate(operation: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(operation)
        def either(*arguments: P.args, **options: P.kwargs) -> T:
            return (plain if counting.value else operation)(*arguments, **options)

        return either

    return decorate


class Label(NamedTuple):
    """A label tells the count about a call, through the name of a jit around it.

    Attributes:
      kind: With `PRODUCT`, the call has `amount` multiply-adds for each element of its result, whatever it holds. With
        `ASSIGNMENTS`, it takes `amount` rows through experts. With `LAYER`, its integer results count those rows.
    """

    kind: str
    amount: float = 0

    def on(self, f: Callable[P, T]) -> Callable[P, T]:
        if not counting.value:
            return f

        def labelled(*arguments: P.args, **options: P.kwargs) -> T:
            return f(*arguments, **options)

        labelled.__name__ = f"{self.kind} {self.amount}"
        return jax.jit(labelled)

    @classmethod
    def read(cls, name: str) -> "Label | None":
        kind, _, amount = name.partition(" ")
        return cls(kind, float(amount)) if kind in _KINDS else None
