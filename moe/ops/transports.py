"""The ways in which rows can travel between devices. All give the same results."""

from moe.ops import cards
from moe.ops.back_ends import BackEnd, Problem, Table

TRANSPORTS = Table(
    "exchange",
    "transport",
    __name__,
    (
        BackEnd(name="ragged", is_default=lambda _: True, instead="padded"),
        BackEnd(name="padded", is_default=lambda _: True, instead="ragged"),
        BackEnd(name="rounds", instead="padded"),
    ),
)


def transport_in_use(name: str | None) -> str:
    return name or TRANSPORTS.choose(None, Problem(cards.expected_platform(), "float32")).name
